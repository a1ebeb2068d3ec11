"""The Run that flags give, and the functions that connect the core's RL to text, rewards and servers."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from threading import RLock
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nanorl.distributed import all_sum, gather
from nanorl.envs.episodes import conversations
from nanorl.envs.rewards import Records, Reward, count_left_out, reward_records, summarise
from nanorl.envs.servers import check_server, loaded_server, mismatch
from nanorl.experience import Episodes
from nanorl.io.processes import failing_together, together
from nanorl.model import Model, Params
from nanorl.optim import split_critic
from nanorl.packing import Updates, distinct, per_token
from nanorl.rounding import rounded
from nanorl.run import Example, Run, infer, policy, policy_logprobs
from nanorl.text.data import Dataset
from nanorl.weights.adapters import merge
from nanorl.weights.hf import ModelSpec, Origins


@dataclass
class Saves:
    """A signal saves from another thread, so saving and updating take turns by this lock."""

    lock: Any = field(default_factory=RLock)
    step: int = 0  # the newest step that this rank has written
    checkpoint: int = 0  # the newest step that all ranks saved together
    time: float = field(default_factory=time.monotonic)  # when they did
    home: Path = field(default_factory=Path.cwd)  # where the run began, since a reward may have gone elsewhere


@contextmanager
def timed(run: "FullRun", part: str) -> Iterator[None]:
    """Add the block's time to `run.seconds[part]`, less the time of any such blocks inside it."""
    started = time.perf_counter() - sum(run.seconds.values())
    yield
    spent = time.perf_counter() - sum(run.seconds.values()) - started
    run.seconds[part] = run.seconds.get(part, 0.0) + spent


def problem_seed(run: "FullRun", example: Example, step: int) -> int:
    """For `reset`. Evaluation counts from 0, and training draws from 2³⁰ to 2³¹, so they share no seed."""
    rng = np.random.RandomState([run.cfg.seed, step, example.index, 1])
    return example.number if run.evaluating else int(rng.randint(2**30, 2**31))


@contextmanager
def environment(run: "FullRun", examples: list[Example], step: int) -> Iterator[tuple[dict, Callable]]:
    """Ranks finish their episodes at different turns, so they only meet at the end."""
    seeds = [problem_seed(run, example, step) for example in examples if run.env]
    playing = conversations(run.env, run.source.tokenizer, run.cfg, examples, seeds)
    with timed(run, "sample"), failing_together(), timed(run, "score"), playing as (opened, respond):  # noqa: SIM117
        with timed(run, "sample"):
            yield opened, timed(run, "score")(respond)


def grade(run: "FullRun", examples: list[Example], episodes: Episodes) -> tuple[Records, Records]:
    """The records of this rank's episodes, with their rewards, and those of all ranks."""
    records = together(lambda: reward_records(run.source.tokenizer, run.rewards, examples, episodes, bool(run.env)))
    return records, from_all_ranks(records)


def from_all_ranks(records: Records) -> Records:
    return sorted((group for part in gather(records) for group in part), key=lambda group: group[0]["group"])


def score_episodes(run: "FullRun", examples: list[Example], episodes: Episodes) -> tuple[Tensor, dict]:
    """The rewards [P,G], with NaN for no score, and the metrics of all ranks."""
    with timed(run, "score"):
        records, everyone = grade(run, examples, episodes)
    rewards = np.array([[record["reward"] for record in group] for group in records], np.float32)
    samples = [record for group in everyone for record in group]
    metrics = summarise(everyone) | {"samples": samples}
    if run.cfg.group_size > 1 and run.algo.rewards:
        metrics["flat_groups"] = fmean(len({r["reward"] for r in group} - {None}) < 2 for group in everyone)
    if mixed := sum(len({r["prompt"] for r in group if "left_out" not in r}) > 1 for group in everyone):
        metrics["mixed_groups"] = mixed / len(everyone)
    if run.cfg.rollout_url:
        metrics["left_out"] = count_left_out(samples)
    return torch.from_numpy(rewards).view(-1, run.cfg.group_size), metrics


@dataclass(frozen=True, kw_only=True)
class FullRun(Run):
    """A Run that also knows its tokenizer, its rewards, its held-out data and its files."""

    source: ModelSpec
    data: Dataset = Dataset([])
    environment: Callable = environment
    score: Callable = score_episodes
    teacher_source: ModelSpec | None = None
    held_out: Dataset | None = None  # for the held-out loss
    questions: Dataset | None = None  # held-out prompts, whose greedy answers are scored
    rewards: dict[str, Reward] = field(default_factory=dict)
    env: Callable | None = None  # --env
    evaluating: bool = False  # whether `reset` gets evaluation's seeds
    library: bool = False  # whether `fit` started it, and not a command
    mesh: Any = None  # under --shard, the ranks that the state is split over
    origins: Origins = field(default_factory=dict)  # of the models that it reads
    identity: dict = field(default_factory=dict)  # what a resumed run must share with its checkpoint
    inputs: dict[str, str] = field(default_factory=dict)  # a digest of each input, for a resumed run to compare
    saves: Saves = field(default_factory=Saves)
    seconds: dict[str, float] = field(default_factory=dict)  # the step's time so far in sampling and in scoring


def merged_policy(run: Run, params: Params) -> Model:
    """The policy in plain weights. In 16 bits, a merged adapter is right only on average."""
    return Model(run.arch, merge(run.base, rounded(split_critic(params)[0], run.compute.dtype), run.token_ids))


def server_engine(run: FullRun, params: Params) -> Callable:
    with timed(run, "sample"):
        return loaded_server(run.cfg, run.source, run.compute, run.sampler, merged_policy(run, params).params)


@torch.no_grad()
def verify_server(run: Run, params: Params, updates: Updates) -> dict:
    """If a server sampled, compare its log-probs with the trainer's and stop if its weights differ. Gives metrics."""
    if not run.cfg.rollout_url:
        return {}
    parts = []
    for batch in distinct(updates):
        if (sampled := batch.extra.get("sampled")) is not None:
            old = batch.extra.get("old")
            old = infer(run, policy_logprobs, policy(run, params), batch)[0] if old is None else old
            logps = {"server_gap": old, "server_gap_to_reference": batch.extra.get("reference")}
            gaps = {name: mismatch(run.cfg, logp, sampled).sum() for name, logp in logps.items() if logp is not None}
            parts.append(gaps | {"tokens": per_token(batch).sum()})
    sums = all_sum(parts)
    tokens = sums.pop("tokens", 0)
    means = {name: value / tokens for name, value in sums.items()}
    check_server(run.cfg, means, tokens)
    return means
