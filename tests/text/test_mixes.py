"""Several sources in one run: their weights, their layouts, and their own held-out figures."""

import json
import re
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from helpers import VOWELS, fit, setup, sums, write_rows
from pytest import approx

from nanorl.errors import UserError
from nanorl.runtime import draw
from nanorl.step import shares_of


@pytest.fixture
def mix(fresh):
    write_rows("big.jsonl", sums(33)[3:])
    write_rows("small.jsonl", sums(3))
    return f"--model {fresh} --data big.jsonl small.jsonl --batch-size 4 --lr 1e-3"


def test_each_source_has_its_share_at_every_step_and_goes_through_its_own_epochs(mix):
    run, _ = setup(mix, "--data-weights 1 3 --epochs 8")
    batches = [[e.number for e in draw(run, step)] for step in range(run.steps)]
    assert [len(batch) for batch in batches] == ([4] * 8 + [1]) * 8
    assert all(sum(n < 30 for n in batch) == 1 for batch in batches if len(batch) == 4)
    big, small = ([n for n in sum(batches, []) if (n < 30) == first] for first in (True, False))
    assert (len(big), len(small)) == (66, 198) and sorted(big[:30]) == sorted(big[30:60]) == list(range(30))
    orders = Counter(tuple(small[i : i + 3]) for i in range(0, 198, 3))
    assert len(orders) == 6 and all(sorted(order) == [30, 31, 32] for order in orders)


def test_counts_never_fall_and_stay_near_their_shares():
    rng = np.random.RandomState(0)
    for weights in [(1, 0, 2), (0, 1), (1, 0), (0.9, 0.1), (1e-9, 1e9), *(rng.rand(n) for n in range(1, 9))]:
        for start in (0, 10**13):
            counts = np.array([shares_of(start + total, weights) for total in range(200)])
            assert (np.diff(counts, axis=0) >= 0).all() and (counts.sum(1) == start + np.arange(200)).all()
            assert abs(counts - np.outer(counts.sum(1), weights) / sum(weights)).max() <= len(weights) / 2


def test_a_mix_resumes_only_with_weights_in_the_same_proportion(mix):
    fit(mix, "--steps 1 --data-weights 1 3")
    for other in ("--data-weights 1 2", ""):
        with pytest.raises(UserError, match="another --data-weights"):
            fit(mix, "--steps 2", other)
    assert len(fit("--config out/config.yaml --steps 2 --data-weights 0.25 0.75")) == 2


@pytest.mark.parametrize("weights", ["1", "1 1 1", "0 0", "2 -1", "1 nan", "nan 1", "1 inf"])
def test_weights_that_give_no_shares_are_refused(weights, mix):
    with pytest.raises(UserError, match="--data-weights"):
        fit(mix, f"--data-weights {weights}")


@pytest.mark.parametrize(
    "flags, expected",
    [("--data-weights 9 1 --steps 5", [(90, 0.6), (10, 0.667)]), ("--epochs 2", [(90.9, 2), (9.1, 2)])],
)
def test_a_dry_run_shows_each_sources_share_and_how_often_it_is_seen(flags, expected, mix, capsys):
    fit(mix, flags, "--dry-run")
    found = re.findall(r"examples, (\S+)% of the mix, each seen (\S+) times", capsys.readouterr().out)
    assert [tuple(map(float, pair)) for pair in found] == expected


def test_columns_apply_to_the_sources_that_have_their_keys(fresh, capsys):
    write_rows("odd.jsonl", [{"problem": "1?", "solution": {"text": "One."}}])
    write_rows("usual.jsonl", [{"question": "2?", "answer": "Two."}])
    flags = f"--model {fresh} --columns '{{prompt: problem, completion: solution.text}}' --dry-run --data"
    for _ in ("encoded", "cached"):
        fit(flags, "odd.jsonl usual.jsonl")
        said = capsys.readouterr().out
        assert (
            "⟦One." in said and "⟦Two." in said and re.findall(r"(\S+) has none of the keys", said) == ["usual.jsonl"]
        )
    fit(flags, "odd.jsonl --eval-data usual.jsonl")
    for files in ("usual.jsonl", "usual.jsonl usual.jsonl"):
        with pytest.raises(UserError, match="--columns names"):
            fit(flags, files)
    write_rows("half.jsonl", [{"question": "3?", "answer": "Three."}, {"problem": "4?", "answer": "Four."}])
    with pytest.raises(UserError, match="half.jsonl, line 1: --columns names 'problem'"):
        fit(flags, "odd.jsonl half.jsonl")


@pytest.mark.parametrize("algo", ["sft", "dpo"])
def test_each_held_out_source_has_the_figures_that_it_would_have_alone(algo, mix, capsys):
    rows = [row | {"answer": n % 2, "prompt": f"Held out: {n}"} for n, row in enumerate(sums(9))]
    write_rows("a.jsonl", rows[:2]), write_rows("b.jsonl", rows[2:]), write_rows("all.jsonl", rows)
    Path("reward.py").write_text(VOWELS)
    flags = f"{mix} --algo {algo} --steps 2 --max-new-tokens 6 --reward number reward.py:vowels --eval-data"
    both = fit(flags, "a.jsonl b.jsonl --out both")[-1]
    assert re.search(r"\n  b:  accuracy \S+  reward \S+  loss", capsys.readouterr().out)
    for name, suffix in [("a", "/a"), ("b", "/b"), ("all", "")]:
        alone = {k: v for k, v in fit(flags, f"{name}.jsonl --out {name}")[-1].items() if k.startswith("eval/")}
        assert {key: both[key + suffix] for key in alone} == approx(alone, rel=1e-4, abs=1e-6)
        assert {"eval/loss", "eval/accuracy", "eval/reward"} < alone.keys() and "eval/loss/a" not in alone
    assert both["eval/loss/a"] != approx(both["eval/loss/b"], rel=1e-3)


def test_a_reward_keeps_its_name_and_files_with_one_stem_keep_their_paths(mix):
    Path("x").mkdir()
    for path, count in [("style.jsonl", 1), ("x/big.jsonl", 2)]:
        write_rows(path, sums(count))
    Path("reward.py").write_text("def one(completion, row):\n    return True\n")
    flags = "--steps 0 --max-new-tokens 4 --reward style reward.py:one --eval-samples 2"
    (line,) = fit(mix, flags, "--eval-data style.jsonl big.jsonl x/big.jsonl")
    assert line["eval/reward/style"] == approx(line["eval/reward"] - 1) and line["eval/reward/one/style"] == 1
    assert {"eval/loss/style", "eval/loss/big.jsonl", "eval/loss/x/big.jsonl", "eval/pass@2/style"} < line.keys()


def test_a_source_that_is_too_small_for_the_held_out_share_has_no_figures(mix):
    (line,) = fit(mix, "--steps 0 --eval-share 0.1")
    assert line["eval/loss/big"] == line["eval/loss"] and "eval/loss/small" not in line


@pytest.mark.parametrize(
    "metric, step, way",
    [("loss/small", 3, "lowest"), ("max:eval/loss", 0, "highest"), ("min:loss", 3, "lowest"), ("loss", 3, "lowest")],
)
def test_keep_best_goes_the_way_that_is_asked_and_says_which(metric, step, way, mix, capsys):
    fit(mix, f"--steps 3 --eval-every 1 --eval-data big.jsonl small.jsonl --keep-best {metric}")
    assert json.loads(Path("out/best/best.json").read_text())["step"] == step
    assert f"the {way} so far" in capsys.readouterr().out


def test_a_resume_with_the_other_direction_chooses_anew(mix, capsys):
    fit(flags := f"{mix} --eval-data small.jsonl", "--steps 1 --keep-best loss")
    fit(flags, "--steps 2 --keep-best min:loss")
    assert "starts anew" not in capsys.readouterr().out
    last = fit(flags, "--steps 3 --keep-best max:loss")[-1]
    assert "starts anew" in capsys.readouterr().out
    assert json.loads(Path("out/best/best.json").read_text())["value"] == last["eval/loss"]
