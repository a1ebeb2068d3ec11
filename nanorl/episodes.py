"""Episodes: the model and an environment take turns, in one growing list of ids. A plain reply is one such turn.

ids      prompt | turn 1 | observation | turn 2      a turn keeps the ids that were sampled, and only those train
labels   ...... | turn 1 | ........... | turn 2
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from nanorl.chat import observation_ids
from nanorl.config import Config
from nanorl.data import Example
from nanorl.environments import OneTurn, Outcome, environments, step_all
from nanorl.losses import IGNORE
from nanorl.rollout import Reply
from nanorl.tokenizer import Tokenizer, decode

Generate = Callable[[list[np.ndarray], Tensor], list[list[Reply]]]  # an engine that has its weights


@dataclass(frozen=True)
class Episode:
    ids: list[int]
    labels: list[int]
    logprobs: list[float] = field(default_factory=list)  # the sampler's, of the ids that train
    messages: list[dict] = field(default_factory=list)  # all after the prompt, as text
    turns: int = 0
    reward: float | None = None  # the sum of the environment's
    over: bool = False
    cut_off: bool = False  # by a limit
    in_thought: bool = False  # whether the last turn began inside a <think> that the template opened
    left_out: str = ""  # why it is neither scored nor trained


Episodes = list[list[Episode]]  # G for each of this rank's P prompts


def opening(example: Example) -> Episode:
    prompt = example.samples[0].ids.tolist()
    return Episode(prompt, [IGNORE] * len(prompt))


def with_reply(episode: Episode, reply: Reply, tokenizer: Tokenizer) -> Episode:
    if reply.left_out:
        return replace(episode, labels=[IGNORE] * len(episode.ids), logprobs=[], left_out=reply.left_out)
    text = decode(tokenizer, reply.ids[:-1] if reply.finished else reply.ids)
    return replace(
        episode,
        ids=episode.ids + reply.ids,
        labels=episode.labels + reply.ids,
        logprobs=episode.logprobs + reply.logprobs,
        messages=[*episode.messages, {"role": "assistant", "content": text}],
        turns=episode.turns + 1,
        cut_off=not reply.finished,
        in_thought=decode(tokenizer, episode.ids[-16:]).rstrip().endswith("<think>"),
    )


def with_outcome(episode: Episode, outcome: Outcome, row: dict, tokenizer: Tokenizer, cfg: Config) -> Episode:
    """The observation is kept only if a turn will follow it."""
    if outcome.reward is not None:
        episode = replace(episode, reward=(episode.reward or 0.0) + outcome.reward)
    if outcome.done or episode.cut_off:
        return replace(episode, over=True)
    seen = observation_ids(tokenizer, row, outcome.messages)
    if episode.turns == cfg.max_turns or len(episode.ids) + len(seen) > cfg.max_len:
        return replace(episode, over=True, cut_off=True)
    ids, labels = episode.ids + seen, episode.labels + [IGNORE] * len(seen)
    return replace(episode, ids=ids, labels=labels, messages=episode.messages + outcome.messages)


def next_uniform(streams: list[np.random.RandomState], group: int, limit: int) -> Tensor:
    """One turn's random numbers, from each prompt's stream. [P·G,T]"""
    draws = np.array([stream.randint(2**24, size=(group, limit)) for stream in streams], np.float32)
    return torch.from_numpy(draws / 2**24).view(-1, limit)


def play(
    generate: Generate, make: Callable | None, tokenizer: Tokenizer, cfg: Config, examples: list[Example], step: int
) -> Episodes:
    """--group-size episodes from each prompt, with the same random numbers whichever rank has it.

    Ranks finish at different turns, so nothing here may wait for another rank.
    """
    group, limit = cfg.group_size, cfg.max_new_tokens
    streams = [np.random.RandomState([cfg.seed, step, example.index]) for example in examples]
    episodes = [opening(example) for example in examples for _ in range(group)]
    rows = [example.row for example in examples for _ in range(group)]
    playing = list(range(len(episodes)))
    with environments(make or OneTurn, rows, cfg.reward_workers) as envs:
        for turn in range(cfg.max_turns):
            alike = group if turn == 0 else 1  # episodes that share their context, which is then read once
            contexts = [np.array(episodes[i].ids) for i in playing[::alike]]
            uniform = next_uniform(streams, group, limit)[playing].view(-1, alike, limit)
            for i, reply in zip(playing, chain(*generate(contexts, uniform))):
                episodes[i] = with_reply(episodes[i], reply, tokenizer)
            playing = [i for i in playing if not episodes[i].left_out]
            turns = [(envs[i], episodes[i].messages[-1]["content"], rows[i]) for i in playing]
            for i, outcome in zip(playing, step_all(turns, cfg.reward_workers)):
                episodes[i] = with_outcome(episodes[i], outcome, rows[i], tokenizer, cfg)
            if not (playing := [i for i in playing if not episodes[i].over]):
                break
    return [episodes[i : i + group] for i in range(0, len(episodes), group)]
