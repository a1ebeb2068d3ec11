"""The collectives of data parallelism. Without torchrun there is one rank, and they cost nothing."""

import os
from threading import Lock

import torch
import torch.distributed as dist
from torch import Tensor

BUCKET = 2**28  # numbers in one collective: 1 GiB
IN_COLLECTIVE = Lock()  # held while this rank waits for the others, so that the runtime can report a long wait


def rank() -> int:
    return int(os.environ.get("RANK", 0))


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def gather(value: object) -> list:
    """Every rank's `value`, in the order of the ranks."""
    values = [value] * world_size()
    if world_size() > 1:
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
