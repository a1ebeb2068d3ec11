"""What the user sees: lines on the terminal, a progress bar, the logs and, if asked, Weights & Biases."""

import json
import os
import re
import shlex
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import pairwise, takewhile
from numbers import Real
from pathlib import Path

from tqdm import tqdm

from nanorl.config import Config
from nanorl.distributed import rank, world_size
from nanorl.errors import blame
from nanorl.io.files import jsonable
from nanorl.io.privacy import only_for_owner
from nanorl.io.terminal import HIDDEN, hidden_url, import_extra, say, show, waiting_for
from nanorl.optim import State
from nanorl.run import Run
from nanorl.runtime.flags import settings
from nanorl.runtime.folder import LOGS, METRICS_LOG, SAMPLES_LOG, Folder

# A step's line has the metrics that are in neither list, such as the rewards and a fork's own, and then those SHOWN.
SHOWN = "accuracy kl turns reply_length cut_off flat_groups entropy rollout_gap loss grad_norm lr seconds".split()
QUIET = "eval|seconds|tokens|updates|truncated|drift|approx_kl|clip_fraction|left_out|server_gap.*"
NO_SIGNAL = (
    "no group has signal: a prompt's replies all get the same reward, so nothing is learned. If the reward has fallen, "
    "lower --lr. If it never rose, check it against samples.jsonl, or raise --group-size or --temperature."
)
CUT_OFF = "most replies are cut off. Raise --max-new-tokens or, with --env, --max-len."
MIXED = "reset(seed) gave a group different openings for one seed, so the group's baseline mixes problems."


NO_GRADIENT = "the loss had no gradient. Check it for a `detach`, or for arguments in the wrong order"


def lacks_gradient(metrics: dict) -> bool:
    """A loss of 0 may be at its minimum, as that of flat groups is."""
    return metrics.get("grad_norm") == 0 and bool(metrics.get("loss"))


def troubles(metrics: dict) -> dict[str, bool]:
    """Each warning, and whether a step's metrics give cause for it."""
    flat, truncated = metrics.get("flat_groups", 0), metrics.get("truncated", 0)
    return {NO_SIGNAL: flat > 0.999, CUT_OFF: truncated > 0.5, f"{NO_GRADIENT}.": lacks_gradient(metrics)}


def split_seconds_(parts: dict[str, float], total: float) -> dict[str, float]:
    """If a step sampled, its time as metrics. Training is all that was neither sampling nor scoring."""
    split = dict(sample=0.0, score=0.0) | parts | dict(train=total - sum(parts.values())) if parts else {}
    parts.clear()
    return {f"seconds/{name}": value for name, value in split.items()}


def summary(metrics: dict, names: list[str]) -> str:
    return "  ".join(f"{name} {metrics[name]:.4g}" for name in names if name in metrics)


def step_line(metrics: dict) -> str:
    numbers = [name for name, value in metrics.items() if isinstance(value, Real) or getattr(value, "ndim", 1) == 0]
    others = [name for name in numbers if name not in SHOWN and not re.fullmatch(QUIET, name.split("/")[0])]
    return summary(metrics, others + SHOWN)


def how_to_resume(cfg: Config, step: int, library: bool) -> str:
    if library:
        return f"Saved step {step}. To resume, make the same call with out={cfg.out!r}."
    spec, ranks = sys.modules["__main__"].__spec__, int(os.environ.get("LOCAL_WORLD_SIZE", 0))
    launcher = ["torchrun", f"--nproc-per-node={ranks}"] if ranks else ["python"]
    script, url = ["-m", spec.name] if spec else sys.argv[:1], cfg.rollout_url or ""
    args = [arg.replace(url, hidden_url(url)) for arg in sys.argv[1:]]
    out = [] if ("--out", f"{cfg.out}") in pairwise(args) else ["--out", f"{cfg.out}"]
    machines = "  # on every machine, with your rendezvous flags" if 0 < ranks < world_size() else ""
    return f"Saved step {step}. To resume:\n  {shlex.join([*launcher, *script, *args, *out])}{machines}"


@contextmanager
def tracking(cfg: Config, out: Path, run_id: str) -> Iterator[Callable[[dict], None]]:
    """Gives the function that logs to Weights & Biases, if the run does."""
    if not cfg.wandb or rank() > 0:
        yield lambda metrics: None
        return
    code = 1
    with blame("--wandb", Exception):
        wandb, secret = import_extra("wandb", "wandb"), HIDDEN in hidden_url(cfg.rollout_url or "")
        options: dict = dict(id=run_id, resume="allow", name=out.name, dir=out.absolute(), config=settings(cfg))
        # Its metadata would include the command line, and so any password in --rollout-url.
        tracker = wandb.init(project=cfg.wandb, settings=wandb.Settings(x_disable_meta=secret), **options)
        tracker.define_metric("*", step_metric="step")
    try:
        yield tracker.log
        code = 0
    finally:
        with suppress(Exception), waiting_for("Weights & Biases to take the last metrics"):
            tracker.finish(code)


@contextmanager
def reporter(run: Run, state: State, folder: Folder) -> Iterator[Callable[[], None]]:
    """Gives the function that logs `state.unlogged`. A terminal gets a bar, and a file gets a line a step.

    A log that cannot be written gets one warning, and training goes on.
    """
    streaks, warned = Counter[str](), set[str]()

    def warn_once(subject: str, warning: str, tell: Callable = say) -> None:
        if subject not in warned:
            warned.add(subject)
            tell(f"warning: {warning}")

    def attempt(log: str, write: Callable, *args: object) -> None:
        try:
            write(*args)
        except Exception as error:
            warn_once(log, f"at step {state.step}, {log} cannot be written, so it will have gaps: {error}")

    def report() -> None:
        metrics = state.unlogged | split_seconds_(folder.world.seconds, state.unlogged.get("seconds", 0))
        line = {"step": state.step} | {name: value for name, value in metrics.items() if name != "samples"}
        folder.log.append(line)
        if rank() == 0 and metrics:
            for log, records in [(METRICS_LOG, [line]), (SAMPLES_LOG, metrics.get("samples"))]:
                if records:
                    attempt(log, append, folder.out / log, state.step, records, folder.private and log == SAMPLES_LOG)
            attempt("--wandb", track, line)
        state.unlogged = {}
        if state.step and bar.disable:
            say(f"step {state.step}/{run.steps}  {step_line(metrics)}")
        elif state.step:
            bar.set_postfix_str(step_line(metrics), refresh=False)
            bar.update()
        where = f" on rank {rank()}" * (world_size() > 1)
        if lean := state.leaner:
            flags = f"--micro-tokens {lean.layout.tokens}{' --recompute' * lean.recompute}"
            warn_once(flags, f"memory ran out{where}, so the run repeats that pass and goes on with {flags}.", show)
        if (compiler := run.compute.compiler).failure and not compiler.required:
            warn_once("compiler", f"compiling failed{where} ({compiler.failure}), so the run goes on uncompiled.", show)
        if state.bad_steps:
            say(f"warning: the gradient at step {state.step} is not finite, so its update was skipped.")
        if metrics.get("mixed_groups"):
            warn_once(MIXED, f"at step {state.step}, {MIXED}")
        for warning, seen in troubles(metrics).items():
            streaks[warning] = streaks[warning] + 1 if seen else 0
            if streaks[warning] >= min(3, max(state.step, 1)):  # later in a run, a single step may be chance
                warn_once(warning, f"at step {state.step}, {warning}")

    logged, form = state.step - bool(state.unlogged), "{n}/{total} |{bar:10}| {remaining} left{postfix}"
    for log in LOGS if rank() == 0 else ():
        attempt(log, cut_after, folder.out / log, logged if state.step else -1)
    options: dict = dict(total=run.steps, initial=logged, disable=rank() > 0 or None, bar_format=form)
    with tracking(run.cfg, folder.out, state.run_id) as track, tqdm(dynamic_ncols=True, **options) as bar:
        try:
            yield report
        finally:
            if state.unlogged:  # the step's evaluation failed
                report()


# ── The JSONL logs. A line that a full disk or an editor has garbled is skipped with a warning ──


def append(path: Path, step: int, records: list[dict], private: bool = False) -> None:
    """JSON has no NaN or infinity, so those become null."""
    valid = json.loads(json.dumps(records, default=jsonable), parse_constant=lambda _: None)
    with only_for_owner(private), path.open("a", encoding="utf-8") as file:
        file.writelines(json.dumps({"step": step} | record) + "\n" for record in valid)


def whole_lines(path: Path) -> Iterator[tuple[int, dict | None]]:
    """Each line's size and record. A last one with no end is left out: a live run may be writing it."""
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            record = None
            with suppress(ValueError, KeyError, TypeError):
                record = value if (value := json.loads(line))["step"] >= 0 else None
            if line.endswith(b"\n"):
                if record is None and line.strip():
                    show(f"warning: {path}, line {number} is garbled, and is skipped.")
                yield len(line), record


def read_log(path: Path) -> list[dict]:
    return [record for _, record in whole_lines(path) if record] if path.is_file() else []


def cut_after(path: Path, step: int) -> None:
    """Cut a log back to the end of `step`. The later steps are about to be done again."""
    if path.is_file():
        kept = takewhile(lambda line: not line[1] or line[1]["step"] <= step, whole_lines(path))
        os.truncate(path, sum(size for size, _ in kept))
