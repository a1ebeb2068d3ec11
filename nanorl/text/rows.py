"""A row: what it may hold, and the keys that --columns fills."""

import json
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from nanorl.errors import UserError, require

# ── Values: JSON's types, within limits of size and nesting ──

MAX_ROW = 2**23  # characters: a few long novels
MAX_DEPTH = 100  # of lists and objects inside each other
TOO_LONG = f"the row is over the limit of {MAX_ROW:,} characters"
TOO_DEEP = f"the row is nested deeper than the limit of {MAX_DEPTH} levels"
Values = Iterator[tuple[str, Any, int]]  # each value's place in the file, the value, and its size in characters


def utf8(text: str) -> str:
    require(not re.search("[\0\ud800-\udfff]", text), "not UTF-8 text, or it holds a NUL; save the file as UTF-8")
    return text


def unique_keys(pairs: list[tuple[str, Any]]) -> dict:
    result = dict(pairs)
    if len(result) < len(pairs):
        keys = sorted(key for key, _ in pairs)
        raise UserError(f"the key {next(a for a, b in zip(keys, keys[1:]) if a == b)!r} is given twice")
    return result


def parse(text: str) -> Any:
    try:
        value = json.loads(utf8(text), object_pairs_hook=unique_keys)
    except ValueError as error:
        raise UserError(f"not valid JSON: {str(error).replace('line 1 ', '')}") from error
    except RecursionError as error:
        raise UserError(TOO_DEEP) from error
    if text.count("[") + text.count("{") > MAX_DEPTH:
        require(is_shallow(value, MAX_DEPTH), TOO_DEEP)
    return value


def is_shallow(value: Any, levels: int) -> bool:
    items = value.values() if isinstance(value, dict) else value
    return not isinstance(value, dict | list) or levels > 0 and all(is_shallow(item, levels - 1) for item in items)


def as_plain(value: Any) -> Any:
    """For `json.dumps`, a value that JSON has no type for. A date or a decimal is its text, and bytes are a count."""
    if isinstance(value, np.floating):
        return float(str(value))  # widened directly, the float32 0.1 would be 0.10000000149
    if isinstance(value, np.ndarray):
        return list(value) if value.ndim else value[()]
    if isinstance(value, np.integer | np.bool_):
        return value.item()
    if isinstance(value, bytes):
        return {"bytes": len(value)}
    textual = hasattr(value, "isoformat") or type(value).__name__ in ("Decimal", "UUID", "timedelta", "Timedelta")
    require(textual, f"a row cannot hold a value of type {type(value).__name__}")
    return str(value)


# ── Keys ──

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


class UnknownLayout(UserError):
    """Its `guesses` are values for --columns: the `keys` that the row lacks, by their names and then in its order."""

    def __init__(self, row: dict, expected: str, *keys: str) -> None:
        super().__init__(f"{expected}, but the row has {keys_of(row)}")
        free = [key for key in row if isinstance(peek(row, key), str | list | dict) and key not in (*keys, FILLED)]
        free = [key for key in free if not re.search(r"(?i)(^|_)(id|url)$", key)]
        missing = [key for key in keys if peek(row, key) is None]
        named = {key: name for key in missing for name in reversed(free) if key in name.lower()}
        rest = zip([key for key in missing if key not in named], [name for name in free if name not in named.values()])
        self.guesses = [named, named | dict(rest)]
