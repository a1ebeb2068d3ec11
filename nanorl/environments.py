"""The user's environments: one for each episode, started from its row, given the model's turns, and closed.

`make(row)` gives an object with `step(reply) -> (next messages, reward, done)`, and optionally `close()`.
`make.tool_schemas`, if it has them, are the tools of each row that has none.
"""

import copy
import json
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from nanorl.calls import About, Call, call_all, try_all, without_errors
from nanorl.errors import blame, require
from nanorl.rewards import as_score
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
    envs = try_all([Call(About(row), make, (copy.deepcopy(row),)) for row in rows], workers)
    try:
        with blame("the environment"):
            for env in without_errors(envs):
                require(hasattr(env, "step"), f"{env!r:.100} has no method step(reply)")
        yield envs
    finally:
        closes = [Call(About(row), env.close) for env, row in zip(envs, rows) if hasattr(env, "close")]
        closed = try_all(closes, workers, give_up=False)
    with blame("closing the environment"):  # only now, or it would hide the error that came first
        without_errors(closed)


def step_all(turns: list[tuple[Any, str, dict]], workers: int | None) -> list[Outcome]:
    """Each of `turns` is an environment, the model's reply, and the episode's row."""
    calls = [Call(About(row, reply), env.step, (reply,)) for env, reply, row in turns]
    with blame("the environment"):
        return [as_outcome(result, call.about) for call, result in zip(calls, call_all(calls, workers))]


def as_outcome(result: Any, about: About) -> Outcome:
    with blame(about, TypeError, ValueError):
        shaped = isinstance(result, tuple | list) and len(result) == 3 and isinstance(result[0], tuple | list)
        require(shaped and result[2] in (0, 1), f"step returned {result!r:.200}, not (list of messages, reward, done)")
        messages, reward = json.loads(json.dumps(result[0])), as_score(result[1])  # plain data, as a row is
        require(math.isfinite(reward or 0), f"step returned the reward {reward}")
        return Outcome([as_message(message) for message in messages], reward, bool(result[2]))


def tools_on_offer(make: Callable | None) -> list | None:
    return getattr(make, "tool_schemas", None)
