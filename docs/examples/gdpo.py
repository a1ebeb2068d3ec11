"""GDPO: GRPO in which each reward is normalised apart, so that none drowns another. Liu et al. 2026, arXiv:2601.05242.

torchrun docs/examples/gdpo.py --reward task style --reward-weights 1 0.5
"""

from dataclasses import replace

import torch

from nanorl import grpo_advantages
from nanorl.distributed import gather
from nanorl.experience import as_groups, each_reward, minibatches, sample_episodes, with_logprobs
from nanorl.train import ALGORITHMS, cli


def gdpo_advantages(rewards, weights):
    """The weighted sum of each reward's advantages, normalised again over the whole batch. [P,G,R], [R] -> [P,G]"""
    summed = weights @ grpo_advantages(rewards.mT)  # each group's sum is 0, and so is the batch's mean
    scored = rewards[..., weights != 0].isfinite().any(-1)
    everyone = torch.cat(gather(summed[scored]))
    return summed / (everyone.square().mean().sqrt().nan_to_num() + 1e-4)


def prepare_gdpo(run, params, examples, step):
    episodes = sample_episodes(run, params, examples, step)
    _, metrics = run.score(run, examples, episodes)
    weights = torch.tensor(list(run.reward_weights.values()))
    groups = as_groups(examples, episodes, advantage=gdpo_advantages(each_reward(run, examples, metrics), weights))
    return with_logprobs(run, params, minibatches(run, examples, groups)) * run.cfg.passes, metrics


ALGORITHMS["gdpo"] = replace(ALGORITHMS["grpo"], prepare=prepare_gdpo)

if __name__ == "__main__":
    cli("--algo", "gdpo")
