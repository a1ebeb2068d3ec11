"""Around an algorithm's `prepare`: a step's examples, the algorithm's own state, and where the step's time went."""

from copy import deepcopy
from typing import Any

import numpy as np
import torch

from nanorl.errors import require
from nanorl.io.terminal import blame
from nanorl.io.trees import tensors_of
from nanorl.model import Params
from nanorl.packing import Updates
from nanorl.run import Example, Run
from nanorl.runtime.run import FullRun
from nanorl.text.data import batch_numbers, mixed_numbers, take


def usual_numbers(run: Run, step: int, attempt: int = 0) -> np.ndarray:
    """Each attempt goes through the data in an order of its own."""
    cfg, seed = run.cfg, (run.cfg.seed + attempt * 1_000_003) % 2**32
    if cfg.data_weights:
        return mixed_numbers(run.data, cfg.data_weights, cfg.batch_size, seed, step)
    return batch_numbers(len(run.data), cfg.batch_size, seed, step)


def draw(run: Run, step: int, attempt: int = 0, *, own: Any = None, numbers: Any = None) -> list[Example]:
    """This rank's share of a step's examples. `attempt` 1, 2... gives more, which get random numbers of their own.

    They are those with these `numbers`, or else those that the row's `choose` picks, given the algorithm's `own` state.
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


def saveable(own: Any, source: str) -> Any:
    with blame(f"the state from `{source}`"):
        tensors_of(own)
    return own


@torch.no_grad()
def first_state(run: Run, params: Params) -> Any:
    """The algorithm's own state at step 0. It is copied, since `init` may return the very weights that train."""
    return deepcopy(saveable(run.algo.init(run, params), "init")) if run.algo.init else None


def own_state(run: Run, own: Any) -> list:
    """What `prepare` gets after the step: nothing, or if the row has `init`, the algorithm's `own` state.

    That is a copy, so that neither an evaluation nor a step that fails can change the state.
    """
    return [deepcopy(own)] if run.algo.init else []


def checked_result(run: Run, result: tuple) -> tuple[Updates, dict, Any]:
    """What `prepare` returned: the updates, the metrics, and the algorithm's next state or None."""
    expected = ["updates", "metrics", "own state"][: 3 if run.algo.init else 2]
    require(len(result) == len(expected), f"this row's `prepare` must return ({', '.join(expected)})")
    return result[0], result[1], saveable(result[2], "prepare") if run.algo.init else None


def split_seconds(run: Run, seconds: float) -> dict[str, float]:
    """A step's time as metrics. If it sampled, training is all that was neither sampling nor scoring."""
    if not isinstance(run, FullRun) or not run.seconds:
        return {"seconds": seconds}
    parts = dict(sample=0.0, score=0.0) | run.seconds | dict(train=seconds - sum(run.seconds.values()))
    run.seconds.clear()
    return {"seconds": seconds} | {f"seconds/{name}": value for name, value in parts.items()}
