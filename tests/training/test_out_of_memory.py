"""A pass that runs out of memory is repeated with less, and the result is the same."""

import pytest
import torch
from helpers import assert_same_run, fit, job, launch, metrics, saved, weights
from kinds import flags_of, table_for
from torch.testing import assert_close

from nanorl import run, train


def with_little_memory(monkeypatch, fits, backward=False):
    """A forward pass fails unless `fits(compute, batch)`; or the backward pass does, with some gradient added."""
    failures = []

    def fail(_=None):
        failures.append(1)
        raise torch.OutOfMemoryError("CUDA out of memory")

    def forward(model, compute, batch, real=run.forward):
        out = real(model, compute, batch)
        if not fits(compute, batch) and not backward:
            fail()
        if not fits(compute, batch) and out["hidden"].requires_grad:
            model.params["model.layers.0.mlp.up_proj.weight"].register_hook(fail)
        return out

    monkeypatch.setattr(run, "forward", forward)
    monkeypatch.setattr(train, "forward", forward)
    return failures


@pytest.mark.parametrize("kind", ["sft", "dpo", "reward", "ppo", "distill", "idle-groups", "gspo", "episodes-grpo"])
def test_every_pass_goes_on_with_smaller_micro_batches(kind, fresh, algorithms, monkeypatch):
    flags = flags_of(kind, fresh), "--micro-tokens 2048"
    table_for(kind, algorithms)
    fit(*flags, "--out whole")
    failures = with_little_memory(monkeypatch, lambda compute, batch: len(batch.groups) == 1)
    fit(*flags)
    assert failures
    assert_same_run("out", "whole")


@pytest.mark.parametrize("algo", ["sft", "dpo"])
def test_a_half_finished_gradient_is_dropped_and_later_steps_do_not_fail_again(algo, fresh, monkeypatch, capsys):
    flags = job(algo, fresh), "--batch-size 11 --steps 4"
    fit(*flags, "--out whole")
    failures = with_little_memory(monkeypatch, lambda compute, batch: len(batch.groups) <= 6, backward=True)
    fit(*flags)
    assert len(failures) == 1 and capsys.readouterr().out.count("warning: memory ran out") == 1
    assert_same_run("out", "whole")


def test_padded_batches_are_divided_with_their_extra(fresh, monkeypatch):
    flags = job("ppo", fresh), "--max-new-tokens 40 --minibatches 1 --steps 1"
    fit(*flags, "--out whole")
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    failures = with_little_memory(monkeypatch, lambda compute, batch: len(batch.groups) == 1, backward=True)
    fit(*flags, "--compile on")
    assert failures
    assert_same_run("out", "whole")


def test_one_long_sample_is_recomputed_and_if_that_is_not_enough_the_run_is_saved(fresh, monkeypatch, capsys):
    flags = job("sft", fresh), "--batch-size 1 --steps 3"
    fit(*flags, "--out whole")
    with_little_memory(monkeypatch, lambda compute, batch: compute.recompute)
    fit(*flags)
    assert "--recompute" in capsys.readouterr().out
    assert_same_run("out", "whole")
    with_little_memory(monkeypatch, lambda compute, batch: len(metrics("never")) < 2)
    with pytest.raises(torch.OutOfMemoryError):
        fit(*flags, "--out never")
    assert saved("never") == [2]


ONE_RANK_IS_SHORT = """
import os, torch
from nanorl import run, train

def forward(model, compute, batch, real=run.forward):
    if os.environ["RANK"] == "1" and len(batch.groups) > 1:
        raise torch.OutOfMemoryError("CUDA out of memory")
    return real(model, compute, batch)

run.forward = forward
train.cli()
"""


@pytest.mark.slow
def test_one_rank_of_two_runs_out(fresh, tmp_path):
    (script := tmp_path / "fork.py").write_text(ONE_RANK_IS_SHORT)
    said = launch(flags := job("sft", fresh), "--out out", ranks=2, script=script)
    assert "memory ran out on rank 1" in said and "on rank 0" not in said
    fit(flags, "--out whole")
    assert_close(weights("out"), weights("whole"), atol=5e-5, rtol=0)
