"""Sampling, rewards, and the on-policy steps built on them."""

import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers
from helpers import VOWELS, fit, gradient, hf_model, job, metrics, nudge_, prepare, same_weights, setup
from pytest import approx
from torch.testing import assert_close

from nanorl.compute import choose_compute
from nanorl.config import Config
from nanorl.errors import UserError
from nanorl.hf import open_source, read_weights
from nanorl.packing import by_sample
from nanorl.rewards import load_rewards, score, style_parts, style_reward
from nanorl.rollout import Reply, Sampler, torch_rollout, trim
from nanorl.tasks import task_reward
from nanorl.tokenizer import read_tokenizer, train_tokenizer, write_tokenizer

COMPUTE = choose_compute(Config(dtype="fp32", compile="off"))
COMPUTE = replace(COMPUTE, layout=replace(COMPUTE.layout, device=torch.device("cpu"), tokens=12))


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "qwen3_moe", "mistral", "smollm3"])
def test_cached_decoding_equals_the_full_forward_pass(family):
    model, folder = hf_model("model", family, vocab_size=400)
    source, prompts = open_source(str(folder)), [np.arange(5, 14), np.array([7]), np.arange(40, 45)]
    sampler, uniform = Sampler(261, tuple(range(20)), 0.7), torch.rand(3, 5, 30)  # replies end at very different times
    groups = torch_rollout(
        source.arch, replace(COMPUTE, decode_rows=10), sampler, read_weights(source), prompts, uniform
    )
    assert len({len(reply.ids) for group in groups for reply in group}) > 4
    for prompt, group, draws in zip(prompts, groups, uniform):
        for reply, u in zip(group, draws):
            with torch.no_grad():
                logits = model(torch.tensor([[*prompt, *reply.ids]])).logits[0, len(prompt) - 1 : -1, :261]
            logp, at = (logits / 0.7).log_softmax(-1), (range(len(reply.ids)), reply.ids)
            assert_close(torch.tensor(reply.logprobs), logp[at], atol=1e-4, rtol=0)
            into = logp.exp().cumsum(-1)[at] - u[: len(reply.ids)]
            assert (into > -1e-4).all() and (into < logp[at].exp() + 1e-4).all()
            assert reply.finished == (reply.ids[-1] < 20) and (reply.finished or len(reply.ids) == 30)


def test_a_reply_ends_at_its_first_stop():
    assert trim([9, 5, 0, 0], [-1.0] * 4, (2, 5)) == Reply([9, 5], [-1.0] * 2, True)
    assert not trim([9, 0], [-1.0] * 2, (2, 5)).finished


def test_the_trainer_sees_what_the_sampler_saw_and_the_runs_settings_win():
    _, folder = hf_model("model", "llama", vocab_size=2000)
    (folder / "generation_config.json").write_text('{"top_k": 1, "do_sample": true}')
    run, state = setup(job("grpo", folder), "--temperature 0.5 --top-p 0.8 --passes 2")
    (batch,), _ = prepare(run, state)
    means, _ = gradient(run, state, [batch])
    assert means["rollout_gap"] < 1e-5 and means["drift"] < 1e-9 and batch.targets.max() < 261
    assert len({tuple(row) for row in by_sample(batch.targets, batch).tolist()}) > 12


def test_training_keeps_the_sampled_ids_and_only_rewards_see_text():
    hf_model("model", "llama", vocab_size=300)
    write_tokenizer(Path("model"), train_tokenizer(["xy"] * 3, 300))
    run, state = setup(job("grpo", "model"))
    x, y, xy, end = map(run.source.tokenizer.backend.token_to_id, ["x", "y", "xy", "<|im_end|>"])
    seen = []
    rewards = {"spy": lambda texts, rows: seen.extend(zip(texts, rows)) or [0.0] * len(texts)}
    run = replace(run, rewards=rewards, engine=lambda _, prompts, u: [[Reply([x, y, end], [0.0] * 3, True)] * 4] * 4)
    assert xy and prepare(run, state)[0][0].targets.tolist() == [x, y, end] * 16
    assert seen[0][0] == "xy" and seen[0][1].keys() == {"text", "prompt", "completion", "chosen", "rejected"}


def test_flat_groups_get_no_backward_pass_but_count_in_the_mean(fresh):
    run, state = setup(job("grpo", fresh), "--beta 0")
    run = replace(run, rewards={"r": lambda *_: [0.7] * 8 + [1, 0, None, 0] + [None] * 4})
    batches = prepare(run, state)[0]
    assert run.reference is None and sorted(int(b.sample.max()) + 1 for b in batches if b.backward) == [4]
    assert_close(gradient(run, state, batches), gradient(run, state, [replace(b, backward=True) for b in batches]))


def test_ppo_advantages_equal_a_plain_loop(fresh):
    run, state = setup(job("ppo", fresh), "--minibatches 1 --micro-tokens 60")
    nudge_(state.params)
    run = replace(run, rewards={"r": lambda *_: [None, *np.linspace(-1, 2, 15)]})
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


@pytest.mark.parametrize("lora", [0, 2])
def test_a_reward_model_opens_elsewhere_and_drives_a_run(fresh, lora):
    base = hf_model("model", "qwen2")[1]
    write_tokenizer(base, replace(tokenizer := read_tokenizer(base), template="!" + tokenizer.template))
    fit(job("reward", base), f"--steps 3 --lora-rank {lora} --out judge")
    fit(job("grpo", fresh), "--steps 1 --reward judge/model style")
    judges = [transformers.AutoModelForSequenceClassification.from_pretrained("judge/model")]
    if lora:
        bare = transformers.AutoModelForSequenceClassification.from_pretrained(base, num_labels=1)
        judges.append(peft.PeftModel.from_pretrained(bare, "judge/adapter"))
    for sample in metrics(name="samples.jsonl"):
        assert sample["reward"] == approx(sum(sample["rewards"][name] for name in ("vowels", "model", "style")))
    chat = [{"role": "user", "content": "1+1"}, {"role": "assistant", "content": "2."}]
    ids = transformers.AutoTokenizer.from_pretrained("judge/model").apply_chat_template(chat, return_tensors="pt")
    (ours,) = score(load_rewards(("judge",), COMPUTE), ["2."], [{"prompt": "1+1"}])
    assert [judge(ids["input_ids"]).logits.item() for judge in judges] == approx(
        [ours["judge"]] * len(judges), abs=1e-5
    )
    assert {"reward/model", "reward/style"} < metrics()[0].keys()


def test_the_style_and_task_rewards():
    assert style_reward("short", {}) == -0.5
    assert style_reward("<think>" + "x" * 30 + "</think>one two three four", {}) == 1.75
    assert style_parts("a</think>b</think>") == dict(length=-0.5, think_length=-0.5, one_think=-0.25, repetition=0)
    assert style_parts("a b c a b c")["repetition"] == style_parts("我爱你我爱你")["repetition"] == -0.25
    assert style_parts("la " * 50)["repetition"] == -0.5
    row = {"words": ["snow", "star"], "answer": "star"}
    assert [task_reward(text, row) for text in ('"Star."', "snow star", "snow", "stars")] == [1, 0, 0, 0]


@pytest.mark.parametrize("body, cause", [("1 / 0", "ZeroDivision"), ("float('nan')", "nan"), ("'1'", "not a number")])
def test_a_broken_reward_stops_the_run_with_the_row_and_the_reply(fresh, body, cause):
    flags = job("grpo", fresh)
    Path("reward.py").write_text(f"def vowels(completion, row):\n    return {body}\n")
    with pytest.raises(UserError, match=f'the reward vowels: on the row .*"prompt".* and the reply .*{cause}'):
        fit(flags)


def test_warnings_come_once_and_samples_are_logged(fresh, capsys):
    flags = job("grpo", fresh)
    Path("reward.py").write_text(VOWELS.replace("/ 4", "* 0"))
    lines, said = fit(flags), capsys.readouterr().out
    assert said.count("no group has signal") == said.count("most replies are cut off") == 1
    assert [line["flat_groups"] for line in lines] == [1] * 3 and list(lines[0])[:2] == ["step", "reward"]
    assert len(metrics(name="samples.jsonl")) == 11 * 4
