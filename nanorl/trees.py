"""An optimiser's or an algorithm's state, whatever its shape, as named tensors and an outline in JSON. No pickle."""

import json
import sys
from collections.abc import Callable, Iterator
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nanorl.errors import require

Tree = Any  # tensors, arrays, numbers and strings, nested in dicts, lists, tuples and dataclasses
PLAIN = bool | int | float | str | None
PARTS = "tensors, arrays, numbers and strings, in dicts, lists, tuples and dataclasses"


def is_array(node: Tree) -> bool:
    """Whether it is a tensor, or an array or a number of NumPy's, of a type that safetensors can hold."""
    if isinstance(node, Tensor):
        return node.layout == torch.strided and not node.is_complex()
    return isinstance(node, np.ndarray | np.generic) and node.dtype.kind in "biuf"


def children(node: Tree) -> dict:
    """A dataclass has its fields, and any attribute that it has gained, as in `__post_init__`."""
    if isinstance(node, PLAIN) or is_array(node):
        return {}
    if is_dataclass(node):
        return {f.name: getattr(node, f.name) for f in fields(node)} | getattr(node, "__dict__", {})
    known = type(node) in (dict, list, tuple) or hasattr(node, "_fields")
    require(known, f"a checkpoint cannot hold a state's {type(node).__name__}; use {PARTS}")
    named = node if isinstance(node, dict) else dict(enumerate(node))
    require(all(isinstance(key, PLAIN) for key in named), "a state's dicts need Python's strings or numbers as keys")
    return named


def nodes(tree: Tree, path: str = "") -> Iterator[tuple[str, Tree]]:
    """Every part of `tree` with its path, such as "/mean/lm_head.weight"."""
    yield path, tree
    for key, child in children(tree).items():
        yield from nodes(child, f"{path}/{key}")


def tensors_of(tree: Tree, root: str = "") -> dict[str, Tensor]:
    """The tensors by their paths, with copies of NumPy's arrays as tensors too."""
    tensors: dict[str, Tensor] = {}
    for path, node in nodes(tree, root):
        if is_array(node):
            require(path not in tensors, f"two tensors of a state would both be saved as {path}; change a key")
            tensors[path] = node if isinstance(node, Tensor) else torch.from_numpy(np.array(node))
    return tensors


def outline(tree: Tree) -> Any:
    """The structure of `tree` as JSON, without its tensors' contents."""
    if isinstance(tree, Tensor):
        return {"device": tree.device.type}
    if is_array(tree):
        return {"device": "numpy", "array": isinstance(tree, np.ndarray)}
    if isinstance(tree, PLAIN):
        return tree
    parts = [[key, outline(child)] for key, child in children(tree).items()]
    return dict(type=type(tree).__name__, module=type(tree).__module__, attributes=is_dataclass(tree), children=parts)


def rebuild(node: Any, tensor_at: Callable[[str, str], Tensor], types: dict[str, type], path: str = "") -> Tree:
    """The tree with this outline. `tensor_at(path, kind of device)` gives its tensors.

    A record that is not among `types` is looked up in its module, if the program has imported that.
    """
    if isinstance(node, PLAIN):
        return node
    if "device" in node:
        tensor = tensor_at(path, node["device"])
        return tensor if node["device"] != "numpy" else tensor.numpy()[... if node.get("array") else ()]
    kind: Any = types.get(node["type"]) or getattr(sys.modules.get(node.get("module")), node["type"], None)
    known = node["type"] in types or is_dataclass(kind) or hasattr(kind, "_fields")
    require(known, f"the class {node['type']} cannot be found. Define it at the top level of its file")
    parts = {key: rebuild(child, tensor_at, types, f"{path}/{key}") for key, child in node["children"]}
    if node.get("attributes"):  # calling the class would run `__post_init__` again
        record = object.__new__(kind)
        for name, value in parts.items():
            object.__setattr__(record, name, value)
        return record
    if kind is dict or hasattr(kind, "__dataclass_fields__"):  # before 0.4, only a dataclass's fields were saved
        return parts if kind is dict else kind(**parts)
    return getattr(kind, "_make", kind)(parts.values())


def types_of(tree: Tree) -> dict[str, type]:
    return {type(node).__name__: type(node) for _, node in nodes(tree)} | {"dict": dict, "list": list, "tuple": tuple}


def map_tensors(f: Callable[[Tensor], Tensor], tree: Tree, known: Tree) -> Tree:
    """`tree` as a checkpoint would give it back to a program whose state is `known`, with f of each tensor."""
    tensors = tensors_of(tree)
    return rebuild(json.loads(json.dumps(outline(tree))), lambda path, _: f(tensors[path]), types_of(known))


def copy_of(tree: Tree) -> Tree:
    """A copy that is what a checkpoint would give back, so that a step does the same with it after a resume."""
    return map_tensors(lambda tensor: tensor.detach().clone(memory_format=torch.contiguous_format), tree, tree)
