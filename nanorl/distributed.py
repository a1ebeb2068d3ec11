"""Data parallelism: the collectives, and keeping the ranks in step. Without torchrun there is one rank."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from threading import Lock
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from nanorl.errors import RankError

BUCKET = 2**28  # numbers in one collective: 1 GiB
IN_COLLECTIVE = Lock()  # held while this rank waits for the others, so that the runtime can report a long wait
START = "the start of a pass"
IN_STEP = "Under --shard, run models only inside `with_extra`, and the same ones for every batch. See docs/forking.md"


@dataclass
class Sharding:
    """Like torch's process group, this belongs to the process: a rank with no batch has nothing else to ask."""

    mesh: DeviceMesh | None = None  # the ranks that the weights are split over, during a run with --shard
    depth: int = 0  # how many calls of `in_lockstep` are under way


SHARDING = Sharding()


class StartOver(BaseException):
    """Another rank is starting a pass again, at this depth. It is no error, so only `in_lockstep` catches it."""


def rank() -> int:
    return int(os.environ.get("RANK", 0))


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def is_sharded() -> bool:
    return SHARDING.mesh is not None


def gather(value: object, where: str = "another collective") -> list:
    """Every rank's `value`, in the order of the ranks. It also checks that all of them are at the same place."""
    if world_size() == 1 or "RANK" not in os.environ:  # a dry run may be told WORLD_SIZE alone
        return [value] * world_size()
    said: list = [None] * world_size()
    with IN_COLLECTIVE:
        dist.all_gather_object(said, ((SHARDING.depth, where), value))
    places, values = zip(*said)
    (depth, first), *others = sorted(set(places))
    if others and (first != START or others[0][0] == depth):
        raise RankError(f"a rank is at {first}, and another at {others[0][1]}. One may have failed. {IN_STEP}")
    if SHARDING.depth > depth:
        raise StartOver(depth)
    return gather(value, where) if others else list(values)


def all_sum(parts: list[dict[str, Tensor]]) -> dict[str, float]:
    """Each named number, summed over the list and over the ranks. A rank's list may be empty."""
    names = [name for part in parts for name in part]
    values = torch.stack([value for part in parts for value in part.values()]).tolist() if names else []  # one GPU sync
    sums: dict[str, float] = {}
    for name, value in sum(gather(list(zip(names, values))), []):
        sums[name] = sums.get(name, 0.0) + value
    return sums


def all_reduce_(flat: Tensor) -> None:
    """Sum a flat gradient over the ranks. Under --shard, the backward pass has done that."""
    if world_size() > 1 and not is_sharded():
        for bucket in flat.split(BUCKET):
            with IN_COLLECTIVE:
                dist.all_reduce(bucket)


# ── Under --shard every layer is a collective, so all ranks must run the same layers in the same order ──


def most(count: int) -> int:
    """Under --shard, the largest of the ranks' counts. Otherwise each rank can go by its own."""
    return max(gather(count, "a count")) if is_sharded() else count


def in_lockstep(work: Callable[[], Any]) -> Any:
    """`work()`, which must be safe to repeat. If it fails on one rank, which then calls this again, all start over.

    That is how a rank goes on after its memory has run out, or its compiler has failed.
    """
    depth = SHARDING.depth
    while is_sharded():
        gather(None, START)
        try:
            SHARDING.depth = depth + 1
            result = work()
            gather(None, "the end of a pass")
            return result
        except StartOver as signal:
            if signal.args != (depth,):
                raise
        finally:
            SHARDING.depth = depth
    return work()
