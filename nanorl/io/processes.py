"""Other processes: the ranks, of which any may be slow, fail or die, and the workers that encode data."""

import ctypes
import gc
import multiprocessing
import os
import signal
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
from contextlib import contextmanager, suppress
from datetime import timedelta
from itertools import islice
from threading import Event, Thread
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.nn  # if first imported later, it keeps the group alive, whose threads can then abort the exit
from torch.distributed.device_mesh import DeviceMesh

from nanorl.compute import T
from nanorl.distributed import IN_COLLECTIVE, SHARDING, gather, rank, world_size
from nanorl.errors import RankError, UserError, is_out_of_memory, require
from nanorl.io.terminal import EXPECTED, last_line, waiting_for
from nanorl.model import Params
from nanorl.sharding import gather_and_cast, is_split

# ── Ranks ──

# How long a rank waits for the others: to connect once all are there; while they encode their data; in training.
CONNECTING, SETTING_UP, TRAINING = timedelta(minutes=1), timedelta(hours=24), timedelta(minutes=30)
COLLECTIVES = {"torch.distributed.distributed_c10d", "torch.distributed._functional_collectives"}


def local_device() -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    ranks, gpus = int(os.environ.get("LOCAL_WORLD_SIZE", 1)), torch.cuda.device_count()
    require(ranks <= gpus, f"each of this machine's {ranks} ranks needs a GPU, but it has {gpus}; see --nproc-per-node")
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))


@contextmanager
def watching_collectives() -> Iterator[None]:
    """Report a collective that takes long. If one fails, another rank has died or hangs, so show no traceback."""
    done = Event()

    def watch() -> None:
        while not done.wait(1):
            if IN_COLLECTIVE.locked():
                with waiting_for("the other ranks"), IN_COLLECTIVE:
                    pass

    Thread(target=watch, daemon=True).start()
    try:
        yield
    except RuntimeError as error:
        modules = {frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(error.__traceback__)}
        lost = isinstance(error, dist.DistError) or modules & COLLECTIVES
        if not lost or is_out_of_memory(error):
            raise
        cause = last_line(error, f"rank {rank()} lost touch with another, whose log may say why: {error}")
        raise ConnectionError(cause) from error
    finally:
        done.set()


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
    with watching_collectives():
        if world_size() == 1 or dist.is_initialized():
            yield lambda: None
            return
        with waiting_for("the other ranks to start"):
            store = meet(next(dist.rendezvous("env://", timeout=SETTING_UP))[0])
        backend = "cpu:gloo,cuda:nccl" if cuda else "gloo"
        dist.init_process_group(backend, store=store, rank=rank(), world_size=world_size(), timeout=CONNECTING)
        set_timeout(SETTING_UP)
        try:
            yield lambda: set_timeout(TRAINING)
        except UserError as error:  # after an error that not all ranks have, closing the group might wait for the rest
            if not isinstance(error, RankError):
                dist.destroy_process_group()
            raise
        dist.destroy_process_group()


def set_timeout(timeout: timedelta) -> None:
    dist.group.WORLD.set_timeout(timeout)  # type: ignore[union-attr]


@contextmanager
def failing_together() -> Iterator[None]:
    """If the block fails on one rank it fails on all, so that none is left waiting. None may be in a collective."""
    failure = None
    try:
        yield
    except EXPECTED as error:
        failure = error
    for message in gather(failure and str(failure)):
        if message is not None:
            raise UserError(message) from failure


def together(work: Callable[[], T]) -> T:
    with failing_together():
        return work()


def on_first_rank(work: Callable[[], T]) -> T:
    """Rank 0 does `work`, and all ranks get its result or its error."""
    return gather(together(lambda: work() if rank() == 0 else None))[0]


# ── --shard ──

Fetch = Callable[[Params], Params]  # gives the tensors whole


@contextmanager
def sharding(on: bool) -> Iterator[None]:
    """In the block, a run's weights are split over all ranks."""
    if on and world_size() > 1:
        SHARDING.mesh = DeviceMesh.from_group(dist.group.WORLD, local_device().type)  # type: ignore[arg-type]
        # Only the compiler reads this. It would keep the group alive, whose threads can then abort the exit.
        vars(SHARDING.mesh).get("_pg_registry", {}).clear()
    try:
        yield
    finally:
        SHARDING.mesh = None


def with_fetch(work: Callable[[Fetch], None], *models: Params) -> None:
    """Rank 0 does `work(fetch)`, and may fetch any tensors of these models. The others send their rows as it asks."""
    tensors = [tensor for params in models for tensor in params.values()]
    numbers = {id(tensor): number for number, tensor in enumerate(tensors)}

    def asked(number: int | None) -> Any:
        number = gather(number)[0]
        return None if number is None else gather_and_cast(tensors[number], tensors[number].dtype)

    with failing_together():
        while rank() > 0 and asked(None) is not None:
            pass
        if rank() == 0:
            try:
                work(lambda params: {name: asked(numbers[id(t)]) if is_split(t) else t for name, t in params.items()})
            finally:
                asked(None)


# ── Workers. They are forked, so they inherit their function ──

INHERITED: list[Callable] = []  # in a worker, its function


def count_cores() -> int:
    """Those that this process may use. A daemon may not have children, so it has only itself."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return 1 if multiprocessing.current_process().daemon else min(cores, 32)


def start_worker(function: Callable) -> None:
    """A worker ends silently on Ctrl-C. It also ends when its parent does, since it shares the parent's file locks."""
    INHERITED.append(function)
    if callable(signal.getsignal(signal.SIGINT)):  # else the signal is ignored, as in a background job
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    parent: Any = multiprocessing.parent_process()
    Thread(target=lambda: parent.join() or os._exit(1), daemon=True).start()
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # the parent's threads were not forked, so nothing may wait for them
    torch.set_num_threads(1)
    gc.freeze()  # a collection would visit, and so copy, every object of the parent


def work_on(item: Any) -> Any:
    """glibc keeps freed memory, so without the trim each worker would hold as much as its largest item took."""
    result = INHERITED[-1](item)
    with suppress(AttributeError):  # another C library
        ctypes.CDLL(None).malloc_trim(0)
    return result


def map_on_cores(function: Callable, items: Iterator[tuple[Any, int]], most: int, cores: int) -> Iterator:
    """`function` of each item, in order. Each item comes with its size, and those in progress add up to at most `most`.

    With one core, this process does them all. So it does the first two, since a small file is not worth a fork.
    """
    yield from (function(item) for item, _ in islice(items, 2 if cores > 1 else None))
    pending = deque[tuple[Future, int]]()
    try:
        with ProcessPoolExecutor(cores, multiprocessing.get_context("fork"), start_worker, (function,)) as pool:
            for item, size in items:
                while len(pending) >= 2 * cores or pending and size + sum(n for _, n in pending) > most:
                    yield pending.popleft()[0].result()
                pending.append((pool.submit(work_on, item), size))
            yield from (future.result() for future, _ in pending)
    except BrokenExecutor as error:
        raise UserError("a process that was encoding the data crashed or was killed, perhaps for its memory") from error
