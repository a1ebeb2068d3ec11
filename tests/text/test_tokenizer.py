"""Tokenizer files and chat templates, through an export."""

import json
from pathlib import Path

import pytest
import transformers
from chats import chat
from helpers import fit, hf_model, job, setup, write_rows

from nanorl.text.chat import observation_ids
from nanorl.text.tokenizer import CHATML, decode
from nanorl.weights.hf import open_model

TOOLS = [{"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": {}}}]


DEFAULT = "{% for m in messages %}{{ m.role + ': ' + m.content }}<|im_end|>{% endfor %}"


DEFAULT += "{{ 'assistant: ' if add_generation_prompt }}"


def with_two_templates(form):
    _, folder = hf_model("model", "llama")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.chat_template = {"default": DEFAULT, "tool_use": CHATML, "rag": "{{ documents }}"}
    (folder / "chat_template.jinja").unlink()
    tokenizer.save_pretrained(folder, save_jinja_files=form == "files")
    return tokenizer


@pytest.mark.parametrize("form", ["files", "list"])
def test_a_chat_with_tools_gets_the_template_tool_use_and_the_export_keeps_all(form):
    tokenizer, flags = with_two_templates(form), job("sft", "model")
    rows = [{"messages": chat("a", "b"), "tools": tools} for tools in (None, TOOLS)]
    write_rows("sums.jsonl", rows)
    for ((sample,), _), row in zip(setup(flags)[0].data, rows, strict=True):
        assert sample.ids.tolist() == tokenizer.apply_chat_template(row["messages"], row["tools"], return_dict=False)
        assert tokenizer.decode(sample.answer) == "b<|im_end|>"
    fit(flags, "--lora-rank 2 --out first")
    fit(flags, "--model first/checkpoints/step-000001")
    assert transformers.AutoTokenizer.from_pretrained("out/model").chat_template == tokenizer.chat_template
    ours = open_model("out").tokenizer
    seen = [decode(ours, observation_ids(ours, row, [{"role": "tool", "content": "3"}])) for row in rows]
    assert seen == ["tool: 3<|im_end|>assistant: ", "\n<|im_start|>tool\n3<|im_end|>\n<|im_start|>assistant\n"]


def test_a_template_of_the_users_own_replaces_them_all():
    with_two_templates("files")
    Path("mine.jinja").write_text(CHATML + " ")
    fit(job("sft", "model"), "--steps 1")
    fit(job("sft", "model"), "--chat-template mine.jinja --steps 0 --out mine")
    assert transformers.AutoTokenizer.from_pretrained("mine/model").chat_template == CHATML + " "


def test_ollama_and_llama_cpp_find_their_files_in_the_export():
    _, folder = hf_model("model", "llama")
    files = {"tokenizer.model": b"\n\x0e\n\x05<unk>", "merges.txt": b"#version: 0.2\n", "added_tokens.json": b"{}"}
    for name, contents in files.items():
        (folder / name).write_bytes(contents)
    fit(job("sft", folder), "--steps 0")
    assert {name: Path("out/model", name).read_bytes() for name in files} == files
    config = json.loads(Path("out/model/tokenizer_config.json").read_text())
    assert config["chat_template"] == CHATML
    assert config["added_tokens_decoder"]["2"].items() >= {"content": "<|im_end|>", "special": True}.items()


def test_a_processors_template_serves_a_tokenizer_that_has_none():
    _, folder = hf_model("model", "llama")
    (folder / "chat_template.jinja").unlink()
    (folder / "tokenizer_config.json").write_text('{"eos_token": "<|im_end|>"}')
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": DEFAULT}))
    assert open_model("model").tokenizer.template == DEFAULT


def test_an_episode_goes_on_where_only_the_last_turn_ends_with_eos():
    """As in OLMo 3's template."""
    _, folder = hf_model("model", "llama")
    (folder / "chat_template.jinja").write_text(
        DEFAULT.replace("<|im_end|>", "{{ eos_token if loop.last and m.role == 'assistant' else '<|im_end|>' }}")
    )
    tokenizer = open_model("model").tokenizer
    assert decode(tokenizer, observation_ids(tokenizer, {}, chat("more"))) == "user: more<|im_end|>assistant: "
