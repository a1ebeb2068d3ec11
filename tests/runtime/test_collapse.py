"""A collapse ends the run, and a reward that falls for another reason does not."""

import math
from pathlib import Path

import numpy as np
import pytest
from helpers import fit, launch, metrics, saved, write_rows

from nanorl.errors import UserError
from nanorl.runtime.collapse import find_collapse

GRPO = "--algo grpo --model taught --data a.jsonl --reward number --max-new-tokens 4 --batch-size 4 --steps 30"


@pytest.fixture
def taught(scratch):
    """A model that answers 7 about half of the time."""
    write_rows("a.jsonl", [{"question": f"{n}?", "answer": 7} for n in range(8)])
    write_rows("b.jsonl", [{"question": "?", "answer": n} for n in (7, 8)])
    fit("--model tiny --data b.jsonl --steps 50 --lr 3e-3 --out taught")


@pytest.mark.parametrize("flags", ["", "--beta 0", "--algo ppo --max-drift inf"])
def test_a_rate_that_destroys_the_model_stops_the_run_for_good(taught, flags):
    for _ in ("the run", "its resume"):
        with pytest.raises(UserError, match="collapsed.*--lr 0.33.*is the starting one, taught$") as stop:
            fit(GRPO, "--lr 1", flags)
        assert metrics()[0]["reward"] > 0.2 and len(metrics()) == 9 and saved() == [9]
        assert not Path("out/model").exists() and not hasattr(stop.value, "__notes__")


def test_the_last_good_model_is_from_before_the_fall(taught):
    fit(GRPO, "--lr 1e-4 --steps 10")
    with pytest.raises(UserError, match="after step 11.*is out/checkpoints/step-000010$"):
        fit(GRPO, "--lr 1 --lr-floor 1 --save-every 2")
    assert len(metrics()) == 19 and saved() == [10, 18, 19]


@pytest.mark.slow
def test_all_ranks_stop(taught):
    assert "the policy has collapsed" in launch(GRPO, "--lr 1 --out out", ranks=2, code=1) and saved() == [9]


def test_problems_that_become_too_hard_are_no_collapse(taught):
    Path("hard.py").write_text(
        "calls = iter(range(9999))\ndef f(reply, row): return next(calls) < 240 and reply == '7'"
    )
    log = fit(GRPO.replace("number", "hard.py:f"), "--lr 1e-4 --steps 22")
    assert np.mean([line["reward"] for line in log[:10]]) > 0.3 and not any(line["reward"] for line in log[10:])


def stopped_at(rates, kl, random):
    """The step at which a run with these rates of success is stopped. A step has 4 unequal prompts with 6 replies."""
    rewards = [random.binomial(6, random.beta(p + 1e-9, 1 - p, 4)).mean() / 6 for p in rates]
    log = [dict(step=n + 1, reward=rewards[n], kl=kl[n]) for n in range(len(rates))]
    return next((n for n in range(len(log)) if find_collapse(log[:n])), math.inf)


HEALTHY = {
    "starts at 0": [0.0] * 30 + [*np.linspace(0, 0.9, 70)],
    "sparse": [0.03] * 100,
    "level": [0.5] * 100,
    "a curriculum": [*np.linspace(0.5, 0.95, 25)] * 4,
}


@pytest.mark.parametrize("kind", HEALTHY)
def test_a_healthy_run_goes_on_however_far_its_policy_moves(kind):
    random = np.random.RandomState(0)
    assert {stopped_at(HEALTHY[kind], np.linspace(0, 3, 100), random) for _ in range(50)} == {math.inf}


@pytest.mark.parametrize("good_steps", [3, 8, 40])
def test_a_collapse_is_stopped_within_10_steps(good_steps):
    random, rates, kl = np.random.RandomState(0), [0.8] * good_steps + [0.02] * 30, [0.05] * good_steps + [2] * 30
    assert sum(stopped_at(rates, kl, random) <= good_steps + 10 for _ in range(100)) >= 98
