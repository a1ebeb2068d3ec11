"""The small parts of train.py's step: drawing its examples, checking what the algorithm returns, and its metrics.

Which examples a step trains on, and which rank takes each, are functions of the seed and the step alone.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import cache, lru_cache, partial
from math import inf
from statistics import fmean

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor

from nanorl.compute import T, with_fallback
from nanorl.distributed import gather, in_lockstep, rank, world_size
from nanorl.errors import blame, is_out_of_memory, require
from nanorl.optim import State
from nanorl.packing import Batch, Group, Updates, distinct, divided, packed_length
from nanorl.run import Example, Run
from nanorl.sharding import by_rows, local_part
from nanorl.trees import Tree, map_tensors

Terms = dict[str, Tensor]  # a loss, and other values to log


def draw(run: Run, step: int, attempt: int = 0, *, own: Tree = None, numbers: ArrayLike | None = None) -> list[Example]:
    """This rank's share of a step's examples. `attempt` 1, 2... gives more, which get random numbers of their own.

    They are those with these `numbers`, or those that the algorithm's `choose` picks given its `own` state, or else the
    next ones of the epoch.
    """
    cfg, count = run.cfg, len(run.data)
    if numbers is None:
        choose, rng = run.algo.choose, np.random.RandomState([cfg.seed, step, attempt, 2])
        numbers = choose(run, step, rng, own) if choose else usual_numbers(run, step, attempt)
    numbers = np.asarray(numbers)
    listed = numbers.ndim == 1 and numbers.dtype.kind in "iu" and 0 < len(numbers) <= cfg.batch_size
    wanted = f"1 to {cfg.batch_size} integers from 0 to {count - 1}"
    require(listed and numbers.min() >= 0 and numbers.max() < count, f"choose {wanted}, not {numbers!s:.200}")
    return take(run.data, numbers, first=attempt * cfg.batch_size)


def take(data: Sequence[tuple[Group, dict]], numbers: np.ndarray, first: int = 0) -> list[Example]:
    """This rank's share of the examples with these numbers, indexed from `first`. A Dataset knows its `lengths`."""
    lengths = data.lengths[numbers] if hasattr(data, "lengths") else [packed_length(data[n][0]) for n in numbers]
    owners = assign_ranks(np.array(lengths), world_size())
    mine = {i: data[number] for i, number in enumerate(numbers) if owners[i] == rank()}
    return [Example(samples, row, first + i, int(numbers[i])) for i, (samples, row) in mine.items()]


def assign_ranks(lengths: np.ndarray, ranks: int) -> np.ndarray:
    """A rank for each example, so that all get about the same work: longest first, to the rank with the least."""
    owners, work = np.zeros(len(lengths), int), np.zeros(ranks)
    for i in np.argsort(-lengths, kind="stable"):
        owners[i] = work.argmin()
        work[owners[i]] += lengths[i]
    return owners


def whole_batch(examples: list[Example]) -> list[Example]:
    """The examples of all ranks, in the order of their `index`."""
    return sorted((example for share in gather(examples) for example in share), key=lambda example: example.index)


# ── The order ──


def usual_numbers(run: Run, step: int, attempt: int) -> np.ndarray:
    """Each attempt goes through the data in an order of its own."""
    cfg, seed = run.cfg, (run.cfg.seed + attempt * 1_000_003) % 2**32
    if cfg.data_weights and hasattr(run.data, "sizes"):
        return mixed_numbers(run.data.sizes, cfg.data_weights, cfg.batch_size, seed, step)
    return batch_numbers(len(run.data), cfg.batch_size, seed, step)


@cache
def orders(count: int, seed: int) -> Callable[[int], np.ndarray]:
    """Each epoch's order, of which the last is remembered. RandomState never changes between versions."""
    return lru_cache(maxsize=1)(lambda epoch: np.random.RandomState([seed, epoch]).permutation(count))


def steps_per_epoch(count: int, batch_size: int) -> int:
    return -(-count // batch_size)


def batch_numbers(count: int, batch_size: int, seed: int, step: int) -> np.ndarray:
    """The numbers of a step's examples. An epoch's last batch is short."""
    epoch, within = divmod(step, steps_per_epoch(count, batch_size))
    return orders(count, seed)(epoch)[within * batch_size : (within + 1) * batch_size]


def examples_before(count: int, batch_size: int, step: int) -> int:
    """How many examples the steps before `step` take."""
    epoch, within = divmod(step, steps_per_epoch(count, batch_size))
    return epoch * count + within * batch_size


def shares_of(total: int, weights: Sequence[float]) -> list[int]:
    """How many of a mix's first `total` examples each source gives. No count ever falls as `total` grows."""
    counts, rest = list[int](), sum(map(Fraction, weights))
    for weight in map(Fraction, weights):
        counts.append(int((total - sum(counts)) * weight / rest + Fraction(1, 2)) if weight else 0)
        rest -= weight
    return counts


def mixed_numbers(sizes: list[int], weights: Sequence[float], batch_size: int, seed: int, step: int) -> np.ndarray:
    """The numbers of a step's examples under --data-weights. Each source goes through epochs of its own."""
    before, after = (shares_of(examples_before(sum(sizes), batch_size, s), weights) for s in (step, step + 1))
    numbers, first = list[int](), 0
    for source, size in enumerate(sizes):
        for epoch, place in (divmod(n, size) for n in range(before[source], after[source])):
            numbers.append(first + orders(size, (seed + source) % 2**32)(epoch)[place])
        first += size
    return np.array(numbers)


# ── After `prepare` ──


def checked(run: Run, state: State, prepared: tuple) -> tuple[Updates, dict, Tree]:
    """What `prepare` returned: the updates, the metrics, and the algorithm's next state, which must be fit to save."""
    expected = ["updates", "metrics", "own state"][: 3 if run.algo.init else 2]
    require(len(prepared) == len(expected), f"this algorithm's `prepare` must return ({', '.join(expected)})")
    own = prepared[2] if run.algo.init else None
    weights = set(map(_address, (state.working or state.params).values()))
    with blame("the state from `prepare`"):  # it may hold the very weights that the step is about to change
        own = map_tensors(lambda t: t.clone() if _address(t) in weights else t, by_rows(own), state.algorithm)
    return prepared[0], prepared[1], own


def _address(tensor: Tensor) -> int:
    return local_part(tensor).untyped_storage().data_ptr()


def with_retries(work: Callable[[Run, list[Batch]], T], run: Run, state: State, batches: list[Batch]) -> T:
    """`work(run, batches)`, which must be safe to repeat. Out of memory, it starts again with smaller micro-batches.

    One with a single group cannot shrink, so then the blocks are recomputed. Later steps keep to what has worked.
    """
    while True:
        compute = state.leaner or run.compute
        parts = [part for batch in batches for part in divided(batch, compute.layout.tokens if state.leaner else inf)]
        try:
            return with_fallback(compute, partial(in_lockstep, partial(work, replace(run, compute=compute), parts)))
        except Exception as error:
            largest = max(parts, key=lambda batch: len(batch.ids), default=None)
            if not is_out_of_memory(error) or not largest or len(largest.groups) == 1 and compute.recompute:
                raise
        smaller = replace(compute, layout=replace(compute.layout, tokens=len(largest.ids) // 2))
        state.leaner = smaller if len(largest.groups) > 1 else replace(compute, recompute=True)


def weighted_sum(term: Tensor, weights: Tensor) -> Tensor:
    """Σ weight·term. Padding has weight 0, but a loss may make NaN of it."""
    products = term * weights
    require(products.ndim <= weights.ndim, "each term of a loss must have the shape of the algorithm's `weight`")
    return products.where(weights != 0, 0).sum()


def loss_denominator(run: Run, batches: list[Batch], total: float) -> float:
    """What the loss's sum is divided by: the `total` weight, unless the algorithm has its own denominator."""
    own = run.algo.denominator
    return sum(gather(float(sum(own(run, batch) for batch in batches)))) if own else total


def step_metrics(updates: Updates, history: list[dict]) -> dict:
    """From each update's means, the first one's. Two terms are 0 there, so they are averaged over all updates."""
    first = history[0] if history else {}
    means = {name: fmean(each[name] for each in history) for name in ("approx_kl", "clip_fraction") if name in first}
    return first | means | {"tokens": sum(gather(sum(batch.tokens for batch in distinct(updates))))}
