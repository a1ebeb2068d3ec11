"""Layouts of rows as they are published, and a remark on all that does not train. The rows are made up."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from chats import BYTES, chat, load, save, tokenizer_for, trained
from helpers import ROOT, configure, fit, launch, metrics, setup, setup_with_folder, write_rows

from nanorl.config import Config
from nanorl.errors import UserError
from nanorl.step import take
from nanorl.text.dataset import open_dataset
from nanorl.text.encoders import Reading, encode_chat, encode_pair, encode_prompt, encode_text
from nanorl.text.rows import MAX_ROW
from nanorl.text.tokenizer import decode

QA, ASKED, ANSWERED = chat("Q", "A"), *chat("Q", "A")
CHAT, PAIR, TEXT = {"messages": QA}, {"prompt": "Q", "chosen": "A", "rejected": "B"}, {"text": "T"}
TWO_TURNS = chat("Q", "X", "Q", "A")
SHAREGPT = [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]
HH = "\n\nHuman: Q\n\nAssistant: X\n\nHuman: Q\n\nAssistant: "
VERL = {"data_source": "m", "prompt": [ASKED], "reward_model": {"ground_truth": "7", "style": "rule"}}
# A name, its container, a row, --columns, the plain row that it equals, and the keys that go unused.
DATA_SETS = [
    ("GSM8K", "parquet", {"question": "Q", "answer": "A"}, None, CHAT, ""),
    (
        "MATH",
        "parquet",
        dict(problem="Q", level="1", solution="A"),
        dict(question="problem", answer="solution"),
        CHAT,
        "level",
    ),
    ("Alpaca", "parquet", dict(instruction="Q", input="", output="A", text="Q A"), None, CHAT, "text"),
    (
        "Dolly",
        "jsonl",
        dict(instruction="Q", context="C", response="A", category="qa"),
        dict(input="context", output="response"),
        {"messages": chat("Q\n\nC", "A")},
        "category",
    ),
    ("ShareGPT", "json", {"id": "1", "conversations": SHAREGPT}, None, CHAT, "id"),
    ("UltraChat", "parquet", {"prompt": "Q", "prompt_id": "1", "messages": QA}, None, CHAT, "prompt prompt_id"),
    (
        "UltraFeedback",
        "parquet",
        dict(prompt="Q", chosen=QA, rejected=chat("Q", "B"), messages=QA, score_chosen=8.5),
        None,
        PAIR,
        "messages prompt score_chosen",
    ),
    ("hh-rlhf", "jsonl.gz", {"chosen": HH + "A", "rejected": HH + "B"}, None, PAIR | {"prompt": TWO_TURNS[:3]}, ""),
    (
        "Orca",
        "jsonl",
        dict(system="S", question="Q", chosen="A", rejected="B"),
        None,
        PAIR | {"prompt": [{"role": "system", "content": "S"}, ASKED]},
        "",
    ),
    (
        "DAPO-Math",
        "parquet",
        VERL,
        dict(answer="reward_model.ground_truth"),
        {"prompt": "Q"},
        "data_source reward_model",
    ),
    ("TinyStories", "parquet", TEXT, None, TEXT, ""),
    ("FineWeb", "parquet", dict(text="T", id="1", language_score=0.9), None, TEXT, "id language_score"),
    (
        "minimind",
        "jsonl",
        {"conversations": [m | dict(reasoning_content="", tools="", tool_calls="") for m in QA]},
        None,
        CHAT,
        "",
    ),
    ("minimind's pairs", "jsonl", {"chosen": QA, "rejected": chat("Q", "B")}, None, PAIR, ""),
]


def examples(row, encode=encode_chat, name="a.jsonl", **flags):
    data = open_dataset([save(name, [row])], Reading(encode, BYTES, Config(cache_dir="cache", **flags)))
    return take(data, np.arange(len(data.lengths)))


def learned(row, encode=encode_chat, **flags):
    return [text[:-10] for s in examples(row, encode, **flags)[0].samples for text in trained(BYTES, s)]


@pytest.mark.parametrize("name, container, row, columns, plain, unused", DATA_SETS, ids=[d[0] for d in DATA_SETS])
def test_a_published_layout_trains_as_the_plain_row(name, container, row, columns, plain, unused, capsys):
    kinds = {"messages": encode_chat, "chosen": encode_pair, "text": encode_text, "prompt": encode_prompt}
    encode = next(encode for key, encode in kinds.items() if key in plain)
    found = load(save(f"a.{container}", [row]), encode=encode, columns=columns)
    assert [line.split('"')[1] for line in capsys.readouterr().out.splitlines()] == unused.split()
    assert found == load(write_rows("plain.jsonl", [plain]), encode=encode)


def test_a_nested_answer_reaches_the_reward(fresh):
    Path("r.py").write_text("def r(completion, row):\n    return int(row['answer']) + len(row['data_source'])")
    flags = "--algo grpo --reward r.py:r --max-new-tokens 2 --columns '{answer: reward_model.ground_truth}'"
    assert fit(flags, "--model", fresh, "--data", save("a.parquet", [VERL]))[0]["reward"] == 8


@pytest.mark.parametrize(
    "row, encode",
    [
        ({"id": "1", "problem": "Q", "the solution": "A", "level": 1}, encode_chat),
        ({"instruction": "Q", "response": "A"}, encode_chat),
        ({"prompt": "Q", "good": "A", "bad": "B"}, encode_pair),
        ({"url": "u", "story": "T"}, encode_text),
    ],
)
def test_an_unknown_layout_shows_the_keys_and_columns_that_work(row, encode):
    with pytest.raises(UserError, match=f"line 1: .*the row has {', '.join(row)}") as error:
        examples(row, encode)
    columns = configure("--data a.jsonl", str(error.value).split("as in ")[1]).columns
    plain = {encode_chat: CHAT, encode_pair: PAIR, encode_text: TEXT}[encode]
    assert load("a.jsonl", encode=encode, columns=columns) == load(write_rows("b.jsonl", [plain]), encode=encode)


def test_columns_beat_a_rows_own_layout_and_name_what_is_left(capsys):
    row = {"messages": chat("no", "no"), "answer": "no", "a": {"b": ["Q", "left"], "c": "A"}}
    assert learned(row, columns={"question": "a.b.0", "completion": "a.c"}) == ["A"]
    assert [line.split('"')[1] for line in capsys.readouterr().out.splitlines()] == ["a.b.1", "answer", "messages"]
    with pytest.raises(UserError, match="line 1: --columns names 'a.x', but finds only b, c"):
        examples(row, columns={"question": "a.x"})


def call(arguments):
    return {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}


@pytest.mark.parametrize(
    "row, answers, remark",
    [
        ({"prompt": TWO_TURNS[:3], "completion": "A"}, ["A"], "only context"),
        ({"messages": [ASKED, ANSWERED | {"loss": False}, *QA]}, ["A"], "only context"),
        (
            {"messages": [ASKED | {"weight": 0}, ANSWERED | {"weight": 0}, ASKED, ANSWERED | {"weight": 1}]},
            ["A"],
            "only context",
        ),
        ({"messages": [ASKED, ANSWERED | {"train": False}]}, ["A"], '"train" of an assistant message is not used'),
        ({"messages": [ASKED, ANSWERED | {"loss": "false"}]}, ["A"], 'leaves out "loss" of an assistant'),
        ({"messages": [ASKED | {"loss": True}, ANSWERED]}, ["A"], '"loss" of a user message is not used'),
        ({"prompt": "Q", "completion": [{"type": "text", "text": "A", "loss": False}]}, ["A"], '"content.loss" of'),
        (CHAT | {"loss_mask": [0, 0], "weight": 0}, ["A"], 'key "weight", which is not used'),
        ({"prompt": json.dumps(TWO_TURNS[:3]), "completion": json.dumps([ANSWERED])}, ["A"], "in a JSON string"),
        ({"prompt": "Q", "completion": str([ANSWERED])}, [str([ANSWERED])], "looks like messages"),
        ({"prompt": "Q", "completion": '[{"from": "Rome", "value": 1}]'}, ['[{"from": "Rome", "value": 1}]'], ""),
        ({"prompt": "", "question": "Q", "answer": "A"}, ["A"], '"prompt" is empty, so "question" is the prompt'),
        ({"prompt": " ", "completion": "A"}, ["A"], "an empty prompt"),
        ({"instruction": "Q", "Input": "I", "output": "A"}, ["A"], 'key "Input"'),
        (CHAT | {"System": "S"}, ["A"], 'key "System"'),
        ({"system": "S", "messages": [{"role": "system", "content": "T"}, *QA]}, ["A"], 'key "system"'),
        ({"question": "Q", "input": "I", "answer": "A"}, ["A"], 'key "input"'),
        (PAIR | {"chosen": json.dumps(QA), "rejected": json.dumps(chat("Q", "B"))}, ["A", "B"], "in a JSON string"),
        (PAIR | {"chosen": ""}, ["", "B"], "chosen answer is empty"),
        ({"chosen": [ASKED | {"id": "1"}, ANSWERED], "rejected": chat("Q", "B")}, ["A", "B"], 'leaves out "id"'),
        ({"chosen": HH + "A\n\nAssistant: C", "rejected": HH + "A"}, ["A\n\nAssistant: C", "A"], ""),
        ({"messages": chat("Q", "X"), "chosen": "A", "rejected": "B"}, ["A", "B"], "not part of the prompt"),
    ],
)
def test_what_trains_and_what_is_said(row, answers, remark, capsys):
    assert learned(row, encode_pair if "chosen" in row else encode_chat) == answers
    said = capsys.readouterr().out
    assert remark in said and bool(remark) == bool(said)


@pytest.mark.parametrize(
    "row, cause",
    [
        ({"messages": [ASKED, ANSWERED | {"weight": 0}]}, "1 row dropped, since the row says that its answer is not"),
        ({"prompt": TWO_TURNS[:3], "completion": ""}, "1 row dropped, since the answer is empty"),
        ({"messages": [ASKED, ANSWERED | {"weight": 0.5}]}, 'line 1: .*"weight" must be 0 or 1'),
        (CHAT | {"chat_template_kwargs": [1]}, 'line 1: "chat_template_kwargs" must be an object'),
        *[
            ({"messages": [ASKED, ANSWERED | {"tool_calls": bad}]}, "line 1: tool_calls")
            for bad in (1, True, "1", [1], {"a": 1})
        ],
    ],
)
def test_a_row_that_cannot_train_is_refused(row, cause):
    with pytest.raises(UserError, match=cause):
        examples(row)


def test_nulls_that_arrow_fills_in_are_named_only_where_they_train(capsys):
    load(save("a.parquet", [{"messages": [ASKED, call({"b": 2})]}, {"messages": [ASKED, call({"a": 1})]}, CHAT]))
    assert capsys.readouterr().out.startswith('a.parquet: 2 rows with a null in "tool_calls.function.arguments"')
    (example,) = examples({"messages": [ASKED, call('{"a": 1}'), ASKED, ANSWERED | {"name": "x"}]}, name="b.parquet")
    assert "null" not in decode(BYTES, example.samples[0].ids.tolist()) + capsys.readouterr().out


def test_an_encoder_of_your_own_has_its_unused_keys_named(capsys):
    examples(
        {"q": "Q", "a": "A", "b": 1}, lambda row, *rest: encode_chat({"messages": chat(row["q"], row["a"])}, *rest)
    )
    examples({"q": "Q", "a": "A"}, lambda row, *rest: encode_text({"text": "{q}{a}".format(**row)}, *rest))
    assert capsys.readouterr().out == 'a.jsonl: 1 row with the key "b", which is not used (first: line 1).\n'


def test_remarks_come_before_step_1_and_in_a_dry_run_with_the_first_row(fresh, capsys, monkeypatch):
    monkeypatch.setattr("nanorl.text.dataset.CHUNK", 50)
    flags = f"--model {fresh} --data", write_rows("a.jsonl", [CHAT] * 6 + [CHAT | {"source": "s"}] * 9)
    for more in ("--dry-run", ""):
        fit(*flags, more)
        assert (
            '9 rows with the key "source", which is not used (first: line 7).'
            in capsys.readouterr().out.split("step")[0]
        )
    fit("--model tiny --dry-run")
    assert "with the key" not in capsys.readouterr().out


def test_a_repeated_list_adds_up_and_replaces_the_files():
    for name in "abc":
        write_rows(name, [CHAT])
    Path("f.yaml").write_text("data: [c]\nreward: [task]")
    cfg = configure("--config f.yaml --data a --reward number --lr 1 --data=b --reward style x.py:f --lora_targets q")
    assert (cfg.data, cfg.reward, cfg.lora_targets) == (("a", "b"), ("number", "style", "x.py:f"), ("q",))


@pytest.mark.parametrize("flags", ["", "--algo grpo --reward style --max-len 99"])
def test_rows_that_are_all_held_out_too_train_with_a_warning(fresh, flags, capsys):
    setup(
        flags, "--model", fresh, "--data", write_rows("a.jsonl", [CHAT]), "--eval-data", write_rows("b.jsonl", [CHAT])
    )
    assert "warning: 1 of the training examples are also held out" in capsys.readouterr().out


def test_the_shakespeare_recipe_holds_out_the_end_of_the_text():
    Path("input.txt").write_text("ab" * 31 * 18 + "cd" * 31 * 2)
    flags = "--config", ROOT / "configs/shakespeare.yaml", "--data input.txt --steps 10 --warmup 0"
    run, _, folder = setup_with_folder(*flags)
    seen, held = (
        {id for e in take(d, np.arange(len(d.lengths))) for id in e.samples[0].answer}
        for d in (run.data, folder.held_out)
    )
    assert len(folder.held_out.lengths) == 2 and decode(BYTES, sorted(held)) == "<|endoftext|>cd" and len(seen) <= 4
    fit(*flags)
    assert metrics()[-1]["loss"] < metrics()[1]["loss"] - 2 < metrics()[-1]["eval/loss"]
    with pytest.raises(UserError, match="another --eval-share"):
        fit(*flags, "--steps 11 --eval-share 0.2")


SUMS = [{"question": f"{n} + 1, please?", "answer": f"{n + 1}; done"} for n in range(12)]


def test_keys_in_another_case_train_unless_the_row_has_its_prompt_already():
    row = {"instruction": "Q", "input": "I", "output": "A", "system": "S"}
    assert load(write_rows("a.jsonl", [{k.title(): v for k, v in row.items()}])) == load(write_rows("b.jsonl", [row]))
    assert load(write_rows("a.jsonl", [SUMS[0] | {"System": "renal"}])) == load(write_rows("b.jsonl", SUMS[:1]))


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "llama3"])
def test_an_answer_continues_the_turn_that_the_prompt_began(name):
    tokenizer, prompt = tokenizer_for(name), chat("What colour?", "It is")
    row = {"prompt": prompt, "chosen": " blue.", "rejected": [{"role": "assistant", "content": " green."}]}
    pair = encode_pair(row, tokenizer, 999)[0]
    pair += encode_chat({"prompt": prompt, "completion": " red."}, tokenizer, 999)[0]
    for sample, colour in zip(pair, (" blue.", " green.", " red.")):
        ((whole,),) = encode_chat({"messages": chat("What colour?", "It is" + colour)}, tokenizer, 999)
        assert sample.ids.tolist() == whole.ids.tolist()
        assert trained(tokenizer, sample) == [colour + decode(tokenizer, tokenizer.stops[:1])]


def test_sharegpts_tool_calls_and_parts_with_a_value():
    call = {"name": "f", "arguments": {"x": 1}}
    turns = dict(human=[{"type": "text", "value": "Q"}], function_call=json.dumps(call), observation="2", gpt="A")
    plain = [{"role": "assistant", "tool_calls": [{"function": call}]}, {"role": "tool", "content": "2"}]
    asked, answered = chat("Q", "A")
    rows = (
        {"conversations": [{"from": k, "value": v} for k, v in turns.items()]},
        {"messages": [asked, *plain, answered]},
    )
    ours, theirs = (load(write_rows("a.jsonl", [row]), tokenizer=tokenizer_for("qwen3")) for row in rows)
    assert ours == theirs


ROWS = [{"prompt": "cat\u2028é", "completion": "a"}, {"prompt": "b", "completion": "c\nd"}]


LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]


EXCHANGE = [{"role": "user", "content": "Add\n\n1 2"}, {"role": "assistant", "content": "3"}]


@pytest.mark.parametrize(
    "row",
    [
        {"conversations": EXCHANGE},
        {"conversations": [{"from": "human", "value": "Add\n\n1 2"}, {"from": "gpt", "value": "3"}]},
        {"conversations": [m | dict(reasoning_content="", tools="", tool_calls="") for m in EXCHANGE]},
        {"messages": [m | {"content": [{"type": "text", "text": c} for c in m["content"]]} for m in EXCHANGE]},
        {"instruction": "Add", "input": "1 2", "output": "3"},
        {"instruction": "Add\n\n1 2", "output": "3"},
        {"instruction": "Add\n\n1 2", "input": None, "output": "3"},
        {"instruction": "Add\n\n1 2", "input": "", "output": "3"},
        {"prompt": "Add\n\n1 2", "completion": "3", "messages": None},
        {"prompt": EXCHANGE[:1], "completion": EXCHANGE[1:]},
        {"question": "Add\n\n1 2", "answer": 3},
    ],
)
def test_layouts(row):
    ours, clean = write_rows("a.jsonl", [row]), write_rows("b.jsonl", [{"messages": EXCHANGE}])
    assert load(ours) == load(clean) and load(ours, encode=encode_prompt) == load(clean, encode=encode_prompt)


@pytest.mark.parametrize("digits", ["-7", "4.0", "0.1", "0.00005", "25000000000000000", "1" + "0" * 30 + "1"])
def test_a_number_as_the_answer_trains_its_digits(digits):
    clean = load(write_rows("clean.jsonl", [{"question": "a", "answer": digits}]))
    Path("a.jsonl").write_text(f'{{"question": "a", "answer": {digits}}}')
    assert load("a.jsonl") == clean


@pytest.mark.parametrize(
    "line, cause",
    [
        (b'{"prompt": "a", "completion": "stops mid', "not valid JSON: Unterminated string"),
        (b'{"prompt": "a", "completion": null}', '"completion" must be text, but is null'),
        (b'{"prompt": "a", "completion": NaN}', '"completion" must be text, but is NaN'),
        (b'{"prompt": "a", "completion": true}', '"completion" must be text, but is true'),
        (b'{"prompt": "a", "prompt": "b", "completion": "c"}', "'prompt' is given twice"),
        (b'{"prompt": "caf\xe9", "completion": "b"}', "not UTF-8"),
        (b'{"prompt": "\\ud83d", "completion": "b"}', "surrogates not allowed"),
        (b'{"messages": [{"role": "", "content": "a"}]}', 'must have a "role"'),
        (b'{"messages": [{"role": "user", "content": [{"type": "image"}]}]}', "part of type 'image'"),
        (b'{"messages": [{"role": "user", "content": "a"}]}', "no assistant message"),
        (b'{"text": "a"}', "but the row has text"),
        (b'"a"', "must be a JSON object"),
        pytest.param(b"x" * (MAX_ROW + 1), "over the limit", id="huge"),
    ],
)
def test_a_bad_row_is_refused_by_file_line_and_cause(line, cause):
    Path("bad.jsonl").write_bytes(LINES[0].encode() + b"\n\n" + line + b"\n")
    with pytest.raises(UserError, match=f"bad.jsonl, line 3: .*{cause}"):
        load("bad.jsonl")
    assert not [path for path in Path("cache").iterdir() if path.is_dir()]


def test_pairs_given_to_pretraining():
    write_rows("pairs.jsonl", [{"prompt": "a", "chosen": "b", "rejected": "c"}])
    output = launch("--algo pretrain --model tiny --data pairs.jsonl", code=1)
    cause = 'pretraining expects "text", but the row has prompt, chosen, rejected'
    assert output == f"error: pairs.jsonl, line 1: {cause}. Name its keys, as in --columns '{{text: prompt}}'\n"
    assert not os.listdir("runs")
