"""Mistakes that the user can fix. A command reports one in a single line, where a bug gets a traceback."""

import re
from collections.abc import Iterator
from contextlib import contextmanager


class UserError(Exception):
    """Its message names the cause."""


class RankError(UserError):
    """One that other ranks may not have, so this rank must not wait for them before it ends."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


@contextmanager
def blame(source: object, *kinds: type[Exception]) -> Iterator[None]:
    """Put `source`, such as a file and line, in front of a UserError or an error of one of `kinds`."""
    caught: tuple[type[Exception], ...] = (UserError, *kinds)
    try:
        yield
    except caught as error:
        cause = error if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
        raise UserError(f"{source}: {cause}") from error


def is_out_of_memory(error: BaseException) -> bool:
    from_torch = isinstance(error, RuntimeError) and re.search("out of memory|can't allocate memory", str(error))
    return isinstance(error, MemoryError) or bool(from_torch)
