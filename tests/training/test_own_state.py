"""Algorithms that remember and that choose their rows, and the four examples that show how."""

import json
import math
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    ROOT,
    assert_same_run,
    brief_model,
    crash_before,
    example,
    fit,
    gradient,
    hf_model,
    job,
    launch,
    metrics,
    nudge_,
    same_weights,
    setup,
    untimed,
)
from pytest import approx
from safetensors.torch import load_file
from torch.testing import assert_close

import train
from nanorl.errors import UserError
from nanorl.experience import sample_episodes
from nanorl.io.trees import outline, tensors_of
from nanorl.runtime import draw
from nanorl.runtime.resume import load_

pytestmark = pytest.mark.usefixtures("rows")
EXAMPLES = ["dapo", "curriculum", "moving_reference", "expert_iteration"]


def flags_for(name, model, count=11):
    example(name)
    return job(name.replace("_", "-"), model, count)


def flat_for(state):
    return torch.zeros(sum(tensor.numel() for tensor in state.params.values()))


def with_rewards(run, rewards_of):
    """`run`, whose rewards are `rewards_of(example)`. Also gives the list of what it has scored."""
    scored = []

    def score(run, examples, episodes):
        scored.extend(zip(examples, episodes))
        rewards = [rewards_of(e) for e in examples]
        records = [dict(example=e.number, reward=r) for e, group in zip(examples, rewards) for r in group]
        return torch.tensor(rewards), {"samples": records}

    return replace(run, score=score), scored


def token_logprobs(model, episode, temperature=1.0, vocab=None):
    ids = torch.tensor(episode.ids)
    logp = (model(ids[None]).logits[0, :-1, :vocab] / temperature).log_softmax(-1).gather(1, ids[1:, None])[:, 0]
    return logp[torch.tensor(episode.labels[1:]) != -100]


def assert_gradient_of(loss, model, grads):
    loss.backward()
    assert_close(grads, {name: p.grad for name, p in model.named_parameters()}, atol=2e-5, rtol=1e-3)


# ── The examples, against their papers' rules ──


def test_dapo_draws_until_the_batch_has_signal_and_has_the_papers_gradient():
    """Equations 11 and 13, with L_max 10 and L_cache 5."""
    model, folder = brief_model()
    flags = "--max-new-tokens 10 --overlong-share 0.5 --passes 2 --minibatches 1 --grad-clip inf --sampler-cap 0"
    run, state = setup(flags_for("dapo", folder), flags)
    flat, mixed = [1.0] * 4, [0.0, 1.0, 1.0, 0.0]
    run, scored = with_rewards(run, lambda e: mixed if e.index in (1, 4, 6, 9, 10, 12) else flat)
    with torch.no_grad():
        updates, logged = run.algo.prepare(run, state.params, draw(run, 0), 0)
    assert logged["draws"] == 3 and len(logged["samples"]) == 48 and [e.index for e, _ in scored] == list(range(12))
    groups = [group for e, group in scored if e.index in (1, 4, 6, 9)]
    before = [[token_logprobs(model, e, 0.8, run.sampler.vocab).detach() for e in group] for group in groups]
    nudge_(state.params, 0.03)
    model.load_state_dict(state.params)

    losses, ratios, penalties = [], [], set()
    for group, olds in zip(groups, before):
        lengths = [sum(label != -100 for label in e.labels) for e in group]
        penalties |= set(shaping := [0 if n <= 5 else (5 - n) / 5 for n in lengths])
        rewards = np.add(mixed, shaping)
        for episode, old, advantage in zip(group, olds, (rewards - rewards.mean()) / (rewards.std() + 1e-4)):
            ratios.append(ratio := (token_logprobs(model, episode, 0.8, run.sampler.vocab) - old).exp())
            losses.append(-torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.28) * advantage))
    ratios = torch.cat(ratios)
    assert penalties > {0, -1} and ((ratios > 1.2) & (ratios < 1.28)).any() and (ratios > 1.28).any()
    assert_gradient_of(torch.cat(losses).mean(), model, gradient(run, state, updates[0])[1])


def test_dapo_stops_drawing_and_then_trains_on_nothing_flat(fresh):
    run, state = setup(flags_for("dapo", fresh), "--max-draws 2")
    logged = train.step_(with_rewards(run, lambda e: [1.0, 1.0, math.nan, 1.0])[0], state, flat_for(state))
    assert (logged["draws"], logged["updates"], logged["tokens"]) == (2, 0, 0)


def test_the_curriculum_counts_each_prompts_successes_and_draws_by_learnability(fresh):
    run, state = setup(flags_for("curriculum", fresh, 3), "--batch-size 3")
    run, _ = with_rewards(run, lambda e: [[0.0, 0.5, 0.0, 0.0], [1.0, 0.0, 2.0, 0.0], [1.0] * 4][e.number])
    for _ in range(2):
        train.step_(run, state, flat_for(state))
    assert {name: list(counts) for name, counts in state.algorithm.items()} == dict(
        successes=[0, 4, 8], failures=[8, 4, 0]
    )
    single = replace(run, cfg=replace(run.cfg, batch_size=1))
    drawn = [draw(single, step, own=state.algorithm)[0].number for step in range(3000)]
    assert np.bincount(drawn) / 3000 == approx(np.array([0.09, 0.25, 0.09]) / 0.43, abs=0.025)


@pytest.mark.parametrize("lora", [0, 4])
def test_the_moving_reference_is_the_policys_average_and_the_kl_is_to_it(lora):
    model, folder = hf_model("model", "llama")
    run, state = setup(flags_for("moving_reference", folder), f"--reference-rate 0.25 --lora-rank {lora} --lr 1e-2")
    start, average = model.state_dict(), {name: tensor.double() for name, tensor in state.params.items()}
    start = {name: tensor.clone() for name, tensor in start.items()}

    def logprobs(params, episodes):
        merged = {name: tensor.float() for name, tensor in (start | params).items() if name in start}
        for name in (name for name in params if "lora_A" in name):
            change = 2 * params[name.replace("lora_A", "lora_B")] @ params[name]
            merged[name.replace(".lora_A", "")] = start[name.replace(".lora_A", "")] + change.float()
        model.load_state_dict(merged)
        return torch.cat([token_logprobs(model, e, 0.8, run.sampler.vocab) for group in episodes for e in group])

    for step in range(3):
        average = {name: 0.75 * average[name] + 0.25 * state.params[name].double() for name in average}
        episodes = sample_episodes(run, state.params, draw(run, step), step)
        gap = (logprobs(average, episodes) - logprobs(state.params, episodes)).detach()
        kl = train.step_(run, state, flat_for(state))["kl"]
        assert kl == approx(float((gap.exp() - gap - 1).mean()), rel=1e-3, abs=1e-6)
        assert_close(state.algorithm, {name: tensor.float() for name, tensor in average.items()})
    assert kl > 1e-3 and bool(lora) == all("lora" in name for name in state.algorithm)


def test_expert_iteration_is_sft_on_each_prompts_best_reply():
    model, folder = brief_model()
    run, state = setup(flags_for("expert_iteration", folder), "--grad-clip inf")
    rewards = [[0.2, 0.9, 0.1, 0.9], [0.0] * 4, [math.nan, 0.1, math.nan, 0.3], [math.nan] * 4]
    run, scored = with_rewards(run, lambda e: rewards[e.index])
    grads = gradient(run, state)[1]
    best = [scored[0][1][1], scored[2][1][3]]
    assert_gradient_of(-torch.cat([token_logprobs(model, episode) for episode in best]).mean(), model, grads)


@pytest.mark.parametrize("name, more", [*((name, "") for name in EXAMPLES), ("moving_reference", "--lora-rank 2")])
def test_each_is_bit_identical_after_a_stop_and_a_resume(name, more, fresh, monkeypatch):
    flags = f"{flags_for(name, fresh, 5)} --steps 5 --save-every 2 {more}"
    fit(flags, "--out whole")
    crash_before(4, f"{flags} --out out", monkeypatch)
    fit(flags)
    assert same_weights("out", "whole") and untimed("out") == untimed("whole") and not same_weights("out", fresh.parent)


# ── The state ──


@dataclass
class Buffer:
    samples: list
    count: int = 0


def remembering(rows, init, change):
    """A row that is SFT, and whose state at the next step is `change(own, examples)`."""

    def prepare(run, params, examples, step, own):
        return train.prepare_rows(run, params, examples, step)[0], {}, change(own, examples)

    rows["own"] = replace(rows["sft"], init=init, prepare=prepare)


def test_a_state_comes_back_whatever_it_has_grown_into(rows, fresh):
    def change(own, examples):
        buffer = Buffer([e.samples[0] for e in examples], own["steps"])
        more = {3: None, "3": np.float32(0.1), 0.5: (np.arange(6, dtype=np.int16).reshape(2, 3)[:, ::-1], math.inf)}
        return more | {
            "steps": own["steps"] + 1,
            "buffer": buffer,
            "half": torch.ones(2, 3).bfloat16().T,
            "é": "\ud800",
        }

    remembering(rows, lambda run, params: {"steps": 0}, change)
    fit(flags := f"{job('own', fresh)} --steps 2 --out out")
    run, state = setup(flags)
    expected = change({"steps": 1}, draw(run, 1))
    load_(run, state)
    assert outline(state.algorithm) == outline(expected) and type(state.algorithm["3"]) is np.float32
    assert_close(tensors_of(state.algorithm), tensors_of(expected), atol=0, rtol=0)
    assert state.algorithm["buffer"].samples[0].answer == expected["buffer"].samples[0].answer


def counting_(own, examples):
    own["seen"] += len(examples)
    return own


def own_state(out):
    return load_file(sorted(Path(out).glob("checkpoints/step-*"))[-1] / "optimizer.safetensors")


def test_neither_an_evaluation_nor_a_failed_step_changes_a_state_that_is_changed_in_place(rows, fresh):
    def failing(own, examples):
        own = counting_(own, examples)
        return own if own["seen"] != 11 or len(examples) == 11 else 1 / 0

    remembering(rows, lambda run, params: {"seen": torch.zeros(())}, failing)
    with pytest.raises(ZeroDivisionError):
        fit(job("own", fresh), "--eval-data sums.jsonl --eval-every 1")
    assert own_state("out") == {"algorithm/seen": 8} and all("eval/loss" in line for line in metrics())


def test_init_may_return_the_weights_themselves(rows, fresh):
    remembering(rows, lambda run, params: params, lambda own, examples: own)
    fit(job("own", fresh))
    start = load_file(fresh / "model.safetensors")
    assert_close(own_state("out"), {f"algorithm/{name}": tensor for name, tensor in start.items()}, atol=0, rtol=0)


@pytest.mark.parametrize(
    "first, later, message",
    [
        ({1}, None, "`init`.*cannot hold a state's set"),
        ({}, {"rng": np.random.RandomState()}, "`prepare`.*RandomState"),
        ({}, {"text": np.array(["a"])}, "`prepare`.*ndarray"),
        ({}, {np.int64(1): 0}, "keys"),
        ({}, {1: torch.ones(1), "1": torch.ones(1)}, "both be saved as /1"),
    ],
)
def test_a_state_that_cannot_be_saved_is_refused_before_any_update(first, later, message, rows, fresh):
    remembering(rows, lambda run, params: first, lambda own, examples: later)
    with pytest.raises(UserError, match=message):
        fit(job("own", fresh))
    assert not any("loss" in line for line in metrics())


def test_a_prepare_that_forgets_its_state_is_told_so(rows, fresh):
    rows["own"] = replace(rows["sft"], init=lambda *_: 0, prepare=lambda *args: train.prepare_rows(*args[:4]))
    with pytest.raises(UserError, match=r"must return \(updates, metrics, own state\)"):
        fit(job("own", fresh))


def test_a_row_may_gain_a_state_between_runs_but_not_lose_it(rows, fresh, capsys):
    rows["own"] = rows["sft"]
    fit(flags := job("own", fresh), "--steps 1")
    saved = json.loads(Path("out/checkpoints/step-000001/state.json").read_text())
    assert saved["format"] == 2 and "algorithm" not in saved["state"] and not own_state("out")
    remembering(rows, lambda run, params: {"seen": torch.zeros(())}, counting_)
    fit(flags, "--steps 2")
    assert "starts anew" in capsys.readouterr().out and own_state("out") == {"algorithm/seen": 4}
    rows["own"] = rows["sft"]
    with pytest.raises(UserError, match="has no `init`"):
        fit(flags, "--steps 3")


@pytest.mark.slow
def test_states_on_two_ranks_resume_on_one_also_under_shard_and_a_difference_is_reported(fresh, rows):
    Path("fork.py").write_text(
        "import sys, numpy as np\nfrom dataclasses import replace\nfrom helpers import example\n"
        "from nanorl.train import ALGORITHMS, main, prepare_rows\nfrom nanorl.io.processes import process_group\n"
        "def prepare(run, params, examples, step, seen):\n"
        "    seen[[e.number for e in examples]] += 1\n"
        "    return *prepare_rows(run, params, examples, step), seen\n"
        "ALGORITHMS['own'] = replace(ALGORITHMS['sft'], prepare=prepare, init=lambda *_: np.zeros(11))\n"
        "example('moving_reference'), example('curriculum')\n"
        "with process_group():\n    for flags in open('runs.txt'):\n        main(flags.split())\n"
    )
    runs = {name: f"{flags_for(name, fresh)} --lr 1e-4 --lr-floor 1" for name in ("moving_reference", "curriculum")}
    lines = [f"{flags} --shard --steps 2 --out {name}" for name, flags in runs.items()]
    Path("runs.txt").write_text("\n".join([*lines, f"{job('own', fresh)} --steps 1 --out own"]))
    *before, last = launch(ranks=2, script=Path("fork.py")).split("own on ")
    assert "differs between the ranks" in last and "differs" not in "".join(before)
    for name, flags in runs.items():
        fit(flags, f"--steps 4 --out {name}")
        fit(flags, f"--steps 4 --out one-{name}")
        assert_same_run(name, f"one-{name}")


def test_the_manuals_example_counts():
    exec((ROOT / "docs/forking.md").read_text().split("```python")[1].split("```")[0], names := {})
    assert [line["most_seen"] for line in names["metrics"]] == [1, 2, 3]


# ── Choosing rows ──


def test_an_example_knows_its_row_and_another_attempt_has_other_rows_and_random_numbers(fresh):
    run, state = setup(job("grpo", fresh, 12))

    def replies(examples):
        return [[episode.ids for episode in group] for group in sample_episodes(run, state.params, examples, 0)]

    for attempt in range(3):
        examples = [e for step in range(3) for e in draw(run, step, attempt)]
        assert sorted(e.number for e in examples) == list(range(12))
        assert all(e.row["prompt"].startswith(f"{e.number}+") for e in examples)
    assert [e.number for e in draw(run, 0)] != [e.number for e in draw(run, 0, 1)]
    first, again = (draw(run, 0, attempt, numbers=[5, 5]) for attempt in (0, 1))
    assert replies(first) == replies(first) and len({str(group) for group in replies(first) + replies(again)}) == 4


@pytest.mark.parametrize("numbers", [[], [11], [-1], [0.0], [True], [0] * 5, [[0]], None])
def test_a_choice_must_be_numbers_of_examples(numbers, rows, fresh):
    rows["own"] = replace(rows["sft"], choose=lambda *_: numbers)
    with pytest.raises(UserError, match="1 to 4 integers from 0 to 10"):
        fit(job("own", fresh))


def test_an_episodes_length_is_that_of_the_models_own_tokens():
    _, folder = brief_model()
    run, state = setup(job("grpo", folder))
    episodes = sum(sample_episodes(run, state.params, draw(run, 0), 0), [])
    assert [e.length for e in episodes] == [sum(label != -100 for label in e.labels) for e in episodes]
    assert {e.cut_off for e in episodes} == {True, False} and all(e.length == 6 for e in episodes if e.cut_off)
