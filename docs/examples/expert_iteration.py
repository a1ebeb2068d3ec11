"""Expert iteration: SFT on the best of --group-size replies, as in RAFT. Dong et al. 2023, arXiv:2304.06767.

torchrun docs/examples/expert_iteration.py

Of equal replies the first is taken. A prompt is left out unless its best reward is above --min-reward.
"""

import math
from dataclasses import replace

from nanorl.experience import as_groups, minibatches, sample_episodes
from nanorl.train import ALGORITHMS, cli, next_token_loss


def prepare_best(run, params, examples, step):
    episodes = sample_episodes(run, params, examples, step)
    rewards, metrics = run.score(run, examples, episodes)  # [P,G], with NaN for no score
    best, places = rewards.where(rewards.isfinite(), -math.inf).max(-1)  # [P] each
    groups = as_groups(examples, episodes)
    kept = [[group[place]] if top > run.cfg.min_reward else [] for group, top, place in zip(groups, best, places)]
    return minibatches(run, examples, kept) * run.cfg.passes, metrics


ALGORITHMS["expert-iteration"] = replace(
    ALGORITHMS["grpo"],
    prepare=prepare_best,
    loss=next_token_loss,
    reference=False,
    defaults=dict(base_lr=2e-6, batch_size=4, steps=18),
    flags=dict(min_reward=0.0),
)

if __name__ == "__main__":
    cli("--algo", "expert-iteration")
