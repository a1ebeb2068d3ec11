"""Reading, writing and hashing JSON, tensors and the user's Python."""

import hashlib
import importlib
import json
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from safetensors.torch import load_file, save_file
from torch import Tensor

from nanorl.errors import blame, require, users_code


def read_json(path: Path) -> Any:
    with blame(path, ValueError):
        return json.loads(path.read_text("utf-8-sig"))


def read_tensors(path: Path) -> dict[str, Tensor]:
    with blame(path, Exception):
        return load_file(path)


def write_json(path: Path, value: object) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n")


def write_tensors(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str] | None = None) -> None:
    """With any new file's permissions. safetensors' own would keep out a server that another user runs."""
    path.touch()
    mode = path.stat().st_mode
    save_file(tensors, path, metadata)
    with suppress(OSError):  # some shared disks have no permissions to set
        path.chmod(mode)


def digest(value: object) -> str:
    """SHA-256 of a file's contents, or of any other value as JSON."""
    if isinstance(value, Path):
        with value.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


@cache
def import_file(path: Path, contents: bytes) -> ModuleType:
    """A module like any other: it can import its neighbours, and a process pool can find its functions by name."""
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
    with users_code(path):
        function: Any = getattr(import_file(Path(path).resolve(), Path(path).read_bytes()), name, None)
    require(callable(function), f"{path} has no function named {name!r}")
    return function
