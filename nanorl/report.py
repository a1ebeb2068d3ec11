"""What the user sees: lines on the terminal, a progress bar, the logs and, if asked, Weights & Biases."""

import os
import shlex
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import pairwise
from pathlib import Path
from statistics import fmean

from tqdm import tqdm

from nanorl.config import Config, settings
from nanorl.distributed import rank, world_size
from nanorl.errors import blame, extra
from nanorl.logs import LOGS, append, cut_after
from nanorl.optim import State
from nanorl.terminal import hidden_url, show, waiting_for

SHOWN = (
    "reward kl turns reply_length cut_off flat_groups entropy rollout_gap loss accuracy grad_norm lr seconds".split()
)
OVER_ALL_UPDATES = ("approx_kl", "clip_fraction")
NO_SIGNAL = (
    "no group has signal: a prompt's replies all get the same reward, so nothing is learned. Unless the task is "
    "solved, check the reward against samples.jsonl, or raise --group-size or --temperature."
)
CUT_OFF = "most replies are cut off. Raise --max-new-tokens or, with --env, --max-turns or --max-len."
DIVERGED = (
    "5 steps in a row had no finite gradient; lower --lr or change --dtype. If the weights have diverged, also remove "
    "the checkpoints since then, or choose another --out"
)
WARNINGS = {"flat_groups": (0.999, NO_SIGNAL), "cut_off": (0.5, CUT_OFF)}


def say(text: str) -> None:
    if rank() == 0:
        show(text)


def summary(metrics: dict, names: list[str]) -> str:
    return "  ".join(f"{name} {metrics[name]:.4g}" for name in names if name in metrics)


def over_updates(history: list[dict]) -> dict:
    """A step logs its first update's terms. Two are 0 there, so they are means over all its updates."""
    first = history[0] if history else {}
    return first | {name: fmean(means[name] for means in history) for name in OVER_ALL_UPDATES if name in first}


def how_to_resume(cfg: Config, step: int, library: bool = False) -> str:
    if library:
        return f"Saved step {step}. To resume, make the same call with out={cfg.out!r}."
    spec, ranks = sys.modules["__main__"].__spec__, int(os.environ.get("LOCAL_WORLD_SIZE", 0))
    launcher = ["torchrun", f"--nproc-per-node={ranks}"] if ranks else ["python"]
    script, url = ["-m", spec.name] if spec else sys.argv[:1], cfg.rollout_url or ""
    args = [arg.replace(url, hidden_url(url)) for arg in sys.argv[1:]]
    out = [] if ("--out", f"{cfg.out}") in pairwise(args) else ["--out", f"{cfg.out}"]
    machines = "  # on every machine, with your rendezvous flags" if 0 < ranks < world_size() else ""
    return f"Saved step {step}. To resume:\n  {shlex.join([*launcher, *script, *args, *out])}{machines}"


def next_commands(cfg: Config, classifier: bool) -> str:
    use = "torchrun -m nanorl.train --algo grpo --reward" if classifier else "python -m nanorl.generate --model"
    return f"{use} {shlex.quote(f'{cfg.out}/model')}\n  python -m nanorl.plot {shlex.quote(f'{cfg.out}')}"


@contextmanager
def tracking(cfg: Config, run_id: str) -> Iterator[Callable[[dict], None]]:
    """Gives the function that logs to Weights & Biases, if the run does."""
    if not cfg.wandb or rank() > 0:
        yield lambda metrics: None
        return
    out, code = Path(f"{cfg.out}"), 1
    with blame("--wandb", Exception):
        wandb, secret = extra("wandb", "wandb"), "@" in f"{cfg.rollout_url}"
        options: dict = dict(id=run_id, resume="allow", name=out.name, dir=out, config=settings(cfg))
        # Its record of the machine has the command line.
        tracker = wandb.init(project=cfg.wandb, settings=wandb.Settings(x_disable_meta=secret), **options)
        tracker.define_metric("*", step_metric="step")
    try:
        yield tracker.log
        code = 0
    finally:
        with suppress(Exception), waiting_for("Weights & Biases to take the last metrics"):
            tracker.finish(code)


@contextmanager
def reporter(cfg: Config, state: State, total: int) -> Iterator[Callable[[dict], None]]:
    """Gives `report(metrics)`, for after a step. A terminal gets a bar, a file gets a line a step.

    A log that cannot be written is named once, and training goes on.
    """
    out, streaks, warned = Path(f"{cfg.out}"), dict.fromkeys(WARNINGS, 0), set[str]()

    def warn_once(subject: str, warning: str) -> None:
        if subject not in warned:
            warned.add(subject)
            say(f"warning: at step {state.step}, {warning}")

    def attempt(log: str, write: Callable, *args: object) -> None:
        try:
            write(*args)
        except Exception as error:
            warn_once(log, f"{log} cannot be written, so it will have gaps: {error}")

    def report(metrics: dict) -> None:
        if rank() == 0:
            line = {name: value for name, value in metrics.items() if name != "samples"}
            for log, records in zip(LOGS, ([line], metrics.get("samples"))):
                if records:
                    attempt(log, append, out / log, state.step, records)
            attempt("--wandb", track, {"step": state.step} | line)
        state.unlogged = {}
        if state.step and bar.disable:
            say(f"step {state.step}/{total}  {summary(metrics, SHOWN)}")
        elif state.step:
            bar.set_postfix_str(summary(metrics, SHOWN), refresh=False)
            bar.update()
        if state.bad_steps:
            say(f"warning: the gradient at step {state.step} is not finite, so its update was skipped.")
        for name, (limit, warning) in WARNINGS.items():
            streaks[name] = streaks[name] + 1 if metrics.get(name, 0) > limit else 0
            if streaks[name] >= min(3, max(state.step, 1)):  # later on, once is chance
                warn_once(name, warning)

    logged, form = state.step - bool(state.unlogged), "{n}/{total} |{bar:10}| {remaining} left{postfix}"
    for log in LOGS if rank() == 0 else ():
        attempt(log, cut_after, out / log, logged if state.step else -1)
    with (
        tracking(cfg, state.run_id) as track,
        tqdm(total=total, initial=logged, disable=rank() > 0 or None, bar_format=form, dynamic_ncols=True) as bar,
    ):
        try:
            yield report
        finally:
            if state.unlogged:  # its evaluation failed
                report(state.unlogged)
