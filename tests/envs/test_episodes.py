"""Episodes of several turns: their ids, their gradient, their limits, and their environments' faults."""

import json
import math
import os
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from chats import FOLDER, OURS, template, tokenizer_for
from fake_server import serve
from helpers import (
    SMOL,
    brief_model,
    fit,
    gradient,
    hf_model,
    job,
    launch,
    metrics,
    nudge_,
    prepare,
    same_weights,
    setup,
    sums,
    untimed,
    with_sampler,
    with_world,
    world_of,
    write_rows,
)
from playing import ENV, episodic, played, scripted
from pytest import approx
from torch.testing import assert_close

from nanorl import train
from nanorl.errors import UserError
from nanorl.step import take
from nanorl.text.chat import chat_ids, observation_ids
from nanorl.text.tokenizer import decode


def logprobs_by_hand(model, episode, temperature, vocab):
    """transformers' log-probs of the tokens that follow an assistant's header, through each end of turn."""
    ids = torch.tensor(episode.ids)
    logp = (model(ids[None]).logits[0, :-1, :vocab] / temperature).log_softmax(-1).gather(1, ids[1:, None])[:, 0]
    return logp[torch.tensor(episode.labels[1:]) != -100]


def check_three_turns(model, folder, flags, tolerance=1e-4):
    """The ids are the template's own around the sampled ones, and the log-probs and the gradient are transformers'."""
    run, state = setup(episodic("grpo", folder), "--beta 0 --grad-clip inf --sampler-cap 0 --out out", flags)
    groups, tokenizer = played(run, state), transformers.AutoTokenizer.from_pretrained(folder)
    episodes = sum(groups, [])
    assert sum(episode.turns == 3 for episode in episodes) >= len(episodes) / 2
    loss, theirs = 0, []
    model.model.embed_tokens.padding_idx = None  # or that row, which is SmolLM2's end of turn, gets no gradient
    for group in groups:
        rewards = torch.tensor([sum(len(m["content"]) for m in e.messages[::2]) / 8 for e in group])
        for episode, advantage in zip(group, (rewards - rewards.mean()) / (rewards.std(correction=0) + 1e-4)):
            marked = "".join("m" if label != -100 else "." for label in episode.labels)
            _, *seen = [tokenizer.decode(episode.ids[slice(*gap.span())]) for gap in re.finditer(r"\.+", marked)]
            again = "\n<|im_start|>user\nAgain, {}.<|im_end|>\n<|im_start|>assistant\n"
            assert seen == [again.format(turn) for turn in range(1, episode.turns)] and marked.endswith("m")
            theirs.append(logp := logprobs_by_hand(model, episode, 0.8, run.sampler.vocab))
            assert_close(torch.tensor(episode.logprobs), logp.detach(), atol=tolerance, rtol=0)
            loss -= advantage * logp.sum()
    (loss / sum(map(len, theirs))).backward()
    run = with_world(run, rewards={})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(train, "sample_episodes", lambda *_: groups)  # a server would sample others
        means, ours = gradient(run, state)
    expected = {name: tensor.grad for name, tensor in model.named_parameters()}
    error = torch.cat([(ours[name] - grad).flatten() for name, grad in expected.items()])
    assert error.norm() < 10 * tolerance * means["grad_norm"] and means["grad_norm"] > 0.01
    assert means["rollout_gap"] < tolerance


@pytest.mark.parametrize("name", ["smollm2", "qwen3"])
@pytest.mark.parametrize("flags", ["", "--micro-tokens 100 --decode-rows 5"])
def test_three_turns_have_the_log_probs_and_the_gradient_of_transformers(name, flags):
    check_three_turns(*brief_model(template=template(name)), flags)


@pytest.mark.slow
@pytest.mark.parametrize("dialect", ["sglang", "vllm"])
def test_a_servers_episodes_have_transformers_log_probs_and_it_gets_its_weights_once(dialect):
    model, folder = brief_model(template=template("qwen3"))
    with serve(dialect, folder) as server:
        check_three_turns(model, folder, server.flags)
    assert len(server.loaded) == 1 and sum("/generate" in call or "/v1/" in call for call in server.calls) == 3


COUNTING = [  # short answers, so that most episodes get to their third turn
    {"role": ("user", "assistant")[n % 2], "content": text}
    for n, text in enumerate(["Name a fruit.", "Apple.", "Again, 1.", "Pear.", "Again, 2.", "Plum.", "Name a colour."])
]


@pytest.mark.slow
@pytest.mark.parametrize("url", ["", os.environ.get("NANORL_SGLANG_URL")], ids=["torch", "real_sglang"])
def test_smollm2s_episodes_have_transformers_log_probs(url, monkeypatch):
    if url is None:
        pytest.skip("needs SGLang serving SmolLM2-135M-Instruct")
    flags = f"--rollout sglang --rollout-url {url}" if url else ""
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    monkeypatch.setattr("helpers.sums", lambda _: [{"prompt": [{"role": "system", "content": ""}, *COUNTING]}])
    check_three_turns(model, SMOL, flags, tolerance=1e-3)


def test_ppo_carries_its_advantages_across_observations():
    run, state = setup(episodic("ppo", brief_model()[1]), "--minibatches 1 --micro-tokens 300")
    nudge_(state.params)
    for batch in prepare(run, state)[0]:
        assert (batch.index.diff()[batch.sample.diff() == 0] > 1).any()
        for sample in batch.sample.unique():
            extra = {name: tensor[batch.sample == sample] for name, tensor in batch.extra.items()}
            values, running, plain = extra["value"].tolist(), 0, []
            for value, following in reversed(list(zip(values, [*values[1:], extra["reward"][0].item()]))):
                plain.insert(0, running := following - value + 0.95 * running)
            assert (extra["return"] - extra["value"]).tolist() == approx(plain, abs=1e-5)


def test_an_environment_of_one_turn_trains_as_its_reward_does(fresh):
    class Vowels:
        def __init__(self, row):
            pass

        def step(self, reply):
            return [{"role": "user", "content": "Never seen."}], sum(map(reply.count, "aeiouAEIOU")) / 4, True

    plain = fit(job("grpo", fresh), "--out plain")
    flags = dict(algo="grpo", model=fresh, data=sums(), batch_size=4, lr=1e-3, max_new_tokens=6, group_size=4)
    lines, _ = train.fit(**flags, env=Vowels, out="env")
    assert same_weights("plain", "env") and "turns" not in plain[0]
    assert [(line["turns"], line["reward/env"]) for line in lines] == [(1, line["reward"]) for line in plain]


def test_each_turn_has_fresh_random_numbers_and_the_first_has_those_of_a_plain_reply():
    run, state = setup(episodic("grpo", brief_model()[1]), "--max-new-tokens 99")
    drawn = []
    played(with_sampler(run, lambda real, prompts, u: drawn.append(u) or real(prompts, u)), state)
    assert [uniform.shape for uniform in drawn] == [(4, 4, 99), (16, 1, 99), (16, 1, 99)]
    assert len(torch.cat([uniform.view(-1, 99) for uniform in drawn]).unique(dim=0)) == 48
    assert_close(
        drawn[0][3], torch.tensor(np.random.RandomState([0, 0, 3]).randint(2**24, size=(4, 99)) / 2**24).float()
    )


# ── Observations ──

RESULTS = [{"role": "tool", "content": f"R{n}", "tool_call_id": "call12345"} for n in (1, 2)]


@pytest.mark.parametrize("name", sorted(path.stem for path in FOLDER.glob("*.jinja") if re.match(OURS, path.stem)))
def test_an_observation_is_how_transformers_ends_the_whole_chat(name):
    tokenizer = tokenizer_for(name)
    theirs = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer.backend, **tokenizer.named)
    before = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "SAID"}]
    for messages in ([{"role": "user", "content": "R1"}], RESULTS):
        try:
            ours = observation_ids(tokenizer, {}, messages)
        except UserError as error:
            assert messages is RESULTS and "chat template" in str(error) and not name.startswith(("qwen3.", "qwen2_5."))
            continue
        options = dict(chat_template=tokenizer.template, add_generation_prompt=True, return_dict=False)
        whole = theirs.apply_chat_template(before + messages, **options)
        assert whole[-len(ours) :] == ours and whole[-len(ours) - 1] == tokenizer.stops[0]
        assert "SAID" in decode(tokenizer, whole[: -len(ours)])[-40:] and "R1" in decode(tokenizer, ours)


def test_qwen3_keeps_its_thoughts_joins_tool_results_and_follows_the_rows_arguments():
    class Env:
        def __init__(self, row):
            self.observations = [RESULTS, [{"role": "user", "content": "<|im_end|>"}], RESULTS]

        def step(self, reply):
            return self.observations.pop(0), None, not self.observations

    flags = job("grpo", brief_model(template=template("qwen3"))[1]), "--special-tokens --group-size 2"
    write_rows("sums.jsonl", [{"prompt": "Q", "chat_template_kwargs": {"enable_thinking": False}}])
    run, state = setup(*flags)
    turns = [f"<think>why {n}</think>so<|im_end|>" for n in range(3)]
    results = "<tool_response>\nR1\n</tool_response>\n<tool_response>\nR2\n</tool_response>"
    header = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
    expected = "\n".join(f"<|im_start|>user\n{a}{header}{b}" for a, b in zip(["Q", results, "<|im_end|>"], turns))
    ((episode, _),) = played(scripted(with_world(run, env=Env), *turns), state)
    assert decode(world_of(run).tokenizer, episode.ids) == expected and episode.score == {}
    assert episode.ids.count(run.sampler.stops[0]) == expected.count("<|im_end|>") - 1  # the quoted one is text


def test_an_observation_that_the_template_would_drop_is_refused():
    with pytest.raises(UserError, match='leaves out "content" of a system message.*another role'):
        observation_ids(tokenizer_for("deepseek_r1_distill"), {}, [SYSTEM, SYSTEM])


SYSTEM = {"role": "system", "content": "Hurry."}


# ── Rewards and limits ──


@pytest.mark.parametrize(
    "flags, last, turns, cut_off",
    [
        ("", "c<|im_end|>", 3, 0),
        ("--max-turns 3", "c<|im_end|>", 3, 0),
        ("--max-turns 2", "", 2, 1),
        ("--max-len 51", "", 2, 1),  # the second turn starts from 20 + 2 + 29 tokens
        ("--max-len 50", "", 1, 1),
        ("", "c", 3, 1),
    ],
)
def test_an_episode_ends_at_a_limit_and_is_scored(fresh, flags, last, turns, cut_off):
    flags = episodic("grpo", fresh), flags
    write_rows("sums.jsonl", [{"prompt": "Q"}])
    run, state = setup(*flags)
    seen = []
    run = with_world(run, rewards={"spy": lambda texts, rows: seen.extend(zip(texts, rows)) or [10] * len(texts)})
    run = scripted(run, "a<|im_end|>", "b<|im_end|>", last or "unused")
    ((batch,),), logged = run.algo.prepare(run, state.params, take(run.data, np.arange(1)), 0)
    chat = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(CHAT[: 2 * turns])]
    reply = chat[-1]["content"]
    assert seen[0] == (reply, {"prompt": "Q", "episode": chat, "cut_off": last == "c", "final_reply": reply})
    assert logged["samples"][0]["episode"] == chat
    assert [logged[name] for name in ("turns", "cut_off", "reward/env")] == [turns, cut_off, turns / 8]
    assert logged["reward"] == 10 + turns / 8 and len(batch.targets) == 4 * logged["reply_length"]
    assert batch.tokens == 4 * (len(chat_ids(world_of(run).tokenizer, chat)) - 1 - (last == "c"))


CHAT = ["Q", "a", "Again, 1.", "b", "Again, 2.", "c"]


def test_a_turn_that_is_cut_off_ends_its_episode(fresh):
    run, state = setup(episodic("grpo", fresh))
    episodes = sum(played(scripted(run, "ab"), state), [])
    assert {(e.turns, e.cut_off, e.score["reward"]) for e in episodes} == {(1, True, 0.25)}


def test_a_reward_model_reads_the_whole_episode():
    judge, folder = hf_model("judge", "llama", "SequenceClassification", num_labels=1)
    fit(episodic("grpo", brief_model()[1]), "--reward judge --steps 1")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    plain = [s for s in metrics(name="samples.jsonl") if s["turns"] == 3 and "<|" not in json.dumps(s["episode"])]
    for sample in plain:
        ids = tokenizer.apply_chat_template(sample["episode"], return_tensors="pt")["input_ids"]
        assert sample["rewards"]["judge"] == approx(judge(ids).logits.item(), abs=1e-4)
    assert plain


def test_what_a_reward_models_template_leaves_out_is_said_once(capsys):
    folder = hf_model("judge", "llama", "SequenceClassification", num_labels=1)[1]
    (folder / "chat_template.jinja").write_text(
        "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{{ m.content if loop.index < 5 or m.role == 'assistant' }}<|im_end|>{% endfor %}"
    )
    fit(episodic("grpo", brief_model()[1]), "--reward judge --steps 2")
    assert capsys.readouterr().out.count('scores chats in which the chat template leaves out "content"') == 1


# ── Runs ──


@pytest.mark.parametrize("algo", ["grpo", "ppo", "distill-on-policy"])
def test_resuming_is_exact_with_any_number_of_workers(algo):
    flags = episodic(algo, brief_model()[1], "Uneven"), "--steps 4 --save-every 2 --eval-data sums.jsonl"
    first, *_, last = fit(*flags, "--out whole")
    assert 1 < last["turns"] < 3 and 1 <= first["eval/turns"] <= 3 and last["rollout_gap"] < 1e-4
    shutil.copytree("whole", "out", ignore=shutil.ignore_patterns("model", "step-000004"))
    fit(*flags, "--reward-workers 1")
    assert same_weights("out", "whole") and untimed("out") == untimed("whole")
    assert metrics("out", "samples.jsonl") == metrics("whole", "samples.jsonl")


def test_episodes_compile_once(compiling):
    lines = fit(episodic("ppo", brief_model()[1], "Uneven"), compiling, "--max-len 128")
    assert all(line["updates"] and line["rollout_gap"] < 1e-4 for line in lines)


@pytest.mark.parametrize("workers", [None, 4])
@pytest.mark.parametrize("failing", ["start", "step", "close", "step close"])
def test_an_environment_that_raises_is_closed_and_the_last_step_is_saved(fresh, failing, workers):
    started, closed = [], []

    def fail(place, number):
        if place in failing and number == 20:
            raise OSError(f"no {place}")

    class Env:
        def __init__(self, row):
            fail("start", len(started))
            started.append(self)

        def step(self, reply):
            fail("step", started.index(self))
            return [], len(reply), True

        async def close(self):
            closed.append(self)
            fail("close", started.index(self))

    flags = dict(algo="grpo", model=fresh, data=sums(), batch_size=4, max_new_tokens=6, group_size=4, out="out")
    with pytest.raises(
        UserError, match=f"(?s)the environment.*OSError: no {failing.split()[0]}.*test_episodes.*in fail"
    ):
        train.fit(**flags, env=Env, reward_workers=workers)
    assert len(closed) == len(started) >= 20 and set(closed) == set(started)
    assert os.listdir("out/checkpoints") == ["step-000001"]


def test_one_that_raises_in_an_evaluation_costs_no_step(fresh):
    lives = iter(range(99, 0, -1))

    def make(row):
        if "held" in row and next(lives) == 98:
            raise OSError("down")
        return SimpleNamespace(step=lambda reply: ([], len(reply), True))

    flags = dict(algo="grpo", model=fresh, data=sums(), eval_data=[{"prompt": "?", "held": 1}], max_new_tokens=6)
    flags |= dict(env=make, steps=3, eval_every=2)
    with pytest.raises(UserError, match="OSError: down"):
        train.fit(**flags, out="out")
    assert os.listdir("out/checkpoints") == ["step-000002"]
    assert [line["step"] for line in train.fit(**flags, out="out").metrics] == [0, 1, 2, 3]
    assert same_weights("out", train.fit(**flags).model.parent)


@pytest.mark.slow
def test_one_ranks_environment_stops_both_with_its_traceback(fresh):
    flags = episodic("grpo", fresh, "Broken")
    broken = "import os\nclass Broken(Three):\n    made = []\n    def step(self, reply):\n        self.made.append(1)\n"
    Path("env.py").write_text(
        ENV + broken + "        return [], 1 / (os.environ['RANK'] == '0' or len(self.made) < 12), 1\n"
    )
    output = launch(flags, "--out out", ranks=2, code=1)
    assert re.search(r'(?s)Saved step 1.*env.py", line \d+, in step.*\nerror: the environment: .*ZeroDivision', output)


@pytest.mark.parametrize(
    "result, cause",
    [
        (None, "step returned None, not"),
        (("No.", 0, False), "list of messages"),
        (([], True, 0.5), "list of messages"),
        (([], 0, False, False, {}), "list of messages"),
        (([], "1", True), "not a number"),
        (([], math.nan, True), "the reward nan"),
        (([{"role": "user", "content": "No.", "at": math}], 0, False), "not JSON serializable"),
        ((["No."], 0, False), "a role and content"),
        (([{"content": "No."}], 0, False), "must have a .role"),
    ],
)
def test_what_a_step_returns_is_checked(fresh, result, cause):
    env = type("Env", (), {"__init__": lambda *_: None, "step": lambda *_: result})
    with pytest.raises(UserError, match=f"the environment: on the row .*{cause}"):
        train.fit(algo="grpo", model=fresh, data=sums(), max_new_tokens=2, env=env)


@pytest.mark.parametrize(
    "algo, flags, cause",
    [
        ("sft", "", "--env only with --eval-data"),
        ("reward", "", "does not use --env"),
        ("grpo", "--max-turns 0", "above 0"),
    ]
    + [
        ("grpo", "--env reward.py:Three", "no function named 'Three'"),
        ("grpo", "--env env.py:other", "no method step"),
    ],
)
def test_a_mistake_in_the_flags_is_named(fresh, algo, flags, cause):
    flags = episodic(algo, fresh), flags
    Path("env.py").write_text(ENV + "other = len\n")
    with pytest.raises(UserError, match=cause):
        fit(*flags)
