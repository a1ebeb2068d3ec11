"""Weights that must be computed, such as a fresh model's, without a rank ever holding them all."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_map_only

from nanorl.distributed import is_sharded


class Lazy(Tensor):
    """Has a shape and a type, but no memory. Each operation on it calls `make` for its numbers."""

    make: Callable[[], Tensor]

    @classmethod
    def __torch_dispatch__(cls, operation: Callable, types: Any, args: Any, keywords: Any = None) -> Any:  # type: ignore[override]
        return operation(*tree_map_only(cls, lambda tensor: tensor.make(), args), **keywords or {})


def lazily(make: Callable[..., Tensor], *args: Any) -> Tensor:
    """`make(*args)`. Under --shard it is dropped, and made again for each use."""
    tensor = make(*args)
    if is_sharded():
        tensor = Tensor._make_wrapper_subclass(Lazy, tensor.shape, dtype=tensor.dtype)
        tensor.make = partial(make, *args)
    return tensor
