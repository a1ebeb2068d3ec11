"""The parts of an on-policy step: sampling replies, scoring them, and packing them into updates."""

from dataclasses import replace
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from nanorl.data import Example
from nanorl.distributed import all_sum, gather, together
from nanorl.model import Params
from nanorl.packing import Batch, Group, Sample, Updates, as_sample, distinct, pack, split_group, with_extra
from nanorl.rewards import Reward, score
from nanorl.rollout import Reply, torch_rollout
from nanorl.run import Run, infer, merged_policy, policy, policy_logprobs
from nanorl.tokenizer import Tokenizer, decode

Replies = list[list[Reply]]  # G for each of this rank's P prompts


def sample_replies(run: Run, params: Params, examples: list[Example], step: int) -> Replies:
    """--group-size replies to each prompt. They draw the same random numbers whichever rank has the prompt."""
    cfg, prompts = run.cfg, [example.samples[0].ids for example in examples]
    uniform = np.zeros((len(examples), cfg.group_size, cfg.max_new_tokens), np.float32)
    for draws, example in zip(uniform, examples):
        draws[:] = np.random.RandomState([cfg.seed, step, example.index]).randint(2**24, size=draws.shape) / 2**24
    built_in = getattr(run.engine, "func", None) is torch_rollout  # any other engine knows nothing of adapters
    model = policy(run, params) if built_in else merged_policy(run, params)
    return run.engine(model.params, prompts, torch.from_numpy(uniform))


def score_replies(run: Run, examples: list[Example], replies: Replies) -> tuple[Tensor, dict]:
    """The rewards [P,G], with NaN for no score, and the metrics of all ranks."""
    records = reward_records(run.source.tokenizer, run.rewards, examples, replies)
    rewards = np.array([[record["reward"] for record in group] for group in records], np.float32)
    everyone = from_all_ranks(records)
    metrics = summarise(everyone) | {"samples": [record for group in everyone for record in group]}
    if run.cfg.group_size > 1 and run.algo.rewards:
        metrics["flat_groups"] = fmean(len({r["reward"] for r in group} - {None}) < 2 for group in everyone)
    return torch.from_numpy(rewards).view(-1, run.cfg.group_size), metrics


def as_groups(examples: list[Example], replies: Replies, **numbers: Tensor) -> list[Group]:
    """Replies as samples. Their `extra` has the prompt's own, the `sampled` log-probs, and these `numbers` [P,G]."""

    def sample(p: int, g: int) -> Sample:
        prompt, reply = examples[p].samples[0], replies[p][g]
        extra = prompt.extra | {name: values[p][g] for name, values in plain.items()}
        return as_sample(prompt.ids, reply.ids, **extra | {"sampled": np.array(reply.logprobs)})

    plain = {name: values.tolist() for name, values in numbers.items()}
    return [[sample(p, g) for g in range(len(group))] for p, group in enumerate(replies)]


def minibatches(run: Run, examples: list[Example], groups: list[Group], idle: list[bool] | None = None) -> Updates:
    """The micro-batches of each update, dealt by index. `idle` groups, which expect no gradient, are packed apart."""
    updates: Updates = [[] for _ in range(run.cfg.minibatches)]
    kinds: dict[tuple[int, bool], list[Group]] = {}
    for example, group, skip in zip(examples, groups, idle or [False] * len(groups)):
        kinds.setdefault((example.index % len(updates), skip), []).extend(split_group(group, run.compute.layout.width))
    for (number, skip), rows in kinds.items():
        updates[number] += [replace(batch, backward=not skip) for batch in pack(rows, run.compute.layout)]
    return updates


def with_logprobs(run: Run, params: Params, updates: Updates) -> Updates:
    """Adds the log-probs of the `reference`, and of the `old` policy before any update, unless there is only one."""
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


def reward_records(
    tokenizer: Tokenizer, rewards: dict[str, Reward], examples: list[Example], replies: Replies
) -> list[list[dict]]:
    """A record of each reply, with its text and rewards. Text is only for them: training keeps the sampled ids."""
    pairs = [(example, reply) for example, group in zip(examples, replies) for reply in group]
    texts = [decode(tokenizer, reply.ids[:-1] if reply.finished else reply.ids) for _, reply in pairs]
    parts = together(lambda: score(rewards, texts, [example.row for example, _ in pairs]))
    records = (
        dict(
            group=example.index,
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
