"""Looking without training: greedy answers to held-out prompts, and the dry run's view of the data."""

from itertools import groupby
from statistics import fmean

import numpy as np
import torch

from nanorl.compute import Compute
from nanorl.config import Config
from nanorl.data import Dataset, batch_numbers, take
from nanorl.experience import from_all_ranks, judge, summarise
from nanorl.losses import IGNORE
from nanorl.model import Model
from nanorl.report import say, summary
from nanorl.rewards import BUILT_IN, CHECKERS, Reward
from nanorl.rollout import Sampler, torch_rollout
from nanorl.rows import prompt_of
from nanorl.run import Run
from nanorl.tokenizer import Tokenizer, decode


def score_answers(
    model: Model, tokenizer: Tokenizer, compute: Compute, questions: Dataset, rewards: dict[str, Reward], cfg: Config
) -> dict:
    """Answer each question greedily, show a few answers, and return the mean rewards and, if known, the accuracy."""
    examples, greedy = take(questions, np.arange(len(questions.lengths))), Sampler(tokenizer.size, tokenizer.stops)
    prompts = [example.samples[0].ids for example in examples]
    uniform = torch.full((len(examples), 1, cfg.max_new_tokens), 0.5)
    replies = torch_rollout(model.arch, compute, greedy, model.params, prompts, uniform)
    groups = judge(tokenizer, rewards, examples, replies)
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
