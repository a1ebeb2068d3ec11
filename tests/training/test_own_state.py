"""Algorithms that remember and that choose their rows, and the four examples that show how."""

import json
import math
from collections import namedtuple
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    ROOT,
    assert_same_run,
    brief_model,
    example,
    fit,
    gradient,
    hf_model,
    job,
    launch,
    metrics,
    nudge_,
    setup,
    setup_with_folder,
    step_,
    sums,
    write_rows,
)
from pytest import approx
from safetensors.torch import load_file
from torch.testing import assert_close

from nanorl import train
from nanorl.errors import UserError
from nanorl.experience import sample_episodes
from nanorl.runtime import draw
from nanorl.runtime.folder import load_
from nanorl.trees import outline, rebuild, tensors_of

pytestmark = pytest.mark.usefixtures("algorithms")


def flags_for(name, model, count=11):
    example(name)
    return job(name.replace("_", "-"), model, count)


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
    logged = step_(with_rewards(run, lambda e: [1.0, 1.0, math.nan, 1.0])[0], state)
    assert (logged["draws"], logged["updates"], logged["tokens"]) == (2, 0, 0)


def test_the_curriculum_counts_each_prompts_successes_and_draws_by_learnability(fresh):
    run, state = setup(flags_for("curriculum", fresh, 3), "--batch-size 3")
    run, _ = with_rewards(run, lambda e: [[0.0, 0.5, 0.0, 0.0], [1.0, 0.0, 2.0, 0.0], [1.0] * 4][e.number])
    for _ in range(2):
        step_(run, state)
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
        kl = step_(run, state)["kl"]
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


# ── The state ──


@dataclass
class Buffer:
    samples: list
    count: int = 0


def remembering(algorithms, init, change):
    """A row that is SFT, and whose state at the next step is `change(own, examples)`."""

    def prepare(run, params, examples, step, own):
        return train.prepare_rows(run, params, examples, step)[0], {}, change(own, examples)

    algorithms["own"] = replace(algorithms["sft"], init=init, prepare=prepare)


def test_a_state_comes_back_whatever_it_has_grown_into(algorithms, fresh):
    def change(own, examples):
        buffer = Buffer([e.samples[0] for e in examples], own["steps"])
        more = {3: None, "3": np.float32(0.1), 0.5: (np.arange(6, dtype=np.int16).reshape(2, 3)[:, ::-1], math.inf)}
        return more | {
            "steps": own["steps"] + 1,
            "buffer": buffer,
            "half": torch.ones(2, 3).bfloat16().T,
            "é": "\ud800",
        }

    remembering(algorithms, lambda run, params: {"steps": 0}, change)
    fit(flags := f"{job('own', fresh)} --steps 2 --out out")
    run, state, folder = setup_with_folder(flags)
    expected = change({"steps": 1}, draw(run, 1))
    load_(run, state, folder)
    assert outline(state.algorithm) == outline(expected) and type(state.algorithm["3"]) is np.float32
    assert_close(tensors_of(state.algorithm), tensors_of(expected), atol=0, rtol=0)
    assert state.algorithm["buffer"].samples[0].answer == expected["buffer"].samples[0].answer


def counting_(own, examples):
    own["seen"] += len(examples)
    return own


def own_state(out):
    return load_file(sorted(Path(out).glob("checkpoints/step-*"))[-1] / "optimizer.safetensors")


def test_neither_an_evaluation_nor_a_failed_step_changes_a_state_that_is_changed_in_place(algorithms, fresh):
    def failing(own, examples):
        own = counting_(own, examples)
        return own if own["seen"] != 11 or len(examples) == 11 else 1 / 0

    remembering(algorithms, lambda run, params: {"seen": torch.zeros(())}, failing)
    with pytest.raises(ZeroDivisionError):
        fit(job("own", fresh), "--eval-data sums.jsonl --eval-every 1")
    assert own_state("out") == {"algorithm/seen": 8} and all("eval/loss" in line for line in metrics())


def test_init_may_return_the_weights_themselves(algorithms, fresh):
    remembering(algorithms, lambda run, params: params, lambda own, examples: own)
    fit(job("own", fresh))
    start = load_file(fresh / "model.safetensors")
    assert_close(own_state("out"), {f"algorithm/{name}": tensor for name, tensor in start.items()}, atol=0, rtol=0)


def test_prepare_may_return_the_weights_themselves_and_they_stay_those_of_before_the_update(algorithms, fresh):
    def prepare(run, params, examples, step, own):
        return *train.prepare_rows(run, params, examples, step), params

    algorithms["own"] = replace(algorithms["sft"], init=lambda *_: None, prepare=prepare)
    run, state = setup(job("own", fresh))
    step_(run, state)
    assert_close(state.algorithm, load_file(fresh / "model.safetensors"), atol=0, rtol=0)


@pytest.mark.parametrize(
    "first, later, message",
    [
        ({1}, None, "`init`.*cannot hold a state's set"),
        ({}, {"rng": np.random.RandomState()}, "`prepare`.*RandomState"),
        ({}, {"text": np.array(["a"])}, "`prepare`.*ndarray"),
        ({}, {np.int64(1): 0}, "keys"),
        ({}, {"roots": torch.ones(1, dtype=torch.complex128)}, "`prepare`.*Tensor"),
        ({}, namedtuple("Local", "a")(1), "class Local cannot be found"),
        ({}, {1: torch.ones(1), "1": torch.ones(1)}, "both be saved as /1"),
    ],
)
def test_a_state_that_cannot_be_saved_is_refused_before_any_update(first, later, message, algorithms, fresh):
    remembering(algorithms, lambda run, params: first, lambda own, examples: later)
    with pytest.raises(UserError, match=message):
        fit(job("own", fresh))
    assert not any("loss" in line for line in metrics())


def test_a_prepare_that_forgets_its_state_is_told_so(algorithms, fresh):
    algorithms["own"] = replace(
        algorithms["sft"], init=lambda *_: 0, prepare=lambda *args: train.prepare_rows(*args[:4])
    )
    with pytest.raises(UserError, match=r"must return \(updates, metrics, own state\)"):
        fit(job("own", fresh))


def test_an_algorithm_may_gain_a_state_between_runs_but_not_lose_it(algorithms, fresh, capsys):
    algorithms["own"] = algorithms["sft"]
    fit(flags := job("own", fresh), "--steps 1")
    saved = json.loads(Path("out/checkpoints/step-000001/state.json").read_text())
    assert saved["format"] == 2 and "algorithm" not in saved["state"] and not own_state("out")
    remembering(algorithms, lambda run, params: {"seen": torch.zeros(())}, counting_)
    fit(flags, "--steps 2")
    assert "starts anew" in capsys.readouterr().out and own_state("out") == {"algorithm/seen": 4}
    algorithms["own"] = algorithms["sft"]
    with pytest.raises(UserError, match="has no `init`"):
        fit(flags, "--steps 3")


@pytest.mark.slow
def test_states_on_two_ranks_resume_on_one_also_under_shard_and_a_difference_is_reported(fresh, algorithms):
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


@pytest.mark.parametrize("held_out", [0, 1, 5])
def test_the_manuals_example_counts_training_rows_alone(held_out, algorithms):
    code = (ROOT / "docs/forking.md").read_text().split("```python")[1].split("```")[0]
    exec(code.replace("steps=3", f"steps=3, eval_every=1, eval_data={sums(held_out) or None}"), names := {})
    assert [line["most_seen"] for line in names["metrics"] if line["step"]] == [1, 2, 3]


@pytest.mark.parametrize("held_out", [2, 4, 9])
def test_in_an_evaluation_an_example_has_its_own_number_and_entry_and_the_rest_of_the_state(
    held_out, algorithms, fresh
):
    seen = {}

    def init(run, params):
        return {"array": np.zeros(len(run.data)), "list": [0] * len(run.data), "steps": torch.zeros(4)}

    def prepare(run, params, examples, step, own):
        for e in examples:
            assert run.data[e.number][0][0].answer == e.samples[0].answer
            own["array"][e.number] += 1
            own["list"][e.number] += 1
            seen[e.number] = own["array"][e.number], own["list"][e.number], own["steps"].tolist()
        own["steps"] += 1
        return *train.prepare_rows(run, params, examples, step), own

    algorithms["own"] = replace(algorithms["sft"], init=init, prepare=prepare)
    fit(job("own", fresh, 4), "--steps 3 --eval-data", write_rows("held.jsonl", sums(4 + held_out)[4:]))
    assert list(map(seen.get, range(4 + held_out))) == [(3, 3, [2] * 4)] * 4 + [(1, 1, [3] * 4)] * held_out


def test_a_metric_may_be_a_number_of_numpys_or_a_tensor(algorithms, fresh):
    logged = dict(
        count=np.int64(3), share=np.float32(0.5), size=torch.tensor(2), pair=np.ones(2), bad=np.float32("nan")
    )
    algorithms["own"] = replace(algorithms["sft"], prepare=lambda *args: (train.prepare_rows(*args)[0], logged))
    last = fit(job("own", fresh))[-1]
    assert {name: last[name] for name in logged} == dict(count=3, share=0.5, size=2, pair=[1, 1], bad=None)


def test_a_choice_that_changes_the_state_is_undone_with_a_step_that_fails(algorithms, fresh):
    taken, failing = [], [2]

    def prepare(run, params, examples, step, queue):
        if step in failing:
            raise ZeroDivisionError(failing.pop())
        taken.append(examples[0].number)
        return *train.prepare_rows(run, params, examples, step), queue

    choose = lambda run, step, rng, queue: [queue.pop(0)]  # noqa: E731
    algorithms["own"] = replace(algorithms["sft"], init=lambda *_: list(range(11)), prepare=prepare, choose=choose)
    with pytest.raises(ZeroDivisionError):
        fit(flags := job("own", fresh) + " --steps 5")
    fit(flags)
    assert taken == [0, 1, 2, 3, 4]


@dataclass
class Counts:
    size: int

    def __post_init__(self):
        self.counts = np.zeros(self.size)


def test_a_dataclass_keeps_the_array_that_its_post_init_made(algorithms, fresh):
    def prepare(run, params, examples, step, own):
        own.counts += 1
        return train.prepare_rows(run, params, examples, step)[0], {"count": own.counts[0]}, own

    algorithms["own"] = replace(algorithms["sft"], init=lambda *_: Counts(2), prepare=prepare)
    fit(job("own", fresh), "--steps 2")
    assert [line["count"] for line in fit(job("own", fresh), "--steps 4")] == [1, 2, 3, 4]


def test_a_dataclass_that_0_3_saved_is_made_by_its_constructor():
    saved = {"type": "Counts", "module": __name__, "children": [["size", 2]]}
    assert rebuild(saved, None, {"Counts": Counts}).counts.tolist() == [0, 0]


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
def test_a_choice_must_be_numbers_of_examples(numbers, algorithms, fresh):
    algorithms["own"] = replace(algorithms["sft"], choose=lambda *_: numbers)
    with pytest.raises(UserError, match="1 to 4 integers from 0 to 10"):
        fit(job("own", fresh))


def test_an_episodes_length_is_that_of_the_models_own_tokens():
    _, folder = brief_model()
    run, state = setup(job("grpo", folder))
    episodes = sum(sample_episodes(run, state.params, draw(run, 0), 0), [])
    assert [e.length for e in episodes] == [sum(label != -100 for label in e.labels) for e in episodes]
    assert {e.cut_off for e in episodes} == {True, False} and all(e.length == 6 for e in episodes if e.cut_off)
