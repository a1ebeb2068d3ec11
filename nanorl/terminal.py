"""Printing that does no harm: the terminal obeys no text, no password is shown, and a closed pipe stops nothing."""

import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from threading import Event, Thread
from typing import Any, TextIO

from tqdm import tqdm

PATIENCE = 30.0  # seconds before a wait is named
HIDDEN = "***@"


def printable(text: str) -> str:
    """Text from data or a model, with what a terminal would obey written out."""
    return "".join(c if c >= " " and not "\x7f" <= c <= "\x9f" or c in "\n\t" else repr(c)[1:-1] for c in text)


def without_passwords(text: str) -> str:
    """Each URL in `text` loses its user and password."""
    return re.sub(r"(?<=://)[^/\s]*@", HIDDEN, text)


def hidden_url(url: str) -> str:
    """The same for a text that is one URL, whose password may hold any character."""
    return re.sub(r"^(\w+://)?.*@", rf"\1{HIDDEN}", url, flags=re.DOTALL)


class Lenient:
    """A stream that drops what it cannot write, as when its reader has gone or its disk is full."""

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream

    def write(self, text: str) -> int:
        with suppress(OSError):
            self.stream.write(text)
        return len(text)

    def flush(self) -> None:
        with suppress(OSError):
            self.stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


def make_streams_lenient() -> None:
    """For all that a command prints, a reward's own lines too. What cannot be encoded is printed as escapes."""
    for name in ("stdout", "stderr"):
        stream: Any = getattr(sys, name) or open(os.devnull, "w")  # noqa: SIM115
        stream.reconfigure(errors="backslashreplace")
        setattr(sys, name, Lenient(stream))


def show(text: str) -> None:
    """A line from any rank, above the progress bar. It is one write, so that the ranks' lines do not mix."""
    with suppress(OSError, ValueError):
        tqdm.write(printable(text) + "\n", end="")
        print(end="", flush=True)


@contextmanager
def waiting_for(what: str | Callable[[], str]) -> Iterator[None]:
    """If the block lasts, say what it waits for: after 30 seconds, then ever more rarely."""
    done, who = Event(), f"Rank {os.environ['RANK']} is waiting" if "RANK" in os.environ else "Waiting"

    def watch() -> None:
        waited = 0.0
        while not done.wait(pause := 3 * waited or PATIENCE):
            waited += pause
            show(f"{who}, {waited:g} s so far, for {what() if callable(what) else what}")

    Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        done.set()
