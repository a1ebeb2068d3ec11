"""The path that CUDA takes. Its graphs are checked on the CPU; the tests marked `cuda` need a GPU."""

from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch
from helpers import fit, gradient, job, nudge_, setup
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from nanorl import compute, rollout


@pytest.fixture
def graphs(monkeypatch):
    """Counts how often each function is compiled, and how often the result runs."""
    torch._dynamo.reset()
    compute.jit.cache_clear()
    built, ran, real = Counter(), Counter(), torch.compile

    def backend(name, graph, inputs):
        built[name] += 1
        compiled = torch._dynamo.lookup_backend("aot_eager")(graph, inputs)
        return lambda *args: (ran.update([name]), compiled(*args))[1]

    def compile(function, **options):
        assert options["fullgraph"]  # so a graph break is an error
        return real(function, backend=partial(backend, function.__name__), **options)

    monkeypatch.setattr(torch, "compile", compile)
    yield built, ran
    compute.jit.cache_clear()


@pytest.mark.parametrize(
    "algo, flags, blocks",
    [
        ("sft", "--recompute", 1),
        ("sft", "--shape '{num_experts: 2}'", 1),
        (
            "dpo",
            "--lora-rank 2 --lora-targets q_proj",
            3,
        ),  # the reference; the first layer, whose input is frozen; the rest
        ("reward", "", 1),
        ("grpo", "--loss cispo", 2),
        ("ppo", "", 2),
        ("distill", "", 2),
    ],
)
def test_compiled_parts_run_compiled_and_compile_once(algo, flags, blocks, graphs, monkeypatch):
    monkeypatch.setattr("nanorl.forward.LOGITS_AT_ONCE", {"cpu": 100_000})  # two chunks
    flags = f"{job(algo, 'tiny', 40)} {flags} --batch-size 13 --micro-tokens 512 --steps 5 --lr 1e-4"
    (built, ran), compiled = graphs, fit(flags, "--compile on")
    sampling = {"decode_block_": 1, "pick": 1} if algo in ("grpo", "ppo") else {}
    assert built == {"block": blocks, "value_and_grad": 1, **sampling}
    assert ran["value_and_grad"] >= 5 and ran["block"] >= 2 * ran["value_and_grad"]
    for ours, plain in zip(compiled, fit(flags, "--out plain"), strict=True):
        assert (ours["loss"], ours["grad_norm"]) == pytest.approx(
            (plain["loss"], plain["grad_norm"]), rel=2e-3, abs=1e-5
        )


def test_the_decode_step_never_waits_for_the_host(fresh, monkeypatch):
    seen = set()

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args, kwargs=None):
            seen.add(op)
            return op(*args, **kwargs or {})

    def repeat(step_, graph):
        while True:
            with Record():
                step_()
            yield

    monkeypatch.setattr(rollout, "repeat", repeat)
    run, state = setup(job("grpo", fresh), "--top-k 9 --top-p 0.9")
    run.engine(state.params, [np.arange(5)], torch.rand(1, 2, 3))
    waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    # Indexing carries the second tag for the sake of boolean masks; ours is by integers.
    assert len(seen) > 20 and {str(op) for op in seen if waits & set(op.tags) or "lift" in str(op)} <= {
        "aten.index.Tensor"
    }


@pytest.mark.cuda
@pytest.mark.parametrize("algo", ["sft", "dpo"])
def test_cuda_in_bf16_gives_about_the_fp32_gradient(algo):
    torch._dynamo.reset()
    results = []
    for flags in ("", "--dtype fp32 --compile off"):
        run, state = setup(job(algo, "tiny"), flags)
        nudge_(state.params)
        results.append(gradient(run, state)[1])
    assert_close(*results, atol=0.02, rtol=0.1)


@pytest.mark.cuda
@pytest.mark.parametrize(
    "flags", ["--algo grpo", "--algo ppo --lora-rank 8 --dtype fp16", "--shape '{num_experts: 2}'"]
)
def test_cuda_rollouts_agree_with_the_trainer(flags):
    torch._dynamo.reset()
    lines = fit(job("grpo", "tiny"), "--steps 4 --max-new-tokens 200 --group-size 8", flags)
    assert all(line["rollout_gap"] < 0.05 and line["updates"] for line in lines)
