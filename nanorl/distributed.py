"""All that passes between ranks. Without torchrun there is one rank, and these functions cost nothing."""

import os
import time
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

from nanorl.errors import EXPECTED, UserError, is_out_of_memory
from nanorl.terminal import waiting_for

T = TypeVar("T")
BUCKET = 2**28  # numbers in one collective: 1 GiB
# How long a rank waits for the others: to connect once all are there; while they encode their data; in training.
CONNECTING, SETTING_UP, TRAINING = timedelta(minutes=1), timedelta(hours=24), timedelta(minutes=30)


def rank() -> int:
    return int(os.environ.get("RANK", 0))


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def local_device() -> torch.device:
    cuda = torch.cuda.is_available()
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))) if cuda else torch.device("cpu")


@contextmanager
def collective() -> Iterator[None]:
    """Around each exchange. A long wait is said, and a rank that has died or hangs is no bug of this one's."""
    try:
        with waiting_for("the other ranks"):
            yield
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        raise ConnectionError(f"rank {rank()} lost touch with another, whose log may say why: {error}") from error


def meet(store: dist.Store) -> dist.Store:
    """Wait until every rank has a live process here, and return a part of `store` that is theirs alone.

    torchrun's store outlives a restart, with the old addresses in it, and each machine counts only its own restarts.
    So each process that starts opens a new meeting, and those that are waiting move to it.
    """
    meeting, answered = store.add("nanorl/starts", 1), 0
    while True:
        answers = store.add(f"nanorl/{meeting}/answers", 0)
        if answers == 2 * world_size():  # all answer twice, since one may have died while it waited for the rest
            return dist.PrefixStore(f"nanorl/{meeting}", store)
        if (newest := store.add("nanorl/starts", 0)) != meeting:
            meeting, answered = newest, 0
        elif answers >= answered * world_size():
            store.add(f"nanorl/{meeting}/answers", 1)
            answered += 1
        else:
            time.sleep(0.01)


@contextmanager
def process_group() -> Iterator[Callable[[], None]]:
    """NCCL for CUDA tensors and gloo for the rest. Gives the function to call when training begins.

    A group that the caller has made is used, and left as it is.
    """
    if cuda := torch.cuda.is_available():
        torch.cuda.set_device(local_device())
    if world_size() == 1 or dist.is_initialized():
        yield lambda: None
        return
    with collective():
        store = meet(next(dist.rendezvous("env://", timeout=SETTING_UP))[0])
        backend = "cpu:gloo,cuda:nccl" if cuda else "gloo"
        dist.init_process_group(backend, store=store, rank=rank(), world_size=world_size(), timeout=CONNECTING)
    set_timeout(SETTING_UP)
    try:
        yield lambda: set_timeout(TRAINING)
    except UserError:  # all ranks have it. After any other error, closing the group might wait for the rest
        dist.destroy_process_group()
        raise
    dist.destroy_process_group()


def set_timeout(timeout: timedelta) -> None:
    assert dist.group.WORLD is not None
    dist.group.WORLD.set_timeout(timeout)


def gather(value: T) -> list[T]:
    """Every rank's `value`, in the order of the ranks."""
    values: list[Any] = [value] * world_size()
    if world_size() > 1:
        with collective():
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
        with collective():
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
