"""The parts of an on-policy step: playing episodes, and packing them into updates.

An episode is one growing list of ids, in which the model and an environment take turns. A plain reply is one turn.

ids      prompt | turn 1 | observation | turn 2      a turn keeps the ids that were sampled, and only those train
labels   ...... | turn 1 | ........... | turn 2
"""

from dataclasses import dataclass, field, replace
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from nanorl.distributed import all_sum
from nanorl.losses import IGNORE
from nanorl.model import Params
from nanorl.packing import Batch, Group, Sample, Updates, distinct, pack, split_group, with_extra
from nanorl.rollout import Reply
from nanorl.run import Example, Run, infer, policy, policy_logprobs


@dataclass(frozen=True)
class Episode:
    ids: list[int]
    labels: list[int]
    logprobs: list[float] = field(default_factory=list)  # the sampler's, for the ids that train
    turns: int = 0
    cut_off: bool = False  # whether a limit ended it
    left_out: str = ""  # if a server failed to give a reply, why. Such an episode is neither scored nor trained

    @property
    def length(self) -> int:
        """The tokens that the model wrote, in all its turns."""
        return len(self.logprobs)


Episodes = list[list[Episode]]  # G for each of this rank's P prompts


def with_reply(episode: Episode, reply: Reply) -> Episode:
    if reply.left_out:
        return replace(episode, labels=[IGNORE] * len(episode.ids), logprobs=[], left_out=reply.left_out)
    longer = replace(episode, ids=episode.ids + reply.ids, labels=episode.labels + reply.ids, turns=episode.turns + 1)
    return replace(longer, logprobs=episode.logprobs + reply.logprobs, cut_off=not reply.finished)


def sample_episodes(run: Run, params: Params, examples: list[Example], step: int) -> Episodes:
    """--group-size episodes from each prompt. A prompt gets the same random numbers whichever rank has it.

    `generate(prompts, uniform)` is the sampler. The environment gives the episodes that it has `opened` with prompts of
    its own. Its `respond` gets a dict of those that have just had a turn, and adds an observation to each that goes on.
    """
    generate, group, limit = run.load_engine(run, params), run.cfg.group_size, run.cfg.max_new_tokens
    streams = [np.random.RandomState([run.cfg.seed, step, example.index]) for example in examples]
    prompts = [example.samples[0].ids.tolist() for example in examples for _ in range(group)]
    episodes = {i: Episode(prompt, [IGNORE] * len(prompt)) for i, prompt in enumerate(prompts)}
    # An episode keeps its slot in the KV cache between turns, so a group only starts when there are slots for it.
    slots = max(run.compute.decode_rows, group) if run.cfg.env and not run.cfg.rollout_url else len(episodes)
    waiting, playing = list(episodes), list[int]()
    with run.environment(run, examples, step) as (opened, respond):
        episodes |= opened
        shared = all(episode.ids == episodes[i - i % group].ids for i, episode in episodes.items())
        while True:
            alike = group if shared and not playing else 1  # the engine gets a new group's prompt once
            starting = (slots - len(playing)) // group * group
            playing, waiting = playing + waiting[:starting], waiting[starting:]
            draws = {p: streams[p].randint(2**24, size=(group, limit)) for p in {i // group for i in playing}}
            uniform = torch.from_numpy(np.array([draws[i // group][i % group] / 2**24 for i in playing], np.float32))
            replies = generate([np.array(episodes[i].ids) for i in playing[::alike]], uniform.view(-1, alike, limit))
            turns = {i: with_reply(episodes[i], reply) for i, reply in zip(playing, chain(*replies))}
            episodes |= respond(turns)
            playing = [i for i in turns if len(episodes[i].ids) > len(turns[i].ids)]
            if not playing and not waiting:
                return [[episodes[p * group + g] for g in range(group)] for p in range(len(examples))]


def as_groups(examples: list[Example], episodes: Episodes, **numbers: Tensor) -> list[Group]:
    """Episodes as samples. Their `extra` has the prompt's own, the `sampled` log-probs, and these `numbers` [P,G]."""

    def sample(p: int, g: int) -> Sample:
        episode = episodes[p][g]
        extra = examples[p].samples[0].extra | {name: values[p][g] for name, values in plain.items()}
        return Sample(np.array(episode.ids), np.array(episode.labels), extra | {"sampled": np.array(episode.logprobs)})

    plain = {name: values.tolist() for name, values in numbers.items()}
    return [[sample(p, g) for g in range(len(group))] for p, group in enumerate(episodes)]


def minibatches(run: Run, examples: list[Example], groups: list[Group], idle: list[bool] | None = None) -> Updates:
    """The micro-batches of each update. Example i goes to update i mod --minibatches, on any number of ranks.

    `idle` groups are expected to have no gradient. They are packed apart, so that their backward pass can be skipped.
    """
    updates: Updates = [[] for _ in range(run.cfg.minibatches)]
    kinds: dict[tuple[int, bool], list[Group]] = {}
    for example, group, skip in zip(examples, groups, idle or [False] * len(groups)):
        if trained := [sample for sample in group if sample.answer]:  # a reply may have been left out
            rows = split_group(trained, run.compute.layout.width)
            kinds.setdefault((example.index % len(updates), skip), []).extend(rows)
    for (number, skip), rows in kinds.items():
        updates[number] += [replace(batch, backward=not skip) for batch in pack(rows, run.compute.layout)]
    return updates


def with_logprobs(run: Run, params: Params, updates: Updates) -> Updates:
    """Adds the log-probs of the `reference` model and, if the step has several updates, of the `old` policy."""
    models = {"reference": run.reference} if run.reference else {}
    if len(updates) * run.cfg.passes > 1:
        models["old"] = policy(run, params)

    def logprobs(batch: Batch) -> dict[str, Tensor]:
        return {name: infer(run, policy_logprobs, model, batch)[0] for name, model in models.items()}

    return with_extra(updates, logprobs)


def moments(updates: Updates, name: str) -> tuple[float, float]:
    """The mean and the variance of `extra[name]` over the `scored` tokens of all ranks."""
    parts = []
    for batch in distinct(updates):
        scored, values = batch.extra["scored"], batch.extra[name].double()
        parts.append({"count": scored.sum(), "sum": (scored * values).sum(), "squares": (scored * values**2).sum()})
    sums = all_sum(parts)
    mean, mean_square = (sums[key] / max(sums["count"], 1) for key in ("sum", "squares"))
    return mean, max(mean_square - mean**2, 0)
