"""Chats and pairs however their messages are nested, and hints that work."""

import json
import re
from pathlib import Path

import pytest
from chats import chat, load, tokenizer_for
from helpers import configure, write_rows

from nanorl import show
from nanorl.errors import UserError
from nanorl.text.encoders import encode_chat, encode_pair, encode_prompt

QA, QB = chat("Q", "A"), chat("Q", "B")
CHAT, PAIR = {"messages": QA}, {"chosen": QA, "rejected": QB}


def read(row, encode=encode_chat, **flags):
    return load(write_rows("a.jsonl", [row, row]), encode=encode, tokenizer=tokenizer_for("qwen3"), **flags)


def with_answer(**answer):
    return {"messages": [QA[0], QA[1] | answer]}


def with_call(arguments):
    return with_answer(tool_calls=[{"function": {"name": "f", "arguments": arguments}}])


THOUGHT = with_answer(reasoning_content="W")
SAME = [
    (QA, CHAT),
    ({"conversation": QA}, CHAT),
    ({"data": {"dialog": {"turns": QA}}}, CHAT),
    ({"messages": CHAT}, CHAT),
    ({"messages": [QA]}, CHAT),
    ({"messages": {"role": ["user", "assistant"], "content": ["Q", "A"]}}, CHAT),
    ({"prompt": {"messages": QA[:1]}, "completion": {"messages": QA[1:]}}, CHAT),
    ({"chosen": CHAT, "rejected": {"messages": QB}}, PAIR),
    ({"prompt": {"messages": QA[:1]}, "chosen": {"messages": QA[1:]}, "rejected": QB[1]}, PAIR),
    (with_answer(content=[{"type": "reasoning", "text": "W"}, {"type": "text", "text": "A"}]), THOUGHT),
    (with_answer(content=[{"type": "thinking", "thinking": "W"}, {"type": "text", "value": "A"}]), THOUGHT),
    (with_answer(content=[{"type": "reasoning", "text": ""}, {"type": "text", "text": "A"}], role=" Assistant"), CHAT),
    (with_call(json.dumps(json.dumps({"a": "é\n"}))), with_call({"a": "é\n"})),
]


@pytest.mark.parametrize("row, plain", SAME)
def test_a_nested_row_gives_the_plain_rows_tokens_and_prompt(row, plain):
    for encode in (encode_pair if plain is PAIR else encode_chat, encode_prompt):
        assert read(row, encode) == read(plain, encode)


@pytest.mark.parametrize(
    "text, count",
    [("{0}\n{0}\n", 2), ("\ufeff\n{0}\r\n\r\n{0}", 2), ("{0}", 1), ("[{0}, {0}]", 2), ("[\n{0},\n{0}\n]", 2)],
)
def test_a_file_of_lists_of_messages_is_a_file_of_chats(text, count):
    Path("lists.json").write_text(text.format(json.dumps(QA)), newline="")
    assert load("lists.json") == load(write_rows("a.jsonl", [CHAT] * count))


def test_what_stands_beside_nested_messages_is_reported(capsys):
    read({"chosen": CHAT | {"score": 9}, "rejected": {"messages": QB}}, encode_pair)
    assert '2 rows with the key "chosen.score", which is not used' in capsys.readouterr().out


@pytest.mark.parametrize(
    "row, encode, columns",
    [
        (
            {"source": "s", "rejected_messages": QB, "chosen_messages": QA},
            encode_pair,
            dict(chosen="chosen_messages", rejected="rejected_messages"),
        ),
        (
            {"input": {"messages": QA[:1]}, "preferred": QA[1:], "other": QB[1:]},
            encode_pair,
            dict(prompt="input", chosen="preferred", rejected="other"),
        ),
        ({"context": QA[:1], "response": "A"}, encode_chat, dict(prompt="context", completion="response")),
        ({"problem": "Q", "solution": QA[1:]}, encode_chat, dict(prompt="problem", completion="solution")),
        ({"it's": "Q", "yes": "A"}, encode_chat, dict(prompt="it's", completion="yes")),
        ({"text": "T", "id": "1"}, encode_chat, None),
        ({"words": ["a"], "tags": ["b"]}, encode_chat, None),
        ({"a": QA, "b": chat("Other", "B")}, encode_pair, None),
    ],
)
def test_a_hint_is_given_only_if_it_works(row, encode, columns):
    with pytest.raises(UserError, match="line 1: .*but the row has") as error:
        read(row, encode)
    hint = re.search("--columns .*", message := str(error.value))
    assert (hint and configure("--data a.jsonl", hint[0]).columns) == columns
    assert ("use --algo pretrain" in message) == ("text" in row)
    assert not columns or read(row, encode, columns=columns) == read(PAIR if encode is encode_pair else CHAT, encode)


def test_show_prints_the_call_in_a_prompt(capsys):
    episode = [*with_call({"a": "é"})["messages"], {"role": "tool", "content": "R"}, QB[1]]
    write_rows("samples.jsonl", [dict(step=1, group=0, reward=None, rewards={}, turns=1, episode=episode)])
    show.main(["samples.jsonl"])
    assert 'assistant │ A\n            │ (call) {"name": "f", "arguments": {"a": "é"}}\n' in capsys.readouterr().out
