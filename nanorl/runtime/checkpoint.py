"""When the state is saved: on a schedule, and when the run ends early.

A signal or an error before a step's first update saves the previous step at once. During the updates the weights match
no completed step, so a signal waits for the step's end, and an error leaves only the last checkpoint.
"""

import hashlib
import shlex
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from threading import Event

import safetensors.torch

from nanorl import __version__
from nanorl.distributed import gather, rank, world_size
from nanorl.errors import UserError, require
from nanorl.io.files import replace_folder, sync
from nanorl.io.processes import on_first_rank, together
from nanorl.io.terminal import EXPECTED, RankError, Stopped, blame, is_out_of_memory, say, show
from nanorl.io.trees import outline, tensors_of
from nanorl.optim import State
from nanorl.runtime.flags import settings
from nanorl.runtime.report import EVAL_LOG, LOGS, how_to_resume, read_log
from nanorl.runtime.run import FullRun
from nanorl.runtime.signals import deferred_signals, handling, on_signal, stop
from nanorl.weights.checkpoints import Snapshot, checkpoints, plain_tensors, remove, snapshot, step_of, write_part
from nanorl.weights.sharding import local_part

KEEP = 2


def is_writer(run: FullRun) -> bool:
    """Without --shard all ranks hold the same state, and rank 0 saves it."""
    return rank() == 0 or run.mesh is not None


def write_snapshot(run: FullRun, taken: Snapshot) -> bool:
    """Write this rank's part. If that completes the checkpoint, publish it, remove old ones and return True."""
    out, step = run.saves.home / f"{run.cfg.out}", taken.numbers["step"]
    parts = 1 if run.mesh is None else world_size()
    described: dict = dict(identity=run.identity, inputs=run.inputs, settings=settings(run.cfg), origins=run.origins)
    described |= dict(template=run.source.tokenizer.template, token_ids=run.token_ids, vocab=run.sampler.vocab)
    described["version"] = __version__
    new = out / f"checkpoints/.step-{step:06}.new"
    with run.saves.lock, blame(f"saving step {step}", *EXPECTED):
        for log in (*LOGS, EVAL_LOG):
            with suppress(OSError):
                sync(out / log)
        try:
            complete = write_part(new, taken, described, parts)
        except EXPECTED:
            if parts == 1:  # under --shard the others' parts may be complete, and this rank may still add its own
                remove(new)
            raise
        run.saves.step = step
        if complete:
            replace_folder(out / f"checkpoints/step-{step:06}", new)
            sync(out)
            older = [path for path in checkpoints(out) if step_of(path) <= step]
            for path in [*older[:-KEEP], *(path for path in unfinished(out) if path.name < new.name)]:
                remove(path)
    return complete


def unfinished(out: Path) -> list[Path]:
    return list(out.glob("checkpoints/.step-*"))


def save(run: FullRun, state: State) -> None:
    """All ranks call it, and go on once the checkpoint is complete."""
    if run.algo.init and world_size() > 1:
        tensors = plain_tensors(tensors_of(state.algorithm))
        contents = safetensors.torch.save(tensors, {"outline": f"{outline(state.algorithm)}"})
        if len(set(gather(hashlib.sha256(contents).digest()))) > 1:
            say("warning: the algorithm's own state differs between the ranks, and only rank 0's is saved.")
    together(lambda: is_writer(run) and write_snapshot(run, snapshot(state)))
    run.saves.checkpoint, run.saves.time = state.step, time.monotonic()


def checkpoint_is_due(run: FullRun, state: State) -> bool:
    """After the last step, and every --save-every steps or 15 minutes, whichever is sooner."""
    every, overdue = run.cfg.save_every, any(gather(time.monotonic() - run.saves.time > 900))
    return state.step > 0 and (state.step >= run.steps or every > 0 and (state.step % every == 0 or overdue))


# ── Ending early ──

LOWER_THE_RATE = (
    "lower --lr or change --dtype. If the weights have diverged, also remove the checkpoints since then, or choose "
    "another --out"
)
DIVERGED = f"5 steps in a row had no finite gradient; {LOWER_THE_RATE}"


@dataclass
class Guard:
    """The loop calls `before_change` before a step changes the state, and `should_stop` between steps."""

    run: FullRun
    state: State
    received: list[int]  # the signals that this rank has had
    signal: int = 0  # the one that all ranks stop for
    # `state.unlogged` at the last `before_change`. The step is half done until the loop replaces that with its metrics.
    previous: dict | None = None

    def before_change(self) -> None:
        with self.run.saves.lock:  # waits for a save that has begun
            self.previous = self.state.unlogged

    def should_stop(self) -> bool:
        self.signal = max(gather(max(self.received, default=0)))
        return self.signal > 0


def rescue(run: FullRun, taken: Snapshot) -> None:
    """Save without any collective, since the other ranks may be busy or dead."""
    step = taken.numbers["step"]
    try:
        if is_writer(run) and step > run.saves.step and write_snapshot(run, taken):
            show(how_to_resume(run.cfg, step, run.library))
    except EXPECTED as error:
        show(f"warning: {error}")


@contextmanager
def saving_on_exit(run: FullRun, state: State) -> Iterator[Guard]:
    """Around the loop. Signals are handled in a thread, which can save while the loop is stuck in a long call."""
    ended = Event()

    def saved_now() -> bool:
        with run.saves.lock:
            if complete := state.unlogged is not guard.previous:
                rescue(run, snapshot(state))
        return complete

    def save_soon() -> None:
        while not saved_now() and not ended.is_set():
            time.sleep(0.01)

    with deferred_signals() as received:
        guard = Guard(run, state, received)
        with on_signal(save_soon):
            try:
                yield guard
                if guard.signal and state.step > run.saves.checkpoint:
                    save(run, state)
            except BaseException as error:
                if is_out_of_memory(error):
                    traceback.clear_frames(error.__traceback__)  # saving needs a little of the memory that they hold
                if not saved_now() and is_writer(run) and state.step > (last := run.saves.step):
                    back = f"its checkpoint of step {last}" if last else "its start"
                    show(f"warning: step {state.step} cannot be saved, since the next step's updates had begun.")
                    show(f"  The run goes back to {back}.")
                # All ranks have such an error. If one of them left, torchrun would cut the others' save short.
                if isinstance(error, UserError) and not isinstance(error, RankError):
                    with suppress(RuntimeError):
                        gather(None)
                raise
            finally:
                ended.set()


def require_progress(state: State) -> None:
    require(state.bad_steps < 5, DIVERGED)


def require_finite(run: FullRun, state: State) -> None:
    """A run that ends diverged has failed, and exports no model. The log has a value that is not finite as null."""
    log = Path(f"{run.cfg.out}", LOGS[0])
    last = on_first_rank(lambda: read_log(log)[-1:] if log.is_file() else [])
    weights = gather(all(local_part(tensor).isfinite().all() for tensor in state.params.values()))
    finite = all(weights) and not state.bad_steps and all(line.get("eval/loss", 0) is not None for line in last)
    require(finite, f"the run ends with a loss, gradient or weight that is not finite; {LOWER_THE_RATE}")


def resume_note(run: FullRun) -> str:
    out = f"{run.cfg.out}"
    again = f"make the same call with out={out!r}" if run.library else f"run it again with --out {shlex.quote(out)}"
    return f"To resume from the last saved step, {again}"


@contextmanager
def explain_failure(run: FullRun) -> Iterator[None]:
    """Anything that ends the block early, even exit(0), is a failure, and gets a note on how to resume."""
    note = resume_note(run)
    try:
        with handling(stop):
            yield
    except BaseException as error:
        if isinstance(error, SystemExit) and not isinstance(error, Stopped):
            raise SystemExit(f"error: exit({error.code!r}) was called. {note}") from error
        error.add_note(note)
        raise
