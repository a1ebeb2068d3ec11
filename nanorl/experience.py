"""The parts of an on-policy step: playing episodes, scoring them, and packing them into updates."""

from dataclasses import replace
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from nanorl.data import Example
from nanorl.distributed import all_sum, together
from nanorl.encoders import is_prompt
from nanorl.episodes import Episodes, play
from nanorl.model import Params
from nanorl.packing import Batch, Group, Sample, Updates, distinct, pack, split_group, with_extra
from nanorl.records import count_left_out, from_all_ranks, reward_records, summarise
from nanorl.run import Run, infer, loaded_engine, policy, policy_logprobs


def sample_episodes(run: Run, params: Params, examples: list[Example], step: int) -> Episodes:
    """--group-size episodes from each prompt. Without --env, each is one reply."""
    generate = loaded_engine(run, params)
    return together(lambda: play(generate, run.env, run.source.tokenizer, run.cfg, examples, step))


def score_episodes(run: Run, examples: list[Example], episodes: Episodes) -> tuple[Tensor, dict]:
    """The rewards [P,G], with NaN for no score, and the metrics of all ranks."""
    records = together(lambda: reward_records(run.source.tokenizer, run.rewards, examples, episodes, bool(run.env)))
    rewards = np.array([[record["reward"] for record in group] for group in records], np.float32)
    everyone = from_all_ranks(records)
    samples = [record for group in everyone for record in group]
    metrics = summarise(everyone) | {"samples": samples}
    if run.cfg.group_size > 1 and run.algo.rewards:
        metrics["flat_groups"] = fmean(len({r["reward"] for r in group} - {None}) < 2 for group in everyone)
    if run.cfg.rollout_url:
        metrics["left_out"] = count_left_out(samples)
    return torch.from_numpy(rewards).view(-1, run.cfg.group_size), metrics


def as_groups(examples: list[Example], episodes: Episodes, **numbers: Tensor) -> list[Group]:
    """Episodes as samples. Their `extra` has the prompt's own, the `sampled` log-probs, and these `numbers` [P,G]."""

    def sample(p: int, g: int) -> Sample:
        episode = episodes[p][g]
        extra = examples[p].samples[0].extra | {name: values[p][g] for name, values in plain.items()}
        return Sample(np.array(episode.ids), np.array(episode.labels), extra | {"sampled": np.array(episode.logprobs)})

    plain = {name: values.tolist() for name, values in numbers.items()}
    return [[sample(p, g) for g in range(len(group))] for p, group in enumerate(episodes)]


def minibatches(run: Run, examples: list[Example], groups: list[Group], idle: list[bool] | None = None) -> Updates:
    """The micro-batches of each update, dealt by index. `idle` groups, which expect no gradient, are packed apart."""
    updates: Updates = [[] for _ in range(run.cfg.minibatches)]
    kinds: dict[tuple[int, bool], list[Group]] = {}
    for example, group, skip in zip(examples, groups, idle or [False] * len(groups)):
        if trained := [sample for sample in group if not is_prompt([sample])]:  # a reply may have been left out
            rows = split_group(trained, run.compute.layout.width)
            kinds.setdefault((example.index % len(updates), skip), []).extend(rows)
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
