"""Evaluation: the loss on held-out rows, and the rewards of answers to held-out prompts."""

import math
import re
from collections.abc import Callable
from dataclasses import replace
from itertools import chain
from operator import itemgetter
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch

from nanorl.distributed import all_sum, gather
from nanorl.envs.checkers import task_reward
from nanorl.envs.rewards import Records, checkers, opening_length, summarise
from nanorl.experience import sample_episodes
from nanorl.io.terminal import say
from nanorl.model import Params
from nanorl.optim import State
from nanorl.packing import distinct
from nanorl.rollout import Sampler
from nanorl.run import loss_denominator, torch_engine, total_weight
from nanorl.runtime.report import save_answers, summary
from nanorl.runtime.run import FullRun, grade
from nanorl.runtime.steps import own_state
from nanorl.text.data import Dataset, take
from nanorl.text.rows import has_prompt, prompt_of
from nanorl.weights.sharding import working_copy_

EVALUATION = 2**32 - 1  # in place of a step, for the random numbers


def evaluation_is_due(run: FullRun, state: State) -> bool:
    """Before the first step, every --eval-every steps, and after the last."""
    return not 0 < state.step < run.steps or run.cfg.eval_every > 0 and state.step % run.cfg.eval_every == 0


def in_process(run: FullRun) -> FullRun:
    """`run` with the built-in sampler, never a server, with evaluation's seeds for `reset`, and timed apart."""
    return replace(run, load_engine=torch_engine, evaluating=True, seconds={})


@torch.no_grad()
def held_out_metrics(run: FullRun, state: State, sums_of: Callable) -> dict:
    """The loss's terms on held-out rows, and the rewards of greedy answers. `sums_of` is train.py's `micro_step_`."""
    params = working_copy_(run, state.params)
    metrics = held_out_terms(run, params, run.held_out, sums_of, state.algorithm) if run.held_out else {}
    if run.questions:
        scores, records = answer_questions(run, params, run.questions)
        metrics |= scores
        save_answers(run.cfg, state.step, records)
    shown = ["accuracy", *(name for name in metrics if re.fullmatch(r"pass@\d+", name)), "reward", "loss", "kd"]
    if data := run.held_out or run.questions:
        say(f"Held out, after step {state.step}:  {summary(metrics, shown)}")
        for source in source_names(data):
            its = {name: metrics[f"{name}/{source}"] for name in shown if f"{name}/{source}" in metrics}
            say(f"  {source}:  {summary(its, shown)}")
    return {f"eval/{name}": value for name, value in metrics.items()}


def source_names(data: Dataset) -> list[str]:
    """If there are several files, their stems. Those that have the same stem get their whole paths."""
    stems = [Path(file.path.removesuffix(".gz")).stem for file in data.files if len(data.files) > 1]
    return [stem if stems.count(stem) == 1 else file.path for stem, file in zip(stems, data.files)]


def with_sources(data: Dataset, pooled: dict, each: list[dict]) -> dict:
    """The `pooled` metrics, and `each` file's as METRIC/FILE, unless that name is taken."""
    own = {f"{name}/{source}": its[name] for source, its in zip(source_names(data), each) for name in its}
    return pooled | own | pooled


def held_out_terms(run: FullRun, params: Params, data: Dataset, sums_of: Callable, own: Any = None) -> dict:
    """The means over all of `data`, which is prepared 256 examples at a time."""

    def totals(numbers: np.ndarray) -> tuple[dict, float, float]:
        """The terms' sums, their weight, and the loss's denominator."""
        sums, total, denominator = [], 0.0, 0.0
        for some in np.split(numbers, range(256, len(numbers), 256)):
            prepared = run.algo.prepare(in_process(run), params, take(data, some), int(some[0]), *own_state(run, own))
            batches = distinct(prepared[0])
            sums += [sums_of(run, params, batch, 1.0) for batch in batches]
            weight = total_weight(run, batches)
            total, denominator = total + weight, denominator + loss_denominator(run, batches, weight)
        return all_sum(sums), total, denominator

    def means(files: list[tuple[dict, float, float]]) -> dict:
        sums, totals, denominators = zip(*files)
        divisors = {name: sum(denominators if name == "loss" else totals) for its in sums for name in its}
        return {name: sum(its.get(name, 0) for its in sums) / divisor for name, divisor in divisors.items()}

    files = [totals(numbers) if len(numbers) else ({}, 0.0, 0.0) for numbers in data.spans]
    return with_sources(data, means(files), [means([file]) for file in files])


def answer_questions(run: FullRun, params: Params, questions: Dataset, greedy: bool = True) -> tuple[dict, list[dict]]:
    """Answer each question once, and show a few answers. Returns the mean rewards, the accuracy if known, and records.

    With --eval-samples, also pass@k. Every evaluation draws the same random numbers.
    """
    cfg, tokenizer, examples = run.cfg, run.source.tokenizer, take(questions, np.arange(len(questions)))
    # On the built-in task the right answers are known, whatever the rewards are.
    built_in = not (cfg.data or cfg.eval_data) and has_prompt(questions[0][1])
    checker = next(iter(checkers(run.rewards)), "task" if built_in else None)

    def answers(count: int, sampler: Sampler) -> Records:
        local = replace(in_process(run), cfg=replace(cfg, group_size=count), sampler=sampler)
        # Enough prompts to keep the slots full, but no more open environments than slots.
        groups, at_once = [], max((1 if run.env else 16) * cfg.decode_rows // count, 1)
        for start in range(0, max(gather(len(examples))), at_once):
            some = examples[start : start + at_once]
            groups += grade(local, some, sample_episodes(local, params, some, EVALUATION))[1]
        return sorted(groups, key=lambda group: group[0]["group"])

    def right_counts(groups: Records, numbers: np.ndarray) -> list[int]:
        return [sum(is_right(record, questions[n][1], checker) for record in groups[n]) for n in numbers]

    def metrics_of(numbers: np.ndarray) -> dict:
        metrics = summarise([groups[number] for number in numbers])
        metrics |= {"accuracy": fmean(right_counts(groups, numbers))} if checker else {}
        right = right_counts(sampled, numbers) if n else []
        return metrics | {f"pass@{k}": fmean(pass_at(k, n, c) for c in right) for k in sizes}

    sampler, n = Sampler(tokenizer.size, tokenizer.stops, cfg.temperature, cfg.top_k, cfg.top_p), cfg.eval_samples
    groups = answers(1, Sampler(tokenizer.size, tokenizer.stops) if greedy else sampler)
    for (record,), (_, row) in zip(groups[:4], questions):
        show_answer(record, row)
    sampled = answers(n, sampler) if n else []
    sizes = sorted({n, *(2**power for power in range(n.bit_length()))} - {0})
    each = [metrics_of(numbers) if len(numbers) else {} for numbers in questions.spans if len(questions.files) > 1]
    records = [*chain(*groups), *(record | {"for_pass_at_k": True} for record in chain(*sampled))]
    pooled = metrics_of(np.arange(len(questions)))
    return with_sources(questions, pooled, each), sorted(records, key=itemgetter("group"))


def show_answer(record: dict, row: dict) -> None:
    """On one line: the question, each turn after it, and the rewards."""
    chat = record.get("episode") or [*prompt_of(row), {"role": "assistant", "content": record["reply"]}]
    texts = [repr(message["content"][:200]) for message in chat[opening_length(chat, record.get("turns", 1)) - 1 :]]
    say(f"  {' -> '.join(texts)}  {summary(record['rewards'], list(record['rewards']))}")


def is_right(record: dict, row: dict, checker: str | None) -> bool:
    """With no checker, an answer passes if its reward is 1 or more."""
    if checker is None:
        return (record["reward"] or 0) >= 1
    return bool(record["rewards"][checker] if checker in record["rewards"] else task_reward(record["reply"], row))


def pass_at(k: int, n: int, c: int) -> float:
    """The chance that k answers include a right one, estimated without bias from n answers of which c are right.

    Chen et al. 2021, "Evaluating Large Language Models Trained on Code", arXiv:2107.03374.
    """
    return 1 - math.comb(n - c, k) / math.comb(n, k)
