"""A run's result and its interval, and the commands that set runs side by side."""

import re
from pathlib import Path

import numpy as np
import pytest
from helpers import fit, job, launch, metrics, sums, write_rows
from matplotlib.figure import Figure
from pytest import approx

from nanorl import compare, plot
from nanorl.runtime.result import judge, paired_interval

SEVENS = "--data train.jsonl --eval-data held.jsonl --steps 30 --batch-size 4"
GRADED = "--reward number --max-new-tokens 3"


@pytest.fixture(autouse=True)
def sevens(scratch):
    """Every answer is 7, or in wrong.jsonl 8."""
    for name, numbers, answer in [("train", range(20), 7), ("held", range(20, 32), 7), ("wrong", range(20), 8)]:
        write_rows(f"{name}.jsonl", [{"question": f"{n}?", "answer": answer} for n in numbers])


def last_lines(capsys):
    return capsys.readouterr().out.rpartition("The model is in")[2].splitlines()


NOISE = {
    "right or wrong": lambda random, n: random.rand(n) < np.linspace(0, 1, n),
    "nearly all right": lambda random, n: random.rand(n) < 0.97,
    "skewed rewards": lambda random, n: random.lognormal(0, 2, n),
}


@pytest.mark.slow
@pytest.mark.parametrize("count", [4, 12, 100])
@pytest.mark.parametrize("kind", NOISE)
def test_with_no_real_difference_at_most_6_percent_of_results_claim_one(kind, count):
    random, scores = np.random.RandomState(count), NOISE[kind]
    verdicts = [judge("reward", scores(random, count), scores(random, count))[0] for _ in range(5000)]  # ±0.3%
    assert verdicts.count("no measurable change") >= 0.94 * len(verdicts)


def test_the_interval_of_many_examples_is_the_normal_one():
    differences = np.random.RandomState(1).normal(0.3, 2, 900)
    mean, error = differences.mean(), differences.std() / 30
    assert paired_interval(differences) == approx((mean - 1.96 * error, mean + 1.96 * error), abs=0.1 * error)


@pytest.mark.parametrize("gained, verdict", [(1, "no measurable change"), (5, "no measurable change"), (6, "better")])
def test_gained_questions_count_as_in_the_sign_test(gained, verdict):
    before, after = [0] * 60, [1] * gained + [0] * (60 - gained)
    assert judge("accuracy", before, after)[0] == judge("loss", after, before)[0] == verdict
    assert judge("reward", [*before, None], [*after, 1])[0] == verdict


def test_a_run_ends_with_whether_it_helped(fresh, capsys):
    fit(SEVENS, GRADED, "--lr 1e-2 --model", fresh)
    lines = last_lines(capsys)
    expected = "Result: better. The accuracy on 12 held-out examples went from 0 to 1, by +1 (95% interval +1 to +1)."
    assert lines[-1] == expected and "nanorl.generate --model out/model" in lines[2]
    fit(SEVENS, GRADED, "--lr 1e-2 --model", fresh)  # it has already finished
    assert last_lines(capsys) == lines
    fit(SEVENS.replace("train.", "wrong."), GRADED, "--lr 1e-2 --model out --out worse")
    lines = last_lines(capsys)
    assert lines[-1].startswith("Result: worse.") and lines[1:-1] == [lines[1]] and "Keep the starting" in lines[1]
    fit(SEVENS, GRADED, "--lr 1e-9 --model out --out same")
    assert last_lines(capsys)[-1].startswith("Result: no measurable change.")


@pytest.mark.parametrize(
    "algo, measure", [("sft", "loss"), ("dpo", "loss"), ("reward", "accuracy"), ("grpo", "reward")]
)
def test_the_scores_are_one_an_example_and_their_mean_is_the_metric(algo, measure, fresh, capsys):
    log = fit(job(algo, fresh), "--eval-data sums.jsonl --micro-tokens 100")
    for line, scores in zip([log[0], log[-1]], metrics(name="scores.jsonl"), strict=True):
        assert len(scores["values"]) == 11 and np.mean(scores["values"]) == approx(line[f"eval/{measure}"], rel=1e-5)
    assert (
        f"The {measure} on 11 held-out examples went from {log[0][f'eval/{measure}']:.4g} to" in last_lines(capsys)[-1]
    )


@pytest.mark.slow
def test_two_ranks_print_the_result_once(fresh):
    said = launch(job("sft", fresh), "--eval-data sums.jsonl --out out", ranks=2)
    assert len(re.findall("Result: better. The loss on 11 held-out", said)) == 1


def test_without_held_out_data_the_last_line_says_how_to_measure(fresh, capsys):
    fit(job("sft", fresh))
    assert re.match("Nothing was held out.*--eval-share", last_lines(capsys)[-1])


def test_scores_of_other_rows_are_not_compared(fresh, capsys):
    fit(job("sft", fresh), "--eval-data held.jsonl --steps 1")
    fit(job("sft", fresh), "--eval-data wrong.jsonl --steps 2")
    assert "with no earlier evaluation of the same kind" in last_lines(capsys)[-1]
    fit(job("sft", fresh), "--eval-data wrong.jsonl --steps 3")
    assert " at step 2 to " in last_lines(capsys)[-1]


def test_the_best_model_is_recommended_only_if_it_beats_the_last(fresh, capsys):
    flags = "--data wrong.jsonl --eval-data held.jsonl --eval-every 2 --keep-best loss --lr 1e-2 --model", fresh
    fit(*flags, "--steps 2")
    assert "best" not in "".join(last_lines(capsys))
    fit(*flags, "--steps 30")
    lines = last_lines(capsys)
    assert lines[1].startswith("Use out/best instead") and lines[3].endswith("--model out/best")


def test_compare_shows_what_differs_and_averages_seeds(fresh, capsys):
    runs = {f"{lr}-{seed}": f"--lr {lr} --seed {seed}" for lr in ("1e-9", "1e-2") for seed in (0, 1)}
    for out, flags in runs.items():
        fit(SEVENS, GRADED, flags, "--out", Path(out), "--model", fresh)
    write_rows("other.jsonl", sums())
    fit(SEVENS, "--eval-data other.jsonl --steps 1 --out other --model", fresh)
    capsys.readouterr()
    compare.main([*runs])
    table = [re.split(r"  +", line) for line in capsys.readouterr().out.splitlines()]
    assert table[0] == ["run", "lr", "seed", "measure", "first", "best", "last", "difference"]
    assert table[1] == ["1e-9-0", "1e-09", "0", "accuracy", "0", "0", "0"]
    assert table[2][-1] == "+0 (95% interval +0 to +0): no measurable change"
    assert table[6] == [
        "mean of 2 seeds",
        "0.01",
        "0 1",
        "accuracy",
        "0",
        "1",
        "1",
        "+1 (95% interval +1 to +1): better",
    ]
    compare.main(["1e-2-0", "other"])
    assert capsys.readouterr().out.endswith("not measured alike\n")


def test_plot_smooths_and_draws_seeds_as_a_mean_and_a_band(monkeypatch):
    random, figures = np.random.RandomState(0), []
    for run, (seed, lr, level) in dict(a=(0, 1, 1.0), b=(1, 1, 3.0), c=(0, 2, 9.0)).items():
        Path(run).mkdir()
        Path(run, "config.yaml").write_text(f"seed: {seed}\nlr: {lr}")
        write_rows(f"{run}/metrics.jsonl", [dict(step=n, loss=level + random.randn()) for n in range(400)])
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: figures.append(figure))
    plot.main(["a", "b", "c"])
    (axes,) = figures[0].axes
    curves = {line.get_label(): line.get_ydata()[20:-20] for line in axes.lines}
    assert abs(curves["a b"] - 2).max() < 0.4 and abs(curves["c"] - 9).max() < 0.5
    heights = axes.collections[0].get_paths()[0].vertices[:, 1]
    assert np.percentile(heights, [25, 75]) == approx([1, 3], abs=0.15)
