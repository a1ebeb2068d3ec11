"""The CUDA path on the null GPU: its memory, its waits and its compilations. Nothing here is about values or time."""

import os
import re
import subprocess
from pathlib import Path

import pytest
from families import GRANITE_4
from helpers import hf_model, words

HOME = os.environ.get("NULL_GPU") or str(Path.home() / ".cache/null-gpu")  # each test has a home folder of its own


def on(card, *flags, code=0):
    """What the run printed, and each step's counts."""
    command = [Path(__file__).with_name("run"), card, *words(*flags)]
    done = subprocess.run(command, env=os.environ | {"NULL_GPU": HOME}, capture_output=True, text=True)
    assert done.returncode == code and "compiling failed" not in done.stdout, done.stdout + done.stderr
    counts = [re.findall(r"(\d+) (\w+),", line) for line in re.findall(r"null GPU, step .*", done.stdout)]
    return done.stdout + done.stderr, [{name: int(n) for n, name in step} for step in counts]


def assert_steady(said, steps):
    """Only the first step compiles, and the estimate is a little above the peak, which is returned."""
    peak, estimate = map(float, re.search(r"peak (\S+) GiB, estimate (\S+) GiB", said).groups())
    assert [step["compilations"] for step in steps[1:]] == [0, 0] and not any(step["unaligned"] for step in steps)
    assert peak <= estimate <= 1.2 * peak
    return peak


def assert_few_waits(step):
    """Reading 16 tokens takes one wait, and so does a capture. A step has a few more."""
    assert step["replays"] > 40 and step["waits"] <= step["replays"] / 16 + step["captures"] + 10


def test_grpo_fits_a_4090_and_decodes_in_graphs():
    flags = "--algo grpo --batch-size 8 --group-size 8 --max-new-tokens 256"
    said, steps = on("4090", flags, "--micro-tokens 8192 --no-recompute")
    assert assert_steady(said, steps) <= 21 and "memory ran out" not in said
    assert_few_waits(steps[-1])


def test_distillation_fits_a_t4_with_no_flag():
    said, steps = on("t4", "--algo distill --batch-size 16")
    assert_steady(said, steps)
    assert "memory ran out" not in said and steps[-1]["waits"] <= 3


def test_a_run_goes_on_when_another_program_takes_its_memory():
    said, steps = on("t4", "--batch-size 16 --compile off --hide 3")
    assert "memory ran out" in said and len(steps) == 3


def test_a_model_of_transformers_is_compiled_and_decodes_in_graphs():
    _, folder = hf_model("model", "granitemoehybrid", hidden_size=64, **GRANITE_4)
    _, steps = on("h100", "--algo grpo --max-new-tokens 64 --beta 0 --model", folder)
    assert [step["compilations"] for step in steps[1:]] == [0, 0] and steps[-1]["replays"] == 64
    assert_few_waits(steps[-1])


def test_a_job_that_cannot_fit_is_refused():
    said, steps = on("4090", "--model 7.6B", code=1)
    assert "It would fit with --lora-rank 16" in said and not steps


def test_a_rank_of_eight_holds_its_share_and_sends_each_weight_twice_and_each_gradient_once():
    """Without --shard, this model's state alone takes 25.9 GiB. The embedding, which is tied, is gathered only once."""
    said, steps = on("t4", "--model 1.5B --ranks 8 --shard --batch-size 8 --dtype bf16 --compile off")
    count, embedding = int(re.search(r"Training (\S+) parameters", said)[1].replace(",", "")), 151936 * 1536
    sent = 7 / 8 * (2 * count + 2 * (count - embedding) + 4 * count) / 1e6
    assert [int(n) for n in re.findall(r"(\d+) MB sent", said)] == pytest.approx([sent] * 3, rel=1e-3)
    peak, estimate = map(float, re.search(r"peak (\S+) GiB, estimate (\S+) GiB", said).groups())
    assert 16 * count / 8 / 2**30 < peak <= estimate < 8
