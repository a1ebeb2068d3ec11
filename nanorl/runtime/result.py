"""Whether a run helped: its held-out scores before and after, and how sure the difference is.

Each evaluation adds a line to scores.jsonl, with the main measure's value for every held-out example.
"""

import math
import shlex
from collections import Counter
from pathlib import Path

import numpy as np
import yaml
from numpy.typing import ArrayLike

from nanorl.errors import blame
from nanorl.io.files import read_json
from nanorl.io.terminal import say
from nanorl.run import Run
from nanorl.runtime.folder import METRICS_LOG, SCORES_LOG, Folder
from nanorl.runtime.report import read_log

MEASURES = ("accuracy", "reward", "loss")  # the main one is the first that a run has
NOT_MEASURED = "Nothing was held out, so the model was not measured. For that, give --eval-share 0.1 or --eval-data."


def paired_interval(differences: np.ndarray, draws: int = 4000) -> tuple[float, float]:
    """The 95% interval of a mean difference: the middle 95% of the means of random halves.

    It excludes 0 just when a sign-flip test does, so it also holds for a few scores of 0 or 1. Hartigan 1969, "Using
    Subsample Values as Typical Values", JASA 64.
    """
    halves = np.random.RandomState(0).randint(2, size=(draws, len(differences)), dtype=bool)
    sums, sizes = np.einsum("dn,n->d", halves, differences), halves.sum(1)
    means = sums / sizes.clip(1)
    lows, highs = (np.sort(np.where(sizes, means, extreme)) for extreme in (-math.inf, math.inf))  # if a half is empty
    return lows[draws // 40], highs[-1 - draws // 40]


def judge(measure: str, before: ArrayLike, after: ArrayLike) -> tuple[str, str]:
    """The verdict, and the change with its interval. An example with no score on either side is left out."""
    differences = np.array(after, float) - np.array(before, float)
    differences = differences[np.isfinite(differences)]
    low, high = paired_interval(differences)
    verdict = "no measurable change" if low <= 0 <= high else "better" if (low > 0) != (measure == "loss") else "worse"
    interval = f"95% interval {low:+.3g} to {high:+.3g}" if math.isfinite(low) else "too few examples for an interval"
    return verdict, f"{mean_of(differences):+.3g} ({interval})"


def mean_of(values: list | np.ndarray) -> float:
    known = [value for value in values if value is not None]
    return sum(known) / len(known) if known else math.nan


def result_of(out: Path) -> tuple[str, str]:
    """The verdict and the run's last line. The last evaluation is compared with the first that measured the same."""
    if not (scores := read_log(out / SCORES_LOG)):
        return "", f"Result: none, since {out / SCORES_LOG} has no scores."
    last, same = scores[-1], [line for line in scores if line["scale"] == scores[-1]["scale"]]
    first, measure = same[0], f"{last['measure']} on {len(last['values']):,} held-out examples"
    before, after = (f"{mean_of(line['values']):.4g}" for line in (first, last))
    if first is last:
        return "", f"Result: the {measure} is {after}, with no earlier evaluation of the same kind to compare."
    verdict, change = judge(last["measure"], first["values"], last["values"])
    since = f" at step {first['step']}" * (first["step"] > 0)
    return verdict, f"Result: {verdict}. The {measure} went from {before}{since} to {after}, by {change}."


def better_than_last(out: Path) -> str:
    """If the model in best/ was trained, and has beaten the last one, how."""
    best, last = read_json(out / "best/best.json"), (read_log(out / METRICS_LOG) or [{}])[-1]
    if not best["step"] or (value := last.get(best["metric"])) in (None, best["value"]):
        return ""
    return f"at step {best['step']}, {best['metric']} was {best['value']:.4g}, and at the end {value:.4g}"


def say_result(run: Run, folder: Folder) -> None:
    """A run's last lines. They recommend no model that is worse than the starting one."""
    out, model, scores = folder.out, shlex.quote(str(folder.out / "model")), run.algo.classifier
    verdict, result = result_of(out) if folder.held_out or folder.questions else ("", NOT_MEASURED)
    say(f"The model is in {model}.")
    if run.token_ids:
        say(f"To serve it, use {model}: vLLM refuses the adapter's token rows, and SGLang ignores them.")
    if better := (out / "best/best.json").exists() and better_than_last(out):
        say(f"Use {(model := shlex.quote(str(out / 'best')))} instead: {better}.")
    use = "torchrun -m nanorl.train --algo grpo --reward" if scores else "python -m nanorl.generate --model"
    steps = f"Next:\n  {use} {model}\n  python -m nanorl.plot {shlex.quote(str(out))}"
    say("Keep the starting model, or try again with a lower --lr." if verdict == "worse" and not better else steps)
    say(result)


def settings_of(run: Path) -> dict:
    with blame(run / "config.yaml", yaml.YAMLError):
        return yaml.safe_load((run / "config.yaml").read_bytes())


def by_seed(runs: tuple[Path, ...]) -> list[list[Path]]:
    """The runs in groups that differ only in their seed. One that repeats a seed starts another group."""
    groups: dict[tuple, list[Path]] = {}
    seen = Counter[tuple]()
    for run in runs:
        settings = settings_of(run) if (run / "config.yaml").exists() else {"out": run}
        seed, rest = settings.pop("seed", None), str(settings)
        groups.setdefault((rest, seen[rest, seed]), []).append(run)
        seen[rest, seed] += 1
    return list(groups.values())
