"""Looking without training: the loss and the answers on held-out rows, and the dry run's view of the data."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import groupby
from statistics import fmean

import numpy as np
import torch

from nanorl.compute import Compute
from nanorl.config import Config
from nanorl.data import Dataset, batch_numbers, take
from nanorl.distributed import all_sum, together
from nanorl.episodes import play
from nanorl.files import load_function
from nanorl.losses import IGNORE
from nanorl.model import Model, Params
from nanorl.optim import State
from nanorl.packing import distinct
from nanorl.records import Records, from_all_ranks, reward_records, summarise
from nanorl.report import say, summary
from nanorl.rewards import Reward, checkers
from nanorl.rollout import Sampler, torch_rollout
from nanorl.rows import prompt_of
from nanorl.run import Run, loss_denominator, policy, total_weight, working_copy_
from nanorl.tasks import task_reward
from nanorl.tokenizer import Tokenizer, decode

EVALUATION = 2**32 - 1  # in place of a step, for the random numbers


@torch.no_grad()
def held_out_metrics(run: Run, state: State, sums_of: Callable) -> dict:
    """The loss's terms on held-out rows, and the rewards of greedy answers. `sums_of` is train.py's `micro_step_`."""
    params = working_copy_(run, state.params)
    metrics = held_out_terms(run, params, run.held_out, sums_of) if run.held_out else {}
    if run.questions:
        model = policy(run, params)
        metrics |= score_answers(model, run.source.tokenizer, run.compute, run.questions, run.rewards, run.cfg, run.env)
    if metrics:
        shown = ["accuracy", *(name for name in metrics if name.startswith("pass@")), "reward", "loss", "kd"]
        say(f"Held out, after step {state.step}:  {summary(metrics, shown)}")
    return {f"eval/{name}": value for name, value in metrics.items()}


def held_out_terms(run: Run, params: Params, data: Dataset, sums_of: Callable) -> dict:
    """The means over all of `data`, which is prepared 256 examples at a time. No server is asked."""
    local = replace(run, engine=partial(torch_rollout, run.source.arch, run.compute, run.sampler))
    numbers, sums, total, denominator = np.arange(len(data.lengths)), [], 0.0, 0.0
    for start in numbers[::256]:
        updates, _ = run.algo.prepare(local, params, take(data, numbers[start : start + 256]), start)
        batches = distinct(updates)
        sums += [sums_of(run, params, batch, 1.0) for batch in batches]
        weight = total_weight(run, batches)
        total, denominator = total + weight, denominator + loss_denominator(run, batches, weight)
    return {name: value / (denominator if name == "loss" else total) for name, value in all_sum(sums).items()}


def score_answers(
    model: Model,
    tokenizer: Tokenizer,
    compute: Compute,
    questions: Dataset,
    rewards: dict[str, Reward],
    cfg: Config,
    env: Callable | None = None,
    greedy: bool = True,
) -> dict:
    """Answer each question once, show a few answers, and return the mean rewards and, if known, the accuracy.

    With --eval-samples, also pass@k. Every evaluation draws the same random numbers.
    """
    examples = take(questions, np.arange(len(questions.lengths)))
    env = env or (load_function(cfg.env) if cfg.env else None)  # the first release's train.py passes none
    # On the built-in task the right answers are known, whatever the rewards are.
    checker = next(iter(checkers(rewards)), None if cfg.data or cfg.eval_data else "task")

    def answers(count: int, sampler: Sampler) -> Records:
        generate = partial(torch_rollout, model.arch, compute, sampler, model.params)
        records, at_once = [], max(cfg.decode_rows // count, 1)  # which also bounds the environments that are open
        for start in range(0, len(examples), at_once):
            some = examples[start : start + at_once]
            episodes = play(generate, env, tokenizer, replace(cfg, group_size=count), some, EVALUATION)
            records += reward_records(tokenizer, rewards, some, episodes, bool(env))
        for example, group in zip(examples, records):
            for record in group:
                record["asked"] = prompt_of(example.row)[-1]["content"]
                record["right"] = is_right(record, example.row, checker)
        return records

    sampler = Sampler(tokenizer.size, tokenizer.stops, cfg.temperature, cfg.top_k, cfg.top_p)
    first = Sampler(tokenizer.size, tokenizer.stops) if greedy else sampler
    groups = from_all_ranks(together(lambda: answers(1, first)))
    for (record,) in groups[:4]:
        scores = summary(record["rewards"], list(record["rewards"]))
        say(f"  {record['asked'][:200]!r} -> {record['reply'][:200]!r}  {scores}")
    metrics = summarise(groups) | ({"accuracy": fmean(record["right"] for (record,) in groups)} if checker else {})
    if n := cfg.eval_samples:
        groups = from_all_ranks(together(lambda: answers(n, sampler)))
        right = [sum(record["right"] for record in group) for group in groups]
        for k in sorted({n, *(2**power for power in range(n.bit_length()))}):
            metrics[f"pass@{k}"] = fmean(pass_at(k, n, c) for c in right)
    return metrics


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


def preview(run: Run) -> None:
    """The first step's first rows, with what trains between ⟦ and ⟧."""
    lengths, cfg = run.data.lengths, run.cfg
    for example in take(run.data, batch_numbers(len(lengths), cfg.batch_size, cfg.seed, 0)[:3]):
        for sample in example.samples:
            spans = groupby(zip(sample.ids.tolist(), sample.labels != IGNORE), key=lambda token: token[1])
            texts = [(decode(run.source.tokenizer, (id for id, _ in span)), trained) for trained, span in spans]
            say("".join(f"⟦{text}⟧" if trained else text for text, trained in texts) + "\n" + "-" * 40)
    low, median, high, most = np.percentile(lengths, [0, 50, 95, 100])
    say("⟦Trained tokens⟧ are marked.")
    say(f"Tokens an example: min {low:.0f}, median {median:.0f}, 95% {high:.0f}, max {most:.0f}.")
