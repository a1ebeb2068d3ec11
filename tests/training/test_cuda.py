"""Real sizes on a GPU. A real vocabulary and depth take paths that the tiny model never does."""

import warnings

import pytest
import torch
from helpers import brief_model, fit, gradient, job, launch_all, metrics, nudge_, prepare, setup, sums, write_rows
from playing import episodic

from nanorl import rollout, train
from nanorl.sampling import sample_logits

pytestmark = pytest.mark.cuda
STRICT = "--compile on"  # so that a failure is not hidden by the fall-back
DEEP = "--shape '{vocab_size: 151936, num_hidden_layers: 24, hidden_size: 256}' --lr 1e-5"


@pytest.mark.parametrize("algo, tokens", [("sft", 8192), ("dpo", 32768)])  # the larger cuts the head into chunks
def test_bf16_gives_about_the_fp32_gradient(algo, tokens):
    flags = job(algo, "tiny"), DEEP, f"--batch-size 40 --grad-clip inf --micro-tokens {tokens}"
    write_rows("sums.jsonl", [{key: text * (1 + i % 9) for key, text in row.items()} for i, row in enumerate(sums(40))])
    results = []
    for more in (STRICT, "--dtype fp32 --compile off --micro-tokens 2048"):
        run, state = setup(*flags, more)
        nudge_(state.params, 0.002)
        results.append(torch.cat([grad.flatten() for grad in gradient(run, state)[1].values()]))
    assert (results[0] - results[1]).norm() < 0.1 * results[1].norm()


@pytest.mark.parametrize("top_k, top_p", [(0, 1.0), (50, 0.9)])
def test_compiled_sampling_from_a_real_vocabulary(top_k, top_p):
    logits, uniform = 4 * torch.randn(256, 151936, device="cuda"), torch.rand(256, 1, device="cuda")
    ours, plain = (f(logits, uniform, 0.8, top_k, top_p) for f in (torch.compile(sample_logits), sample_logits))
    assert (ours == plain).float().mean() > 0.95


@pytest.mark.parametrize(
    "flags", [DEEP, "--algo ppo --lora-rank 8 --dtype fp16", "--shape '{num_experts: 16}' --recompute"]
)
def test_rollouts_agree_with_the_trainer_and_each_shape_is_recorded_once(flags, monkeypatch):
    shapes, real = [], rollout.capture_graph
    monkeypatch.setattr(
        rollout, "capture_graph", lambda step_, slots: shapes.append(step_.args[-2:]) or real(step_, slots)
    )
    lines = fit(job("grpo", "tiny"), "--steps 4 --max-new-tokens 300 --group-size 8 --seed 1", STRICT, flags)
    assert all(line["rollout_gap"] < 0.05 and line["updates"] for line in lines)
    assert len(shapes) == len(set(shapes)) and bool(shapes) == ("experts" not in flags)


def test_episodes_agree_with_the_trainer_and_need_few_recordings(monkeypatch):
    shapes, real = [], rollout.capture_graph
    monkeypatch.setattr(
        rollout, "capture_graph", lambda step_, slots: shapes.append(step_.args[-2:]) or real(step_, slots)
    )
    lines = fit(episodic("ppo", brief_model()[1], "Uneven", 12), "--steps 4 --group-size 8 --max-len 200", STRICT)
    assert all(line["rollout_gap"] < 0.05 and line["turns"] > 1 for line in lines)
    assert len(shapes) == len(set(shapes)) and {rows for rows, _ in shapes} <= {8, 16, 32}


def test_a_capture_that_really_fails_leaves_a_gpu_that_trains(monkeypatch, capsys):
    real = rollout.capture_graph
    monkeypatch.setattr(rollout, "capture_graph", lambda step_, cache: real(lambda: cache.at.sum().item(), cache))
    lines = fit(job("grpo", "tiny"))
    assert "goes on uncompiled" in capsys.readouterr().out and max(line["rollout_gap"] for line in lines) < 0.05


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_sharding_over_two_gpus_gives_the_same_losses():
    flags = f"{job('dpo', 'tiny')} {DEEP} --compile off"
    launch_all([f"{flags} --shard --out split", f"{flags} --out whole"])
    split, whole = ([line["loss"] for line in metrics(out)] for out in ("split", "whole"))
    assert len(split) == 3 and split == pytest.approx(whole, abs=0.01)


def test_later_steps_compile_nothing_and_wait_only_three_times():
    run, state = setup(job("dpo", "tiny", 64), "--batch-size 32 --micro-tokens 512", STRICT)
    flat = torch.zeros(sum(tensor.numel() for tensor in state.params.values()), device="cuda")
    train.step_(run, state, flat)
    assert len(prepare(run, state)[0]) > 3
    with torch.compiler.set_stance("fail_on_recompile"), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            train.step_(run, state, flat)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    waits = [f"{w.filename}:{w.lineno}" for w in caught if "called a synchronizing" in str(w.message)]
    assert len(waits) <= 3, waits  # the total weight, the terms and the norm
