"""The text side of episodes: decoding the model's turns, and giving them to the user's environments.

`make(row)` gives an object with `step(reply) -> (next messages, reward, done)`, and optionally `close()`.
`step` may add a dict of numbers to log. Where the row has no prompt, `reset(seed)` gives the opening messages.
`make.tool_schemas`, if it has them, are the tools of each row that has none.
"""

import copy
import json
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from threading import Thread
from typing import Any, NamedTuple

from nanorl.config import Config
from nanorl.envs.calls import Call, CallInfo, call_all, try_all, without_errors
from nanorl.envs.rewards import as_score
from nanorl.errors import UserError, require
from nanorl.experience import Episode
from nanorl.io.terminal import GRACE, blame
from nanorl.losses import IGNORE
from nanorl.run import Example
from nanorl.text.chat import observation_ids, opening_ids
from nanorl.text.rows import MAX_ROW, as_message, has_prompt
from nanorl.text.tokenizer import Tokenizer, decode


@dataclass(frozen=True, kw_only=True)
class TextEpisode(Episode):
    messages: list[dict] = field(default_factory=list)  # all that follows the prompt
    reward: float | None = None  # the sum of the environment's rewards
    in_reasoning: bool = False  # whether the last turn began inside a <think> that the template opened
    out_of_turns: bool = False  # whether the limit that cut it off was --max-turns
    numbers: dict[str, float] = field(default_factory=dict)  # the sums of those that the environment logs
    row: dict | None = None  # if `reset` opened it, its row with that "prompt"


class Outcome(NamedTuple):
    messages: list[dict]  # the observation
    reward: float | None
    done: bool
    numbers: dict[str, float]  # to log


@contextmanager
def conversations(make: Any, tokenizer: Tokenizer, cfg: Config, examples: list[Example], seeds: list[int]) -> Iterator:
    """Gives what `sample_episodes` needs: the episodes that `reset` has opened, and `respond` for after each turn.

    `seeds` has one for each example. With no `make`, an episode has one turn.
    """
    rows = [example.row for example in examples for _ in range(cfg.group_size)] if make else []
    workers = cfg.reward_workers

    def respond(turns: dict[int, Episode]) -> dict[int, TextEpisode]:
        episodes = {i: with_text(episode, tokenizer) for i, episode in turns.items()}
        played = [i for i in episodes if make and not episodes[i].left_out]
        outcomes = take_turns([(envs[i], episodes[i].messages[-1]["content"], rows[i]) for i in played], workers)
        return episodes | {i: with_outcome(episodes[i], o, rows[i], tokenizer, cfg) for i, o in zip(played, outcomes)}

    with environments(make, rows, workers) as envs:
        unopened = [i for i, row in enumerate(rows) if not has_prompt(row)]
        resets = {i: reset_call(envs[i], rows[i], seeds[i // cfg.group_size]) for i in unopened}
        opened = {}
        with blame("the environment"):
            for (i, call), messages in zip(resets.items(), call_all(list(resets.values()), workers)):
                with blame(call.about, TypeError, ValueError):
                    opened[i] = opened_with(messages, rows[i], tools_on_offer(make), tokenizer, cfg)
                    rows[i] = opened[i].row or {}
        yield opened, respond


def reset_call(env: Any, row: dict, seed: int) -> Call:
    require(hasattr(env, "reset"), f"the environment {env!r:.100} has no method reset(seed), {CallInfo(row)}")
    return Call(f"{CallInfo(row)} and the seed {seed}", env.reset, (seed,))


def opened_with(messages: Any, row: dict, tools: list | None, tokenizer: Tokenizer, cfg: Config) -> TextEpisode:
    """The episode that starts with the `messages` from `reset`."""
    require(isinstance(messages, list) and messages, f"reset returned {messages!r:.200}, not a list of messages")
    row = row | {"prompt": [as_message(message) for message in json.loads(json.dumps(messages))]}
    require(row["prompt"][-1]["role"] != "assistant", "reset's last message is the assistant's, whose turn comes next")
    require(not is_far_too_long(row["prompt"], cfg), "reset's messages are far over --max-len")
    ids = opening_ids(tokenizer, row | {"tools": row.get("tools") or tools})
    require(len(ids) <= cfg.max_len, f"reset's messages have {len(ids):,} tokens, which is over --max-len")
    return TextEpisode(ids, [IGNORE] * len(ids), row=row)


def is_far_too_long(messages: list[dict], cfg: Config) -> bool:
    """Whether it is not worth tokenizing, which takes some 170 bytes of memory a character."""
    return len(json.dumps(messages, ensure_ascii=False)) > min(2**16 + 32 * cfg.max_len, MAX_ROW)


def can_reset(make: Callable, row: dict) -> bool:
    """Whether the environment for this row has a `reset`. Unless `make` is a class, it is called."""
    if isinstance(make, type):
        return hasattr(make, "reset")
    try:
        with environments(make, [row], None) as (env,):
            return hasattr(env, "reset")
    except UserError:
        if row:
            raise
        return False  # it needs data


def with_text(played: Episode, tokenizer: Tokenizer) -> TextEpisode:
    """The episode, with its last turn added to its messages."""
    episode, start = TextEpisode(**vars(played)), len(played.labels) - played.labels[::-1].index(IGNORE)
    reply = {"role": "assistant", "content": decode(tokenizer, played.ids[start : None if played.cut_off else -1])}
    opened = decode(tokenizer, played.ids[:start][-16:]).rstrip().endswith("<think>")
    return episode if played.left_out else replace(episode, messages=[*episode.messages, reply], in_reasoning=opened)


def with_outcome(episode: TextEpisode, outcome: Outcome, row: dict, tokenizer: Tokenizer, cfg: Config) -> TextEpisode:
    """Add the reward and the numbers, and the observation if another turn will follow it."""
    sums = {name: episode.numbers.get(name, 0.0) + number for name, number in outcome.numbers.items()}
    reward = episode.reward if outcome.reward is None else (episode.reward or 0.0) + outcome.reward
    episode = replace(episode, reward=reward, numbers=episode.numbers | sums)
    if outcome.done or episode.cut_off:
        return episode
    seen = None if is_far_too_long(outcome.messages, cfg) else observation_ids(tokenizer, row, outcome.messages)
    if episode.turns == cfg.max_turns or seen is None or len(episode.ids) + len(seen) > cfg.max_len:
        return replace(episode, cut_off=True, out_of_turns=episode.turns == cfg.max_turns)
    ids, labels = episode.ids + seen, episode.labels + [IGNORE] * len(seen)
    return replace(episode, ids=ids, labels=labels, messages=episode.messages + outcome.messages)


@contextmanager
def environments(make: Callable, rows: list[dict], workers: int | None) -> Iterator[list]:
    """Start an environment for each row. All that started are closed, whatever fails."""
    envs = try_all([Call(CallInfo(row), make, (copy.deepcopy(row),)) for row in rows], workers)
    closes = [Call(CallInfo(row), env.close) for env, row in zip(envs, rows) if hasattr(env, "close")]
    try:
        with blame("the environment"):
            for env in without_errors(envs):
                require(hasattr(env, "step"), f"{env!r:.100} has no method step(reply)")
        yield envs
    except KeyboardInterrupt:  # a step may still hang, and a `close` may wait for it
        closing, closes = Thread(target=try_all, args=(closes, workers, False), daemon=True), []
        closing.start()
        closing.join(GRACE)
        raise
    finally:
        closed = try_all(closes, workers, give_up=False)
    with blame("closing the environment"):  # only now, or it would hide the error that came first
        without_errors(closed)


def take_turns(turns: list[tuple[Any, str, dict]], workers: int | None) -> list[Outcome]:
    """Each of `turns` is an environment, the model's reply, and the episode's row."""
    calls = [Call(CallInfo(row, reply), env.step, (reply,)) for env, reply, row in turns]
    with blame("the environment"):
        return [as_outcome(result, call.about) for result, call in zip(call_all(calls, workers), calls)]


def as_outcome(result: Any, about: object) -> Outcome:
    with blame(about, TypeError, ValueError):
        shaped = isinstance(result, tuple | list) and len(result) in (3, 4) and isinstance(result[0], tuple | list)
        require(shaped and result[2] in (0, 1), f"step returned {result!r:.200}, not (list of messages, reward, done)")
        messages, reward = json.loads(json.dumps(result[0])), as_score(result[1])  # plain data, as a row is
        require(math.isfinite(reward or 0), f"step returned the reward {reward}")
        with blame("the fourth value from step must be a dict of finite numbers", TypeError, ValueError):
            require(isinstance(given := result[3] if len(result) == 4 else {}, dict), f"it is {given!r:.200}")
            numbers = {str(name): number for name, value in given.items() if (number := as_score(value)) is not None}
            require(all(map(math.isfinite, numbers.values())), f"it is {given!r:.200}")
        return Outcome([as_message(message) for message in messages], reward, bool(result[2]), numbers)


def tools_on_offer(make: Callable | None) -> list | None:
    return getattr(make, "tool_schemas", None)
