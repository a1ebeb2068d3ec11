"""GRPO with experience replay: after a step's own groups, some older ones train again, with their old advantages.

torchrun docs/examples/replay.py --buffer-size 16

Their ratio is to the policy that sampled them, so the clip keeps them from pushing the policy far.
"""

from dataclasses import replace

import numpy as np

from nanorl import grpo_advantages
from nanorl.experience import as_groups, minibatches, replayed, sample_episodes, with_logprobs
from nanorl.runtime import take, whole_batch
from nanorl.train import ALGORITHMS, cli


def prepare_replay(run, params, examples, step, buffer):
    """The `buffer` is the algorithm's own state: the newest groups of all ranks whose rewards were not all equal."""
    episodes = sample_episodes(run, params, examples, step)
    rewards, metrics = run.score(run, examples, episodes)
    groups = as_groups(examples, episodes, advantage=(advantages := grpo_advantages(rewards)))
    updates = with_logprobs(run, params, minibatches(run, examples, groups)) * run.cfg.passes

    numbers = np.random.RandomState([run.cfg.seed, step]).permutation(len(buffer))[: run.cfg.batch_size]
    older = take([(group, {}) for group in buffer], numbers)  # this rank's share
    updates += replayed(run, params, minibatches(run, older, [example.samples for example in older]))

    useful = [replace(e, samples=group) for e, group, its in zip(examples, groups, advantages) if its.any()]
    buffer += [example.samples for example in whole_batch(useful)]
    return updates, metrics | {"replayed": len(numbers)}, buffer[max(len(buffer) - run.cfg.buffer_size, 0) :]


grpo = ALGORITHMS["grpo"]
ALGORITHMS["replay"] = replace(grpo, prepare=prepare_replay, init=lambda run, params: [], flags=dict(buffer_size=16))

if __name__ == "__main__":
    cli("--algo", "replay")
