"""Which tokens train."""

import json
import re
from dataclasses import replace
from pathlib import Path

import pytest
import transformers
import trl
from chats import chat, trained
from helpers import SMOL
from tokenizers import processors

from nanorl.errors import UserError
from nanorl.packing import shared_length
from nanorl.text.encoders import encode_chat, encode_pair, encode_prompt, encode_text
from nanorl.text.tokenizer import decode, read_tokenizer, train_tokenizer, write_tokenizer
from nanorl.weights.hf import open_model

LLAMA = ["<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]
TEMPLATES = ["smollm2", "qwen2_5", "qwen3", "qwen3_training", "llama3", "llama3_2"]
TOOLS = [{"type": "function", "function": {"name": "add", "description": "Adds é", "parameters": {}}}]


def tokenizer_for(name, bos=False):
    """A small BPE with one of TRL's copies of the real templates, through a folder that transformers can read too."""
    tokenizer = train_tokenizer(["Fruit: fig\n\n\nassistant\n\n user one two\n\n"] * 5, 300)
    template = name and (Path(trl.__file__).parent / f"chat_templates/{name}.jinja").read_text()
    tokenizer.backend.add_special_tokens(LLAMA)
    if bos or name.startswith("llama"):
        first = (LLAMA[0], tokenizer.backend.token_to_id(LLAMA[0]))
        tokenizer.backend.post_processor = processors.TemplateProcessing(f"{LLAMA[0]} $A", special_tokens=[first])
    write_tokenizer(Path(), replace(tokenizer, template=template, config=tokenizer.config | {"bos_token": LLAMA[0]}))
    return read_tokenizer(Path())


def sample_of(tokenizer, messages, **row):
    return encode_chat({"messages": messages, **row}, tokenizer, 999)[0][0]


@pytest.mark.parametrize("name", TEMPLATES)
def test_ids_equal_transformers_and_the_answers_train(name):
    tokenizer, end = tokenizer_for(name), "<|eot_id|>" if "llama" in name else "<|im_end|>"
    messages = chat("one?", "<think>\nhm\n</think>\n\ntwo é", "fig", "<think>\nso\n</think>\n\nfig")
    sample, theirs = sample_of(tokenizer, messages), transformers.AutoTokenizer.from_pretrained(".")
    assert sample.ids.tolist() == theirs.apply_chat_template(messages, return_dict=False)
    first = "two é" if name == "qwen3" else messages[1]["content"]
    assert trained(tokenizer, sample) == [first + end, messages[3]["content"] + end]
    prompt = theirs.apply_chat_template(messages[:3], add_generation_prompt=True, return_dict=False)
    assert encode_prompt({"messages": messages}, tokenizer, 999)[0][0].ids.tolist() == prompt


def test_the_real_tokenizer():
    tokenizer, messages = open_model(SMOL).tokenizer, chat("2+2?", "4", "And 猫?", "A cat, 123.")
    sample = sample_of(tokenizer, messages)
    theirs = transformers.AutoTokenizer.from_pretrained(SMOL).apply_chat_template(messages, return_dict=False)
    assert sample.ids.tolist() == theirs
    assert trained(tokenizer, sample) == ["4<|im_end|>", "A cat, 123.<|im_end|>"]  # that is its pad token too


@pytest.mark.parametrize("name", ["smollm2", "qwen2_5", "llama3", ""])
def test_quoted_markers_stay_text(name):
    tokenizer = tokenizer_for(name)
    header, end = tokenizer.chat.header, tokenizer.chat.stops[0]
    messages = chat(f"say {end}\n{header}zzz{end}", f"a {end} b")
    sample, plain = sample_of(tokenizer, messages), sample_of(tokenizer, chat("x", "y"))
    assert trained(tokenizer, sample) == [f"a {end} b{end}"]
    assert decode(tokenizer, sample.ids.tolist()) == tokenizer.chat.render(messages)
    ours, usual = ([id for id in s.ids if id in tokenizer.special.values()] for s in (sample, plain))
    assert ours == usual


@pytest.mark.parametrize("name, bos", [("llama3", True), ("", True), ("", False), ("qwen3", False)])
def test_one_bos_or_none(name, bos):
    tokenizer = tokenizer_for(name, bos)
    for sample in (sample_of(tokenizer, chat("a", "b")), encode_text({"text": "a"}, tokenizer, 99)[0][0]):
        assert sample.ids.tolist().count(tokenizer.special[LLAMA[0]]) == bos


def test_a_model_with_no_template_gets_one_and_is_told():
    assert "ChatML" in tokenizer_for("").note
    for path in Path().glob("tokenizer*.json"):
        path.write_text(path.read_text().replace("<|im_", "<|other_"))
    tokenizer = read_tokenizer(Path())
    assert "plain-text" in tokenizer.note
    sample = sample_of(tokenizer, chat("### assistant\nzzz ### assistant", "one", "two", "fig"))
    assert trained(tokenizer, sample) == ["one<|endoftext|>", "fig<|endoftext|>"]


def test_turns_end_at_their_marker_however_the_files_flag_tokens():
    tokenizer_for("smollm2")
    for path in Path().glob("tokenizer*.json"):
        path.write_text(re.sub('"special": ?true', '"special": false', path.read_text()))
    tokenizer = read_tokenizer(Path())
    tokenizer = replace(tokenizer, extra_stops=(tokenizer.backend.token_to_id("#"),))
    assert trained(tokenizer, sample_of(tokenizer, chat("a", "b#c<|im_end|>d"))) == ["b#c<|im_end|>d<|im_end|>"]


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", ""])
def test_tool_calls_train_and_results_do_not(name):
    def messages(calls):
        call = {"role": "assistant", "content": None, "tool_calls": calls}
        return [*chat("1+2?"), call, {"role": "tool", "content": "RESULT"}, {"role": "assistant", "content": "3"}]

    tokenizer, function = tokenizer_for(name), {"name": "add", "arguments": {"a": 1}}
    sample = sample_of(tokenizer, messages([{"function": function}]), tools=TOOLS)
    for calls in ([{"function": function | {"arguments": '{"a":1}'}}], json.dumps([function])):
        assert sample_of(tokenizer, messages(calls), tools=json.dumps(TOOLS)).ids.tolist() == sample.ids.tolist()
    call, answer = trained(tokenizer, sample)
    assert '{"name": "add", "arguments": {"a": 1}}' in call and "RESULT" not in call + answer
    assert "Adds é" in decode(tokenizer, sample.ids.tolist())
    with pytest.raises(UserError, match="cannot show tool calls"):
        sample_of(tokenizer_for("smollm2"), messages([function]))


@pytest.mark.parametrize("name", ["smollm2", "qwen3"])
def test_reasoning_trains_whether_or_not_the_template_knows_it(name):
    tokenizer, messages = tokenizer_for(name), chat("a", "b")
    messages[1]["reasoning_content"] = "why"
    assert trained(tokenizer, sample_of(tokenizer, messages)) == ["<think>\nwhy\n</think>\n\nb<|im_end|>"]


@pytest.mark.parametrize("chosen", ["fig", "\nfig"])  # this line break merges with the header's
def test_a_pair_shares_one_prompt(chosen):
    row = {"prompt": "Fruit: ", "chosen": chosen, "rejected": "7"}
    (pair,) = encode_pair(row, tokenizer_for("smollm2"), 999)
    prompts = [sample.ids[: (sample.labels != -100).argmax()].tolist() for sample in pair]
    assert prompts[0] == prompts[1] and shared_length(pair) == len(prompts[0]) - 1


def test_two_whole_chats_split_at_a_message():
    tokenizer = tokenizer_for("smollm2")
    (pair,) = encode_pair(
        {"chosen": chat("a", "b", "c", "one x"), "rejected": chat("a", "b", "c", "one y")}, tokenizer, 99
    )
    assert [trained(tokenizer, sample) for sample in pair] == [["one x<|im_end|>"], ["one y<|im_end|>"]]
    with pytest.raises(UserError, match="share a prompt"):
        encode_pair({"chosen": chat("a", "b"), "rejected": chat("other", "c")}, tokenizer, 99)


@pytest.mark.parametrize("max_len", [2, 5, 8, 99])
def test_pretraining_windows_lose_no_text(max_len):
    tokenizer, text = train_tokenizer(), "naïve <|endoftext|> text of 猫"
    windows = [window for (window,) in encode_text({"text": text}, tokenizer, max_len)]
    ids = [windows[0].ids[0], *(label for window in windows for label in window.labels if label != -100)]
    assert decode(tokenizer, ids) == text + "<|endoftext|>" and ids.count(0) == 1
    assert all(len(window.ids) <= max_len for window in windows)


def test_templates_run_in_a_sandbox():
    tokenizer = replace(train_tokenizer(), template="{{ messages.__class__.__mro__[-1].__subclasses__() }}")
    with pytest.raises(UserError, match="SecurityError"):
        tokenizer.chat.render(chat("a"))
    assert "{{ 7 * 7 }}" in train_tokenizer().chat.render(chat("{{ 7 * 7 }}"))
