"""Draw the curves of one or more runs: python -m nanorl.plot runs/A runs/B."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tyro

from nanorl.errors import blame, require
from nanorl.io.terminal import import_extra, run_main
from nanorl.runtime.flags import given_flags
from nanorl.runtime.folder import METRICS_LOG
from nanorl.runtime.report import read_log
from nanorl.runtime.result import by_seed

# Each algorithm logs only some of these.
CURVES = "reward accuracy loss margin kd kl turns reply_length entropy value_loss balance rollout_gap grad_norm".split()


@dataclass(frozen=True)
class Flags:
    """Lines are training batches, smoothed, and dots are held-out rows. A band is the range over seeds."""

    runs: tyro.conf.Positional[tuple[Path, ...]]
    out: Path = Path("curves.png")
    curves: tuple[str, ...] = tuple(CURVES)
    """Keys of metrics.jsonl."""


def smoothed(values: np.ndarray) -> np.ndarray:
    """A centred moving mean over a tenth of the steps. It narrows towards the ends, which so keep their values."""
    reaches = [min(len(values) // 20, i, len(values) - 1 - i) for i in range(len(values))]
    return np.array([values[i - reach : i + reach + 1].mean() for i, reach in enumerate(reaches)])


def draw(axes: Any, logs: list[list[dict]], key: str, color: str, label: str | None) -> None:
    """The mean and the range of the runs' curves, at the steps that all have. A lone run's raw values are faint."""
    points = [{line["step"]: line[key] for line in log if line.get(key) is not None} for log in logs]
    steps, held_out = sorted(set(points[0]).intersection(*points)), key.startswith("eval/")
    raw = np.array([[its[step] for step in steps] for its in points], float)
    curves = raw if held_out else np.array([*map(smoothed, raw)])
    axes.plot(steps, curves.mean(0), "o:" if held_out else "-", color=color, label=label)
    if len(logs) > 1:
        axes.fill_between(steps, curves.min(0), curves.max(0), color=color, alpha=0.2, linewidth=0)
    elif not held_out:
        axes.plot(steps, raw[0], color=color, alpha=0.25)


def main(args: list[str]) -> None:
    flags = Flags(**given_flags(Flags, args, "runs"))
    runs = {run: read_log(run / METRICS_LOG) for run in flags.runs}
    for run, lines in runs.items():
        require(lines, f"nothing to plot: {run / METRICS_LOG} has no steps, or does not exist")
    logged = {key.removeprefix("eval/") for lines in runs.values() for line in lines for key in line}
    rewarded = any("reward" in line for lines in runs.values() for line in lines)
    names = [name for name in flags.curves if name in logged and (name != "reward" or rewarded)]
    require(names, "nothing to plot: no run has logged any of --curves")
    columns = min(len(names), 3)
    rows = math.ceil(len(names) / columns)
    size = 4 * columns, 2.8 * rows + 0.6
    figure = import_extra("matplotlib.figure", "plot").Figure(figsize=size, layout="constrained")
    for place, name in enumerate(names, 1):
        axes = figure.add_subplot(rows, columns, place, title=name, xlabel="step")
        axes.locator_params("x", integer=True)
        for number, group in enumerate(by_seed(flags.runs)):
            for key, label in [(name, " ".join(map(str, group))), (f"eval/{name}", None)]:
                draw(axes, [runs[run] for run in group], key, f"C{number}", label)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=columns, title=Flags.__doc__)
    with blame(flags.out, ValueError):
        figure.savefig(flags.out, dpi=110)
    print(f"Wrote {flags.out}")


if __name__ == "__main__":
    run_main(main)
