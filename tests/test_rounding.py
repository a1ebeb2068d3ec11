"""Training in 16 bits: small updates are kept, and trainer, sampler, server and export have the same weights."""

import math
import shutil
from dataclasses import replace

import pytest
import torch
import transformers
from fake_server import serve
from helpers import fit, gradient, hf_model, job, nudge_, prepare, same_weights, setup, untimed, weights
from pytest import approx
from safetensors.torch import load_file
from torch.testing import assert_close

import train
from nanorl import rollout, rounding
from nanorl.errors import UserError
from nanorl.lora import merge
from nanorl.model import linear
from nanorl.rounding import round_stochastically, rounded

types = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])


@types
def test_a_weight_goes_to_a_neighbour_as_often_as_it_is_near_it(dtype):
    start = torch.randn(3000, 2000, generator=torch.Generator().manual_seed(0)).to(dtype)
    start[start.abs() < 1e-3] = 1
    assert torch.equal(round_stochastically(start.float(), dtype), start)
    for toward in (torch.inf, -torch.inf):
        neighbour = start.nextafter(torch.full_like(start, toward))
        for share in (0.02, 0.3, 0.9):
            result = round_stochastically(start.float().lerp(neighbour.float(), share), dtype)
            moved = result == neighbour
            assert (moved | (result == start)).all() and moved.float().mean() == approx(share, abs=0.015)
            assert (moved.float().mean(0) - share).abs().max() < 0.05  # in every column, and not just on the whole


@types
def test_the_gradient_passes_straight_through(dtype):
    weight = torch.randn(5, 7).requires_grad_()
    result = round_stochastically(weight, dtype)
    assert torch.equal(result, round_stochastically(weight.detach(), dtype))
    assert torch.equal(torch.autograd.grad(3 * result.sum(), weight)[0], torch.full((5, 7), 3.0))


@pytest.mark.parametrize("flags", ["--dtype bf16", "--dtype fp16", "--dtype bf16 --lora-rank 2"])
def test_policy_and_reference_start_equal_from_weights_that_need_rounding(fresh, flags):
    means, _ = gradient(*setup(job("dpo", fresh), flags))
    assert means["loss"] == approx(math.log(2)) and means["margin"] == 0


def exact_in_bf16():
    model, folder = hf_model("model", "llama", hidden_size=256, intermediate_size=512)
    model.bfloat16().save_pretrained(folder)
    return folder


@pytest.mark.parametrize("lora", ["--lr 1e-5", "--lora-rank 8 --lr 1e-4"])
def test_updates_far_below_bf16s_step_reach_an_export_that_is_opened_in_bf16(lora):
    flags = job("sft", exact_in_bf16()), lora, "--steps 3"
    fit(*flags, "--out fp32")
    fit(*flags, "--dtype bf16")
    opened = transformers.AutoModelForCausalLM.from_pretrained("out/model", dtype=torch.bfloat16).state_dict()
    start, exact, ours = (
        torch.cat([tree[name].flatten().float() for name in sorted(opened) if "proj" in name])
        for tree in (load_file("model/model.safetensors"), weights("fp32"), opened)
    )
    update = exact - start

    def kept(result):
        return (result - start).double() @ update.double() / update.double().square().sum()

    assert kept(exact.bfloat16()) < 0.2 and kept(ours) == approx(1, abs=0.15)


@pytest.mark.parametrize("rows", [4, 200])
def test_an_adapters_small_share_of_an_output_is_not_rounded_away(rows):
    torch.manual_seed(0)
    x, w, a, b = (torch.randn(shape).bfloat16() for shape in [(rows, 64), (50_000, 64), (4, 64), (50_000, 4)])
    base, adapter = {"p.weight": w}, {"p.lora_A.weight": a, "p.lora_B.weight": b / 8192}
    change = (linear(base | adapter, "p", x) - linear(base, "p", x)).double().flatten()
    exact = (2 * x.double() @ a.double().T @ b.double().T / 8192).flatten()
    assert change @ exact / (exact @ exact) == approx(1, abs=0.05)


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
    rounding.dither.cache_clear()
    fit(*flags)
    assert same_weights("out", "whole") and untimed("out") == untimed("whole")


@pytest.mark.parametrize("algo, updates", [("dpo", 1), ("ppo", 4)])
def test_each_weight_is_rounded_once_an_update(fresh, algo, updates, monkeypatch):
    run, state = setup(job(algo, fresh), "--dtype bf16 --micro-tokens 40 --max-drift 99")
    calls, real = [], rounding.dither
    monkeypatch.setattr(rounding, "dither", lambda *args: calls.append(1) or real(*args))
    line = train.step_(run, state, torch.zeros(sum(tensor.numel() for tensor in state.params.values())))
    assert line["updates"] == updates and len(calls) == updates * len(state.params)


def test_later_updates_of_a_step_see_the_earlier_ones(fresh):
    assert fit(job("ppo", fresh), "--dtype bf16 --steps 1 --minibatches 1 --max-drift 1e-6")[0]["updates"] == 1


def test_the_built_in_sampler_takes_the_adapter_unmerged_and_any_other_engine_plain_weights(monkeypatch):
    run, state = setup(job("grpo", exact_in_bf16()), "--lora-rank 8 --dtype bf16")
    nudge_(state.params, 0.003)
    seen, real = [], rollout.generate_tokens
    monkeypatch.setattr(
        rollout, "generate_tokens", lambda model, *args: seen.append(model.params) or real(model, *args)
    )
    prepare(run, state)
    prepare(replace(run, engine=lambda *args: run.engine(*args)), state)
    adapter = rounded(state.params, torch.bfloat16)
    assert_close(seen, [run.base | adapter, merge(run.base, adapter)], atol=0, rtol=0)


def test_a_server_gets_the_trainers_own_weights(fresh):
    with serve("sglang", fresh, torch.bfloat16) as server:
        run, state = setup(job("grpo", fresh), server.flags, "--dtype bf16 --out out")
        train.step_(run, state, torch.zeros(sum(tensor.numel() for tensor in state.params.values())))
        assert_close(load_file(server.loaded[-1] / "model.safetensors"), run.working, atol=0, rtol=0)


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
