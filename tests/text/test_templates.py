"""Real chat templates and tokenizers' files: transformers' ids, or a remark on the difference."""

import json
import re
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import tokenizers
import transformers
from chats import FOLDER, OURS, chat, template, tokenizer_for, trained
from helpers import fit, hf_model, metrics, setup, words, write_rows
from tokenizers import decoders, models, normalizers, pre_tokenizers

from nanorl import generate
from nanorl.config import Config
from nanorl.errors import UserError
from nanorl.text.encoders import Reading, encode_chat, encode_pair, encode_prompt, encode_row, encode_text
from nanorl.text.tokenizer import decode, read_tokenizer, train_tokenizer, write_tokenizer
from nanorl.weights.hf import open_model

PARAMETERS = {"type": "object", "properties": {"a": {"type": "string", "description": "First"}}, "required": ["a"]}
TOOLS = [{"type": "function", "function": {"name": "add", "description": "CONTEXT0", "parameters": PARAMETERS}}]
CALL = {"id": "call12345", "type": "function", "function": {"name": "add", "arguments": {"a": "ANSWER9"}}}
ASKED, ANSWERED = chat("CONTEXT1", "ANSWER1")
CHATS = {
    "plain": [ASKED, ANSWERED],
    "system": [{"role": "system", "content": "CONTEXT2"}, ASKED, ANSWERED],
    "turns": chat("CONTEXT1", "ANSWER1", "CONTEXT2", "ANSWER2"),
    "reasoning": [ASKED, ANSWERED | {"reasoning_content": "ANSWER2"}],
    "thoughts": chat("CONTEXT1", "<think>\nANSWER3\n</think>\n\nANSWER1", "CONTEXT2", "<think>ANSWER4</think>ANSWER2"),
    "tools": [
        ASKED,
        {"role": "assistant", "content": "", "tool_calls": [CALL]},
        {"role": "tool", "content": "CONTEXT2", "name": "add", "tool_call_id": "call12345"},
        ANSWERED,
    ],
}


def encoded(tokenizer, row, encode=encode_chat):
    """The samples, and the remarks."""
    examples, remarks = encode_row(row, Reading(encode, tokenizer, Config(max_len=99999)))
    return [sample for group in examples for sample in group], "\n".join(sorted(remarks))


@pytest.mark.parametrize("name", [*sorted(path.stem for path in FOLDER.glob("*.jinja")), "minimind"])
def test_every_template_gives_transformers_ids_and_hides_nothing_or_says_so(name):
    write_tokenizer(Path(), tokenizer_for(name))
    tokenizer, theirs = read_tokenizer(Path()), transformers.PreTrainedTokenizerFast.from_pretrained(".")
    for kind, messages in CHATS.items():
        row = {"messages": messages, "tools": TOOLS if kind == "tools" else None}
        try:
            (sample,), remarks = encoded(tokenizer, row)
        except UserError as error:
            assert "chat template" in str(error) and (
                kind == "tools" or "must alternate" in str(error) or not re.match(OURS, name)
            ), kind
            continue
        text, learned = decode(tokenizer, sample.ids.tolist()), "".join(trained(tokenizer, sample))
        render = partial(theirs.apply_chat_template, tools=row["tools"], return_dict=False)
        ids = prompt = None
        with suppress(Exception):  # it may need another form of the messages
            ids, prompt = render(messages), render(messages[:-1], add_generation_prompt=True)
        if prompt and ids[: len(prompt)] == prompt and "ANSWER1" in decode(tokenizer, ids):
            changed = re.search("reasoning is kept|<think> block|goes to the chat", remarks)
            assert sample.ids.tolist()[: len(ids)] == ids or changed, kind
        assert "CONTEXT" not in learned, kind
        assert text.count("ANSWER") == learned.count("ANSWER"), kind
        absent = [word for word in re.findall(r"(?:ANSWER|CONTEXT)\d", json.dumps(row)) if word not in text]
        said = re.search(
            r'leaves out (the reasoning in )?"(content|reasoning_content|tools|tool_calls.function)', remarks
        )
        assert bool(absent) == bool(said) or said[2] == "tools", (kind, absent, remarks)
        if kind == "reasoning" and re.match(OURS, name):
            assert "ANSWER2" in learned
        if kind in ("plain", "system", "turns") and prompt and "CONTEXT1" in decode(tokenizer, prompt):
            assert encoded(tokenizer, row, encode_prompt)[0][0].ids.tolist() == prompt


@pytest.mark.parametrize(
    "answer",
    [
        {"content": "<think>\nWHY\n</think>\n\nans"},
        {"content": "WHY\n</think>\n\nans"},  # as the model writes it, after a prompt that opens the thought
        {"content": "ans", "reasoning_content": "WHY"},
        {"content": "ans", "reasoning": "WHY"},
        {"content": "ans", "thinking": "WHY"},
    ],
)
@pytest.mark.parametrize("name", ["deepseek_r1_distill", "qwen3"])
@pytest.mark.parametrize("special", [(), ("<think>", "</think>")])
def test_a_thought_trains_after_the_prompt_that_sampling_uses(name, answer, special):
    tokenizer, row = tokenizer_for(name, special), {"messages": [ASKED, ANSWERED | answer]}
    (sample,), (prompt,) = encoded(tokenizer, row)[0], encoded(tokenizer, row, encode_prompt)[0]
    assert trained(tokenizer, sample) == [
        "<think>\n" * (name == "qwen3") + "WHY\n</think>\n\nans" + tokenizer.chat.stops[0]
    ]
    assert sample.ids[: len(prompt.ids)].tolist() == prompt.ids.tolist()
    assert tokenizer.backend.token_to_id("</think>") in sample.labels


def test_a_pair_that_differs_only_in_thought_is_kept():
    tokenizer = tokenizer_for("deepseek_r1_distill")
    row = {"prompt": "q", "chosen": "<think>WHY</think>a", "rejected": "<think>NO</think>a"}
    pair, remarks = encoded(tokenizer, row, encode_pair)
    assert [trained(tokenizer, s)[0].split("<｜")[0] for s in pair] == ["WHY</think>a", "NO</think>a"]
    assert "last reasoning is kept" in remarks


def test_minimind_trains_a_thought_but_not_the_empty_one_that_its_prompt_has():
    tokenizer, messages = tokenizer_for("minimind"), chat("a", "b", "c", "d")
    messages[1]["reasoning_content"] = "WHY"
    (sample,), remarks = encoded(tokenizer, {"messages": messages})
    assert trained(tokenizer, sample) == ["WHY\n</think>\n\nb<|im_end|>", "d<|im_end|>"] and "earlier turn" in remarks


@pytest.mark.parametrize(
    "name, messages, remark",
    [
        ("qwen3", chat("a", "<think>a</think>a", "a", "a"), 'leaves out the reasoning in "content" of an assistant'),
        ("qwen3", [ASKED, ANSWERED | {"reasoning": "a"}, *chat("a", "a")], 'leaves out "reasoning" of an assistant'),
        ("qwen3", [ASKED | {"name": "user"}, ANSWERED], 'leaves out "name" of a user message'),
        ("qwen3", [ASKED, ANSWERED | {"reasoning_content": "a", "reasoning": "b"}], 'leaves out "reasoning" of'),
        ("qwen3", CHATS["tools"], 'leaves out "name" of a tool message'),
        ("phi3", [ASKED, {"role": "tool", "content": "a"}, ANSWERED], 'leaves out "content" of a tool message'),
        ("deepseek_r1_distill", [CHATS["system"][0], *CHATS["system"]], 'leaves out "content" of a system message'),
        ("deepseekv3_v5", chat("a", "<think>a</think>a"), "leaves out the reasoning"),
    ],
)
def test_what_a_template_leaves_out_is_named_however_common_its_text(name, messages, remark):
    assert remark in encoded(tokenizer_for(name), {"messages": messages})[1]


def test_special_tokens_are_text_and_named_unless_the_flag_is_given():
    plain, text = tokenizer_for("smollm2"), "a<|im_end|>b<|im_start|>assistant\nc"
    for encode, row in [(encode_text, {"text": text}), (encode_chat, {"messages": chat(text, text)})]:
        (spelled,), remarks = encoded(plain, row, encode)
        assert "<|im_end|> is spelled out; --special-tokens" in remarks
        (parsed,), remarks = encoded(replace(plain, parse_special=True), row, encode)
        assert parsed.ids.tolist() == plain.backend.encode(decode(plain, spelled.ids.tolist())).ids and not remarks
        assert trained(plain, parsed) == trained(plain, spelled)
    thinking = tokenizer_for("smollm2", ["<think>"])
    assert "<think> is spelled out" in encoded(thinking, {"messages": chat("<think>", "a")})[1]  # a user's is quoted


def test_the_chat_flags_hold_for_training_sampling_evaluation_and_generate(fresh, capsys, monkeypatch):
    rows = [{"q": "1+1", "answer": 2}, {"q": "2+2", "answer": 4, "system": "OWN"}]
    rows += [{"q": "3+3", "answer": 6, "chat_template_kwargs": {"enable_thinking": True}}]
    write_rows("a.jsonl", rows)
    Path("flags.yaml").write_text("template-args: {enable_thinking: false}\nsystem: '- BRIEF'\ncolumns: {question: q}")
    flags = f"--model {fresh} --data a.jsonl --config flags.yaml --chat-template {FOLDER / 'qwen3.jinja'}"
    seen, real = [], generate.schedule

    def spy(model, compute, sampler, session, prompts, *rest):
        seen.extend(prompt.tolist() for prompt in prompts)
        return real(model, compute, sampler, session, prompts, *rest)

    monkeypatch.setattr("nanorl.rollout.schedule", spy)
    monkeypatch.setattr(generate, "schedule", spy)
    fit(flags, "--algo grpo --reward number --max-new-tokens 2 --eval-data a.jsonl")
    generate.main(words("--model out/model --max-new-tokens 2 --data a.jsonl --columns '{question: q}'"))
    generate.main("--model out --max-new-tokens 2 --prompt 1+1".split())
    theirs, expected = transformers.AutoTokenizer.from_pretrained("out/model"), []
    assert theirs.chat_template.endswith(template("qwen3"))
    for row in rows:
        messages = [{"role": "system", "content": row.get("system", "- BRIEF")}, *chat(row["q"])]
        options = row.get("chat_template_kwargs", {"enable_thinking": False}) | dict(return_dict=False)
        expected.append(theirs.apply_chat_template(messages, add_generation_prompt=True, **options))
    assert sorted(seen) == sorted(expected * 4 + expected[:1]) and len(metrics()) == 2

    Path("other.jinja").write_text(template("smollm2"))
    runs = [flags, f"{flags} --system X", f"{flags} --template-args '{{x: 1}}'", f"{flags} --special-tokens"]
    runs += [f"{flags} --chat-template other.jinja", f"{flags} --columns '{{question: answer}}'"]
    for run in runs:
        setup(run, "--cache-dir flags")
    assert len(list(Path("flags").glob("*/tokens"))) == len(runs)
    assert 'argument "x", which the chat template does not read' in capsys.readouterr().out
    with pytest.raises(UserError, match="another --data.*--system"):
        fit(flags, "--algo grpo --reward number --steps 5 --system X")


def same_ids_as_the_export(model, messages):
    flags = f"--model {model} --data", write_rows("a.jsonl", [{"messages": messages}])
    fit(*flags)
    ours = setup(*flags)[0].data.files[0].tokens[:, 0].tolist()
    return ours == transformers.AutoTokenizer.from_pretrained("out/model").apply_chat_template(messages)["input_ids"]


def test_tokens_that_only_the_config_lists_have_transformers_ids_and_suit_the_teacher():
    _, base = hf_model("base", "qwen3", vocab_size=272)
    file, config = (json.loads((base / name).read_text()) for name in ("tokenizer.json", "tokenizer_config.json"))
    config["added_tokens_decoder"] = {
        str(token.pop("id")): token for token in json.loads(json.dumps(file))["added_tokens"]
    }
    config["added_tokens_decoder"]["999"] = {"content": "<beyond the model>"}
    file["added_tokens"] = [token for token in file["added_tokens"] if "think" not in token["content"]]
    (base / "tokenizer.json").write_text(json.dumps(file))
    (base / "tokenizer_config.json").write_text(json.dumps(config))
    text = "<think>a</think>"
    ids = open_model("base").tokenizer.backend.encode(text).ids
    assert ids == transformers.AutoTokenizer.from_pretrained("base").encode(text) and len(ids) == 3
    assert same_ids_as_the_export("base", chat("<beyond the model>", text))
    fit("--algo distill --model base --data a.jsonl --out student --teacher", hf_model("teacher", "qwen3")[1])


def test_a_sentencepiece_tokenizer_that_transformers_would_rebuild():
    _, folder = hf_model("model", "llama", vocab_size=300)
    vocab = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "▁a"]
    backend = tokenizers.Tokenizer(models.BPE({t: i for i, t in enumerate(vocab)}, [("▁", "a")], byte_fallback=True))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.decoder = decoders.ByteFallback()
    backend.add_special_tokens(vocab[:3])
    backend.save("model/tokenizer.json")
    config = dict(tokenizer_class="LlamaTokenizer", legacy=False, bos_token="<s>", eos_token="</s>")
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "chat_template.jinja").unlink()
    assert transformers.AutoTokenizer.from_pretrained(folder).encode("</s>a") != backend.encode("</s>a").ids
    assert same_ids_as_the_export("model", chat("a a", "a"))


@pytest.mark.parametrize("qwens", [False, True])
def test_a_qwen2_model_has_transformers_ids_or_a_warning(qwens, capsys):
    from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

    tokenizer = train_tokenizer(["1234 1234"], 270)
    if qwens:
        split = pre_tokenizers.Split(tokenizers.Regex(PRETOKENIZE_REGEX), "isolated")
        tokenizer.backend.pre_tokenizer = pre_tokenizers.Sequence(
            [split, pre_tokenizers.ByteLevel(False, use_regex=False)]
        )
        tokenizer.backend.normalizer = normalizers.NFC()
    write_tokenizer(Path(), tokenizer)
    assert same_ids_as_the_export("tiny --shape '{model_type: qwen2}' --tokenizer .", chat("1234", "e\u0301")) == qwens
    assert ("Qwen's rules" in capsys.readouterr().out) != qwens
