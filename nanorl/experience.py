"""Sampling replies to prompts and scoring them: where each on-policy step starts."""

import math
from dataclasses import replace
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from nanorl.data import Example
from nanorl.distributed import add_up, gather, together
from nanorl.model import Params
from nanorl.packing import Batch, Group, as_sample, pack, split_group
from nanorl.rewards import Reward, score
from nanorl.rollout import Reply, torch_rollout
from nanorl.run import Run, merged_policy, policy
from nanorl.tokenizer import Tokenizer, decode


def judge(
    tokenizer: Tokenizer, rewards: dict[str, Reward], examples: list[Example], replies: list[list[Reply]]
) -> list[list[dict]]:
    """A record of each reply, with its text and rewards. Text is only for them: training keeps the sampled ids."""
    pairs = [(example, reply) for example, group in zip(examples, replies) for reply in group]
    texts = [decode(tokenizer, reply.ids[:-1] if reply.finished else reply.ids) for _, reply in pairs]
    parts = together(lambda: score(rewards, texts, [example.row for example, _ in pairs]))
    records = (
        dict(
            group=example.place,
            prompt=decode(tokenizer, example.samples[0].ids.tolist()),
            reply=text,
            reward=sum(part.values()) if part else None,
            rewards=part,
            length=len(reply.ids),
            finished=reply.finished,
        )
        for (example, reply), text, part in zip(pairs, texts, parts)
    )
    return [[next(records) for _ in group] for group in replies]


def from_all_ranks(records: list[list[dict]]) -> list[list[dict]]:
    return sorted((group for part in gather(records) for group in part), key=lambda group: group[0]["group"])


def summarise(groups: list[list[dict]]) -> dict:
    """Means over replies, with reward first."""
    records = [record for group in groups for record in group]
    columns = {"reward": [record["reward"] for record in records if record["rewards"]]}
    for record in records:
        for name, value in record["rewards"].items():
            columns.setdefault(f"reward/{name}", []).append(value)
    columns |= {"reply_length": [r["length"] for r in records], "cut_off": [not r["finished"] for r in records]}
    return {name: fmean(column) for name, column in columns.items() if column}


def collect(run: Run, params: Params, examples: list[Example], step: int) -> tuple[list[Group], Tensor, dict]:
    """Each prompt's replies as samples, their rewards [P,G] with NaN for no score, and the metrics of all ranks."""
    cfg, prompts = run.cfg, [example.samples[0].ids for example in examples]
    uniform = np.zeros((len(examples), cfg.group_size, cfg.max_new_tokens), np.float32)
    for draws, example in zip(uniform, examples):  # the same numbers whichever rank has the prompt
        draws[:] = np.random.RandomState([cfg.seed, step, example.place]).randint(2**24, size=draws.shape) / 2**24
    built_in = getattr(run.engine, "func", None) is torch_rollout  # any other engine knows nothing of adapters
    model = policy(run, params) if built_in else merged_policy(run, params)
    replies = run.engine(model.params, prompts, torch.from_numpy(uniform))
    records = judge(run.source.tokenizer, run.rewards, examples, replies)
    rewards = np.array([[record["reward"] for record in group] for group in records], np.float32)
    everyone = from_all_ranks(records)
    metrics = summarise(everyone) | {"samples": [record for group in everyone for record in group]}
    if cfg.group_size > 1 and "rewards" in run.algo.needs:
        metrics["flat_groups"] = fmean(len({r["reward"] for r in group} - {None}) < 2 for group in everyone)
    groups = [
        [as_sample(prompt, reply.ids, sampled=np.array(reply.logprobs)) for reply in group]
        for prompt, group in zip(prompts, replies)
    ]
    return groups, torch.from_numpy(rewards).view(-1, cfg.group_size), metrics


def spread_(name: str, values: Tensor, groups: list[Group]) -> None:
    """Give every token of a reply that reply's value, from [P,G], as `batch.extra[name]`."""
    for group, row in zip(groups, values.tolist()):
        for sample, value in zip(group, row):
            sample.extra[name] = np.full_like(sample.extra["sampled"], value)


def minibatches(
    run: Run, examples: list[Example], groups: list[Group], idle: list[bool] | None = None
) -> list[list[Batch]]:
    """The micro-batches of each update, cut by place in the global batch. `idle` groups get no backward pass."""
    updates: list[list[Batch]] = [[] for _ in range(run.cfg.minibatches)]
    kinds: dict[tuple[int, bool], list[Group]] = {}
    for example, group, skip in zip(examples, groups, idle or [False] * len(groups)):
        kinds.setdefault((example.place % len(updates), skip), []).extend(split_group(group, run.compute.layout.width))
    for (number, skip), rows in kinds.items():
        updates[number] += [replace(batch, backward=not skip) for batch in pack(rows, run.compute.layout)]
    return updates


def whiten_(batches: list[Batch]) -> None:
    """Give the advantages of the scored tokens mean 0 and variance 1, over all ranks."""
    moments = [
        {"count": batch.extra["scored"].sum(), "sum": a.sum(), "squares": a.square().sum()}
        for batch in batches
        for a in [batch.extra["advantage"].double()]
    ]
    sums = add_up(moments)
    mean, mean_square = (sums[name] / max(sums["count"], 1) for name in ("sum", "squares"))
    std = math.sqrt(max(mean_square - mean**2, 0) + 1e-8)
    for batch in batches:
        batch.extra["advantage"] = (batch.extra["advantage"] - mean) / std * batch.extra["scored"]
