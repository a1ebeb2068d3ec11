"""When the compiler fails. The CPU stands in for a GPU, on which `--compile auto` compiles."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from helpers import ROOT, assert_same_run, brief_model, fit, gradient, job, launch, metrics, saved, setup, weights
from playing import episodic
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

from nanorl import rollout, train
from nanorl.compute import Compiler
from nanorl.errors import UserError
from nanorl.runtime import setup as runtime_setup

BROKEN = RuntimeError("No valid triton configs. OutOfMemoryError: out of resource: shared memory\nSet TORCH_LOGS")


@pytest.fixture(autouse=True)
def auto_compiles(monkeypatch):
    def choose_compute(cfg, *args, real=runtime_setup.choose_compute, **named):
        if cfg.compile != "auto":
            return real(cfg, *args, **named)
        return replace(real(replace(cfg, compile="on"), *args, **named), compiler=Compiler(on=True))

    monkeypatch.setattr(runtime_setup, "choose_compute", choose_compute)


def compiler_that_fails(monkeypatch, name, call, error=BROKEN, backward=False):
    """Its functions are the plain ones, until that call of the one named. Returns the counts of their calls."""
    calls = Counter()

    def fail(*_):
        raise error

    def compile(function, **_):
        def compiled(*args):
            calls["too late"] += calls["failed"]
            result, calls[function.__name__] = function(*args), calls[function.__name__] + 1
            if function.__name__ == name and calls[name] >= call:
                if backward and torch.is_grad_enabled():
                    tree_leaves(result)[0].register_hook(fail)
                elif not backward:
                    calls["failed"] = 1
                    fail()
            return result

        return compiled

    monkeypatch.setattr(torch, "compile", compile)
    return calls


def assert_as_uncompiled(flags, capsys):
    fit(flags)
    (line,) = [line for line in capsys.readouterr().out.splitlines() if "compiling" in line]
    assert line.startswith("warning: compiling failed (") and line.endswith("so the run goes on uncompiled.")
    fit(flags, "--compile off --out plain")
    assert_same_run("out", "plain")
    return line


@pytest.mark.parametrize(
    "algo, more, name, call",
    [
        ("sft", "", "qkv", 1),
        ("sft", "--recompute --micro-tokens 40", "value_and_grad", 6),  # a later step, with part of a gradient summed
        ("sft", "--eval-data sums.jsonl", "value_and_grad", 1),  # in the first evaluation
        ("dpo", "", "data_logprobs", 2),
        ("distill", "", "after_attention", 2),  # in the teacher
        ("ppo", "", "value_and_grad", 7),  # between a step's updates
        ("grpo", "", "pick", 9),
    ],
)
def test_the_run_goes_on_from_the_same_step(fresh, algo, more, name, call, monkeypatch, capsys):
    calls = compiler_that_fails(monkeypatch, name, call)
    assert "shared memory" in assert_as_uncompiled(f"{job(algo, fresh)} {more}", capsys)
    assert calls[name] == call and not calls["too late"]


@pytest.mark.parametrize("more", ["", "--recompute"])
def test_the_run_goes_on_after_a_backward_pass_that_fails_halfway(fresh, more, monkeypatch, capsys):
    compiler_that_fails(monkeypatch, "qkv", 3, backward=True)
    assert_as_uncompiled(f"{job('sft', fresh)} {more}", capsys)


@pytest.mark.parametrize("captures", [0, 1])
def test_the_run_goes_on_when_a_capture_fails_and_plays_no_turn_twice(captures, monkeypatch, capsys):
    left = list(range(captures))
    compiler_that_fails(monkeypatch, None, 0)
    monkeypatch.setattr(rollout, "_can_capture", lambda model, compute: compute.compiler.on)
    monkeypatch.setattr(rollout, "capture_graph", lambda step_, cache: (left.pop(), step_)[1])
    assert_as_uncompiled(episodic("grpo", brief_model()[1], "Uneven"), capsys)


def test_compile_on_stops_and_the_run_resumes_without_it(fresh, monkeypatch):
    flags, _ = job("sft", fresh), compiler_that_fails(monkeypatch, "value_and_grad", 3)
    with pytest.raises(UserError, match="^compiling failed .*shared memory.*; --compile off trains without it"):
        fit(flags, "--compile on")
    assert saved() == [2]
    fit(flags, "--compile off")
    fit(flags, "--compile off --out plain")
    assert_same_run("out", "plain")


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("CUDA out of memory"), MemoryError()])
def test_out_of_memory_stays_what_it_is(fresh, error, monkeypatch, capsys):
    compiler_that_fails(monkeypatch, "qkv", 1, error)
    with pytest.raises(type(error)):
        fit(job("sft", fresh))
    assert "compiling" not in capsys.readouterr().out


def test_the_failure_is_reported_though_the_uncompiled_pass_runs_out_of_memory(fresh, monkeypatch, capsys):
    def outputs(run, params, batch, real=train.outputs):
        if run.cfg.compile == "auto" and not run.compute.compiler.on and len(batch.groups) > 2:
            raise MemoryError
        return real(run, params, batch)

    compiler_that_fails(monkeypatch, "qkv", 1)
    monkeypatch.setattr(train, "outputs", outputs)
    assert "shared memory" in assert_as_uncompiled(job("sft", fresh), capsys)


@pytest.mark.parametrize("flag", ["auto", "on"])
def test_a_bug_in_a_loss_is_not_blamed_on_the_compiler(fresh, flag, algorithms, monkeypatch, capsys):
    compiler_that_fails(monkeypatch, None, 0)
    algorithms["sft"] = replace(algorithms["sft"], loss=lambda run, out, batch: out["absent"])
    with pytest.raises(KeyError, match="absent"):
        fit(job("sft", fresh), "--compile", flag)
    assert "compiling" not in capsys.readouterr().out


def test_one_runs_failure_leaves_the_next_run_compiled(fresh, monkeypatch):
    compiler_that_fails(monkeypatch, "qkv", 1)
    (first, state), (second, _) = setup(job("sft", fresh)), setup(job("sft", fresh))
    gradient(first, state)
    calls = compiler_that_fails(monkeypatch, None, 0)
    gradient(second, state)
    assert not first.compute.compiler.on and second.compute.compiler.on and calls["qkv"]


@pytest.mark.slow
def test_a_loss_that_torch_cannot_compile_as_one_graph(fresh, algorithms, monkeypatch, capsys):
    def branching(run, out, batch):
        terms = train.next_token_loss(run, out, batch)
        return terms if terms["loss"].sum() > 0 else {}

    torch._dynamo.reset()
    algorithms["sft"] = replace(algorithms["sft"], loss=branching)
    monkeypatch.setattr(
        torch, "compile", lambda f, options, real=torch.compile, **rest: real(f, backend="eager", **rest)
    )
    assert "branching" in assert_as_uncompiled(job("sft", fresh), capsys)


@pytest.mark.slow
def test_a_machine_with_no_c_compiler(fresh, monkeypatch, capsys):
    torch._dynamo.reset()
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(Path("inductor").resolve()))
    with torch._inductor.config.patch({"cpp.cxx": (None, "no-such-compiler")}):
        assert "C++ compiler" in assert_as_uncompiled(job("dpo", fresh), capsys)


ONE_RANK_FAILS = f"""
import os, sys, torch
from dataclasses import replace
sys.path.insert(0, {str(ROOT)!r})
from nanorl import train
from nanorl.runtime import setup

def compile(function, calls=[], **_):
    def compiled(*args):
        calls.append(function.__name__)
        assert os.environ["RANK"] == "0" or calls.count("value_and_grad") < 2, "an old card"
        return function(*args)
    return compiled

torch.compile, real = compile, setup.choose_compute
setup.choose_compute = lambda cfg, *args, **named: replace(
    real(cfg, *args, **named), compiler=setup.Compiler(on=True, required=cfg.compile == 'on')
)
train.cli()
"""


@pytest.mark.slow
def test_one_rank_of_two_fails(fresh):
    flags, script = job("sft", fresh), Path("fork.py")
    script.write_text(ONE_RANK_FAILS)
    assert launch(flags, "--out out", ranks=2, script=script).count("compiling failed on rank 1") == 1
    fit(flags, "--compile off --out plain")
    assert_close(weights("out"), weights("plain"), atol=5e-5, rtol=0)
    said = launch(flags, "--out on --compile on", ranks=2, script=script, code=1)
    assert said.count("error: compiling failed (") == 1 and 'fork.py", line' not in said
    assert saved("on") == [1] and len(metrics("on")) == 1
