"""Remarks tell the user that a row does not train exactly as it is written."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

LEFT_OUT, UNUSED_KEY = "in which the chat template leaves out", "with the key"  # how two kinds of remark begin
COLLECTED: ContextVar[set[str]] = ContextVar("remarks")


class Drop(Exception):
    """An encoder raises it for a row that is well formed but cannot be trained. Such rows are counted and reported."""


def remark(text: str) -> None:
    """`text` continues the sentence "3 rows ...". It is ignored unless remarks are being collected."""
    COLLECTED.get(set()).add(text)


@contextmanager
def collecting_remarks() -> Iterator[set[str]]:
    """Gives the remarks that this thread makes during the block."""
    token = COLLECTED.set(set())
    try:
        yield COLLECTED.get()
    finally:
        COLLECTED.reset(token)
