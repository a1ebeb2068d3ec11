"""Under --shard every layer is a collective. Whatever one rank meets, the run is right or ends with the cause."""

from pathlib import Path

import pytest
from fake_server import serve
from helpers import assert_same_run, fit, hf_model, job, launch, launch_all, metrics, weights
from safetensors.torch import load_file
from torch.testing import assert_close

pytestmark = pytest.mark.slow

FAULTS = """
import os, shlex, torch
from dataclasses import replace
from unittest.mock import patch
from nanorl import forward, sharding, train
from nanorl.compute import Compiler
from nanorl.io.processes import process_group
from nanorl.packing import with_extra
from nanorl.run import policy
from nanorl.runtime import setup

LAST = os.environ["RANK"] == "1"

def failing(function, *calls, error=torch.OutOfMemoryError("CUDA out of memory"), when=lambda: True):
    count = iter(range(10**9))
    def call(*args):
        if LAST and when() and next(count) in calls:
            print("a fault", flush=True)
            raise error
        return function(*args)
    return call

def in_backward(*args, real=forward.qkv, hook=failing(lambda grad: grad, 1)):
    q, k, v = real(*args)
    if q.requires_grad:
        q.register_hook(hook)
    return q, k, v

def compiler(when):
    def compile(function, **_):
        broken = failing(function, 1, error=RuntimeError("no compiler"), when=when)
        return broken if function.__name__ == "qkv" else function
    return patch.object(torch, "compile", compile)

def prepare_with(more):
    def prepare(run, params, examples, step):
        updates, _ = train.prepare_dpo(run, params, examples, step)
        models = run.reference, policy(run, params)
        return more(updates, lambda b, own=0: {"x": train.infer(run, train.data_logprobs, models[own], b)}), {}
    return patch.dict(train.ALGORITHMS, dpo=replace(train.ALGORITHMS["dpo"], prepare=prepare))

no_grad = lambda: not torch.is_grad_enabled()
faults = {
    "memory-in-prepare": patch.object(forward, "qkv", failing(forward.qkv, 1, when=no_grad)),
    "memory-in-forward": patch.object(forward, "qkv", failing(forward.qkv, 1, when=torch.is_grad_enabled)),
    "memory-in-loss": patch.object(train, "value_and_grad", failing(train.value_and_grad, 0)),
    "memory-in-backward": patch.object(forward, "qkv", in_backward),
    "compiler-in-prepare": compiler(no_grad),
    "compiler-in-gradient": compiler(torch.is_grad_enabled),
    "outside": prepare_with(lambda updates, read: [read(batch) for batch in updates[0]] and updates),
    "unequal": prepare_with(lambda updates, read: with_extra(updates, lambda b: read(b) if LAST else {})),
    "other-model": prepare_with(lambda updates, read: with_extra(updates, lambda b: read(b, own=LAST))),
    "memory-in-gather": patch.object(sharding, "gather_and_cast", failing(sharding.gather_and_cast, 5)),
}
setup.Compiler = lambda on, required: Compiler(on)  # as --compile auto on a GPU
with process_group():
    for line in open("runs.txt"):
        name, *flags = shlex.split(line)
        with faults[name]:
            train.main([*flags, "--shard", "--out", name])
"""


def with_faults(runs, **options):
    Path("fork.py").write_text(FAULTS)
    Path("runs.txt").write_text("".join(f"{name} {flags}\n" for name, flags in runs.items()))
    return launch(ranks=2, script=Path("fork.py"), timeout=120, **options)


def test_when_one_ranks_memory_or_compiler_fails_in_mid_pass_all_start_over(fresh):
    fit(flags := f"{job('dpo', fresh)} --batch-size 6 --steps 2", "--out whole")
    runs = {f"memory-in-{place}": flags for place in ("prepare", "forward", "loss", "backward")}
    runs |= {f"compiler-in-{place}": f"{flags} --compile on" for place in ("prepare", "gradient")}
    said = with_faults(runs)
    assert said.count("a fault") == len(runs) and said.count("no compiler") == 2
    for name in runs:
        assert_same_run(name, "whole")


@pytest.mark.parametrize(
    "fault, cause",
    [
        ("outside", "a model was run where the ranks are not kept in step. Under --shard, run models only inside"),
        ("unequal", "a rank is at the end of a pass, and another at the reference"),
        ("other-model", "a rank is at the policy, and another at the reference"),
        ("memory-in-gather", "out of memory for layer 0: use more ranks"),
    ],
)
def test_what_cannot_be_kept_in_step_ends_the_run_with_its_cause(fault, cause, fresh):
    assert cause in with_faults({fault: job("dpo", fresh)}, code=1)


def test_ranks_that_use_other_experts_or_none_send_the_same_gradients():
    """With 16 experts and one for each token, a short batch leaves most of them idle."""
    model = hf_model("model", "qwen3_moe", num_experts=16, num_experts_per_tok=1)[1]
    flags = f"{job('pretrain', model, 5)} --max-len 4 --balance 0 --steps 2"
    runs = {impl: f"{flags} --model-impl {impl}" for impl in ("nanorl", "transformers")}
    launch_all(f"{flags} --shard --out split/{impl}" for impl, flags in runs.items())
    for impl, flags in runs.items():
        fit(flags, f"--out one/{impl}")
        assert_close(weights(f"split/{impl}"), weights(f"one/{impl}"), atol=5e-5, rtol=0)


def test_a_server_gets_the_merged_policy_and_no_rank_gathers_it():
    model = hf_model("model", "llama", eos_token_id=0)[1]
    Path("fork.py").write_text("from nanorl import run, train\nrun.whole = None\ntrain.cli()\n")
    with serve("sglang", model) as server:
        flags = f"{job('grpo', model, 9)} --lora-rank 2 --shard {server.flags} --out out"
        launch(flags, "--lr 0.03 --lr-floor 1", ranks=2, script=Path("fork.py"))
        launch(flags, "--lr 0 --steps 4", ranks=2, script=Path("fork.py"))
    *_, last = metrics()
    assert last["server_gap"] < 1e-4 < 1e-2 < last["server_gap_to_reference"]
    assert_close(load_file(server.loaded[-1] / "model.safetensors"), weights("out"), atol=0, rtol=0)


HELD = """
import shlex, torch
from nanorl import train
from nanorl.io.processes import process_group
from nanorl.runtime import setup

def read_weights(*args, real=setup.read_weights):
    weights = real(*args)
    matrices = [tensor for name, tensor in weights.items() if "_proj" in name]
    print("held:", sum(type(tensor) is torch.Tensor for tensor in matrices), flush=True)
    return weights

setup.read_weights = read_weights
with process_group():
    for line in open("runs.txt"):
        train.main(shlex.split(line))
"""


def test_weights_that_are_computed_are_not_held_and_are_the_same(fresh):
    flags = job("sft", fresh) + " --steps 1"
    launch_all([f"{flags} --shard --out full", f"{flags} --lora-rank 2 --out lora"])
    models = ["tiny", "full/checkpoints/step-000001", "lora/checkpoints/step-000001", "lora/adapter"]
    runs = [f"{job('dpo', model)} --steps 1" for model in models]
    Path("fork.py").write_text(HELD)
    Path("runs.txt").write_text("".join(f"{flags} --shard --out split/{n}\n" for n, flags in enumerate(runs)))
    assert launch(ranks=2, script=Path("fork.py")).count("held: 0") == 2 * len(runs)
    for n, flags in enumerate(runs):
        fit(flags, f"--out one/{n}")
        assert_same_run(f"split/{n}", f"one/{n}")
