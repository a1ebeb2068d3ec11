"""Reading JSON and the user's Python, and writing folders so that a crash leaves nothing half done."""

import hashlib
import json
import os
import runpy
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock

from nanorl.errors import blame, require


def read_json(path: Path) -> Any:
    with blame(path, ValueError):
        return json.loads(path.read_text("utf-8-sig"))


def write_json(path: Path, value: object) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n")


def digest(value: object) -> str:
    """SHA-256 of a file's contents, or of any other value as JSON."""
    if isinstance(value, Path):
        with value.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def load_function(spec: str) -> Callable:
    """The function that "FILE.py:name" names."""
    path, _, name = spec.rpartition(":")
    require(Path(path).is_file(), f"{spec}: expected FILE.py:function, with a file that exists")
    with blame(path, Exception):
        function: Any = runpy.run_path(path).get(name)
    require(callable(function), f"{path} has no function named {name!r}")
    return function


def sync(path: Path) -> None:
    """Return once a file, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def publish(folder: Path) -> Iterator[Path]:
    """Gives a folder to fill, which is then synced and renamed to `folder`. So `folder` is whole whenever it exists."""
    new, old = folder.with_name(f".{folder.name}.new"), folder.with_name(f".{folder.name}.old")
    shutil.rmtree(new, ignore_errors=True)
    new.mkdir(parents=True)
    try:
        yield new
        for path in [*new.iterdir(), new]:
            sync(path)
        if folder.exists():
            shutil.rmtree(old, ignore_errors=True)
            folder.rename(old)
        new.rename(folder)
        sync(folder.parent)
        shutil.rmtree(old, ignore_errors=True)
    finally:
        shutil.rmtree(new, ignore_errors=True)


def build_once(folder: Path, build: Callable[[Path], None]) -> None:
    """Of the processes that want `folder`, one builds it while the others wait. If it dies, the next takes over."""
    if not folder.exists():
        lock = folder.with_suffix(".lock")
        with FileLock(lock):
            if not folder.exists():
                with publish(folder) as new:
                    build(new)
        lock.unlink(missing_ok=True)
