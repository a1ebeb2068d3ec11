"""Data parallelism: three collectives, and --shard. Without torchrun there is one rank, and they cost nothing."""

import os
from collections.abc import Callable
from threading import Lock
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from nanorl.model import Params
from nanorl.rounding import round_stochastically
from nanorl.trees import Tree, map_tensors

BUCKET = 2**28  # numbers in one collective: 1 GiB
IN_COLLECTIVE = Lock()  # held while this rank waits for the others, so that the runtime can report a long wait


def rank() -> int:
    return int(os.environ.get("RANK", 0))


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def gather(value: object) -> list:
    """Every rank's `value`, in the order of the ranks."""
    values = [value] * world_size()
    if world_size() > 1 and "RANK" in os.environ:  # a dry run may be told WORLD_SIZE alone
        with IN_COLLECTIVE:
            dist.all_gather_object(values, value)
    return values


def all_sum(parts: list[dict[str, Tensor]]) -> dict[str, float]:
    """Each named number, summed over the list and over the ranks. A rank's list may be empty."""
    names = [name for part in parts for name in part]
    values = torch.stack([value for part in parts for value in part.values()]).tolist() if names else []  # one GPU sync
    sums: dict[str, float] = {}
    for name, value in sum(gather(list(zip(names, values))), []):
        sums[name] = sums.get(name, 0.0) + value
    return sums


def all_reduce_(flat: Tensor) -> None:
    """Sum a flat tensor over the ranks."""
    if world_size() > 1:
        for bucket in flat.split(BUCKET):
            with IN_COLLECTIVE:
                dist.all_reduce(bucket)


# ── --shard: each rank keeps and updates only its own rows of the master weights and of the optimiser's state ──
#
# These are DTensors. The model never meets one: it computes with a whole working copy, which is gathered after each
# update, and its gradient is summed as without --shard. That is ZeRO's first stage: Rajbhandari et al. 2019,
# arXiv:1910.02054. DTensor takes a second to import, so the functions that make one import it.


def is_split(tensor: Any) -> bool:
    return any(placement.is_shard(0) for placement in getattr(tensor, "placements", ()))


def local_part(tensor: Any) -> Tensor:
    """What this rank holds of any tensor."""
    return tensor.to_local() if hasattr(tensor, "placements") else tensor


def own_rows(count: int) -> slice:
    """This rank's share of `count` rows, as DTensor splits them: the last ranks may have fewer, or none."""
    size = -(-count // world_size())
    return slice(min(rank() * size, count), min((rank() + 1) * size, count))


def from_rows(rows: Tensor, shape: torch.Size, mesh: DeviceMesh | None) -> Any:
    """The DTensor of this `shape` whose `own_rows` are `rows`. Nothing is copied."""
    from torch.distributed.tensor import DTensor, Shard

    return DTensor.from_local(rows, mesh, [Shard(0)], shape=shape, stride=torch.empty(shape, device="meta").stride())


def gather_and_cast(tensor: Any, dtype: torch.dtype = torch.float32) -> Tensor:
    """A whole master weight in `dtype`. Each rank rounds its rows before it sends them. All ranks call it."""
    if not is_split(tensor):
        return round_stochastically(tensor, dtype)
    rows = round_stochastically(local_part(tensor), dtype, tensor.shape, own_rows(len(tensor)))
    with IN_COLLECTIVE:
        return from_rows(rows, tensor.shape, tensor.device_mesh).full_tensor()


def mesh_of(params: Params) -> DeviceMesh | None:
    """The ranks that the weights are split over, or None without --shard."""
    return getattr(next(iter(params.values())), "device_mesh", None)


def by_rows(tree: Tree) -> Tree:
    """`tree` with each DTensor split by rows or replicated, as a checkpoint needs. A sum can leave other layouts."""
    from torch.distributed.tensor import DTensor, Replicate, Shard

    def placed(tensor: Tensor) -> Tensor:
        if not isinstance(tensor, DTensor) or is_split(tensor) or tensor.placements[0].is_replicate():
            return tensor
        return tensor.redistribute(placements=[Shard(0) if tensor.ndim else Replicate()])

    return map_tensors(placed, tree, tree)


def sharded_update_(update: Callable, params: Params, grads: Params, *rest: object) -> Tree:
    """An optimiser's `update` of this rank's rows. In it, a plain tensor counts as the same on all ranks."""
    from torch.distributed.tensor.experimental import implicit_replication

    split = {name: from_rows(grad[own_rows(len(grad))], grad.shape, mesh_of(params)) for name, grad in grads.items()}
    with implicit_replication():
        return by_rows(update(params, split, *rest))
