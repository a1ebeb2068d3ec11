"""Training in 16 bits: small updates are kept, and trainer, sampler, server and export have the same weights."""

import math
import shutil

import pytest
import torch
import transformers
from fake_server import serve
from helpers import fit, gradient, hf_model, job, nudge_, prepare, same_weights, setup, step_, untimed, weights
from pytest import approx
from safetensors.torch import load_file
from torch.testing import assert_close

from nanorl import rounding
from nanorl.errors import UserError
from nanorl.rounding import rounded


@pytest.mark.parametrize("flags", ["--dtype bf16", "--dtype fp16", "--dtype bf16 --lora-rank 2"])
def test_policy_and_reference_start_equal_from_weights_that_need_rounding(fresh, flags):
    means, _ = gradient(*setup(job("dpo", fresh), flags))
    assert means["loss"] == approx(math.log(2)) and means["margin"] == 0


def exact_in_bf16():
    model, folder = hf_model("model", "llama", hidden_size=256, intermediate_size=512)
    model.bfloat16().save_pretrained(folder)
    return folder


@pytest.mark.parametrize("lora", ["--lr 1e-5", "--lora-rank 8 --lr 1e-4"])
@pytest.mark.parametrize("dtype", ["", "--dtype bf16"])
def test_updates_far_below_bf16s_step_reach_an_export_that_is_opened_in_bf16(lora, dtype):
    flags = job("sft", exact_in_bf16()), lora, "--steps 3"
    fit(*flags, "--dtype fp32 --out fp32")
    fit(*flags, dtype)
    opened = transformers.AutoModelForCausalLM.from_pretrained("out/model", dtype=torch.bfloat16).state_dict()
    start, exact, ours = (
        torch.cat([tree[name].flatten().float() for name in sorted(opened) if "proj" in name])
        for tree in (load_file("model/model.safetensors"), weights("fp32"), opened)
    )
    update = exact - start
    assert {tensor.dtype for tensor in weights("out").values()} == {torch.bfloat16}

    def kept(result):
        return (result - start).double() @ update.double() / update.double().square().sum()

    assert kept(exact.bfloat16()) < 0.2 and kept(ours) == approx(1, abs=0.15)


def test_a_bf16_export_is_the_model_that_was_evaluated(fresh):
    flags = "--dtype bf16 --eval-data sums.jsonl"
    last = fit(job("sft", fresh), flags)[-1]
    assert {tensor.dtype for tensor in weights("out").values()} == {torch.bfloat16}
    assert fit(job("sft", "out"), flags, "--steps 0 --out again")[0]["eval/loss"] == last["eval/loss"]


def test_no_steps_in_bf16_turn_an_fp32_export_into_a_bf16_one(fresh):
    fit("--steps 0 --dtype bf16 --reward --model", fresh)
    assert_close(weights("out"), rounded(weights(fresh.parent), torch.bfloat16), atol=0, rtol=0)


def test_a_bf16_run_resumes_exactly(fresh):
    flags = job("ppo", fresh), "--dtype bf16 --steps 3 --save-every 1"
    fit(*flags, "--out whole")
    shutil.copytree("whole", "out", ignore=shutil.ignore_patterns("model", "step-000003"))
    rounding._dither.cache_clear()
    fit(*flags)
    assert same_weights("out", "whole") and untimed("out") == untimed("whole")


@pytest.mark.parametrize("algo, updates", [("dpo", 1), ("ppo", 4)])
def test_each_weight_is_rounded_once_an_update(fresh, algo, updates, monkeypatch):
    run, state = setup(job(algo, fresh), "--dtype bf16 --micro-tokens 40 --max-drift 99")
    calls, real = [], rounding._dither
    monkeypatch.setattr(rounding, "_dither", lambda *args: calls.append(1) or real(*args))
    line = step_(run, state)
    assert line["updates"] == updates and len(calls) == updates * len(state.params)


def test_later_updates_of_a_step_see_the_earlier_ones(fresh):
    assert fit(job("ppo", fresh), "--dtype bf16 --steps 1 --minibatches 1 --max-drift 1e-6")[0]["updates"] == 1


def test_a_server_gets_the_trainers_own_weights(fresh):
    with serve("sglang", fresh, torch.bfloat16) as server:
        run, state = setup(job("grpo", fresh), server.flags, "--dtype bf16 --out out")
        step_(run, state)
        assert_close(load_file(server.loaded[-1] / "model.safetensors"), state.working, atol=0, rtol=0)


@pytest.mark.parametrize("loss", ["grpo", "cispo"])
@pytest.mark.parametrize("shift, cap, weight", [(0.5, 2, math.exp(0.5)), (-1, 2, math.exp(-1)), (3, 2, 2), (3, 0, 1)])
def test_the_sampler_cap_weights_the_policy_loss_and_not_the_kl(fresh, loss, shift, cap, weight):
    def result(flags, shift, scale=1):
        run, state = setup(job("grpo", fresh), f"--loss {loss} --grad-clip inf", flags)
        nudge_(state.params)
        (batch,) = prepare(run, state)[0]
        batch.extra["sampled"] -= shift
        batch.extra["advantage"] *= scale
        return gradient(run, state, [batch])[1]

    expected = result("--sampler-cap 0", 0, weight)
    assert_close(result(f"--sampler-cap {cap}", shift), expected, atol=1e-5, rtol=1e-3)


def test_a_sampler_cap_below_1_is_refused(fresh):
    with pytest.raises(UserError, match="--sampler-cap .* at least 1"):
        fit(job("grpo", fresh), "--sampler-cap 0.5")
