"""The text side of episodes: the user's environments answer the model's turns, and the rewards score them.

`make(row)` gives an object with `step(reply) -> (next messages, reward, done)`, and optionally `close()`.
`step` may add a dict of things to log. Where the row has no prompt, `reset(seed)` gives the opening messages.
`make.tool_schemas`, if it has them, are the tools of each row that has none.
"""

import copy
import json
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, repeat
from statistics import fmean
from threading import Thread
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nanorl.config import Config
from nanorl.distributed import gather
from nanorl.envs.calls import Call, CallInfo, call_all, try_all, without_errors
from nanorl.envs.rewards import Reward, Score, as_details, as_score, score
from nanorl.errors import UserError, blame, require
from nanorl.io.processes import failing_together, together
from nanorl.io.terminal import GRACE, say
from nanorl.losses import IGNORE
from nanorl.run import Episode, Episodes, Example, Respond, Run, Turns
from nanorl.text.chat import observation_ids, prompt_ids
from nanorl.text.messages import as_message, has_prompt, prompt_of
from nanorl.text.replies import final_reply
from nanorl.text.rows import MAX_ROW
from nanorl.text.tokenizer import Tokenizer, decode


@dataclass
class World:
    """What answers and grades the model."""

    tokenizer: Tokenizer
    rewards: dict[str, Reward]
    env: Callable | None  # --env
    first_held_out: int | None = None  # in an evaluation, the number of the first held-out example
    seconds: dict[str, float] = field(default_factory=dict)  # the step's time so far in sampling and in scoring


def connected(run: Run, world: World) -> Run:
    weights = dict(zip(world.rewards, run.cfg.reward_weights or repeat(1.0)))
    run = replace(run, tokenizer=world.tokenizer, reward_weights={"env": 1.0} | weights if world.env else weights)
    return replace(run, environment=partial(environment, world), score=partial(score_episodes, world))


@contextmanager
def timed(world: World, part: str) -> Iterator[None]:
    """Add the block's time to `world.seconds[part]`, less the time of any such blocks inside it."""
    started = time.perf_counter() - sum(world.seconds.values())
    yield
    spent = time.perf_counter() - sum(world.seconds.values()) - started
    world.seconds[part] = world.seconds.get(part, 0.0) + spent


# ── Playing ──


@dataclass(frozen=True, kw_only=True)
class TextEpisode(Episode):
    messages: list[dict] = field(default_factory=list)  # all that follows the prompt
    score: Score = field(default_factory=dict)  # the environment's: the sum of its rewards, its last verdict and texts
    before_reply: str = ""  # the end of the text that the last turn follows, which may open its reasoning
    out_of_turns: bool = False  # whether the limit that cut it off was --max-turns
    numbers: dict[str, float] = field(default_factory=dict)  # the sums of those that the environment logs
    row: dict = field(default_factory=dict)  # if `reset` opened it, its row with that "prompt"


class Outcome(NamedTuple):
    messages: list[dict]  # the observation
    score: Score
    done: bool
    numbers: dict[str, float]  # to log


@contextmanager
def environment(world: World, run: Run, examples: list[Example], step: int) -> Iterator[tuple[Turns, Respond]]:
    """Gives the episodes that `reset` has opened, and `respond` for after each turn. With no --env there is one turn.

    Ranks finish their episodes at different turns, so they only meet at the end.
    """
    cfg, tokenizer, workers = run.cfg, world.tokenizer, run.cfg.reward_workers
    rows = [example.row for example in examples for _ in range(cfg.group_size)] if world.env else []

    @timed(world, "score")
    def respond(turns: Turns) -> Turns:
        episodes: dict = {i: with_text(episode, tokenizer) for i, episode in turns.items()}
        played = [i for i in episodes if world.env and not episodes[i].left_out]
        outcomes = take_turns([(envs[i], episodes[i].messages[-1]["content"], rows[i]) for i in played], workers)
        for i, outcome in zip(played, outcomes):
            episodes[i] = with_outcome(episodes[i], outcome, rows[i], tokenizer, cfg)
        return episodes

    started = environments(world.env, rows, workers)
    with timed(world, "sample"), failing_together(), timed(world, "score"), started as envs:
        seeds = {i: problem_seed(world, cfg, examples[i // cfg.group_size], step) for i in range(len(rows))}
        resets = {i: reset_call(envs[i], row, seeds[i]) for i, row in enumerate(rows) if not has_prompt(row)}
        opened: Turns = {}
        with blame("the environment"):
            for (i, call), messages in zip(resets.items(), call_all(list(resets.values()), workers)):
                with blame(call.about, TypeError, ValueError):
                    opened[i] = episode = opened_with(messages, rows[i], tools_on_offer(world.env), tokenizer, cfg)
                    rows[i] = episode.row
        with timed(world, "sample"):
            yield opened, respond


def problem_seed(world: World, cfg: Config, example: Example, step: int) -> int:
    """For `reset`. Evaluation counts from 0, and training draws from 2³⁰ to 2³¹, so they share no seed."""
    if world.first_held_out is not None:
        return example.number - world.first_held_out
    return int(np.random.RandomState([cfg.seed, step, example.index, 1]).randint(2**30, 2**31))


def reset_call(env: Any, row: dict, seed: int) -> Call:
    require(hasattr(env, "reset"), f"the environment {env!r:.100} has no method reset(seed), {CallInfo(row)}")
    return Call(f"{CallInfo(row)} and the seed {seed}", env.reset, (seed,))


def opened_with(messages: Any, row: dict, tools: list | None, tokenizer: Tokenizer, cfg: Config) -> TextEpisode:
    """The episode that starts with the `messages` from `reset`."""
    require(isinstance(messages, list) and messages, f"reset returned {messages!r:.200}, not a list of messages")
    row = row | {"prompt": [as_message(message) for message in json.loads(json.dumps(messages))]}
    require(row["prompt"][-1]["role"] != "assistant", "reset's last message is the assistant's, whose turn comes next")
    require(not is_far_too_long(row["prompt"], cfg), "reset's messages are far over --max-len")
    ids = prompt_ids(tokenizer, row | {"tools": row.get("tools") or tools}, prompt_of(row))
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
    before = decode(tokenizer, played.ids[:start][-32:])
    return episode if played.left_out else replace(episode, messages=[*episode.messages, reply], before_reply=before)


def with_outcome(episode: TextEpisode, outcome: Outcome, row: dict, tokenizer: Tokenizer, cfg: Config) -> TextEpisode:
    """Add the reward and the numbers, and the observation if another turn will follow it."""
    sums = {name: episode.numbers.get(name, 0.0) + number for name, number in outcome.numbers.items()}
    total = {"reward": episode.score.get("reward", 0.0) + outcome.score["reward"]} if "reward" in outcome.score else {}
    episode = replace(episode, score=episode.score | outcome.score | total, numbers=episode.numbers | sums)
    if outcome.done or episode.cut_off:
        return episode
    reply = episode.messages[-1]["content"]
    seen = None if is_far_too_long(outcome.messages, cfg) else observation_ids(tokenizer, row, outcome.messages, reply)
    if episode.turns == cfg.max_turns or seen is None or len(episode.ids) + len(seen) > cfg.max_len:
        return replace(episode, cut_off=True, out_of_turns=episode.turns == cfg.max_turns)
    ids, labels = episode.ids + seen, episode.labels + [IGNORE] * len(seen)
    return replace(episode, ids=ids, labels=labels, messages=episode.messages + outcome.messages)


@contextmanager
def environments(make: Any, rows: list[dict], workers: int | None) -> Iterator[list]:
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
    with blame(about, Exception):
        shaped = isinstance(result, tuple | list) and len(result) in (3, 4) and isinstance(result[0], tuple | list)
        require(shaped and result[2] in (0, 1), f"step returned {result!r:.200}, not (list of messages, reward, done)")
        more = result[3] if len(result) == 4 else {}
        require(isinstance(more, dict), f"the fourth value from step must be a dict, not {more!r:.200}")
        score, more = as_score(result[1]), as_details(more)
        details = {name: score.pop(name) for name in list(score) if name not in ("reward", "correct")} | more
        numbers = {name: float(value) for name, value in details.items() if not isinstance(value, str)}
        score |= {name: text for name, text in details.items() if name not in {*numbers, "reward", "correct"}}
        score |= {"correct": more["correct"]} if isinstance(more.get("correct"), bool) else {}
        messages = json.loads(json.dumps(result[0]))  # plain data, as a row is
        return Outcome([as_message(message) for message in messages], score, bool(result[2]), numbers)


def tools_on_offer(make: Callable | None) -> list | None:
    return getattr(make, "tool_schemas", None)


# ── Scoring: a record of each episode, as samples.jsonl has it, and the metrics of many ──

Records = list[list[dict]]  # a group for each prompt
USUAL = ("reward", "correct", "feedback")  # a Score's other keys are its details


def score_episodes(world: World, run: Run, examples: list[Example], episodes: Episodes) -> tuple[Tensor, dict]:
    """The rewards [P,G], with NaN for no score, and the metrics of all ranks."""
    with timed(world, "score"):
        records, everyone = grade(world, run, examples, episodes)
    rewards = np.array([[record["reward"] for record in group] for group in records], np.float32)
    metrics = summarise(everyone) | {"samples": (samples := list(chain(*everyone)))}
    if run.cfg.group_size > 1 and run.algo.rewards:
        metrics["flat_groups"] = fmean(len({r["reward"] for r in group} - {None}) < 2 for group in everyone)
    if mixed := sum(len({r["prompt"] for r in group if "left_out" not in r}) > 1 for group in everyone):
        metrics["mixed_groups"] = mixed / len(everyone)
    if run.cfg.rollout_url:
        metrics["left_out"] = count_left_out(samples)
    return torch.from_numpy(rewards).view(-1, run.cfg.group_size), metrics


def grade(world: World, run: Run, examples: list[Example], episodes: Episodes) -> tuple[Records, Records]:
    """The records of this rank's episodes, with their rewards, and those of all ranks."""
    records = together(partial(reward_records, world, run, examples, episodes))
    return records, sorted(chain(*gather(records)), key=lambda group: group[0]["group"])


def reward_records(world: World, run: Run, examples: list[Example], episodes: list) -> Records:
    """Rewards get the last reply and the row, to which "cut_off", "final_reply" and with --env "episode" are added."""
    records: Records = [[] for _ in examples]
    scored, rows = [], []
    for example, group, its_records in zip(examples, episodes, records, strict=True):
        for episode in group:
            row, prompt = example.row, example.samples[0].ids.tolist()
            if episode.row:  # the environment wrote the prompt
                row, prompt = episode.row, episode.ids[: np.argmax(np.array(episode.labels) != IGNORE)]
            record = dict[str, Any](group=example.index, example=example.number, prompt=decode(world.tokenizer, prompt))
            its_records.append(record)
            if episode.left_out:
                record |= dict(reward=None, rewards={}, left_out=episode.left_out)
                continue
            chat = {"episode": prompt_of(row) + episode.messages} if world.env else {}
            record |= dict(reply=episode.messages[-1]["content"], reward=None, rewards={}, length=len(episode.logprobs))
            record |= dict(finished=not episode.cut_off, truncated=episode.cut_off and not episode.out_of_turns)
            record |= (dict(turns=episode.turns, env=episode.numbers) if world.env else {}) | chat
            scored.append((record, episode))
            final = final_reply(world.tokenizer.chat, episode.before_reply, record["reply"])
            rows.append(row | chat | {"cut_off": episode.ids[-1] not in world.tokenizer.stops, "final_reply": final})
    for (record, episode), scores in zip(scored, score(world.rewards, [record["reply"] for record, _ in scored], rows)):
        record |= combined(({"env": episode.score} if world.env else {}) | scores, run.reward_weights)
    return records


def combined(scores: dict[str, Score], weights: dict[str, float]) -> dict:
    """A record's part about its scores. It is correct if all the rewards that have a verdict say so."""

    def each(key: str) -> dict:
        return {name: score[key] for name, score in scores.items() if key in score}

    trained = [weights[name] * value for name, value in each("reward").items() if weights[name]]
    record: dict = {"reward": sum(trained) if trained else None, "rewards": each("reward")}
    if verdicts := each("correct"):
        record["correct"] = all(verdicts.values())
    if texts := [text for text in each("feedback").values() if text]:
        record["feedback"] = "\n".join(texts)
    details = {f"{n}/{key}": value for n, score in scores.items() for key, value in score.items() if key not in USUAL}
    return record | ({"details": details} if details else {})


def opening_length(chat: list[dict], turns: int) -> int:
    """How many of an episode's messages came before the model's first turn."""
    return [i for i, message in enumerate(chat) if message["role"] == "assistant"][-turns]


def named_values(record: dict) -> dict:
    """What the rewards and the environment said of an episode, under the names of the metrics."""
    parts = {"reward": record["rewards"] | record.get("details", {}), "env": record.get("env", {})}
    return {f"{kind}/{name}": value for kind, values in parts.items() for name, value in values.items()}


def summarise(groups: Records) -> dict:
    """Means over episodes, with reward first."""
    records = [record for record in chain(*groups) if "left_out" not in record]
    columns = {"reward": [record["reward"] for record in records if record["reward"] is not None]}
    for name, value in (item for record in records for item in named_values(record).items()):
        if not isinstance(value, str):
            columns.setdefault(name, []).append(value)
    if any("correct" in record for record in records):
        columns["accuracy"] = [record.get("correct", False) for record in records]
    columns |= {"reply_length": [r["length"] for r in records], "cut_off": [not r["finished"] for r in records]}
    columns |= {name: [record[name] for record in records if name in record] for name in ("truncated", "turns")}
    return {name: fmean(column) for name, column in columns.items() if column}


def count_left_out(records: list[dict]) -> int:
    """Count and report the episodes that a server failed to finish. If they are most of the step's, the run stops."""
    causes = Counter(record["left_out"] for record in records if "left_out" in record)
    listed = ", ".join(f"{count} {cause}" for cause, count in causes.items())
    what = f"{causes.total()} of the server's {len(records)} replies are left out: {listed}"
    require(2 * causes.total() <= len(records), f"{what}. See the server's log, and that it has this model")
    if causes:
        say(f"warning: {what}.")
    return causes.total()
