"""A row as an encoder gets it: with the keys that --columns fills, and a record of which keys were read."""

import json
from collections.abc import Iterator
from typing import Any

from nanorl.errors import UserError, require

FILLED = "_columns"  # the key that lists those which --columns filled


class Row(dict):
    """A dict that keeps the keys that are `read`, and `remarks` on what is left out or read in a special way."""

    def __init__(self, row: dict) -> None:
        super().__init__(row)
        self.read, self.remarks = set[str](), set[str]()

    def __getitem__(self, key: str) -> Any:
        self.read.add(key)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:  # type: ignore[override]
        self.read.add(key)
        return super().get(key, default)

    def __iter__(self) -> Iterator[str]:  # with this, a copy or `**row` reads each key
        return super().__iter__()


def remark(row: dict, text: str) -> None:
    """`text` goes on from "3 rows ...". The user is told before the first step."""
    if isinstance(row, Row):
        row.remarks.add(text)


def peek(row: dict, key: str) -> Any:
    """A value that is looked at but not used."""
    return dict.get(row, key)


def is_blank(value: Any) -> bool:
    return value in (None, [], {}) or isinstance(value, str) and not value.strip()


def parts(value: Any) -> dict:
    """What a dot reaches: a dict's keys, or a list's places."""
    if isinstance(value, list):
        return {str(number): item for number, item in enumerate(value)}
    return value if isinstance(value, dict) else {}


def lookup(row: dict, path: str) -> Any:
    value: Any = row
    for key in [path] if path in row else path.split("."):
        require(key in parts(value), f"--columns names {path!r}, but finds only {keys_of(parts(value))}")
        value = parts(value)[key]
    return value


def filled(row: dict, columns: dict | None, system: str | None) -> dict:
    """`row` with the keys that `columns` names, and with `system` if it has none."""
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
    """Offers the row's other texts, in their order, for those of `keys` that it lacks."""
    missing = [key for key in keys if peek(row, key) is None]
    texts = [key for key, value in row.items() if isinstance(value, str | list) and key not in (*keys, FILLED)]
    texts.sort(key=lambda key: key.lower().endswith(("id", "url")))
    quoted = [text if text.isidentifier() else json.dumps(text, ensure_ascii=False) for text in texts]
    pairs = ", ".join(f"{key}: {text}" for key, text in zip(missing, quoted + ["KEY"] * len(missing)))
    return UserError(f"{expected}, but the row has {keys_of(row)}. Name its keys, as in --columns '{{{pairs}}}'")
