"""Compare runs in one table: python -m nanorl.compare runs/A runs/B."""

from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import numpy as np
import tyro

from nanorl.io.terminal import run_main, say
from nanorl.runtime.flags import given_flags
from nanorl.runtime.folder import METRICS_LOG, SCORES_LOG
from nanorl.runtime.report import read_log
from nanorl.runtime.result import MEASURES, by_seed, judge, settings_of


@dataclass(frozen=True)
class Flags:
    """The settings that differ, the held-out scores, and each run's paired difference from the first."""

    runs: tyro.conf.Positional[tuple[Path, ...]]


def score_cells(runs: list[Path]) -> list[str]:
    """The main measure, and its first, best and last value. Those of several runs are means."""
    logs = [read_log(run / METRICS_LOG) for run in runs]
    for measure in MEASURES:
        curves = [[value for line in log if (value := line.get(f"eval/{measure}")) is not None] for log in logs]
        if all(curves):
            points = [(curve[0], min(curve) if measure == "loss" else max(curve), curve[-1]) for curve in curves]
            return [measure, *(f"{fmean(values):.4g}" for values in zip(*points))]
    return ["nothing held out", "", "", ""]


def difference(baseline: list[Path], runs: list[Path]) -> str:
    """Between the last scores of the same examples, each averaged over its runs."""
    sides = [[(read_log(run / SCORES_LOG) or [{}])[-1] for run in side] for side in (baseline, runs)]
    if len(kinds := {line.get("kind") for side in sides for line in side}) > 1 or None in kinds:
        return "not measured alike"
    before, after = (np.array([line["values"] for line in side], float).mean(0) for side in sides)
    verdict, change = judge(sides[0][0]["measure"], before, after)
    return f"{change}: {verdict}"


def main(args: list[str]) -> None:
    runs = Flags(**given_flags(Flags, args, "runs")).runs
    settings, groups = {run: settings_of(run) for run in runs}, by_seed(runs)
    names = dict.fromkeys(name for values in settings.values() for name in values)
    differing = [name for name in names if len({str(values.get(name)) for values in settings.values()}) > 1]
    table = [["run", *(name.replace("_", "-") for name in differing), "measure", "first", "best", "last", "difference"]]
    for some in [*([run] for run in runs), *(group for group in groups if len(group) > 1)]:
        label, baseline = (some[0], [runs[0]]) if len(some) == 1 else (f"mean of {len(some)} seeds", groups[0])
        shown = settings[some[0]] | {"seed": " ".join(str(settings[run]["seed"]) for run in some)}
        cells = [label, *(shown.get(name, "auto") for name in differing), *score_cells(some)]
        table.append([*map(str, cells), "" if some == baseline else difference(baseline, some)])
    widths = [max(map(len, column)) for column in zip(*table)]
    for row in table:
        say("  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip())


if __name__ == "__main__":
    run_main(main)
