"""Faults that the user can mend. They end a command with one line, where a bug ends it with a traceback."""

import importlib
import re
import signal
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from safetensors import SafetensorError

from nanorl.terminal import make_streams_lenient, printable, without_passwords

OUT_OF_MEMORY = (
    "out of memory: lower --micro-tokens, --max-len or --decode-rows, or add --recompute, --lora-rank 16 or, on "
    "several ranks, --shard. Only --max-len and --lora-rank change the result. --dry-run shows what takes the memory"
)
TRACEBACK = "\n\nIn your code:\n"


class UserError(Exception):
    """Its message names the cause."""


class Drop(Exception):
    """A row that is well formed but cannot be trained. The message says why, and such rows are counted."""


class Stopped(SystemExit):
    """A signal ended the run. The code is 128 plus its number, as in a shell."""


EXPECTED = (UserError, OSError, SafetensorError)


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


def extra(module: str, name: str) -> Any:
    """A module that only the optional dependencies `name` bring."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(f"{error}. In nanorl's folder, run: pip install -e '.[{name}]'") from error


@contextmanager
def blame(source: object, *kinds: type[Exception]) -> Iterator[None]:
    """Put `source`, such as a file and line, in front of a UserError or an error of one of `kinds`."""
    caught: tuple[type[Exception], ...] = (UserError, *kinds)
    try:
        yield
    except caught as error:
        cause = error if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
        raise UserError(f"{source}: {cause}") from error


@contextmanager
def users_code(source: object) -> Iterator[None]:
    """As `blame`, around a call of the user's own code. The message ends with the traceback from there on."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{source}: {error}") from error
    except Stopped:
        raise
    except (Exception, SystemExit) as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals.get("__name__", "").startswith("nanorl."):
            frames = frames.tb_next
        trace = "".join(traceback.format_exception(type(error), error, frames))
        raise UserError(f"{source}: {type(error).__name__}: {error}{TRACEBACK}{trace}") from error


def is_out_of_memory(error: BaseException) -> bool:
    from_torch = isinstance(error, RuntimeError) and re.search("out of memory|can't allocate memory", str(error))
    return isinstance(error, MemoryError) or bool(from_torch)


def last_line(error: BaseException, cause: str) -> str:
    """Why a command ends and, from the error's notes, how to go on."""
    notes = [f". {note}" for note in getattr(error, "__notes__", [])]
    return " ".join("".join([cause.rstrip(". ") if notes else cause, *notes]).split())


def print_bug(_: type, error: BaseException, __: object) -> None:
    line = last_line(error, f"error: {type(error).__name__}: {error}")
    print(without_passwords(printable("".join([*traceback.format_exception(error), line]))), file=sys.stderr)


@contextmanager
def one_line_errors() -> Iterator[None]:
    """Wraps the main function of each command."""
    make_streams_lenient()
    sys.excepthook = print_bug
    try:
        yield
    except (KeyboardInterrupt, Stopped) as error:
        code: Any = getattr(error, "code", 128 + signal.SIGINT)
        print(last_line(error, f"Stopped by {signal.Signals(code - 128).name}"), file=sys.stderr)
        sys.exit(code)
    except Exception as error:
        if not isinstance(error, EXPECTED) and not is_out_of_memory(error):
            raise
        cause, _, trace = (OUT_OF_MEMORY if is_out_of_memory(error) else str(error)).partition(TRACEBACK)
        sys.exit(without_passwords(printable(trace + last_line(error, f"error: {cause}"))))
