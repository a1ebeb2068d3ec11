"""How a run ends early: by a signal, by an error, or because it has diverged or collapsed.

The state can be saved until a step's first update, and again from the step's end. In between, a signal waits, and an
error leaves only the last checkpoint.
"""

import os
import shlex
import signal
import socket
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from threading import Event, Thread, current_thread, main_thread

from nanorl.distributed import gather, rank
from nanorl.errors import RankError, UserError, is_out_of_memory, require
from nanorl.io.processes import on_first_rank
from nanorl.io.terminal import EXPECTED, Stopped, say, show
from nanorl.optim import State
from nanorl.run import Run
from nanorl.runtime.collapse import Collapse, require_no_collapse
from nanorl.runtime.folder import METRICS_LOG, Folder, is_writer, save, write_checkpoint
from nanorl.runtime.report import NO_GRADIENT, how_to_resume, lacks_gradient, read_log
from nanorl.sharding import local_part


@contextmanager
def saving_on_exit(run: Run, state: State, folder: Folder) -> Iterator[Callable[[], bool]]:
    """Around the loop. Gives `signalled()`, which all ranks call between steps. After a signal the block's end raises.

    A thread saves at a signal, even while the loop is stuck in a long call.
    """
    ended, number = Event(), 0

    def signalled() -> bool:
        nonlocal number
        number = max(gather(max(received, default=0)))
        return number > 0

    def save_soon() -> None:
        while not rescue(run, state, folder) and not ended.is_set():
            time.sleep(0.01)

    with deferred_signals() as received, on_signal(save_soon):
        try:
            yield signalled
            if number and state.step > folder.saved:
                save(run, state, folder)
        except BaseException as error:
            if is_out_of_memory(error):
                traceback.clear_frames(error.__traceback__)  # saving needs a little of the memory that they hold
            if not rescue(run, state, folder) and is_writer() and state.step > folder.written:
                back = f"its checkpoint of step {folder.written}" if folder.written else "its start"
                show(f"warning: step {state.step} cannot be saved, since the next step's updates had begun.")
                show(f"  The run goes back to {back}.")
            # All ranks have such an error. If one of them left, torchrun would cut the others' save short.
            if isinstance(error, UserError) and not isinstance(error, RankError):
                with suppress(RuntimeError, RankError):
                    gather(None)
            raise
        finally:
            ended.set()
    if number:
        say(how_to_resume(run.cfg, state.step, folder.functions is not None))
        stop(number)


def rescue(run: Run, state: State, folder: Folder) -> bool:
    """Save if the state can be saved, and return whether it can. No other rank is asked, since it may be dead."""
    with state.lock:
        try:
            due = state.can_be_saved and is_writer() and state.step > folder.written
            if due and write_checkpoint(run, state, folder):
                show(how_to_resume(run.cfg, state.step, folder.functions is not None))
        except EXPECTED as error:
            show(f"warning: {error}")
        return state.can_be_saved


# ── Failures ──

LOWER_THE_RATE = (
    "lower --lr or change --dtype. If the weights have diverged, also remove the checkpoints since then, or choose "
    "another --out"
)
DIVERGED = f"5 steps in a row had no finite gradient; {LOWER_THE_RATE}"


def require_progress(run: Run, state: State, folder: Folder) -> None:
    require(state.bad_steps < 5, DIVERGED)
    require_no_collapse(run, state, folder)


def require_success(state: State, folder: Folder) -> None:
    """A run that ends diverged, or never had a gradient, has failed. The log has a value that is not finite as null."""
    log = on_first_rank(partial(read_log, folder.out / METRICS_LOG))
    weights = gather(all(local_part(tensor).isfinite().all() for tensor in state.params.values()))
    finite = all(weights) and not state.bad_steps and all(line.get("eval/loss", 0) is not None for line in log[-1:])
    require(finite, f"the run ends with a loss, gradient or weight that is not finite; {LOWER_THE_RATE}")
    learned = any(line.get("grad_norm") for line in log)
    require(learned or not any(map(lacks_gradient, log)), f"at every step, {NO_GRADIENT}")


@contextmanager
def explain_failure(out: str, library: bool) -> Iterator[None]:
    """Anything that ends the block early, even exit(0), is a failure, and gets a note on how to resume."""
    again = f"make the same call with out={out!r}" if library else f"run it again with --out {shlex.quote(out)}"
    note = f"To resume from the last saved step, {again}"
    try:
        with handling(stop):
            yield
    except BaseException as error:
        if isinstance(error, SystemExit) and not isinstance(error, Stopped):
            raise SystemExit(f"error: exit({error.code!r}) was called. {note}") from error
        if not isinstance(error, Collapse):
            error.add_note(note)
        raise


# ── Signals: deferring them until all ranks can stop, and reacting at once in a thread ──

STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGQUIT)
# These are handled only if they have no handler yet. nohup, for one, ignores SIGHUP.
UNLESS_TAKEN = (signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU)


@contextmanager
def handling(handler: Callable) -> Iterator[None]:
    numbers = [*STOPS, *(number for number in UNLESS_TAKEN if signal.getsignal(number) in (signal.SIG_DFL, stop))]
    main = current_thread() is main_thread()  # no other thread gets signals
    before = {number: signal.signal(number, handler) for number in numbers if main}

    def in_child() -> None:
        """Restore the default handlers in a process that a reward forks, so that it can be terminated."""
        if before:
            signal.set_wakeup_fd(-1)
        for number in before:
            signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)

    os.register_at_fork(after_in_child=in_child)
    try:
        yield
    finally:
        while before:
            signal.signal(*before.popitem())


def stop(number: int, _: object = None) -> None:
    raise KeyboardInterrupt if number == signal.SIGINT else Stopped(128 + number)


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Signals are only noted in the list, so that the ranks can agree on where to stop. A second Ctrl-C is obeyed."""
    caught: list[int] = []

    def note(number: int, _: object) -> None:
        if number == signal.SIGINT and number in caught:
            stop(number)
        caught.append(number)
        if rank() == 0 and len(caught) == 1:
            with suppress(OSError):
                os.write(2, b"\nStopping after this step ...\n")

    with handling(note):
        yield caught


@contextmanager
def on_signal(action: Callable[[], None]) -> Iterator[None]:
    """Run `action` in a thread if a signal comes during the block, whose end then waits for it.

    A handler would not do: it cannot run while the main thread is in a long kernel or waits for another rank.
    """
    if current_thread() is not main_thread():
        yield
        return
    reader, writer = socket.socketpair()
    writer.setblocking(False)

    def listen() -> None:
        while number := reader.recv(1):
            if number[0] in STOPS + UNLESS_TAKEN:
                action()

    (thread := Thread(target=listen)).start()
    with reader, writer:
        before = signal.set_wakeup_fd(writer.fileno())  # Python writes each signal's number there as it arrives
        try:
            yield
        finally:
            signal.set_wakeup_fd(before)
            writer.shutdown(socket.SHUT_WR)
            thread.join()
