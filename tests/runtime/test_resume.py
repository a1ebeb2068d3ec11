"""Checkpoints, signals and failures."""

import json
import math
import os
import random
import resource
import shutil
import time
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from helpers import (
    VOWELS,
    crash_before,
    fit,
    flip_a_bit,
    hf_model,
    job,
    launch,
    metrics,
    same_weights,
    start,
    sums,
    untimed,
    wait_until,
    write_rows,
)
from kinds import KINDS, flags_of, table_for
from safetensors.torch import load_file

from nanorl import train
from nanorl.config import Config
from nanorl.errors import UserError
from nanorl.runtime.folder import claim_folder
from nanorl.weights.checkpoints import checkpoints

IN_16_BITS = [(kind, "--lora-rank 2 --dtype fp16") for kind in ("sft", "reward", "ppo", "distill-on-policy")]
IN_16_BITS += [(kind, "--dtype bf16") for kind in ("dpo", "episodes-ppo", "gemma4-vision", "lfm2", "moving_reference")]


@pytest.mark.parametrize(
    "kind, more", [(kind, "") for kind in KINDS] + [pytest.param(*case, marks=pytest.mark.slow) for case in IN_16_BITS]
)
def test_every_kind_of_run_resumes_exactly_after_each_step(fresh, algorithms, kind, more, monkeypatch):
    flags = f"{flags_of(kind, fresh)} --save-every 1 {more}"
    table_for(kind, algorithms)
    fit(flags, "--out whole")
    for step in (2, 3):
        crash_before(step, flags, monkeypatch)
        with open("out/metrics.jsonl", "a") as log:
            log.write(f'{{"step": {step}, "loss": 1}}\n{{"step": 9, "lo')
    fit(flags)
    assert untimed("out") == untimed("whole") and same_weights("out", "whole")
    assert all(metrics("out", log) == metrics("whole", log) for log in ("samples.jsonl", "eval_samples.jsonl"))
    assert [path.name for path in checkpoints(Path("out"))] == ["step-000002", "step-000003"]


@pytest.mark.slow
def test_kills_at_random_moments(fresh):
    flags, rng = f"{job('ppo', fresh)} --steps 12 --save-every 1", random.Random(0)
    fit(flags, "--out whole")
    log = Path("out/metrics.jsonl")
    for lines in (1, 6, 12):
        process = start(flags, "--out out")
        wait_until(lambda lines=lines: log.exists() and log.read_text().count("\n") >= lines)
        time.sleep(rng.random() * 0.05)
        process.kill()
        process.wait()
    fit(flags)
    assert untimed("out") == untimed("whole") and same_weights("out", "whole")
    assert not [*Path("out").glob(".*.new"), *Path("out").glob("checkpoints/.*")]


def test_a_finished_run_says_so_and_changes_are_applied_aloud(fresh, capsys):
    flags = job("grpo", fresh)
    before, written = fit(flags), os.stat("out/model/model.safetensors").st_mtime_ns
    assert fit(flags) == before and "already finished" in capsys.readouterr().out
    assert os.stat("out/model/model.safetensors").st_mtime_ns == written
    last = fit(flags, "--steps 4 --lr 0.002")[-1]
    assert "--lr changes from 0.001 to 0.002" in capsys.readouterr().out
    assert last["lr"] == pytest.approx(0.002 * (0.1 + 0.45 * (1 + math.cos(0.75 * math.pi)))) and last["kl"] > 1e-4


def test_another_run_is_refused_by_name(fresh):
    flags = job("sft", fresh)
    before = fit(flags)
    write_rows("other.jsonl", sums(12))
    for change in [
        "--data other.jsonl",
        "--model out/model",
        "--algo dpo",
        "--seed 1",
        "--batch-size 3",
        "--lora-rank 2",
    ]:
        with pytest.raises(UserError, match=f"another {change.split()[0]}"):
            fit(flags, change)
    shutil.copy("sums.jsonl", "moved.jsonl")
    assert fit(flags.replace("sums", "moved"), "--steps 4 --model", shutil.copytree(fresh, Path("moved")))[:3] == before


@pytest.mark.parametrize("name", ["notes.txt", "config.yaml", "metrics.jsonl"])
def test_someone_elses_folder_is_left_alone(fresh, name):
    Path("out").mkdir()
    Path("out", name).write_text("mine")
    with pytest.raises(UserError, match="holds other files"):
        fit(job("sft", fresh))
    assert os.listdir("out") == [name] and Path("out", name).read_text() == "mine"


def test_a_live_run_and_a_model_without_checkpoints_are_left_alone(fresh):
    with claim_folder(Config(out="out")), pytest.raises(UserError, match="in use"):
        fit(job("sft", fresh))
    fit(job("sft", fresh))
    shutil.rmtree("out/checkpoints")
    with pytest.raises(UserError, match="holds other files"):
        fit(job("sft", fresh))


def test_a_damaged_checkpoint_is_passed_over_but_a_newer_format_is_not(fresh, capsys):
    flags = f"{job('sft', fresh)} --save-every 1"
    fit(flags, "--out whole")
    shutil.copytree("whole", "out", ignore=shutil.ignore_patterns("model"))
    os.truncate("out/checkpoints/step-000003/mean.safetensors", 5000)
    fit(flags)
    assert "Passing over" in capsys.readouterr().out and same_weights("out", "whole")
    path = Path("out/checkpoints/step-000003/state.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 3}))
    with pytest.raises(UserError, match="has format 3"):
        fit(flags)


@pytest.mark.slow
def test_the_disk_fills_at_the_second_save(fresh, monkeypatch):
    flags = f"{job('sft', fresh)} --save-every 1"
    fit(flags, "--out whole")
    crash_before(2, flags, monkeypatch)
    limit = dict(preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000)))
    assert "error: saving step 2" in launch(flags, "--out out", ranks=2, code=1, **limit)
    assert os.listdir("out/checkpoints") == ["step-000001"]
    fit(flags)
    assert untimed("out") == untimed("whole") and same_weights("out", "whole")


def poison(monkeypatch, when):
    calls = iter(range(1, 999))

    def loss(run, out, batch):
        return {"loss": train.next_token_loss(run, out, batch)["loss"] * (math.nan if when(next(calls)) else 1)}

    monkeypatch.setitem(train.ALGORITHMS, "sft", replace(train.ALGORITHMS["sft"], loss=loss))


@pytest.mark.parametrize("dtype", ["fp32", "fp16"])
def test_a_gradient_that_is_not_finite_never_reaches_the_weights(fresh, dtype, monkeypatch, capsys):
    poison(monkeypatch, lambda call: call >= 3)
    with pytest.raises(UserError, match="5 steps in a row"):
        fit(job("sft", fresh), "--steps 20 --save-every 1 --dtype", dtype)
    assert capsys.readouterr().out.count("is not finite") == 5 and metrics()[-1]["loss"] is None
    a, b = (load_file(path / "params.safetensors") for path in checkpoints(Path("out")))
    assert all(torch.equal(a[name], b[name]) for name in a)  # NaN equals nothing


def test_bad_steps_that_are_not_in_a_row_are_skipped(fresh, monkeypatch):
    poison(monkeypatch, lambda call: call % 2)
    assert [line["updates"] for line in fit(job("sft", fresh), "--steps 12")] == [0, 1] * 6


def test_a_resume_names_each_input_that_changed(fresh, capsys):
    judge = hf_model("judge", "llama", "SequenceClassification", num_labels=1)[1]
    Path("env.py").write_text(
        "class Env:\n    def __init__(self, row): pass\n    def step(self, reply): return [], 1, True\n"
    )
    flags = job("grpo", fresh), "--reward ./judge --env env.py:Env --eval-data", write_rows("held.jsonl", sums(2))
    for steps in (1, 2):
        fit(*flags, f"--steps {steps}")
    assert "has changed" not in capsys.readouterr().out
    Path("reward.py").write_text(VOWELS.replace("/ 4", "/ 5"))
    Path("env.py").write_text(Path("env.py").read_text().replace("1", "2"))
    flip_a_bit(judge / "model.safetensors", -4)
    write_rows("held.jsonl", sums(3))
    fit(*flags, "--steps 3")
    changed = {
        line.removesuffix(" has changed.") for line in capsys.readouterr().out.splitlines() if "has changed" in line
    }
    assert changed == {"--reward reward.py:vowels", "--reward ./judge", "--env env.py:Env", "--eval-data held.jsonl"}
    write_rows("sums.jsonl", sums(12))
    with pytest.raises(UserError, match="another --data.*--data sums.jsonl has changed"):
        fit(*flags, "--steps 3")


def test_a_resumed_call_names_a_function_that_changed(fresh, capsys):
    flags = dict(algo="grpo", model=fresh, data=sums(4), max_new_tokens=2, out="out")
    train.fit(**flags, steps=1, reward=lambda completion, row: len(completion))
    train.fit(**flags, steps=2, reward=lambda completion, row: -len(completion))
    assert "<lambda> has changed" in capsys.readouterr().out
