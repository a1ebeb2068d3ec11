"""Reading, writing and hashing files, and replacing whole folders safely."""

import hashlib
import importlib
import json
import os
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir, contextmanager
from functools import cache
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from filelock import FileLock
from safetensors.torch import load_file, save
from torch import Tensor

from nanorl.errors import blame, require
from nanorl.io.terminal import show, users_code, waiting_for


def read_json(path: Path) -> Any:
    with blame(path, ValueError):
        return json.loads(path.read_text("utf-8-sig"))


def read_tensors(path: Path) -> dict[str, Tensor]:
    with blame(path, Exception):
        return load_file(path)


def jsonable(value: Any) -> Any:
    """For `json.dumps`. A fork's metric may be a tensor, or an array or a number of NumPy's."""
    return value.tolist() if hasattr(value, "tolist") else str(value)


def write_json(path: Path, value: object) -> None:
    path.write_text(json.dumps(value, indent=2, default=jsonable) + "\n")


def bytes_of(tensor: Tensor) -> memoryview:
    return tensor.detach().flatten().contiguous().view(torch.uint8).cpu().numpy().data


def write_tensors(path: Path, tensors: dict, metadata: dict | None = None, parts: Iterable[dict] | None = None) -> None:
    """A safetensors file, written a tensor at a time. That library would first copy them all to the host's memory.

    With `parts`, the numbers come from those, and `tensors` gives only the shapes and types.
    """
    empty = save({name: torch.empty(0, dtype=tensor.dtype) for name, tensor in tensors.items()}, metadata)
    header, end = json.loads(empty[8:]), 0
    for name in (name for name in header if name in tensors):  # the library's order keeps each type aligned
        header[name] |= {"shape": tensors[name].shape, "data_offsets": [end, end := end + tensors[name].nbytes]}
    text = (text := json.dumps(header).encode()) + b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name, tensor in (item for part in parts or [tensors] for item in part.items()):
            file.seek(8 + len(text) + header.pop(name)["data_offsets"][0])
            file.write(bytes_of(tensor))
    assert not header.keys() & tensors, "a tensor was not written"


def digest(value: object) -> str:
    """SHA-256 of a file's contents, or of any other value as JSON."""
    if isinstance(value, Path):
        with value.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


@cache
def import_file(path: Path, contents: bytes) -> ModuleType:
    """Import the user's file, so that it can import its neighbours and a process pool can find its functions."""
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # last, so that a neighbour never hides an installed package
    importlib.invalidate_caches()
    found = find_spec(path.stem) if path.stem.isidentifier() else None
    name = path.stem if found and found.origin == str(path) else f"file_{digest(str(path))[:8]}"
    module = sys.modules[name] = module_from_spec(ModuleSpec(name, None, origin=str(path)))
    module.__file__ = str(path)
    exec(compile(contents, path, "exec"), vars(module))
    return module


def load_function(spec: str) -> Callable:
    """The function that "FILE.py:name" names."""
    path, _, name = spec.rpartition(":")
    require(Path(path).is_file(), f"{spec}: expected FILE.py:function, with a file that exists")
    with users_code(path), chdir("."):  # which undoes any os.chdir in the user's code
        function: Any = getattr(import_file(Path(path).resolve(), Path(path).read_bytes()), name, None)
    require(callable(function), f"{path} has no function named {name!r}")
    return function


# ── Folders: a crash leaves none half written, damage is found, and the user's own files stay ──

SUMS = "SHA256SUMS"  # as `sha256sum --check` reads it


def sync(path: Path) -> None:
    """Return once a file, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def checksums(paths: Iterable[Path]) -> list[str]:
    """The lines of SUMS for these files."""
    with ThreadPoolExecutor() as pool:
        return list(pool.map(lambda path: f"{digest(path)}  {path.name}\n", paths))


def find_damage(folder: Path, names: list[str]) -> str | None:
    """Describe the first of these files that is missing or does not match its checksum, if there is one."""
    try:
        recorded = (folder / SUMS).read_text(errors="replace")
        changed = [name for name, line in zip(names, checksums(folder / n for n in names)) if line not in recorded]
    except FileNotFoundError as error:
        return f"{Path(error.filename).name} is missing"
    return f"{changed[0]} has changed since it was written" if changed else None


def replace_folder(folder: Path, new: Path) -> None:
    """Sync `new` and rename it to `folder`. Files that only the old folder has are the user's, and are kept."""
    old = folder.with_name(f".{folder.name}.old")

    def retire(source: Path, heir: Path) -> None:
        if source.exists():
            for name in set(os.listdir(source)) - set(os.listdir(heir)):
                (source / name).rename(heir / name)
            shutil.rmtree(source, ignore_errors=True)

    for path in [*new.iterdir(), new]:
        sync(path)
    if folder.exists():
        retire(old, folder)  # left by a kill
        folder.rename(old)
    new.rename(folder)
    sync(folder.parent)
    retire(old, folder)


@contextmanager
def publish(folder: Path) -> Iterator[Path]:
    """Gives a folder to fill, which then takes the place of `folder`. So `folder` is never half written."""
    folder = folder.resolve()  # a link stays a link
    new = folder.with_name(f".{folder.name}.new")
    shutil.rmtree(new, ignore_errors=True)
    new.mkdir(parents=True)
    try:
        yield new
        replace_folder(folder, new)
    finally:
        shutil.rmtree(new, ignore_errors=True)


def build_once(folder: Path, build: Callable[[Path], object], names: Iterable[str]) -> None:
    """Of the processes that want `folder`, one builds it while the others wait. If it dies, the next takes over.

    It is built again if one of the files `names` has changed. An old folder with no checksums is trusted.
    """

    def fault() -> str | None:
        return find_damage(folder, list(names)) if (folder / SUMS).exists() else None

    if folder.exists() and not fault():
        return
    lock = FileLock(folder.with_suffix(".lock"))
    with waiting_for(f"another process to build {folder}"):
        held = lock.acquire()
    with held:
        if cause := fault():
            show(f"Rebuilding {folder}, which is damaged: {cause}.")
        if cause or not folder.exists():
            with publish(folder) as new:
                build(new)
                (new / SUMS).write_text("".join(checksums(sorted(new.iterdir()))))
    Path(lock.lock_file).unlink(missing_ok=True)


def cached_files(folder: Path, texts: dict[str, str]) -> list[str]:
    """The paths of files in `folder` with these names and texts, which are written unless they are there."""
    build_once(folder, lambda new: [(new / name).write_text(text) for name, text in texts.items()], texts)
    return [str(folder / name) for name in texts]
