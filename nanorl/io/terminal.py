"""What reaches the terminal: printed lines and errors.

Control characters are escaped, passwords are hidden, and a closed pipe does not stop the run.
"""

import importlib
import os
import re
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from threading import Event, Thread
from typing import Any, TextIO

from safetensors import SafetensorError
from tqdm import tqdm

from nanorl.distributed import rank
from nanorl.errors import UserError, is_out_of_memory

PATIENCE = 30.0  # seconds before a wait is reported
GRACE = 5  # seconds that the user's code gets to end, once the run has been stopped
HIDDEN = "***"


def printable(text: str) -> str:
    """Text from data or a model, with its control characters escaped."""
    return "".join(c if c >= " " and not "\x7f" <= c <= "\x9f" or c in "\n\t" else repr(c)[1:-1] for c in text)


def without_passwords(text: str) -> str:
    """`text` with the user, the password and the query of each URL hidden."""
    text = re.sub(r"(://[^\s?]*\?)[^\s'\"]*[^\s'\".,:]", rf"\1{HIDDEN}", text)
    return re.sub(r"(?<=://)[^/\s]*@", f"{HIDDEN}@", text)


def hidden_url(url: str) -> str:
    """The same for a text that is one URL, whose password may hold any character."""
    if re.search(r"(?s)\?.*@", url):  # either the password has a ?, or the query an @
        return re.sub(r"(?s)^(\w+://)?.*", rf"\1{HIDDEN}", url, count=1)
    return re.sub(r"(?s)\?.*", f"?{HIDDEN}", re.sub(r"(?s)^(\w+://)?.*@", rf"\1{HIDDEN}@", url))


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
    """Make printing never fail, also in the user's rewards. Characters that cannot be encoded are escaped."""
    for name in ("stdout", "stderr"):
        stream: Any = getattr(sys, name) or open(os.devnull, "w")  # noqa: SIM115
        stream.reconfigure(errors="backslashreplace")
        setattr(sys, name, Lenient(stream))


def show(text: str) -> None:
    """Print a line from any rank, above the progress bar. It is one write, so that the ranks' lines do not mix."""
    with suppress(OSError, ValueError):
        tqdm.write(printable(text) + "\n", end="")
        print(end="", flush=True)


def say(text: str) -> None:
    """Print a line from rank 0 alone."""
    if rank() == 0:
        show(text)


@contextmanager
def waiting_for(what: str | Callable[[], str]) -> Iterator[None]:
    """If the block takes long, print what it is waiting for: after 30 seconds, and then at growing intervals."""
    done, who = Event(), f"Rank {rank()} is waiting" if "RANK" in os.environ else "Waiting"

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


# ── Errors: each names the file or function that caused it, and only a bug gets a traceback ──

OUT_OF_MEMORY = (
    "out of memory: lower --micro-tokens, --max-len or --decode-rows, or add --recompute, --lora-rank 16 or, on "
    "several ranks, --shard. Only --max-len and --lora-rank change the result. --dry-run shows what takes the memory"
)
TRACEBACK = "\n\nIn your code:\n"


class Stopped(SystemExit):
    """A signal ended the run. The code is 128 plus its number, as in a shell."""


EXPECTED = (UserError, OSError, SafetensorError)


def import_extra(module: str, name: str) -> Any:
    """Import a module that only the optional dependencies `name` install."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(f"{error}. In nanorl's folder, run: pip install -e '.[{name}]'") from error


@contextmanager
def users_code(source: object) -> Iterator[None]:
    """As `blame`, around a call of the user's own code. The message ends with the traceback from there on."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{source}: {error}") from error
    except (Stopped, KeyboardInterrupt):
        raise
    except BaseException as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals.get("__name__", "").startswith("nanorl."):
            frames = frames.tb_next
        trace = "".join(traceback.format_exception(type(error), error, frames))
        raise UserError(f"{source}: {type(error).__name__}: {error}{TRACEBACK}{trace}") from error


def last_line(error: BaseException, cause: str) -> str:
    """The cause of the error, followed by its notes, which say how to resume."""
    notes = [f". {note}" for note in getattr(error, "__notes__", [])]
    lines = "".join([cause.rstrip(". ") if notes else cause, *notes]).splitlines()
    return " ".join(line.strip() for line in lines if line.strip())  # spaces within a line may be a value's or a path's


def print_bug(_: type, error: BaseException, __: object) -> None:
    line = last_line(error, f"error: {type(error).__name__}: {error}")
    print(without_passwords(printable("".join([*traceback.format_exception(error), line]))), file=sys.stderr)


def exit_soon(code: int) -> None:
    """Before it exits, Python waits for all threads. One that runs the user's code may never end."""
    signal.signal(signal.SIGALRM, lambda *_: os._exit(code))
    signal.alarm(GRACE)


def run_main(main: Callable[[list[str]], None], *defaults: str) -> None:
    """Run a command on `defaults` and the process's arguments. An error that is not a bug takes one line."""
    make_streams_lenient()
    sys.excepthook = print_bug
    try:
        main([*defaults, *sys.argv[1:]])
    except (KeyboardInterrupt, Stopped) as error:
        code: Any = getattr(error, "code", 128 + signal.SIGINT)
        print(last_line(error, f"Stopped by {signal.Signals(code - 128).name}"), file=sys.stderr)
        threading._register_atexit(exit_soon, code)  # type: ignore[attr-defined]  # atexit's would come too late
        sys.exit(code)
    except Exception as error:
        if not isinstance(error, EXPECTED) and not is_out_of_memory(error):
            raise
        cause, _, trace = (OUT_OF_MEMORY if is_out_of_memory(error) else str(error)).partition(TRACEBACK)
        sys.exit(without_passwords(printable(trace + last_line(error, f"error: {cause}"))))
