"""The core is closed, and the folders stand in one order on top of it."""

import ast

import pytest
from helpers import ROOT

ORDER = ["core", "io", "text", "bridge", "weights", "envs", "runtime", "commands"]
COMMANDS = ("generate", "show", "plot", "compare", "bpe")
FILES = [path for path in sorted(ROOT.glob("nanorl/**/*.py")) if path.name != "train.py"]
# The parts of the standard library that the core may use. None of them reads a file or prints.
PURE = "__future__ collections contextlib dataclasses fractions functools itertools json math re".split()
PURE += "statistics typing uuid".split()
EXCEPTIONS = {"distributed": ["os", "threading"], "optim": ["threading"], "trees": ["sys"]}


def place_of(module):
    first = [*module.split("."), ""][1]
    return first if first in ORDER else "commands" if first in (*COMMANDS, "train") else "core"


def module_of(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts)


def imports_of(path):
    """Wherever they stand. `from nanorl import io` counts as nanorl.io."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (name.name for name in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level
            yield from (f"{node.module}.{name.name}" for name in node.names)


CORE = [path for path in FILES if place_of(module_of(path)) == "core"]


def test_each_place_imports_only_those_before_it():
    assert {path.name for path in (ROOT / "nanorl").iterdir() if list(path.glob("*.py"))} < set(ORDER)
    against = [
        f"{module_of(path)} imports {name}"
        for path in FILES
        for name in imports_of(path)
        if name.startswith("nanorl.") and ORDER.index(place_of(name)) > ORDER.index(place_of(module_of(path)))
    ]
    assert against == []


@pytest.mark.parametrize("path", CORE, ids=lambda path: path.stem)
def test_the_core_needs_only_torch_numpy_and_einops_and_neither_opens_nor_prints(path):
    allowed = {"nanorl", "torch", "numpy", "einops", *PURE, *EXCEPTIONS.get(path.stem, ())}
    assert {name.partition(".")[0] for name in imports_of(path)} <= allowed
    called = {ast.unparse(node.func) for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Call)}
    assert not called & {"open", "print", "input", "torch.load", "torch.save", "np.load", "np.memmap"}


def test_train_py_imports_the_core_and_one_door():
    outside = {
        name for name in imports_of(ROOT / "train.py") if name.startswith("nanorl.") and place_of(name) != "core"
    }
    assert {".".join(name.split(".")[:2]) for name in outside} == {"nanorl.runtime"}
    assert not any((ROOT / f"{name.replace('.', '/')}.py").exists() or name.count(".") > 2 for name in outside)


def test_no_test_file_imports_another():
    files = list(ROOT.glob("tests/**/*.py"))
    assert len(files) > 40 and not [name for path in files for name in imports_of(path) if "test_" in name]
