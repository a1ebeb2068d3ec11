"""What the user sees: lines on the terminal, a progress bar, the JSONL logs and, if asked, Weights & Biases."""

import json
import math
import os
import shlex
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import fmean

from tqdm import tqdm

from nanorl.config import Config, settings
from nanorl.distributed import on_first_rank, rank, world_size
from nanorl.errors import blame
from nanorl.optim import State

LOGS = ("metrics.jsonl", "samples.jsonl")
SHOWN = (
    "reward kl turns reply_length cut_off flat_groups entropy rollout_gap loss accuracy grad_norm lr seconds".split()
)
OVER_ALL_UPDATES = ("approx_kl", "clip_fraction")
NO_SIGNAL = (
    "no group has signal: a prompt's replies all get the same reward, so nothing is learned. Unless the task is "
    "solved, check the reward against samples.jsonl, or raise --group-size or --temperature."
)
CUT_OFF = "most replies are cut off. Raise --max-new-tokens or, with --env, --max-turns or --max-len."
WARNINGS = {"flat_groups": (0.999, NO_SIGNAL), "cut_off": (0.5, CUT_OFF)}


def printable(text: str) -> str:
    """Text from data or a model, with what a terminal would obey written out."""
    return "".join(c if c >= " " and not "\x7f" <= c <= "\x9f" or c in "\n\t" else repr(c)[1:-1] for c in text)


def say(text: str) -> None:
    if rank() == 0:
        tqdm.write(printable(text))
        sys.stdout.flush()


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
    script, args = ["-m", spec.name] if spec else sys.argv[:1], sys.argv[1:]
    out = [] if ("--out", f"{cfg.out}") in pairwise(args) else ["--out", f"{cfg.out}"]
    machines = "  # on every machine, with your rendezvous flags" if 0 < ranks < world_size() else ""
    return f"Saved step {step}. To resume:\n  {shlex.join([*launcher, *script, *args, *out])}{machines}"


def next_commands(cfg: Config, classifier: bool) -> str:
    use = "torchrun -m nanorl.train --algo grpo --reward" if classifier else "python -m nanorl.generate --model"
    return f"{use} {shlex.quote(f'{cfg.out}/model')}\n  python -m nanorl.plot {shlex.quote(f'{cfg.out}')}"


def rewind(path: Path, step: int) -> None:
    """Cut a log back to the end of `step`. What follows, torn or whole, is about to be done again."""
    with suppress(FileNotFoundError), path.open("rb+") as file:
        size = 0
        for line in file:
            if not (step and line.endswith(b"\n") and line.startswith(b"{") and json.loads(line)["step"] <= step):
                break
            size += len(line)
        file.truncate(size)


def append(path: Path, step: int, records: list[dict]) -> None:
    with path.open("a", encoding="utf-8") as file:
        for record in records:
            valid = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in record.items()}
            file.write(json.dumps({"step": step} | valid) + "\n")


@contextmanager
def reporter(cfg: Config, state: State, total: int) -> Iterator[Callable[[dict], None]]:
    """Gives `report(metrics)`, which all ranks call after a step. A terminal gets a bar, a file gets a line a step."""
    out, streaks, warned, tracker = Path(f"{cfg.out}"), dict.fromkeys(WARNINGS, 0), set[str](), None
    for log in LOGS:
        on_first_rank(partial(rewind, out / log, state.step))

    def write(metrics: dict) -> None:
        if samples := metrics.pop("samples", None):
            append(out / "samples.jsonl", state.step, samples)
        append(out / "metrics.jsonl", state.step, [metrics])
        if tracker:
            tracker.log({"step": state.step} | metrics)
        if state.step and bar.disable:
            say(f"step {state.step}/{total}  {summary(metrics, SHOWN)}")
        elif state.step:
            bar.set_postfix_str(summary(metrics, SHOWN), refresh=False)
            bar.update()
        if state.bad_steps:
            say(f"warning: the gradient at step {state.step} is not finite, so its update was skipped.")
        for name, (limit, warning) in WARNINGS.items():
            streaks[name] = streaks[name] + 1 if metrics.get(name, 0) > limit else 0
            if streaks[name] >= min(3, max(state.step, 1)) and name not in warned:  # later on, once is chance
                warned.add(name)
                say(f"warning: at step {state.step}, {warning}")

    with ExitStack() as stack:
        if cfg.wandb and rank() == 0:
            with blame("--wandb (the extra `.[wandb]` installs it)", Exception):
                import wandb

                options: dict = dict(id=state.run_id, resume="allow", name=out.name, dir=out, config=settings(cfg))
                tracker = stack.enter_context(wandb.init(project=cfg.wandb, **options))
            tracker.define_metric("*", step_metric="step")
        form = "{n}/{total} |{bar:10}| {remaining} left{postfix}"
        bar = tqdm(total=total, initial=state.step, disable=rank() > 0 or None, bar_format=form, dynamic_ncols=True)
        stack.enter_context(bar)
        yield lambda metrics: on_first_rank(lambda: write(metrics))
