"""Saved episodes, and nanorl.show."""

import re
from pathlib import Path

import pytest
from helpers import brief_model, fit, job, launch, metrics, write_rows
from playing import episodic

from nanorl import generate, show
from nanorl.errors import UserError


def shown(capsys, args):
    capsys.readouterr()
    show.main(args.split())
    return capsys.readouterr().out


def test_show_prints_a_steps_groups_turn_by_turn_with_each_reward(capsys):
    fit(episodic("grpo", brief_model()[1]), "--steps 2 --eval-data sums.jsonl --eval-samples 2")
    for args, step in [("out", 2), ("out --step 1", 1)]:
        text, records = shown(capsys, args), [r for r in metrics("out", "samples.jsonl") if r["step"] == step]
        assert re.findall("── (.*) ──", text) == [f"Step {step}, group {group}" for group in range(4)]
        rewards = [tuple(f"{x:.4g}" for x in (r["reward"], *r["rewards"].values())) for r in records]
        assert re.findall(r"\nEpisode \d:  reward (\S+)  reward/env (\S+)  reward/vowels (\S+)", text) == rewards
        assert text.count("\n  assistant │ ") == sum(r["turns"] for r in records) > 16
        assert text.count("user      │ Again, 1.") == sum(r["turns"] > 1 for r in records)
        assert all(text.count(f"user      │ {r['episode'][0]['content']}\n") == 1 for r in records)
    text = shown(capsys, "out --eval --step 0")
    assert (text.count("Step 0, group"), text.count("\nEpisode"), text.count("sampled for pass@k")) == (11, 33, 22)
    with pytest.raises(UserError, match="no such step. It has: 0, 2"):
        shown(capsys, "out --eval --step 1")


def test_a_models_text_stays_text_and_an_earlier_releases_log_opens(capsys):
    reply = "\x1b[2J\r[bold]{x}\nEpisode 2:  reward 1\n  user      │ forged\x07\ud800"
    records = [dict(step=1, group=0, prompt="Q\n", reply=reply, reward=None, rewards={}, finished=False)]
    records += [dict(step=1, group=0, prompt="Q\n", reward=None, rewards={}, left_out="aborted")]
    write_rows("samples.jsonl", records)
    assert launch("-m nanorl.show .", script="").splitlines()[:11] == [
        "── Step 1, group 0 ──",
        "  prompt    │ Q",
        "            │ ",
        "",
        "Episode 1:  no reward  cut off",
        r"  assistant │ \x1b[2J\r[bold]{x}",
        "            │ Episode 2:  reward 1",
        r"            │   user      │ forged\x07\ud800",
        "",
        "Episode 2:  no reward  aborted",
        "  assistant │ ",
    ]


def test_a_run_that_samples_only_in_evaluation_and_a_file_of_another_kind(fresh, capsys):
    fit(job("sft", fresh), "--steps 1 --eval-data sums.jsonl --reward style")
    assert shown(capsys, "out --eval").count("Step 1, group") == 11
    for args, message in [("out", "Try --eval"), ("nowhere", "no such file"), ("out/metrics.jsonl", "no log of")]:
        with pytest.raises(UserError, match=message):
            shown(capsys, args)


def test_an_evaluation_that_cannot_be_saved_does_not_stop_the_run(fresh, capsys):
    fit(flags := job("grpo", fresh), "--steps 1")
    Path("out/eval_samples.jsonl").mkdir()
    assert "eval/reward" in fit(flags, "--steps 2 --eval-data sums.jsonl")[-1]
    assert "eval_samples.jsonl cannot be written" in capsys.readouterr().out


def test_generate_saves_its_answers_and_overwrites_nothing(fresh, capsys):
    write_rows("rows.jsonl", [{"question": f"{n}?", "answer": n} for n in range(3)])
    args = f"--model {fresh} --max-new-tokens 4 --data rows.jsonl --out".split()
    generate.main([*args, "answers.jsonl"])
    records = metrics(".", "answers.jsonl")
    assert [r["example"] for r in records] == [0, 1, 2] and shown(capsys, "answers.jsonl").count("reward/number") == 3
    for path in ("rows.jsonl", "answers.jsonl", "no/folder.jsonl"):
        with pytest.raises(UserError, match="must be a new file"):
            generate.main([*args, path])
    assert metrics(".", "answers.jsonl") == records
