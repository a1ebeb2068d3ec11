"""Draw the curves of one or more runs: python -m nanorl.plot runs/A runs/B."""

import math
from dataclasses import dataclass
from pathlib import Path

import tyro

from nanorl.errors import blame, require
from nanorl.io.terminal import import_extra, run_main
from nanorl.runtime.flags import given_flags
from nanorl.runtime.folder import METRICS_LOG
from nanorl.runtime.report import read_log

# Each algorithm logs only some of these.
CURVES = "reward accuracy loss margin kd kl turns reply_length entropy value_loss balance rollout_gap grad_norm".split()


@dataclass(frozen=True)
class Flags:
    """Lines are training batches, and dots are held-out rows."""

    runs: tyro.conf.Positional[tuple[Path, ...]]
    out: Path = Path("curves.png")
    curves: tuple[str, ...] = tuple(CURVES)
    """Keys of metrics.jsonl."""


def main(args: list[str]) -> None:
    flags = Flags(**given_flags(Flags, args, "runs"))
    runs = {run: read_log(run / METRICS_LOG) for run in flags.runs}
    logged = {key.removeprefix("eval/") for lines in runs.values() for line in lines for key in line}
    rewarded = any("reward" in line for lines in runs.values() for line in lines)
    names = [name for name in flags.curves if name in logged and (name != "reward" or rewarded)]
    require(names, "nothing to plot: give the folder of a run that has logged a step")
    columns = min(len(names), 3)
    rows = math.ceil(len(names) / columns)
    size = 4 * columns, 2.8 * rows + 0.6
    figure = import_extra("matplotlib.figure", "plot").Figure(figsize=size, layout="constrained")
    for place, name in enumerate(names, 1):
        axes = figure.add_subplot(rows, columns, place, title=name, xlabel="step")
        axes.locator_params("x", integer=True)
        for number, (run, lines) in enumerate(runs.items()):
            for key, style, label in [(name, "-", str(run)), (f"eval/{name}", "o:", None)]:
                points = [(line["step"], line[key]) for line in lines if line.get(key) is not None]
                axes.plot([x for x, _ in points], [y for _, y in points], style, color=f"C{number}", label=label)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=columns, title=Flags.__doc__)
    with blame(flags.out, ValueError):
        figure.savefig(flags.out, dpi=110)
    print(f"Wrote {flags.out}")


if __name__ == "__main__":
    run_main(main)
