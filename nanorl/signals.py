"""Ctrl-C and SIGTERM: putting them off until all ranks can stop, and acting on them at once in another thread."""

import os
import signal
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import Thread, current_thread, main_thread

from nanorl.distributed import rank

STOPS = (signal.SIGINT, signal.SIGTERM)


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Signals are only noted in the list, so that the ranks can agree on where to stop. A second Ctrl-C is obeyed."""
    caught: list[int] = []
    stops = STOPS if current_thread() is main_thread() else ()  # no other thread gets signals

    def note(number: int, _: object) -> None:
        if number == signal.SIGINT and number in caught:
            raise KeyboardInterrupt
        if rank() == 0 and not caught:
            os.write(2, b"\nStopping after this step ...\n")
        caught.append(number)

    def restore() -> None:
        while before:
            signal.signal(*before.popitem())

    def in_child() -> None:
        """Or a process that a reward forks could not be terminated."""
        if before:
            signal.set_wakeup_fd(-1)
        restore()

    before = {number: signal.signal(number, note) for number in stops}
    os.register_at_fork(after_in_child=in_child)
    try:
        yield caught
    finally:
        restore()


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
            if number[0] in STOPS:
                return action()

    (thread := Thread(target=listen)).start()
    with reader, writer:
        before = signal.set_wakeup_fd(writer.fileno())  # Python writes each signal's number there as it arrives
        try:
            yield
        finally:
            signal.set_wakeup_fd(before)
            writer.shutdown(socket.SHUT_WR)
            thread.join()
