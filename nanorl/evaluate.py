"""Looking without training: the loss and greedy answers on held-out rows, and the dry run's view of the data."""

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
from nanorl.distributed import all_sum
from nanorl.experience import from_all_ranks, reward_records, summarise
from nanorl.losses import IGNORE
from nanorl.model import Model, Params
from nanorl.optim import State
from nanorl.packing import distinct
from nanorl.report import say, summary
from nanorl.rewards import BUILT_IN, CHECKERS, Reward
from nanorl.rollout import Sampler, torch_rollout
from nanorl.rows import prompt_of
from nanorl.run import Run, loss_denominator, policy, total_weight, working_copy_
from nanorl.tokenizer import Tokenizer, decode


@torch.no_grad()
def held_out_metrics(run: Run, state: State, sums_of: Callable) -> dict:
    """The loss's terms on held-out rows, and the rewards of greedy answers. `sums_of` is train.py's `micro_step_`."""
    params = working_copy_(run, state.params)
    metrics = held_out_terms(run, params, run.held_out, sums_of) if run.held_out else {}
    if run.questions:
        model = policy(run, params)
        metrics |= score_answers(model, run.source.tokenizer, run.compute, run.questions, run.rewards, run.cfg)
    if metrics:
        say(f"Held out, after step {state.step}:  {summary(metrics, ['accuracy', 'reward', 'loss', 'kd'])}")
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
    model: Model, tokenizer: Tokenizer, compute: Compute, questions: Dataset, rewards: dict[str, Reward], cfg: Config
) -> dict:
    """Answer each question greedily, show a few answers, and return the mean rewards and, if known, the accuracy."""
    examples, greedy = take(questions, np.arange(len(questions.lengths))), Sampler(tokenizer.size, tokenizer.stops)
    prompts = [example.samples[0].ids for example in examples]
    uniform = torch.full((len(examples), 1, cfg.max_new_tokens), 0.5)
    replies = torch_rollout(model.arch, compute, greedy, model.params, prompts, uniform)
    groups = reward_records(tokenizer, rewards, examples, replies)
    # On the built-in task the right answers are known, whatever the rewards are.
    checker = next((name for name in CHECKERS if name in rewards), None if cfg.data or cfg.eval_data else "task")
    for example, (record,) in zip(examples, groups):
        record["asked"] = prompt_of(example.row)[-1]["content"]
        record["right"] = checker and BUILT_IN[checker](record["reply"], example.row)
    groups = from_all_ranks(groups)
    for (record,) in groups[:4]:
        say(f"  {record['asked'][:200]!r} -> {record['reply'][:200]!r}  {summary(record['rewards'], list(rewards))}")
    return summarise(groups) | ({"accuracy": fmean(record["right"] for (record,) in groups)} if checker else {})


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
