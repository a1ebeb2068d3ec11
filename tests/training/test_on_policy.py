"""On-policy steps, and that every algorithm learns."""

import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    VOWELS,
    by_sample,
    fit,
    gradient,
    hf_model,
    job,
    metrics,
    nudge_,
    prepare,
    same_weights,
    setup,
    with_sampler,
    with_world,
    world_of,
)
from pytest import approx
from torch.testing import assert_close

from nanorl.rollout import Reply
from nanorl.text.tokenizer import train_tokenizer, write_tokenizer


def test_the_trainer_sees_what_the_sampler_saw_and_the_runs_settings_win():
    _, folder = hf_model("model", "llama", vocab_size=2000)
    (folder / "generation_config.json").write_text('{"top_k": 1, "do_sample": true}')
    run, state = setup(job("grpo", folder), "--temperature 0.5 --top-p 0.8 --passes 2")
    (batch,), _ = prepare(run, state)
    means, _ = gradient(run, state, [batch])
    assert means["rollout_gap"] < 1e-5 and means["drift"] < 1e-9 and batch.targets.max() < 261
    assert len({tuple(row.tolist()) for row in by_sample(batch.targets, batch)}) > 12


def test_training_keeps_the_sampled_ids_and_only_rewards_see_text():
    hf_model("model", "llama", vocab_size=300)
    write_tokenizer(Path("model"), train_tokenizer(["xy"] * 3, 300))
    run, state = setup(job("grpo", "model"))
    x, y, xy, end = map(world_of(run).tokenizer.backend.token_to_id, ["x", "y", "xy", "<|im_end|>"])
    seen = []
    rewards = {"spy": lambda texts, rows: seen.extend(zip(texts, rows)) or [0.0] * len(texts)}
    run = with_sampler(with_world(run, rewards=rewards), lambda *_: [[Reply([x, y, end], [0.0] * 3, True)] * 4] * 4)
    assert xy and prepare(run, state)[0][0].targets.tolist() == [x, y, end] * 16
    assert seen[0][0] == seen[0][1].pop("final_reply") == "xy"
    assert seen[0][1].keys() == {"text", "prompt", "completion", "chosen", "rejected", "cut_off"}


def test_flat_groups_get_no_backward_pass_but_count_in_the_mean(fresh):
    run, state = setup(job("grpo", fresh), "--beta 0")
    run = with_world(run, rewards={"r": lambda *_: [0.7] * 8 + [1, 0, None, 0] + [None] * 4})
    batches = prepare(run, state)[0]
    assert run.reference is None and sorted(int(b.sample.max()) + 1 for b in batches if b.backward) == [4]
    assert_close(gradient(run, state, batches), gradient(run, state, [replace(b, backward=True) for b in batches]))


def test_ppo_advantages_equal_a_plain_loop(fresh):
    run, state = setup(job("ppo", fresh), "--minibatches 1 --micro-tokens 60")
    nudge_(state.params)
    run = with_world(run, rewards={"r": lambda *_: [None, *np.linspace(-1, 2, 15)]})
    ours, raw = [], []
    for batch in prepare(run, state)[0]:
        for sample in batch.sample.unique():
            extra = {name: tensor[batch.sample == sample] for name, tensor in batch.extra.items()}
            values, reward, running, plain = extra["value"].tolist(), extra["reward"][0].item(), 0, []
            if math.isnan(reward):
                assert not extra["advantage"].any()
                continue
            for value, following in reversed(list(zip(values, [*values[1:], reward]))):
                plain.insert(0, running := following - value + 0.95 * running)
            assert (extra["return"] - extra["value"]).tolist() == approx(plain, abs=1e-5)
            ours, raw = ours + extra["advantage"].tolist(), raw + plain
    assert ours == approx((np.array(raw) - np.mean(raw)) / np.std(raw), abs=1e-4)


def test_ppos_early_stop_really_stops(fresh):
    flags = job("ppo", fresh), "--steps 1 --minibatches 1"
    assert fit(*flags, "--passes 3 --max-drift 1e-6 --out stopped")[0]["updates"] == 1
    assert fit(*flags, "--passes 1 --out once")[0]["updates"] == 1 and same_weights("stopped", "once")
    assert fit(job("ppo", fresh), "--steps 1")[0]["updates"] == 4


@pytest.mark.slow
@pytest.mark.parametrize(
    "algo, flags",
    [("grpo", ""), ("grpo", "--loss cispo --passes 2"), ("grpo", "--lora-rank 8 --lr 1e-2"), ("ppo", "")]
    + [("ppo", "--lora-rank 8 --lr 1e-2")],
)
def test_each_algorithm_raises_the_reward(algo, flags):
    _, folder = hf_model("model", "llama")  # LoRA leaves the head alone, and a fresh model's is too small to steer
    lines = fit(job(algo, folder), "--steps 30 --lr 3e-3 --beta 0.01 --group-size 8 --temperature 0.8", flags)
    rewards = [line["reward"] for line in lines]
    assert np.mean(rewards[-5:]) > np.mean(rewards[:5]) + 0.15, rewards
    assert lines[0]["kl"] == approx(0, abs=1e-6) and lines[-1]["kl"] > 0.01
    assert max(line["rollout_gap"] for line in lines) < 1e-4


@pytest.mark.parametrize("algo", ["pretrain", "sft", "dpo", "reward", "distill", "distill-on-policy"])
@pytest.mark.parametrize("lora", [0, 4])
def test_each_other_algorithm_lowers_its_loss(fresh, algo, lora):
    first, *_, last = fit(job(algo, fresh), f"--steps 25 --lr 3e-3 --eval-data sums.jsonl --lora-rank {lora}")
    assert (first["step"], last["step"]) == (0, 25) and last["eval/loss"] < 0.95 * first["eval/loss"]


def test_warnings_come_once_and_samples_are_logged(fresh, capsys):
    flags = job("grpo", fresh)
    Path("reward.py").write_text(VOWELS.replace("/ 4", "* 0"))
    lines, said = fit(flags), capsys.readouterr().out
    assert said.count("no group has signal") == said.count("most replies are cut off") == 1
    assert [line["flat_groups"] for line in lines] == [1] * 3 and list(lines[0])[:2] == ["step", "reward"]
    assert len(metrics(name="samples.jsonl")) == 11 * 4
