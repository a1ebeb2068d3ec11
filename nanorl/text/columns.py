"""A row as an encoder gets it, with the keys that --columns fills, and the remarks on what does not train."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from nanorl.errors import UserError, require

FILLED = "_columns"  # the key that lists those which --columns filled
ANSWER_KEYS = {"prompt": "completion", "instruction": "output", "question": "answer"}
PROMPT_KEYS = ("messages", "conversations", *ANSWER_KEYS)
TARGET_KEYS = {"text", "chosen", "rejected", *ANSWER_KEYS.values()}
KEYS = {*PROMPT_KEYS, "input", "system", "tools", *TARGET_KEYS}


class Row(dict):
    """A dict that records which keys are `read`, so that the others can be reported as unused."""

    def __init__(self, row: dict) -> None:
        super().__init__(row)
        self.read = set[str]()

    def __getitem__(self, key: str) -> Any:
        self.read.add(key)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:  # type: ignore[override]
        self.read.add(key)
        return super().get(key, default)

    def __iter__(self) -> Iterator[str]:  # with this, a copy or `**row` reads each key
        return super().__iter__()


def peek(row: dict, key: str) -> Any:
    """Look at a value without counting it as read."""
    return dict.get(row, key)


def is_blank(value: Any) -> bool:
    return value in (None, [], {}) or isinstance(value, str) and not value.strip()


def parts(value: Any) -> dict:
    """What one step of a dotted path can reach: a dict's values by key, or a list's by index."""
    if isinstance(value, list):
        return {str(number): item for number, item in enumerate(value)}
    return value if isinstance(value, dict) else {}


def lookup(row: dict, path: str) -> Any:
    value: Any = row
    for key in [path] if path in row else path.split("."):
        require(key in parts(value), f"--columns names {path!r}, but finds only {keys_of(parts(value))}")
        value = parts(value)[key]
    return value


def has_any(row: dict, columns: dict) -> bool:
    """Whether the row has one of the keys that --columns names."""
    return any(path in row or path.split(".")[0] in row for path in map(str, columns.values()))


def respelled(row: dict, columns: dict | None) -> dict:
    """The known keys that the row has only in another letter case, each with the row's own spelling.

    A row that has its prompt already gets no more of it: beside "question", a "System" may be anything.
    """
    given = {*row, *(columns or ())}
    wanted = (TARGET_KEYS if given & {*PROMPT_KEYS, "chosen"} else KEYS) - given
    keys = [(known, key) for key in row if (known := key.strip().lower()) in wanted]
    return {known: key for known, key in keys if sum(known == other for other, _ in keys) == 1}


def with_columns(row: dict, columns: dict | None, system: str | None) -> dict:
    """`row` with its known keys in lower case too, those that `columns` names, and `system` if it has none."""
    row = row | {known: row[key] for known, key in respelled(row, columns).items()}
    if columns:
        row = row | {key: lookup(row, str(path)) for key, path in columns.items()} | {FILLED: list(columns)}
    return row | {"system": system} if system and not row.get("system") else row


def unused(value: Any, used: set[str], prefix: str = "") -> Iterator[str]:
    """The paths in `value` that hold something and are not among those `used`."""
    for key, item in parts(value).items():
        path = prefix + key
        if path not in used and not is_blank(item):
            partly = any(other.startswith(path + ".") for other in used)
            yield from unused(item, used, path + ".") if partly else [path]


def keys_of(row: dict) -> str:
    return ", ".join(f"{key}{' (null)' if value is None else ''}" for key, value in row.items())[:200] or "no keys"


def unknown_layout(row: dict, expected: str, *keys: str) -> UserError:
    """An error that suggests a --columns, which maps the `keys` that the row lacks to its other text fields."""
    missing = [key for key in keys if peek(row, key) is None]
    texts = [key for key, value in row.items() if isinstance(value, str | list) and key not in (*keys, FILLED)]
    texts.sort(key=lambda key: key.lower().endswith(("id", "url")))
    quoted = [text if text.isidentifier() else json.dumps(text, ensure_ascii=False) for text in texts]
    pairs = ", ".join(f"{key}: {text}" for key, text in zip(missing, quoted + ["KEY"] * len(missing)))
    return UserError(f"{expected}, but the row has {keys_of(row)}. Name its keys, as in --columns '{{{pairs}}}'")


# ── Remarks tell the user that a row does not train exactly as it is written ──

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
