"""Rollouts from servers: a small one with faults here, and a real one where NANORL_SGLANG_URL names it."""

import os
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch
from fake_server import serve
from helpers import SMOL, brief_model, fit, hf_model, job, launch, metrics, prepare, setup
from playing import episodic
from safetensors.torch import load_file, save_file

from nanorl.config import Config
from nanorl.envs.servers import check_server
from nanorl.errors import UserError
from nanorl.packing import distinct

dialects = pytest.mark.parametrize("dialect", ["sglang", "vllm"])


@dialects
@pytest.mark.parametrize("algo, flags", [("grpo", "--lora-rank 2"), ("ppo", ""), ("distill-on-policy", "")])
def test_the_server_follows_the_weights_also_after_a_resume(fresh, dialect, algo, flags):
    with serve(dialect, fresh, fault="starting") as server:
        fit(job(algo, fresh), flags, server.flags, "--steps 2 --lr 1e-2")
    with serve(dialect, fresh, fault="drop once") as server:
        lines = fit(job(algo, fresh), flags, server.flags, "--steps 4 --lr 1e-2")
    assert len(lines) == 4 and max(line["rollout_gap"] for line in lines) < 1e-4
    assert list(Path("out/pushed").resolve().iterdir()) == server.loaded[-1:]


@pytest.mark.parametrize("dialect", ["torch", "sglang", "vllm"])
def test_an_adapter_that_forces_token_7_is_sampled_from_at_once(dialect):
    _, folder = hf_model("model", "llama", mlp_bias=True)
    base = load_file(folder / "model.safetensors")
    base["lm_head.weight"][7, 0], base["model.layers.1.mlp.gate_proj.bias"][0] = 50, 50
    base["model.layers.1.mlp.up_proj.bias"][0], base["model.layers.1.mlp.down_proj.weight"][:, 0] = 50, 0
    base["model.layers.1.mlp.down_proj.bias"][0] = -100  # so the base never says 7
    save_file(base, folder / "model.safetensors")
    with nullcontext() if dialect == "torch" else serve(dialect, folder) as server:
        run, state = setup(job("grpo", folder), "--lora-rank 1 --out out", server.flags if server else "")
        assert 7 not in prepare(run, state)[0][0].targets
        state.params["model.layers.1.mlp.down_proj.lora_A.weight"].zero_()[0, 0] = 1
        state.params["model.layers.1.mlp.down_proj.lora_B.weight"][0, 0] = 1
        assert set(prepare(run, state)[0][0].targets.tolist()) == {7}
    torch.testing.assert_close(run.base, base, atol=0, rtol=0)


@dialects
@pytest.mark.parametrize("flags", ["--lr 1e-4", "--lora-rank 2 --beta 0"])
def test_a_server_that_only_says_it_reloaded_is_caught_while_the_gap_is_small(fresh, dialect, flags):
    with serve(dialect, fresh, fault="stale") as server, pytest.raises(UserError, match="stale weights"):
        fit(job("grpo", fresh), server.flags, flags, "--max-gap 9")
    assert len(metrics()) == 1


@pytest.mark.parametrize("flags", ["", "--lora-rank 2"])
def test_in_bf16_a_stale_server_is_caught_and_a_healthy_one_is_not(fresh, flags):
    flags = job("grpo", fresh), flags, "--dtype bf16 --steps 6"
    with serve("sglang", fresh, torch.bfloat16) as server:
        assert len(fit(*flags, server.flags, "--out healthy")) == 6
    with serve("sglang", fresh, torch.bfloat16, fault="stale") as server, pytest.raises(UserError, match="stale"):
        fit(*flags, server.flags, "--max-gap 9")
    assert max(line["rollout_gap"] for line in metrics()) < 0.01  # a tenth of the usual --max-gap


@pytest.mark.parametrize(
    "gap, to_reference, tokens, stale",
    [
        (0.0736, 0.0263, 338, True),  # SGLang in bf16 with SmolLM2, one update behind
        (0.0283, 0.0241, 335, False),  # the same, up to date
        (0.034, 0.002, 24, False),  # with replies of one token, chance alone gives this
        (0.045, 0.025, 60_000, True),
        (0.03, 0.025, 60_000, False),
    ],
)
def test_the_more_tokens_the_smaller_a_difference_counts(gap, to_reference, tokens, stale):
    with pytest.raises(UserError, match="stale") if stale else nullcontext():
        check_server(Config(group_size=6), {"server_gap": gap, "server_gap_to_reference": to_reference}, tokens)


def test_a_server_that_falls_behind_is_caught_with_no_reference(fresh):
    with serve("sglang", fresh, fault="freezes") as server, pytest.raises(UserError, match="over --max-gap"):
        fit(job("grpo", fresh), server.flags, "--beta 0 --lr 1e-2 --steps 9")


@dialects
@pytest.mark.parametrize("flags", ["--top-p 0.5", "--top-k 3", "--lr 1e-6"])
def test_filters_and_bf16_raise_no_alarm(fresh, dialect, flags):
    with serve(dialect, fresh, torch.bfloat16) as server:
        assert len(fit(job("grpo", fresh), server.flags, flags, "--steps 5")) == 5


@dialects
@pytest.mark.parametrize(
    "fault, message",
    [
        ("refuse", "Status 400, body: .*too long"),
        ("malformed", "malformed.*Status 200, body: .*hello"),
        ("short", "7 replies came for 8"),
        ("abort all", "8 of the server's 8 replies are left out: 8 ended with 'abort'"),
        ("no log-probs", "lacks log-probs"),
        ("null log-prob", "lacks log-probs"),
        ("cut", "does not end at"),
        ("reload fails", "did not take the new weights"),
        ("drop", "failed 3 times"),
        ("slow", "timed out"),
        ("down", "not ready in 1 s.*503"),
    ],
)
def test_a_fault_ends_the_run_which_can_then_go_on(fresh, dialect, fault, message):
    with serve(dialect, fresh) as server:
        flags = job("grpo", fresh), server.flags, "--batch-size 2 --max-new-tokens 3"
        fit(*flags, "--steps 1")
        server.fault = fault
        with pytest.raises(UserError, match=message):
            fit(*flags, "--steps 2", "--rollout-timeout 1" * (fault in ("slow", "down")))
        server.fault = ""
        assert [line["step"] for line in fit(*flags, "--steps 2")] == [1, 2]


@dialects
@pytest.mark.parametrize(
    "algo, fault, cause",
    [
        ("grpo", "unknown id", "had an id beyond the tokenizer's 261"),
        ("grpo", "abort", "ended with 'abort'"),
        ("ppo", "abort at once", "ended with 'abort'"),
        ("distill-on-policy", "empty", "came empty"),
    ],
)
def test_an_ordinary_event_costs_one_reply_which_is_counted(fresh, dialect, algo, fault, cause, capsys):
    with serve(dialect, fresh, fault=fault) as server:
        run, state = setup(job(algo, fresh), server.flags, "--out other --passes 1")
        batches = distinct(prepare(run, state))
        lines = fit(job(algo, fresh), server.flags)
    replies = 4 * run.cfg.group_size
    assert sum(len(batch.sample.unique()) for batch in batches) == replies - 1
    assert all(line["left_out"] == 1 and line["updates"] and line["rollout_gap"] < 1e-4 for line in lines)
    assert f"1 of the server's {replies} replies are left out: 1 {cause}" in capsys.readouterr().out
    lost, *others = metrics(name="samples.jsonl")[:replies]
    assert (lost["left_out"], lost["reward"]) == (cause, None)
    assert lines[0]["reply_length"] == pytest.approx(np.mean([record["length"] for record in others]))


def test_more_prompts_than_vllm_takes_at_once_get_their_own_replies(fresh, monkeypatch):
    monkeypatch.setattr("fake_server.sample", lambda server, prompt, *_: [([prompt[0], 2], [-1.0, -1.0], "stop")])
    prompts = [np.array([10 + n % 199]) for n in range(2100)]
    with serve("vllm", fresh) as server:
        run, state = setup(job("grpo", fresh), server.flags, "--out out")
        replies = run.load_engine(run, state.params)(prompts, torch.zeros(2100, 1, 4))
    assert [reply.ids[0] for (reply,) in replies] == [ids[0] for ids in prompts]
    assert server.calls.count("/v1/completions") == 3


def test_the_key_reaches_the_server_and_nothing_else(fresh, monkeypatch, capsys):
    monkeypatch.setenv("SGLANG_ADMIN_API_KEY", "sesame")
    with serve("sglang", fresh, key="other") as server:
        with pytest.raises(UserError, match="SGLANG_ADMIN_API_KEY.*Status 401") as error:
            fit(job("grpo", fresh), server.flags)
        server.key = "sesame"
        fit(job("grpo", fresh), server.flags)
    assert "sesame" not in str(error.value) + str(capsys.readouterr())
    assert not any(b"sesame" in path.read_bytes() for path in Path("out").rglob("*") if path.is_file())


@pytest.mark.slow
def test_two_ranks_share_one_push_and_its_failure():
    """Their episodes end at different turns, and at the third step one of them has none."""
    with serve("sglang", model := brief_model()[1]) as server:
        launch(flags := episodic("grpo", model, "Uneven", 9), server.flags, "--out out", ranks=2)
        assert len(server.loaded) == 3 and max(line["rollout_gap"] for line in metrics()) < 1e-4
        server.fault = "reload fails"
        assert "did not take" in launch(flags, server.flags, "--out out --steps 4", ranks=2, code=1)


@pytest.mark.skipif(not os.environ.get("NANORL_SGLANG_URL"), reason="needs SGLang serving SmolLM2-135M-Instruct")
@pytest.mark.parametrize("lora, ranks", [(0, 1), (16, 1), (16, 2)])
def test_a_real_sglang_server(lora, ranks, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    flags = f"--algo grpo --model {SMOL} --rollout sglang --rollout-url {os.environ['NANORL_SGLANG_URL']}"
    dtype = os.environ.get("NANORL_SGLANG_DTYPE", "float32")
    print(launch(flags, f"--steps 10 --lora-rank {lora} --dtype {dtype} --out out", ranks=ranks, timeout=3000))
    first, *lines = metrics()
    rewards = [line["reward"] for line in lines]
    assert max(line["rollout_gap"] for line in lines) < (1e-3 if dtype == "float32" else 0.05)
    assert np.mean(rewards[-3:]) > np.mean(rewards[:3]) and lines[-1]["eval/accuracy"] > first["eval/accuracy"]
