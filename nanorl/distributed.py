"""All that passes between ranks. Without torchrun there is one rank, and these functions cost nothing."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from itertools import chain
from typing import Any, TypeVar

import torch
import torch.distributed as dist
import torch.distributed.nn  # if first imported later, it keeps the group alive, whose threads can then abort the exit
from torch import Tensor

from nanorl.errors import EXPECTED, UserError

T = TypeVar("T")
BUCKET = 2**28  # numbers in one collective: 1 GiB


def rank() -> int:
    return int(os.environ.get("RANK", 0))


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def local_device() -> torch.device:
    cuda = torch.cuda.is_available()
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))) if cuda else torch.device("cpu")


@contextmanager
def process_group() -> Iterator[None]:
    """NCCL for CUDA tensors and gloo for the rest. The time-out is long, since a peer may be encoding its data.

    A group that the caller has made is used, and left as it is.
    """
    cuda, timeout = torch.cuda.is_available(), timedelta(hours=24)
    if cuda:
        torch.cuda.set_device(local_device())
    if ours := world_size() > 1 and not dist.is_initialized():
        store, _, _ = next(dist.rendezvous("env://", timeout=timeout))
        # torchrun's store outlives a restart and a group, with their old addresses in it.
        restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        earlier_groups = store.add(f"nanorl/{restarts}/{rank()}", 1)
        store = dist.PrefixStore(f"{restarts}/{earlier_groups}", store)
        backend = "cpu:gloo,cuda:nccl" if cuda else "gloo"
        dist.init_process_group(backend, store=store, rank=rank(), world_size=world_size(), timeout=timeout)
    try:
        yield
    except UserError:  # all ranks have it. After any other error, closing the group might wait for the rest
        if ours:
            dist.destroy_process_group()
        raise
    if ours:
        dist.destroy_process_group()


def gather(value: T) -> list[T]:
    """Every rank's `value`, in the order of the ranks."""
    values: list[Any] = [value] * world_size()
    if world_size() > 1:
        dist.all_gather_object(values, value)
    return values


def all_sum(parts: list[dict[str, Tensor]]) -> dict[str, float]:
    """Each named number, summed over the list and over the ranks. A rank's list may be empty."""
    names = [name for part in parts for name in part]
    values = torch.stack([value for part in parts for value in part.values()]).tolist() if names else []  # one wait
    sums: dict[str, float] = defaultdict(float)
    for name, value in chain(*gather(list(zip(names, values)))):
        sums[name] += value
    return dict(sums)


def all_reduce_(flat: Tensor) -> None:
    """Sum a flat tensor over the ranks."""
    if world_size() > 1:
        for bucket in flat.split(BUCKET):
            dist.all_reduce(bucket)


def together(work: Callable[[], T]) -> T:
    """Do `work`, which must not talk to other ranks. If it fails on one it fails on all, so none is left waiting."""
    failure = None
    try:
        result = work()
    except EXPECTED as error:
        failure = error
    for message in gather(failure and str(failure)):
        if message is not None:
            raise UserError(message) from failure
    return result


def on_first_rank(work: Callable[[], T]) -> T:
    """Rank 0 does `work`, and all ranks get its result or its error."""
    results: list[Any] = gather(together(lambda: work() if rank() == 0 else None))
    return results[0]
