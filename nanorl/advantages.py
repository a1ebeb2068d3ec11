"""From rewards to advantages: how much better a reply, or a token, did than expected."""

import torch
import torch.nn.functional as F
from torch import Tensor


def centred(rewards: Tensor) -> Tensor:
    """r - group mean for P prompts with G replies each. NaN is left out of the mean, and stays NaN. [P,G] -> [P,G]."""
    rewards = rewards.to(torch.promote_types(rewards.dtype, torch.float32))
    # Measured from one of its own members, a flat group is all zeros, and its mean has no rounding error.
    rewards = rewards - rewards.nanmedian(-1, keepdim=True).values
    return rewards - rewards.nanmean(-1, keepdim=True)


def grpo_advantages(rewards: Tensor) -> Tensor:
    """(r - group mean) / (population std + 1e-4). [P,G] -> [P,G].

    NaN means "no score": it is left out and gets 0. A flat group gets exactly 0.
    Shao et al. 2024, "DeepSeekMath", arXiv:2402.03300.
    """
    deviations = centred(rewards)
    std = deviations.square().nanmean(-1, keepdim=True).sqrt()
    return (deviations / (std + 1e-4)).nan_to_num(0.0)


def gae(rewards: Tensor, values: Tensor, mask: Tensor, gamma: float = 1.0, lam: float = 0.95) -> tuple[Tensor, Tensor]:
    """Advantages A[t] = δ[t] + γ·λ·A[t+1], with δ[t] = r[t] + γ·V[t+1] - V[t], and returns A + V. All [B,T].

    Both are 0 where `mask` is, and nothing flows in from there. The code gives the numbers of this loop, in log₂ T
    rounds in place of T:

        for t in reversed(range(T)):
            delta = rewards[:, t] + gamma * values[:, t + 1] - values[:, t]
            advantages[:, t] = (delta + gamma * lam * advantages[:, t + 1]) * mask[:, t]

    Schulman et al. 2015, "Generalized Advantage Estimation", arXiv:1506.02438.
    """

    def ahead(x: Tensor, steps: int) -> Tensor:
        return F.pad(x[:, steps:], (0, steps))

    mask = mask.bool()
    values = values.where(mask, 0.0)
    advantages = (rewards + gamma * ahead(values, 1) - values).where(mask, 0.0)
    decay = gamma * lam * mask.to(advantages.dtype)
    for doubling in range((mask.shape[1] - 1).bit_length()):  # each round doubles the number of δ that A[t] holds
        advantages = advantages + decay * ahead(advantages, 2**doubling)
        decay = decay * ahead(decay, 2**doubling)
    return advantages, advantages + values
