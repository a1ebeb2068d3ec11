"""The losses. Tensors in, tensors out, and nothing averaged: the loop does that, over all micro-batches and ranks."""

import torch
import torch.nn.functional as F
from torch import Tensor

IGNORE = -100  # the label of a token that is not trained


def logprobs(logits: Tensor, ids: Tensor) -> Tensor:
    """log softmax(logits)[id] in fp32, and 0 where the id is IGNORE. [..., V], [...] -> [...]."""
    return -F.cross_entropy(logits.flatten(0, -2).float(), ids.flatten(), reduction="none").view(ids.shape)


def shifted_ce(logits: Tensor, labels: Tensor) -> Tensor:
    """-log p(label[t+1] | tokens up to t), and 0 where that label is IGNORE. [B,T,V], [B,T] -> [B,T-1].

    Bengio et al. 2003, "A Neural Probabilistic Language Model". The labels move, since moving the logits copies them.
    """
    return -logprobs(logits, F.pad(labels[:, 1:], (0, 1), value=IGNORE))[:, :-1]


def entropy(logits: Tensor) -> Tensor:
    """-Σ p·log p. [..., V] -> [...]."""
    logp = logits.float().log_softmax(-1)
    return -torch.linalg.vecdot(logp.exp(), logp)


def dpo_loss(policy_logratios: Tensor, reference_logratios: Tensor, beta: float = 0.15) -> Tensor:
    """-log σ(β·(policy - reference)). A log-ratio is log p(chosen) - log p(rejected). [P], [P] -> [P].

    Rafailov et al. 2023, "Direct Preference Optimization", arXiv:2305.18290.
    """
    return bradley_terry_loss(beta * (policy_logratios - reference_logratios))


def bradley_terry_loss(margins: Tensor) -> Tensor:
    """-log σ(margin), where a margin is the chosen answer's score minus the rejected one's. [P] -> [P].

    Ouyang et al. 2022, "Training language models to follow instructions with human feedback", arXiv:2203.02155.
    """
    return -F.logsigmoid(margins)


def clipped_loss(logp: Tensor, old: Tensor, advantages: Tensor, low: float = 0.8, high: float = 1.2) -> Tensor:
    """-min(r·A, clip(r, low, high)·A) with r = exp(logp - old). All [N].

    Schulman et al. 2017, "Proximal Policy Optimization Algorithms", arXiv:1707.06347.
    """
    ratio = (logp - old).exp()
    return -torch.minimum(ratio * advantages, ratio.clamp(low, high) * advantages)


def cispo_loss(logp: Tensor, old: Tensor, advantages: Tensor, cap: float = 5.0) -> Tensor:
    """-stopgrad(min(r, cap))·A·logp: a token whose ratio r is too large still gets a gradient. All [N].

    MiniMax 2025, "MiniMax-M1", arXiv:2506.13585.
    """
    return -(logp - old).exp().clamp(max=cap).detach() * advantages * logp


def sampler_weight(old: Tensor, sampled: Tensor, cap: float = 2.0) -> Tensor:
    """min(exp(old - sampled), cap), with no gradient: it makes up for a sampler that rounds differently. All [N].

    Truncated importance sampling. Ionides 2008; for language models, Yao et al. 2025.
    """
    return (old - sampled).detach().exp().clamp(max=cap)


def kl_estimate(logp: Tensor, other: Tensor) -> Tensor:
    """exp(d) - d - 1 with d = min(other - logp, 20). Over tokens drawn from p, its mean is KL(p ‖ other). All [N].

    Schulman 2020, "Approximating KL Divergence". The cap keeps exp(d) finite.
    """
    d = (other - logp).clamp(max=20)
    return d.expm1() - d


def value_loss(values: Tensor, old: Tensor, returns: Tensor, clip: float = 0.2) -> Tensor:
    """½·max((V - R)², (clip(V, old ± clip) - R)²). All [N].

    Engstrom et al. 2020, "Implementation Matters in Deep Policy Gradients", arXiv:2005.12729.
    """
    clipped = old + (values - old).clamp(-clip, clip)
    return 0.5 * torch.maximum((values - returns) ** 2, (clipped - returns) ** 2)


def kl_divergence(logp: Tensor, other: Tensor) -> Tensor:
    """KL(p ‖ other) = Σ p·(log p - log other), in which 0·log 0 = 0. [..., V], [..., V] -> [...]."""
    return (logp.exp() * (logp - other).masked_fill(logp.isneginf(), 0)).sum(-1)


def kd_loss(teacher_logits: Tensor, student_logits: Tensor, temperature: float = 1.5, reverse: float = 0.0) -> Tensor:
    """T²·KL(teacher ‖ student), both at temperature T; no gradient to the teacher. [..., V], [..., V] -> [...].

    Hinton et al. 2015, "Distilling the Knowledge in a Neural Network", arXiv:1503.02531. The share `reverse` of it is
    KL(student ‖ teacher) instead: Gu et al. 2023, "MiniLLM", arXiv:2306.08543.
    """
    teacher = (teacher_logits.detach().float() / temperature).log_softmax(-1)
    student = (student_logits.float() / temperature).log_softmax(-1)
    parts = [(1 - reverse, teacher, student), (reverse, student, teacher)]
    return temperature**2 * torch.stack([share * kl_divergence(p, q) for share, p, q in parts if share]).sum(0)
