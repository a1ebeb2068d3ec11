"""What a reward may return: verdicts, dicts and feedback, and how several are weighted and logged."""

import re
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import numpy as np
import pytest
import torch
from helpers import brief_model, fit, job, metrics, same_weights, saved, write_rows
from playing import episodic
from pytest import approx

from nanorl import generate, show, train
from nanorl.errors import UserError

ROWS = [{"prompt": f"{n}", "n": n} for n in range(20)]


def evaluated(fresh, *rewards, out="out", **flags):
    flags = dict(algo="grpo", model=fresh, data=ROWS, eval_data=ROWS, max_new_tokens=2, eval_samples=4, steps=0) | flags
    return train.fit(reward=rewards, out=out, **flags).metrics[-1]


def parses(completion, row):
    return float(row["n"] < 19)


@pytest.mark.parametrize(
    "verdict",
    [bool, np.bool_, torch.tensor, lambda right: {"reward": right}, lambda right: {"reward": 2.0, "correct": right}]
    + [lambda right: right or None, lambda right: right or 0.0, lambda right: {"reward": None, "correct": int(right)}],
)
def test_accuracy_and_pass_at_k_follow_the_grader_whatever_the_rewards_add_up_to(fresh, verdict):
    line = evaluated(fresh, lambda completion, row: verdict(row["n"] < 7), parses)
    assert [line[f"eval/{name}"] for name in ("accuracy", "pass@1", "pass@4")] == approx([0.35] * 3)


def test_a_reply_is_right_if_all_graders_say_so_even_one_that_has_no_weight(fresh):
    graders = [lambda _, row: row["n"] < 10, lambda _, row: row["n"] % 2 == 0, lambda _, row: None]
    line = evaluated(fresh, *graders, reward_weights=[1, 0, 1])
    assert (line["eval/accuracy"], line["eval/reward"]) == (0.25, 0.5)


def test_several_rewards_and_no_grader_give_no_pass_at_k(fresh, capsys):
    line = evaluated(fresh, parses, lambda *_: 0.5)
    assert not [name for name in line if "pass@" in name or "accuracy" in name]
    assert "There is no pass@k" in capsys.readouterr().out


DETAILED = """
def check(completion, row):
    hint = {"feedback": "Say \\x1b[2Jmore.\\nEpisode 9:"} if len(completion) % 2 else {}
    return {"reward": len(completion), "correct": not hint, "size": len(row["prompt"]), "why": "because"} | hint

def noise(completion, row):
    return sum(map(ord, completion))
"""


def test_weights_make_the_sum_and_a_dicts_numbers_and_texts_reach_the_logs_the_line_and_show(fresh, capsys):
    Path("own.py").write_text(DETAILED)
    flags = job("grpo", fresh), "--steps 1 --reward own.py:check"
    (line,) = fit(*flags, "own.py:noise --reward-weights 2 -0.5 0")
    said, records = capsys.readouterr().out, metrics(name="samples.jsonl")
    for record in records:
        assert record["reward"] == 2 * record["rewards"]["vowels"] - 0.5 * len(record["reply"])
        assert record["correct"] == ("feedback" not in record) == (len(record["reply"]) % 2 == 0)
        assert record["details"]["check/why"] == "because"
    assert line["reward/check/size"] == approx(fmean(record["details"]["check/size"] for record in records))
    assert 0 < line["accuracy"] == fmean(record["correct"] for record in records) < 1
    for name in ("reward", "reward/vowels", "reward/check", "reward/noise", "reward/check/size", "accuracy"):
        assert re.search(f"step 1/1.*  {name} {re.escape(f'{line[name]:.4g}')}  ", said), name
    show.main(["out"])
    text, wrong = capsys.readouterr().out, sum(not record["correct"] for record in records)
    assert text.count("  feedback  │ Say \\x1b[2Jmore.\n            │ Episode 9:") == text.count("  wrong") == wrong
    fit(*flags, "--reward-weights 2 -0.5 --out without")
    assert same_weights("out", "without")


@pytest.mark.parametrize("weights, cause", [("1 1", "one finite"), ("nan", "one finite"), ("0", "not all be 0")])
def test_weights_that_cannot_be_meant_are_refused(weights, cause):
    with pytest.raises(UserError, match=cause):
        fit(job("grpo", "tiny"), "--reward-weights", weights)


def test_the_steps_line_has_a_forks_own_numbers(fresh, algorithms, capsys):
    def prepare(*args):
        return train.prepare_rows(*args)[0], {"mine": torch.tensor(2.5), "count": np.int64(3), "names": ["a"], "s": "a"}

    algorithms["sft"] = replace(algorithms["sft"], prepare=prepare)
    fit(job("sft", fresh), "--steps 1")
    assert re.search(
        r"step 1/1  mine 2.5  count 3  loss \S+  grad_norm \S+  lr \S+  seconds \S+\n", capsys.readouterr().out
    )


BAD = ["'1'", "[1.0]", "(1, 'good')", "{}", "{'score': 1}", "{'reward': 'good'}", "{'reward': float('inf')}", "1j"]
BAD += [f"{{'reward': 1, {more}}}" for more in ["'correct': 0.5", "'correct': 'no'", "'a': [1]", "'feedback': 3"]]
BAD += ["{'reward': 1, 'a': {'b': 1}}", "__import__('numpy').ones(2)"]


@pytest.mark.parametrize("value", BAD)
def test_a_dry_run_finds_any_other_value_before_the_weights_load(fresh, value, monkeypatch):
    monkeypatch.setattr("nanorl.weights.hf.folder_weights", None)
    flags = job("grpo", fresh)
    Path("reward.py").write_text(f"def vowels(completion, row):\n    return {value}\n")
    with pytest.raises(UserError, match="the reward vowels: on the row .* 'A made-up reply.': "):
        fit(flags, "--dry-run")


@pytest.mark.parametrize("algo", ["grpo", "sft --eval-data sums.jsonl --reward reward.py:vowels"])
def test_a_dry_run_calls_each_function_once_and_loads_no_reward_model(fresh, algo, capsys, monkeypatch):
    fit(job("reward", fresh), "--steps 0 --out judge")
    monkeypatch.setattr("nanorl.weights.hf.folder_weights", None)
    flags = job(algo, fresh)
    Path("reward.py").write_text("def vowels(completion, row):\n    print('called')\n    return True\n")
    fit(flags, "--reward judge/model --dry-run")
    said = capsys.readouterr().out
    assert said.count("called") == 1 and "gets {'reward/vowels': 1.0, 'correct': True}" in said


def test_a_wrong_value_in_a_later_step_loses_nothing(fresh):
    def reward(completion, row):
        return [1] if len(metrics()) == 2 else len(completion)

    with pytest.raises(UserError, match=r"it returned \[1\]"):
        train.fit(algo="grpo", model=fresh, data=ROWS, reward=reward, max_new_tokens=3, out="out")
    assert saved() == [2]


@pytest.mark.parametrize(
    "result",
    [
        "won, self.turns == 3",
        "{'reward': 0.1, 'correct': won, 'feedback': f'turn {self.turns}', 'steps': 1}, self.turns == 3",
        "0.1, self.turns == 3, {'correct': won, 'feedback': f'turn {self.turns}', 'steps': 1}",
    ],
)
def test_an_environments_last_verdict_and_feedback_count(result):
    flags = episodic("grpo", brief_model()[1], "Own")
    with open("env.py", "a") as file:
        file.write(
            "class Own(Three):\n    def __init__(self, row):\n"
            "        self.turns, self.odd = 0, len(row['prompt']) % 2\n"
            "    def step(self, reply):\n        self.turns += 1\n        won = (self.turns + self.odd) % 3 == 0\n"
            f"        return [{{'role': 'user', 'content': 'Again.'}}], {result}\n"
        )
    (line,) = fit(flags, "--steps 0 --eval-data sums.jsonl --max-new-tokens 200 --eval-samples 1")
    records = [record for record in metrics(name="eval_samples.jsonl") if "for_pass_at_k" in record]
    right = [(r["turns"] + len(r["episode"][0]["content"]) % 2) % 3 == 0 for r in records]
    assert [record["correct"] for record in records] == right and 0 < line["eval/pass@1"] == approx(fmean(right))
    if "feedback" in result:
        assert all(r["feedback"] == f"turn {r['turns']}" and r["env"]["steps"] == r["turns"] for r in records)


@pytest.mark.parametrize("part", ["", "/model", "/adapter", "/best/adapter"])
def test_generate_names_a_runs_own_reward_and_neither_runs_it_nor_grades_by_number(fresh, part, capsys):
    fit(job("grpo", fresh), "--steps 1 --lora-rank 2 --eval-data sums.jsonl --keep-best reward")
    Path("reward.py").write_text("raise SystemExit")
    write_rows("a.jsonl", [{"question": "?", "answer": "1"}])
    capsys.readouterr()
    generate.main(f"--model out{part} --data a.jsonl --max-new-tokens 2".split())
    said = capsys.readouterr().out
    assert "trained with --reward reward.py:vowels" in said and not re.search("accuracy|reward/|reward \\d", said)


@pytest.mark.parametrize(
    "answer, graded",
    [(4, True), ("$1,250", True), ("2 + 2 = 4\n#### 4", True), ("SELECT a FROM t LIMIT 1", False)]
    + [("SELECT a FROM t WHERE b = 3", False), (None, False)],
)
def test_generate_grades_by_number_only_rows_whose_answers_are_numbers(fresh, answer, graded, capsys):
    write_rows("a.jsonl", [{"question": "?", "answer": answer}])
    generate.main(f"--model {fresh} --data a.jsonl --max-new-tokens 2".split())
    said = capsys.readouterr().out
    assert ("accuracy" in said) == graded != ("are not graded" in said)
