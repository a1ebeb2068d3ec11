"""--shard changes where the state lies, and nothing else."""

import os
import shutil
from pathlib import Path

import pytest
import torch
from helpers import (
    assert_same_log,
    assert_same_run,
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
from kinds import KINDS, flags_of, table_for
from safetensors.torch import load_file
from torch.testing import assert_close

from nanorl.weights.hf import open_model, read_weights


def with_and_without(runs, ranks):
    launch_all(
        [f"{flags} --{mode} --out {mode}/{n}" for n, flags in runs.items() for mode in ("shard", "no-shard")], ranks
    )


def assert_alike(name, atol=5e-5):
    assert_same_log(f"shard/{name}", f"no-shard/{name}")
    assert metrics(f"shard/{name}", "samples.jsonl") == metrics(f"no-shard/{name}", "samples.jsonl"), name
    assert_close(weights(f"shard/{name}"), weights(f"no-shard/{name}"), atol=atol, rtol=0)


EVERY_KIND = os.environ.get("NANORL_EVERY_KIND")  # runs them all on each number of ranks, for about 15 minutes
SOME_KINDS = {
    2: "sft reward distill-on-policy dapo replay self_distillation lora-state idle-groups episodes-ppo lfm2".split(),
    3: ["distill", "kto", "moving_reference"],
    4: ["dpo", "grpo"],
}


@pytest.mark.slow
@pytest.mark.parametrize("ranks", SOME_KINDS)
def test_each_kind_of_run_equals_one_ranks_and_resumes_exactly(ranks, fresh, algorithms):
    """With these small micro-batches the ranks have unequal numbers of them, and at the last step only one has any."""
    runs = {kind: f"{flags_of(kind, fresh)} --save-every 2" for kind in (KINDS if EVERY_KIND else SOME_KINDS[ranks])}
    sharded = [f"{kind} {flags} --shard --micro-tokens 60 --out {{}}/{kind}" for kind, flags in runs.items()]
    assert launch_all([run.format("split") for run in sharded], ranks).count(", sharded") == len(runs)
    shutil.copytree("split", "resumed", ignore=shutil.ignore_patterns("model", "step-000003"))
    said = launch_all([run.format("resumed") for run in sharded], ranks)
    assert said.count("Resuming") == len(runs) and "differs" not in said
    for kind, flags in runs.items():
        table_for(kind, algorithms)
        fit(flags, f"--out one/{kind}")
        assert_same_run(f"split/{kind}", f"one/{kind}")
        assert untimed(f"resumed/{kind}") == untimed(f"split/{kind}"), kind
        assert same_weights(f"resumed/{kind}", f"split/{kind}"), kind


@pytest.mark.slow
def test_in_16_bits_the_weights_are_rounded_as_without_shard_and_each_rank_saves_its_rows(fresh):
    """With two ranks and a micro-batch each, even the sums are in the same order. The norm's is not, so none clips."""
    flags = "--eval-data sums.jsonl --dtype bf16 --grad-clip 1e9"
    runs = {algo: f"{job(algo, fresh, 9)} {flags}" for algo in ("sft", "grpo", "ppo", "distill")}
    runs["sft"] += " --keep-best loss --eval-every 1"
    with_and_without(runs, 2)
    for name in runs:
        assert_alike(name, atol=0)
    for rank in (0, 1):  # the export is what the model has computed with
        assert_close(load_file(f"shard/grpo/rank-{rank}.safetensors"), weights("shard/grpo"), atol=0, rtol=0)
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
    for name in runs | others:
        assert_alike(name)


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


@pytest.mark.slow
def test_compiled_blocks_take_gathered_weights(fresh):
    fit(flags := f"{job('sft', fresh, 9)} --steps 3", "--out one")
    assert "compiled, sharded" in launch(flags, "--shard --compile on --out split", ranks=2)
    assert_same_run("split", "one")
