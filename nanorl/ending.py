"""One rule for ending: whatever stops the loop, its last whole step is saved first."""

import shlex
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from threading import Event
from typing import Any

import torch

from nanorl.checkpoint import write_snapshot, writes
from nanorl.distributed import gather
from nanorl.errors import EXPECTED, Stopped, UserError, is_out_of_memory
from nanorl.optim import State
from nanorl.report import how_to_resume
from nanorl.run import Run
from nanorl.signals import deferred_signals, handling, on_signal, stop
from nanorl.snapshot import Snapshot, snapshot
from nanorl.terminal import show


def rescue(run: Run, taken: Snapshot) -> None:
    """Save without a word to the other ranks, which may be busy or dead."""
    step = taken.numbers["step"]
    try:
        if writes(run) and step > run.saves.step and write_snapshot(run, taken):
            show(how_to_resume(run.cfg, step, run.library))
    except EXPECTED as error:
        show(f"warning: {error}")


def on_host(taken: Snapshot) -> Snapshot:
    """A copy in the machine's own memory. From a GPU it goes to pinned memory, which torch uses again."""
    tensors = {path: tensor.to("cpu", copy=True, non_blocking=True) for path, tensor in taken.tensors.items()}
    if any(tensor.is_cuda for tensor in taken.tensors.values()):
        torch.cuda.synchronize()
    return taken._replace(tensors=tensors)


@contextmanager
def guarded(run: Run, state: State) -> Iterator[tuple[Run, list[int]]]:
    """Gives the run to train with, and the list of signals that have come. A signal or any exception saves at once.

    From a step's first update until its end, the state is no step's. With one update that is a moment. With several,
    as in PPO, the step before is kept as a copy.
    """
    algo, ended = run.algo, Event()
    several, updating = False, -1  # whether this step has several updates; the last step that began to update
    before: Snapshot | None = None

    def prepare(*args: Any) -> tuple:
        nonlocal several
        updates, metrics = algo.prepare(*args)
        several = len(updates) > 1
        return updates, metrics

    def update_(*args: Any) -> Any:
        nonlocal updating, before
        with run.saves.lock:  # a save that has begun ends first
            if updating != state.step:
                before = None  # so that memory never holds two
                before = on_host(snapshot(state)) if several else None
                updating = state.step
        return algo.optimizer.update(*args)

    def saved_whole_step() -> bool:
        with run.saves.lock:
            if taken := before if updating == state.step else snapshot(state):
                rescue(run, taken)
        return taken is not None

    def save_soon() -> None:
        while not saved_whole_step() and not ended.is_set():
            time.sleep(0.01)

    watched = replace(algo, prepare=prepare, optimizer=replace(algo.optimizer, update=update_))
    with deferred_signals() as signals, on_signal(save_soon):
        try:
            yield replace(run, algo=watched), signals
        except BaseException as error:
            if is_out_of_memory(error):
                traceback.clear_frames(error.__traceback__)  # saving needs a little of what they hold
            if not saved_whole_step() and state.step > run.saves.step:
                show(f"warning: step {state.step} cannot be saved, since the next one's update is half done.")
            if isinstance(error, UserError):  # all ranks have it. If one left now, torchrun would cut a long save short
                with suppress(ConnectionError):
                    gather(None)
            raise
        finally:
            ended.set()


@contextmanager
def last_words(run: Run) -> Iterator[None]:
    """Whatever ends the block early is a failure, with a note on how to go on."""
    try:
        with handling(stop):
            yield
    except BaseException as error:
        if isinstance(error, SystemExit) and not isinstance(error, Stopped):
            raise SystemExit(f"error: exit({error.code!r}) was called. {how_to_go_on(run)}") from error
        error.add_note(how_to_go_on(run))
        raise


def how_to_go_on(run: Run) -> str:
    out = f"{run.cfg.out}"
    again = f"make the same call with out={out!r}" if run.library else f"run it again with --out {shlex.quote(out)}"
    return f"To resume from the last saved step, {again}"
