"""A run's JSONL logs. A line that a full disk or an editor has garbled is named and passed over."""

import json
import math
import os
from collections.abc import Iterator
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

from nanorl.terminal import show

LOGS = ("metrics.jsonl", "samples.jsonl")


def append(path: Path, step: int, records: list[dict]) -> None:
    with path.open("a", encoding="utf-8") as file:
        for record in records:
            valid = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in record.items()}
            file.write(json.dumps({"step": step} | valid) + "\n")


def whole_lines(path: Path) -> Iterator[tuple[int, dict | None]]:
    """Each line's size and record. A last one with no end is left out: a live run may be writing it."""
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            record = None
            with suppress(ValueError, KeyError, TypeError):
                record = value if (value := json.loads(line))["step"] >= 0 else None
            if line.endswith(b"\n"):
                if record is None and line.strip():
                    show(f"warning: {path}, line {number} is garbled, and is passed over.")
                yield len(line), record


def read_log(path: Path) -> list[dict]:
    return [record for _, record in whole_lines(path) if record]


def cut_after(path: Path, step: int) -> None:
    """Cut a log back to the end of `step`. What follows, torn or whole, is about to be done again."""
    if path.is_file():
        kept = takewhile(lambda line: not line[1] or line[1]["step"] <= step, whole_lines(path))
        os.truncate(path, sum(size for size, _ in kept))
