"""Real processes under torchrun, talking through gloo."""

import shutil

import pytest
from helpers import assert_same_log, assert_same_run, fit, job, launch, launch_all, metrics, weights
from kinds import BUILT_IN, KINDS, flags_of, table_for
from safetensors.torch import load_file
from torch.testing import assert_close


@pytest.mark.parametrize("kinds", [BUILT_IN, pytest.param(sorted(KINDS.keys() - BUILT_IN), marks=pytest.mark.slow)])
def test_two_ranks_equal_one_in_every_kind_of_run(kinds, fresh, algorithms):
    runs = {kind: flags_of(kind, fresh) for kind in kinds}
    said = launch_all(f"{kind} {flags} --out two/{kind}" for kind, flags in runs.items())
    assert said.count("step 1/3") == len(runs)  # from rank 0 alone
    assert "ignores" not in said.replace("ignores --max-new", "")
    for kind, flags in runs.items():
        table_for(kind, algorithms)
        fit(flags, f"--out one/{kind}")
        assert_same_run(f"two/{kind}", f"one/{kind}")
        assert metrics(f"two/{kind}", "eval_samples.jsonl") == metrics(f"one/{kind}", "eval_samples.jsonl")
        assert_close(*(load_file(f"two/{kind}/rank-{rank}.safetensors") for rank in (0, 1)), atol=0, rtol=0)


@pytest.mark.slow
def test_a_run_saved_on_two_ranks_continues_with_the_same_batches_on_one_or_three(fresh):
    flags = f"{job('sft', fresh)} --steps 8 --save-every 4"  # resumes in mid-epoch, and goes on into the next
    launch(flags, "--out whole", ranks=2)
    for out in ("one", "three"):  # what a kill in the last step leaves
        shutil.copytree("whole", out, ignore=shutil.ignore_patterns("model", "step-000008"))
    fit(flags, "--out one")
    assert "Resuming three after step 4" in launch(flags, "--out three", ranks=3)
    for out in ("one", "three"):
        assert_same_log(out, "whole")
        assert_close(weights(out), weights("whole"), atol=5e-5, rtol=0)
