"""A chat trains as the model will be sampled, under every template that TRL ships. guarantee.py has the checks."""

import json
import re
import shutil
from dataclasses import replace
from datetime import date
from pathlib import Path

import pytest
import transformers
from chats import chat, template, tokenizer_for, trained
from guarantee import CHECKS, NAMES, chats_of, encoded, ends_of, first_fault, tokenizers_for
from helpers import fit, hf_model, job, same_weights, setup, stop_after, with_world, write_rows
from playing import played, scripted

from nanorl.errors import UserError
from nanorl.text.encoders import encode_pair
from nanorl.text.tokenizer import decode, write_tokenizer

# docs/data.md names these, with the reasons.
ONE_CALL_HAS_NO_END = r"deepseek_r1_distill(_v2)?_training|deepseekv3_v3_training"
FAULTS = dict.fromkeys(["check_prompts", "check_labels"], ONE_CALL_HAS_NO_END)
FAULTS["check_observations"] = f"{ONE_CALL_HAS_NO_END}|deepseekv3(_training)?"
FIRSTS = [name for name in NAMES if not name.endswith("_training")]


@pytest.mark.parametrize(
    "name, seeds",
    [(name, range(5)) for name in FIRSTS if not re.search(r"_v[2346-9]", name)]
    + [pytest.param(name, range(40), marks=pytest.mark.slow) for name in NAMES],
    ids=str,
)
def test_generated_chats_meet_each_point(name, seeds):
    assert list(chats_of(name, seeds)) or len(seeds) < 40
    for check in CHECKS:
        if not re.fullmatch(FAULTS.get(check.__name__, ""), name):
            assert not first_fault(check, name, seeds), check.__name__
        elif len(seeds) == 40:
            assert first_fault(check, name, seeds), "it is no longer an exception"


@pytest.mark.parametrize("name", FIRSTS)
def test_the_template_alone_shows_which_tokens_stop_a_reply(name):
    assert replace(tokenizers_for(name)[0], extra_stops=()).chat.stops == ends_of(name)


def call(name, id=None, **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}} | ({"id": id} if id else {})


def calling(words, *calls):
    return {"role": "assistant", "content": words, "tool_calls": list(calls)}


def result(text, **more):
    return {"role": "tool", "content": text} | more


def read(name, messages):
    """The text, what trains, and the remarks."""
    sample, remarks = encoded(name, {"messages": messages})
    return decode(tokenizers_for(name)[0], sample.ids.tolist()), trained(tokenizers_for(name)[0], sample), remarks


def test_gemma_4s_answer_follows_the_empty_thought_and_a_calls_words_train_wherever_they_stand():
    text, spans, remarks = read("gemma4_v10", chat("Q", "A"))
    assert text.endswith("model\n<|channel>thought\n<channel|>A<turn|>\n") and (spans, remarks) == (["A<turn|>"], "")
    _, spans, _ = read("gemma4_v5", [*chat("Q"), calling("Let me see.", call("f")), result("see."), *chat("Q", "A")])
    assert spans == ["<|tool_call>call:f{}<tool_call|><|tool_response>", "Let me see.<turn|>", "A<turn|>"]


@pytest.mark.parametrize(
    "name, answer, remark",
    [
        ("olmo3_think", {}, "lacks the reasoning that the template opens"),
        ("olmo3_think", {"content": "Why</think>A"}, None),
        ("olmo3_think", {"content": "<think>Why</think>A"}, None),
        ("qwen3_5_nothink", {"reasoning_content": "Why"}, "has reasoning, which the template closes"),
        ("gemma4_v10", {"reasoning_content": "Why"}, "has reasoning, which the template closes"),
    ],
)
def test_an_answer_that_cannot_follow_the_samplers_prompt_is_reported(name, answer, remark):
    question, plain = chat("Q", "A")
    text, spans, remarks = read(name, [question, plain | answer])
    assert remark in remarks if remark else (spans, text.count("<think>")) == (["Why</think>A</s>"], 1)


@pytest.mark.parametrize(
    "name, spans",
    [
        ("gptoss", [f"<|channel|>final<|message|>{answer}<|return|>" for answer in "AB"]),
        ("glm4moe", [f"\n<think></think>\n{answer}<|user|>" for answer in "AB"]),
    ],
)
def test_each_turn_trains_the_token_that_would_have_stopped_it(name, spans):
    text, ours, _ = read(
        name, [{"role": "developer" if name == "gptoss" else "system", "content": "D"}, *chat(*"QAQB")]
    )
    assert ours == spans and "D" in text.partition("Q")[0][-40:] and text.count("<|return|>") <= 1


@pytest.mark.parametrize(
    "by", [dict(a=dict(tool_call_id="1"), b=dict(tool_call_id="2")), dict(a=dict(name="a"), b=dict(name="b"))]
)
def test_results_follow_the_order_of_their_calls(by):
    messages = [
        *chat("Q"),
        calling("", call("a", "1"), call("b", "2")),
        result("of b", **by["b"]),
        result("of a", **by["a"]),
    ]
    assert re.findall("of .", read("qwen3", [*messages, *chat("", "A")[1:]])[0]) == ["of a", "of b"]


def test_a_role_is_context_if_the_template_shows_it_and_else_is_refused():
    messages = [{"role": "narrator", "content": "N"}, {"role": "User", "content": "Q"}, *chat("", "A")[1:]]
    text, spans, remarks = read("smollm2", messages)
    assert "narrator\nN" in text and "user\nQ" in text and spans == ["A<|im_end|>"] and '"narrator"' in remarks
    with pytest.raises(UserError, match="does not show .* narrator message"):
        read("qwen3", messages)


def test_odd_chats_train_their_answers_alone():
    greeting = [{"role": "system", "content": "S"}, *chat("", "Hi")[1:], *chat("Q", "A")]
    assert read("qwen2_5", greeting)[1] == ["Hi<|im_end|>", "A<|im_end|>"]
    _, spans, remarks = read("qwen3_5_nothink", greeting)
    assert spans == ["A<|im_end|>"] and "no prompt for it" in remarks
    text, spans, remarks = read("qwen2_5", chat("\ufdd2 Q", "A \ufdd2", "A \ufdd2", "B", "Thanks"))
    assert (
        spans == ["A \ufdd2<|im_end|>", "B<|im_end|>"] and "Thanks" not in text and "after the last answer" in remarks
    )


def test_both_answers_of_a_pair_follow_the_samplers_ids_where_a_token_would_span_their_start():
    ours, theirs = tokenizers_for("qwen2_5")
    (pair,) = encode_pair({"prompt": "Q", "chosen": "\n\nA", "rejected": "B"}, ours, 999)
    prompt = theirs.apply_chat_template(chat("Q"), add_generation_prompt=True, return_dict=False)
    assert theirs.apply_chat_template(chat("Q", "\n\nA"), return_dict=False)[: len(prompt)] != prompt
    assert [sample.prompt.tolist() for sample in pair] == [prompt] * 2
    assert trained(ours, pair[0]) == ["\n\nA<|im_end|>"]


def model_with(name):
    _, folder = hf_model("model", "llama", vocab_size=320)
    write_tokenizer(folder, tokenizer_for(name))
    return folder


@pytest.mark.parametrize(
    "name, turns",
    [
        ("gemma4_v5", ["<|tool_call>call:add{}<tool_call|><|tool_response>", "A<turn|>"]),
        (
            "gptoss",
            [
                " to=functions.add<|channel|>commentary json<|message|>{}<|call|>",
                "<|channel|>final<|message|>A<|return|>",
            ],
        ),
        ("glm4_7", ["</think><tool_call>add</tool_call><|observation|>", "</think>A<|user|>"]),
    ],
)
def test_an_episode_goes_on_after_a_tools_result(name, turns):
    class Env:
        def __init__(self, row):
            self.observations = [[result("R")], []]

        def step(self, reply):
            return self.observations.pop(0), None, not self.observations

    flags = job("grpo", model_with(name))
    write_rows("sums.jsonl", [{"prompt": "Q"}])
    run, state = setup(flags, "--max-new-tokens 99")
    episode = played(scripted(with_world(run, env=Env), *turns), state)[0][0]
    theirs = transformers.AutoTokenizer.from_pretrained("model")
    text = theirs.apply_chat_template(
        [*chat("Q"), calling("", call("add")), result("R")], add_generation_prompt=True, tokenize=False
    )
    assert decode(run.tokenizer, episode.ids).endswith(text.partition(turns[0][-25:])[2] + turns[1])
    assert (episode.turns, episode.cut_off) == (2, False) and "R" not in decode(
        run.tokenizer, [i for i in episode.labels if i >= 0]
    )


def test_a_run_keeps_its_date_on_the_next_day_with_no_cache(monkeypatch, capsys):
    def on(day):
        monkeypatch.setattr(
            "nanorl.runtime.setup.datetime.date", type("date", (date,), {"today": lambda: date(2030, 1, day)})
        )

    flags = job("sft", model_with("llama3_2")), "--cache-dir cache"
    on(1)
    fit(*flags, "--out whole")
    stop_after(1, monkeypatch, *flags)
    on(2)
    for more, day in [("--out new", "02"), ("--out out", "01"), ("--date 2030-01-09", "09")]:
        run, _ = setup(*flags, more)
        assert f"Today Date: {day} Jan 2030" in decode(run.tokenizer, run.data[0][0][0].ids.tolist())
    shutil.rmtree("cache")
    fit(*flags)
    assert same_weights("out", "whole")
    with pytest.raises(UserError, match="--date"):
        fit(*flags, "--date tomorrow")


@pytest.mark.parametrize(
    "text", [template("glm4moe"), "{{ messages }} {% broken", "{{ raise_exception('No chats.') }}"]
)
@pytest.mark.parametrize("more", ["", "--lora-rank 2"])
def test_pretraining_needs_no_template_and_exports_it_as_it_came(text, more):
    folder = model_with("glm4moe")
    (folder / "chat_template.jinja").write_text(text)
    assert len(fit(job("pretrain", folder), more)) == 3 and Path("out/model/chat_template.jinja").read_text() == text
    if len(text) < 99:
        with pytest.raises(UserError, match="the chat template: (TemplateSyntaxError|No chats)"):
            fit(job("sft", folder), "--out chats")


def test_a_run_from_before_these_rules_resumes_though_its_rows_now_give_other_tokens(monkeypatch, capsys):
    flags = job("sft", model_with("gemma4_v10")), "--cache-dir cache"
    with monkeypatch.context() as patch:  # as it was: the whole chat's text, with no empty thought
        patch.setattr("nanorl.text.chat.last_answer", lambda *args: (args[3].index("<|channel>"),) * 2)
        stop_after(1, monkeypatch, *flags)
    shutil.rmtree("cache")
    with pytest.raises(UserError, match="other examples"):
        fit(*flags)
    saved = json.loads((path := Path("out/checkpoints/step-000001/state.json")).read_text())
    del saved["settings"]["date"]
    path.write_text(json.dumps(saved | {"format": 1}))
    assert len(fit(*flags)) == 3 and "read some chats differently" in capsys.readouterr().out
