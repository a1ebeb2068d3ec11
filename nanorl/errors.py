"""Faults that the user can mend. They end a command with one line, where a bug ends it with a traceback."""

import importlib
import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from safetensors import SafetensorError

OUT_OF_MEMORY = (
    "out of memory: lower --micro-tokens, --max-len or --decode-rows, or add --recompute or --lora-rank 16. "
    "(--micro-tokens, --decode-rows and --recompute do not change the result.)"
)
TRACEBACK = "\n\nIn your code:\n"


class UserError(Exception):
    """Its message names the cause."""


class Drop(Exception):
    """A row that is well formed but cannot be trained. The message says why, and such rows are counted."""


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
    except (Exception, SystemExit) as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals.get("__name__", "").startswith("nanorl."):
            frames = frames.tb_next
        trace = "".join(traceback.format_exception(type(error), error, frames))
        raise UserError(f"{source}: {type(error).__name__}: {error}{TRACEBACK}{trace}") from error


@contextmanager
def one_line_errors() -> Iterator[None]:
    """Wraps the main function of each command. What a terminal cannot encode is printed as escapes."""
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        yield
    except EXPECTED as error:
        line, _, trace = str(error).partition(TRACEBACK)
        sys.exit(f"{trace}error: {' '.join(line.split())}")
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, MemoryError) or re.search("out of memory|can't allocate memory", str(error)):
            sys.exit(f"error: {OUT_OF_MEMORY}")
        raise
    except KeyboardInterrupt:
        sys.exit(130)
