"""The user's environments: one for each episode, started from its row, given the model's turns, and closed.

`make(row)` gives an object with `step(reply) -> (next messages, reward, done)`, and optionally `close()`.
"""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from nanorl.calls import Call, call_all, try_all, without_errors
from nanorl.errors import blame, require
from nanorl.rewards import as_score, describe
from nanorl.rows import as_message


class Outcome(NamedTuple):
    messages: list[dict]  # the observation
    reward: float | None
    done: bool


class OneTurn:
    """The environment of a run that has no --env."""

    def __init__(self, row: dict) -> None:
        pass

    def step(self, reply: str) -> Outcome:
        return Outcome([], None, True)


@contextmanager
def environments(make: Callable, rows: list[dict], workers: int | None) -> Iterator[list]:
    """One for each row. All that started are closed, whatever fails."""
    envs = try_all(
        [Call(f"the environment: {describe(None, row)}", make, (copy.deepcopy(row),)) for row in rows], workers
    )
    try:
        for env in without_errors(envs):
            require(hasattr(env, "step"), f"--env gave {env!r:.100}, which has no method step(reply)")
        yield envs
    finally:
        closes = [Call("closing the environment", env.close) for env in envs if hasattr(env, "close")]
        closed = try_all(closes, workers, give_up=False)
    without_errors(closed)  # only now, or it would hide the error that came first


def step_all(turns: list[tuple[Any, str, dict]], workers: int | None) -> list[Outcome]:
    """Each of `turns` is an environment, the model's reply, and the episode's row."""
    calls = [Call(f"the environment: {describe(reply, row)}", env.step, (reply,)) for env, reply, row in turns]
    return [as_outcome(result, call.about) for call, result in zip(calls, call_all(calls, workers))]


def as_outcome(result: Any, about: str) -> Outcome:
    with blame(about, TypeError, ValueError):
        shaped = isinstance(result, tuple | list) and len(result) == 3 and isinstance(result[0], tuple | list)
        require(shaped and result[2] in (0, 1), f"step returned {result!r:.200}, not (list of messages, reward, done)")
        messages, reward, done = result
        require(math.isfinite(as_score(reward) or 0), f"step returned the reward {reward}")
        return Outcome([as_message(message) for message in messages], as_score(reward), bool(done))
