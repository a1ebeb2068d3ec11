"""--shard changes where the state lies, and nothing else."""

import os
import shutil
from pathlib import Path

import pytest
import torch
from helpers import (
    assert_same_log,
    fit,
    hf_model,
    job,
    launch,
    launch_all,
    metrics,
    reward_that,
    same_weights,
    saved,
    untimed,
    weights,
)
from safetensors.torch import load_file
from torch.testing import assert_close

from nanorl import train
from nanorl.weights.hf import open_model, read_weights


def with_and_without(runs, ranks):
    launch_all(
        [f"{flags} --{mode} --out {mode}/{n}" for n, flags in runs.items() for mode in ("shard", "no-shard")], ranks
    )


def assert_identical(name):
    a, b = f"shard/{name}", f"no-shard/{name}"
    assert untimed(a) == untimed(b) and metrics(a, "samples.jsonl") == metrics(b, "samples.jsonl"), name
    assert same_weights(a, b), name


@pytest.mark.slow
def test_every_algorithm_gives_the_same_run_bit_for_bit(fresh):
    runs = {algo: f"{job(algo, fresh, 9)} --eval-data sums.jsonl --dtype bf16" for algo in train.ALGORITHMS}
    runs["sft"] += " --keep-best loss --eval-every 1"
    with_and_without(runs, 2)
    for name in runs:
        assert_identical(name)
    for out in ("shard/grpo", "no-shard/grpo"):  # every rank rounds its weights alike
        for rank in (0, 1):
            assert_close(load_file(f"{out}/rank-{rank}.safetensors"), weights(out), atol=0, rtol=0)
    assert_close(*(load_file(f"{mode}/sft/best/model.safetensors") for mode in ("shard", "no-shard")), atol=0, rtol=0)

    whole, folder = (
        load_file("no-shard/ppo/checkpoints/step-000003/mean.safetensors"),
        "shard/ppo/checkpoints/step-000003",
    )
    halves = [load_file(f"{folder}/mean-{rank}-of-2.safetensors") for rank in (0, 1)]
    for name, tensor in whole.items():
        assert len(halves[0][name]) == (len(tensor) + 1) // 2
        assert torch.equal(torch.cat([half[name] for half in halves]), tensor)
    assert_close(read_weights(open_model(folder)), read_weights(open_model(f"no-{folder}")), atol=0, rtol=0)


@pytest.mark.slow
def test_three_ranks_with_adapters_experts_other_types_and_other_optimisers(fresh):
    """Few sizes divide by 3, and a score or an adapter of rank 2 leaves a rank with no rows."""
    base, experts = hf_model("base", "llama", eos_token_id=0)[1], hf_model("experts", "qwen3_moe")[1]
    runs = {"fp32": job("ppo", fresh), "fp16": job("dpo", fresh) + " --dtype fp16", "experts": job("sft", experts)}
    runs |= {"lora": job("ppo", fresh) + " --lora-rank 2 --dtype bf16", "rows": job("sft", base) + " --lora-rank 2"}
    others = {name: job(name, fresh) for name in ("muon", "factored")}
    with_and_without({name: f"{flags} --steps 2" for name, flags in (runs | others).items()}, 3)
    adapters = (load_file(f"{mode}/rows/adapter/adapter_model.safetensors") for mode in ("shard", "no-shard"))
    assert_close(*adapters, atol=1e-6, rtol=0)
    assert_identical("lora")
    # On the CPU, AdamW rounds a tensor's last few numbers differently. The others take their sums in another order.
    for name in runs | others:
        assert_same_log(f"shard/{name}", f"no-shard/{name}")
        assert_close(weights(f"shard/{name}"), weights(f"no-shard/{name}"), atol=5e-5, rtol=0)


@pytest.mark.slow
def test_a_checkpoint_resumes_with_or_without_shard_on_any_number_of_ranks(fresh):
    flags = {algo: f"{job(algo, fresh)} --steps 4 --save-every 2 --lr 1e-4" for algo in ("ppo", "muon", "factored")}
    flags["ppo"] += " --passes 1 --minibatches 1"
    with_and_without(flags, 2)

    def resumed(mode, to):
        for algo in flags:
            shutil.copytree(f"{mode}/{algo}", f"{to}/{algo}", ignore=shutil.ignore_patterns("model", "step-000004"))
        return [f"{flags[algo]} --out {to}/{algo}" for algo in flags]

    launch_all([f"{run} --shard" for run in resumed("shard", "same")] + resumed("shard", "two"), 2)
    said = launch_all([f"{run} --shard" for run in resumed("shard", "three") + resumed("no-shard", "split")], 3)
    assert said.count("after step 2") == 6
    fit(resumed("shard", "one")[0], "--shard")
    for algo in flags:
        assert untimed(f"same/{algo}") == untimed(f"shard/{algo}") and same_weights(f"same/{algo}", f"shard/{algo}")
    for out in ["one/ppo", *(f"{to}/{algo}" for to in ("two", "three", "split") for algo in flags)]:
        assert_same_log(out, f"shard/{Path(out).name}")
        assert_close(weights(out), weights(f"shard/{Path(out).name}"), atol=5e-5, rtol=0)


@pytest.mark.slow
def test_when_one_rank_runs_out_of_memory_before_an_update_each_saves_its_part(fresh):
    flags = job("ppo", fresh) + " --steps 4 --max-drift inf --shard"
    reward_that("pass")
    with open("reward.py", "a") as file:
        file.write(
            "import sys, torch\nmain, calls = sys.modules['__main__'], iter(range(99))\nreal = main.total_weight\n"
            "def fails(*args):\n"
            "    if next(calls) == 8 and os.environ['RANK'] == '1': torch.empty(2**58)\n"
            "    return real(*args)\nmain.total_weight = fails\n"
        )
    said = launch(flags, "--out out", ranks=2, code=1)
    assert (
        "error: out of memory" in said and "Saved step 2" in said and os.listdir("out/checkpoints") == ["step-000002"]
    )
    job("ppo", fresh)
    launch_all([f"{flags} --out {out}" for out in ("out", "whole")])
    assert untimed("out") == untimed("whole") and same_weights("out", "whole")


@pytest.mark.slow
def test_a_part_that_a_killed_rank_never_wrote_makes_no_checkpoint(fresh):
    flags = job("grpo", fresh) + " --steps 4 --save-every 2 --shard"
    reward_that("if steps == 3 and os.environ['RANK'] == '1': time.sleep(1); os.kill(os.getpid(), signal.SIGKILL)")
    assert "Saved step" not in launch(flags, "--out out", ranks=2, code=1) and saved() == [2]
    job("grpo", fresh)
    launch_all([f"{flags} --out {out}" for out in ("out", "whole")])
    assert same_weights("out", "whole") and sorted(os.listdir("out/checkpoints")) == ["step-000002", "step-000004"]
