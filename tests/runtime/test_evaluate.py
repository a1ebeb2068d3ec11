"""pass@k, the best model, and `nanorl.generate --data`."""

import json
import re
from itertools import combinations
from pathlib import Path
from statistics import fmean

import pytest
import torch
import transformers
from helpers import brief_model, fit, job, metrics, same_weights, setup, words, write_rows
from playing import episodic
from pytest import approx
from safetensors.torch import load_file
from torch.testing import assert_close

from nanorl import generate, train
from nanorl.errors import UserError
from nanorl.runtime.evaluate import pass_at


def generated(capsys, *flags):
    capsys.readouterr()
    generate.main(words(*flags))
    return {
        name: float(value) for name, value in re.findall(r"  (\S+) (\S+)", capsys.readouterr().out.splitlines()[-1])
    }


def test_pass_at_k_is_the_mean_over_every_choice_of_k_answers():
    for c in range(7):
        for k in range(1, 7):
            assert pass_at(k, 6, c) == approx(fmean(map(any, combinations([1] * c + [0] * (6 - c), k))))


def test_samples_pass_as_often_as_the_model_says_they_should(capsys):
    write_rows("a.jsonl", [{"question": "?", "answer": n} for n in (7, 8, 9)])
    write_rows("b.jsonl", [{"question": "?", "answer": 7}] * 300)
    flags = "--eval-samples 6 --temperature 0.7 --max-new-tokens 2"
    last = fit("--model tiny --data a.jsonl --eval-data b.jsonl --reward number --steps 30 --lr 1e-2", flags)[-1]
    model, tokenizer = (
        kind.from_pretrained("out/model") for kind in (transformers.AutoModelForCausalLM, transformers.AutoTokenizer)
    )
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": "?"}], add_generation_prompt=True, return_tensors="pt"
    )
    seven, end = tokenizer.encode("7<|im_end|>")
    probs = (model(torch.cat([prompt["input_ids"], torch.tensor([[seven]])], 1)).logits[0] / 0.7).softmax(-1)
    p = (probs[-2, seven] * probs[-1, end]).item()
    passes = {name.removeprefix("eval/"): value for name, value in last.items() if "pass@" in name}
    assert 0.2 < p < 0.5 and passes == approx({f"pass@{k}": 1 - (1 - p) ** k for k in (1, 2, 4, 6)}, abs=0.05)
    again = generated(capsys, "--model out --data b.jsonl", flags)
    assert {name: again[name] for name in passes} == approx(passes, abs=1e-3)
    assert again["accuracy"] == last["eval/accuracy"] in (0, 1)
    sampled = generated(capsys, "--model out --data b.jsonl --max-new-tokens 2 --temperature 0.7")
    assert sampled["accuracy"] == approx(p, abs=0.1)
    narrow = generated(capsys, "--model out --data b.jsonl --max-new-tokens 2 --eval-samples 2 --top-k 1")
    assert narrow["pass@1"] == narrow["pass@2"] == again["accuracy"]


def test_with_no_checker_a_reward_of_1_passes_and_training_is_untouched(fresh):
    rows = [{"prompt": f"{n}", "worth": worth} for n, worth in enumerate([0.9, 1, 3, None])]
    flags = dict(algo="grpo", model=fresh, data=rows, eval_data=rows, max_new_tokens=3, steps=2, eval_every=1)
    rewards = [lambda text, row: row["worth"] and row["worth"] + len(text) / 1000]
    lines, _ = train.fit(**flags, reward=rewards, eval_samples=3, out="with")
    train.fit(**flags, reward=rewards, out="without")
    assert lines[-1]["eval/pass@1"] == lines[-1]["eval/pass@3"] == 0.5 and same_weights("with", "without")


def test_generate_plays_the_episodes_that_evaluation_does_and_answers_a_long_prompt(capsys):
    (line,) = fit(episodic("grpo", brief_model()[1]), "--steps 0 --eval-data sums.jsonl --eval-samples 4 --max-turns 2")
    flags = "--model out --env env.py:Three --max-new-tokens 40 --max-turns 2 --eval-samples 4"
    ours = generated(capsys, flags, "--data sums.jsonl --reward reward.py:vowels --decode-rows 3")
    assert ours == approx({name.removeprefix("eval/"): value for name, value in line.items() if name != "step"}, 1e-3)
    assert "reward/number" not in generated(capsys, flags, "--data sums.jsonl") and ours["turns"] == 2
    write_rows("long.jsonl", [{"question": "?" * 2000, "answer": 1}])
    assert generated(capsys, "--model out --data long.jsonl --max-new-tokens 1")["reply_length"] == 1


def best(out="out"):
    return json.loads(Path(out, "best/best.json").read_text())


@pytest.mark.parametrize("metric, step", [("eval/accuracy", 2), ("eval/loss", 1), ("reward", 0)])
@pytest.mark.parametrize("flags", ["", "--lora-rank 2"])
def test_the_best_model_is_kept_across_a_resume(fresh, metric, step, flags, monkeypatch):
    values = {"eval/accuracy": [1, 2, 5, 5, 3], "eval/loss": [3, 1, 2, float("nan"), 4], "eval/reward": [9, 1, 2, 3, 4]}
    monkeypatch.setattr(
        "nanorl.runtime.evaluate.held_out_metrics",
        lambda run, state, *_: {name: row[state.step] for name, row in values.items()},
    )
    flags = job("sft", fresh), flags, f"--eval-data sums.jsonl --eval-every 1 --lr-floor 1 --keep-best {metric}"
    for steps in (2, 4):
        fit(*flags, f"--steps {steps}")
    fit(*flags, f"--steps {step} --out then")
    assert best()["step"] == step and not same_weights("out", "then")
    assert_close(load_file("out/best/model.safetensors"), load_file("then/model/model.safetensors"), atol=0, rtol=0)


def test_the_best_model_has_its_value_and_another_measure_starts_anew(fresh, capsys):
    flags = job("sft", fresh), "--eval-every 1 --keep-best eval/loss --lr 0.1"
    write_rows("held.jsonl", [{"prompt": "a", "completion": "zzz"}])
    losses = [line["eval/loss"] for line in fit(*flags, "--eval-data held.jsonl --steps 6")]
    assert best()["value"] == min(losses) < losses[-1] and best()["step"] == losses.index(min(losses))
    (line,) = fit(job("sft", "out/best"), "--eval-data held.jsonl --steps 0 --out check")
    assert line["eval/loss"] == approx(min(losses), abs=1e-5)
    write_rows("held.jsonl", [{"prompt": "a", "completion": "y" * 50}])
    fit(*flags, "--eval-data held.jsonl --steps 7")
    assert best()["step"] == 7 and "starts anew" in capsys.readouterr().out


def test_a_metric_that_the_run_lacks_is_named_and_costs_no_step(fresh):
    flags = job("sft", fresh), "--eval-data sums.jsonl"
    with pytest.raises(UserError, match="--keep-best eval/accuracy: this run's metrics are eval/loss"):
        fit(*flags, "--keep-best eval/accuracy")
    assert len(metrics()) == 1
    fit(*flags, "--steps 1")
    with pytest.raises(UserError, match="metrics are"):
        fit(*flags, "--steps 3 --keep-best los")
    assert Path("out/checkpoints/step-000003").exists()
    for flag, cause in [("--keep-best loss", "needs --eval-data"), ("--eval-samples 2", "needs held-out prompts")]:
        with pytest.raises(UserError, match=cause):
            setup(job("sft", fresh), flag)
