"""The parts of an on-policy step: playing episodes, and packing them into updates.

An episode is one growing list of ids, in which the model and an environment take turns. A plain reply is one turn.

ids      prompt | turn 1 | observation | turn 2      a turn keeps the ids that were sampled, and only those train
labels   ...... | turn 1 | ........... | turn 2
"""

import math
from collections.abc import Callable
from dataclasses import replace
from itertools import chain, groupby

import numpy as np
import torch
from torch import Tensor

from nanorl.config import Config
from nanorl.distributed import all_sum, most
from nanorl.errors import require
from nanorl.forward import forward
from nanorl.losses import IGNORE
from nanorl.model import Model, Params, head
from nanorl.packing import Batch, Group, Sample, Updates, distinct, in_step, pack, repack, split_group, with_extra
from nanorl.rollout import Generate, Reply
from nanorl.run import Episode, Episodes, Example, Run, Turns, infer, policy, policy_logprobs
from nanorl.sharding import with_whole_ends


def with_reply(episode: Episode, reply: Reply) -> Episode:
    if reply.left_out:
        return replace(episode, labels=[IGNORE] * len(episode.ids), logprobs=[], left_out=reply.left_out)
    longer = replace(episode, ids=episode.ids + reply.ids, labels=episode.labels + reply.ids, turns=episode.turns + 1)
    return replace(longer, logprobs=episode.logprobs + reply.logprobs, cut_off=not reply.finished)


def sample_episodes(run: Run, params: Params, examples: list[Example], step: int) -> Episodes:
    """--group-size episodes from each prompt. A prompt gets the same random numbers whichever rank has it.

    With no environment the loop runs once: every episode gets a reply, and none gets an observation.
    """
    cfg, generate, size = run.cfg, run.load_engine(run, params), run.cfg.group_size
    streams = [np.random.RandomState([cfg.seed, step, example.index]) for example in examples]
    prompts = [example.samples[0].ids.tolist() for example in examples for _ in range(size)]
    # An episode keeps its slot in the KV cache between turns, so no more may play at once than there are slots.
    at_once = max(run.compute.decode_rows, size) if cfg.env and not cfg.rollout_url else len(prompts)
    with run.environment(run, examples, step) as (with_own_prompts, respond):
        episodes = {i: Episode(prompt, [IGNORE] * len(prompt)) for i, prompt in enumerate(prompts)} | with_own_prompts
        waiting, playing = list(episodes), list[int]()
        while waiting or playing:
            room = (at_once - len(playing)) // size * size  # for whole groups
            playing, waiting = playing + waiting[:room], waiting[room:]
            turns = _next_turns(cfg, generate, streams, {i: episodes[i] for i in playing})
            episodes |= respond(turns)
            playing = [i for i in turns if len(episodes[i].ids) > len(turns[i].ids)]  # those with an observation
    return [[episodes[p * size + g] for g in range(size)] for p in range(len(examples))]


def _next_turns(cfg: Config, generate: Generate, streams: list[np.random.RandomState], episodes: Turns) -> Turns:
    """Each episode with one more reply. `streams` has each prompt's random numbers."""
    size, limit = cfg.group_size, cfg.max_new_tokens
    draws = {p: streams[p].randint(2**24, size=(size, limit)) / 2**24 for p in {i // size for i in episodes}}
    uniform = torch.from_numpy(np.array([draws[i // size][i % size] for i in episodes], np.float32))  # [B,T]
    # Groups that are just starting have one prompt each, and a server should get it only once.
    starting = all(episode.turns == 0 and episode.ids == episodes[i - i % size].ids for i, episode in episodes.items())
    copies = size if starting else 1
    prompts = [np.array(episode.ids) for episode in list(episodes.values())[::copies]]
    replies = chain(*generate(prompts, uniform.view(-1, copies, limit)))
    return {i: with_reply(episodes[i], reply) for i, reply in zip(episodes, replies, strict=True)}


def records_of(examples: list[Example], metrics: dict) -> list[list[dict]]:
    """From the metrics of `run.score`, the record of each of this rank's episodes: G for each of its P prompts."""
    return [[record for record in metrics["samples"] if record["group"] == example.index] for example in examples]


def each_reward(run: Run, examples: list[Example], metrics: dict) -> Tensor:
    """The R rewards of `run.reward_weights` apart and unweighted, with NaN for no score. [P,G,R]"""
    records, names = chain(*records_of(examples, metrics)), run.reward_weights
    values = [[record["rewards"].get(name, math.nan) for name in names] for record in records]
    return torch.tensor(values).view(len(examples), run.cfg.group_size, len(names))


def as_groups(examples: list[Example], episodes: Episodes, **numbers: Tensor) -> list[Group]:
    """Episodes as samples. Their `extra` has the prompt's own, the `sampled` log-probs, and these `numbers` [P,G]."""

    def sample(p: int, g: int) -> Sample:
        episode = episodes[p][g]
        extra = examples[p].samples[0].extra | {name: values[p][g] for name, values in plain.items()}
        return Sample(np.array(episode.ids), np.array(episode.labels), extra | {"sampled": np.array(episode.logprobs)})

    shape = len(examples), *{len(group) for group in episodes}
    require(len(episodes) == len(examples), f"{len(episodes)} groups need as many examples, not {len(examples)}")
    for name, values in numbers.items():
        require(values.shape[: len(shape)] == shape, f"{name} has the shape {[*values.shape]}, but [P,G] is {[*shape]}")
    plain = {name: values.tolist() for name, values in numbers.items()}
    return [[sample(p, g) for g in range(len(group))] for p, group in enumerate(episodes)]


def minibatches(run: Run, examples: list[Example], groups: list[Group], idle: list[bool] | None = None) -> Updates:
    """The micro-batches of each update. Example i goes to update i mod --minibatches, on any number of ranks.

    `idle` groups are expected to have no gradient. They are packed apart, so that their backward pass can be skipped.
    """
    require(len(groups) == len(examples), f"{len(groups)} groups need as many examples, not {len(examples)}")
    layout = run.compute.layout
    updates: Updates = [[] for _ in range(run.cfg.minibatches)]
    kinds: dict[tuple[int, bool], list[Group]] = {}
    for example, group, skip in zip(examples, groups, idle or [False] * len(groups), strict=True):
        if trained := [sample for sample in group if sample.answer]:  # a reply may have been left out
            longest = max(len(sample.ids) for sample in trained)  # with a little more, a long prompt is not held twice
            parts = split_group(trained, min(layout.width, max(layout.tokens, longest + longest // 8)))
            kinds.setdefault((example.index % len(updates), skip), []).extend(parts)
    for (number, skip), parts in kinds.items():
        updates[number] += [replace(batch, backward=not skip) for batch in pack(parts, layout)]
    return updates


def with_logprobs(run: Run, params: Params, updates: Updates) -> Updates:
    """Adds the log-probs of the `reference` model and, if the step has several updates, of the `old` policy."""
    models = {"reference": run.reference} if run.reference else {}
    if len(updates) * run.cfg.passes > 1:
        models["old"] = policy(run, params)

    def logprobs(batch: Batch) -> dict[str, Tensor]:
        return {name: infer(run, policy_logprobs, model, batch)[0] for name, model in models.items()}

    return with_extra(updates, logprobs)


def replayed(run: Run, params: Params, updates: Updates) -> Updates:
    """`with_logprobs` for episodes of earlier steps. Their `old` policy is gone, but the sampler has recorded it."""
    return with_extra(with_logprobs(run, params, updates), lambda batch: {"old": batch.extra["sampled"]})


def with_teacher(run: Run, teacher: Model | None, updates: Updates) -> Updates:
    """Adds the teacher's head and its hidden states [N,D], which are far smaller than its logits."""
    assert teacher, "there is no such model. For `run.teacher`, the algorithm needs teacher=True"

    def hidden(batch: Batch) -> Tensor:
        return forward(teacher, run.compute, batch)["hidden"]

    updates = with_extra(updates, lambda batch: {"teacher": after_other_prompts(run, hidden, batch)})
    teacher_head = head(with_whole_ends(teacher.params, run.compute.dtype))
    for batch in distinct(updates):
        batch.common = batch.common | {"teacher_head": teacher_head}
    return updates


def after_other_prompts(run: Run, read: Callable[[Batch], Tensor], batch: Batch) -> Tensor:
    """`read(batch)` [N, ...], for the same trained tokens after each sample's `other_prompt`, where it has one."""
    if not most(sum(sample.other_prompt is not None for sample in chain(*batch.groups.values()))):
        return read(batch)
    samples = [with_other_prompt(sample) for sample in chain(*batch.groups.values())]
    longest = max(len(sample.ids) for sample in samples)
    require(longest <= run.sampler.context, f"an `other_prompt` makes {longest:,} tokens, over the model's context")
    values: dict[int, Tensor] = {}  # by the identity of each sample, since packing changes their order
    by_prompt = groupby(sorted(samples, key=lambda s: s.prompt.tolist()), lambda s: s.prompt.tolist())
    groups = [part for _, group in by_prompt for part in split_group(list(group), batch.layout.width)]
    others = pack(groups, batch.layout)
    for other, result in zip(others, in_step(read, others)):
        values.update(zip(map(id, chain(*other.groups.values())), result[: sum(other.lengths)].split(other.lengths)))
    return repack([values[id(sample)] for sample in samples], batch)


def with_other_prompt(sample: Sample) -> Sample:
    prompt, start = sample.prompt if sample.other_prompt is None else sample.other_prompt, len(sample.prompt)
    return Sample(np.r_[prompt, sample.ids[start:]], np.r_[[IGNORE] * len(prompt), sample.labels[start:]])


def moments(updates: Updates, name: str) -> tuple[float, float]:
    """The mean and the variance of `extra[name]` over the `scored` tokens of all ranks."""
    parts = []
    for batch in distinct(updates):
        scored, values = batch.extra["scored"], batch.extra[name].double()
        parts.append({"count": scored.sum(), "sum": (scored * values).sum(), "squares": (scored * values**2).sum()})
    sums = all_sum(parts)
    mean, mean_square = (sums[key] / max(sums["count"], 1) for key in ("sum", "squares"))
    return mean, max(mean_square - mean**2, 0)
