"""The state that training changes, and the update that changes it."""

import math
import uuid
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from nanorl.model import Params

CRITIC = "critic."  # the critic's tensors sit beside the policy's, under this prefix
SCALE_GROWS_EVERY = 1000  # updates


@dataclass
class State:
    """All that the next step depends on, and so all that a checkpoint holds."""

    params: Params  # what is trained, in fp32: the weights or a LoRA adapter, and the critic
    mean: Params  # AdamW's running mean of the gradient
    square: Params  # and of its square
    step: int = 0  # steps finished
    updates: int = 0  # updates applied; a step may have several
    loss_scale: float = 2.0**16  # for fp16, whose small gradients would round to 0
    bad_steps: int = 0  # steps in a row whose gradient was not finite
    run_id: str = field(default_factory=lambda: uuid.uuid4().hex)


def new_state(params: Params) -> State:
    mean, square = ({name: torch.zeros_like(tensor) for name, tensor in params.items()} for _ in range(2))
    return State(params, mean, square)


def split_critic(params: Params) -> tuple[Params, Params]:
    """The policy's tensors, and the critic's without their prefix."""
    critic = {name.removeprefix(CRITIC): tensor for name, tensor in params.items() if name.startswith(CRITIC)}
    return {name: tensor for name, tensor in params.items() if not name.startswith(CRITIC)}, critic


def views(flat: Tensor, like: Params) -> Params:
    """One flat tensor seen as a dict with the shapes of `like`."""
    pieces = flat.split([tensor.numel() for tensor in like.values()])
    return {name: piece.view_as(like[name]) for name, piece in zip(like, pieces)}


def leaves_into(grads: Params, params: Params) -> Params:
    """`params` as autograd's leaves. Each backward pass adds their gradients to `grads`, which may be wider."""

    def add_(total: Tensor, leaf: Tensor) -> None:
        assert leaf.grad is not None
        total += leaf.grad
        leaf.grad = None

    leaves = {name: tensor.detach().requires_grad_() for name, tensor in params.items()}
    for name, leaf in leaves.items():
        leaf.register_post_accumulate_grad_hook(partial(add_, grads[name]))
    return leaves


def l2_norm(flat: Tensor) -> Tensor:
    """The norm of the norms of short rows, since one long sum in fp32 loses its small terms."""
    rows, rest = flat.tensor_split([len(flat) // 4096 * 4096])
    return torch.cat([rows.view(-1, 4096).norm(dim=1), rest]).double().norm()


def cosine_lr(step: int, lr: float, total: int, warmup: int = 0) -> float:
    """lr·(0.1 + 0.45·(1 + cos(π·step/total))), times a linear warm-up. The first update is step 0.

    Loshchilov and Hutter 2016, "SGDR", arXiv:1608.03983.
    """
    ramp = min(1.0, (step + 1) / warmup) if warmup else 1.0
    return lr * (0.1 + 0.45 * (1 + math.cos(math.pi * step / total))) * ramp


def adamw_(state: State, grads: Params, lr: float, critic_lr: float, weight_decay: float) -> None:
    """One update by torch's fused kernel. Loshchilov and Hutter 2017, arXiv:1711.05101."""
    device = next(iter(grads.values())).device
    trees = [split_critic(tree) for tree in (state.params, grads, state.mean, state.square)]
    for rate, group in zip((lr, critic_lr), zip(*trees)):
        params, gradients, means, squares = (list(tree.values()) for tree in group)
        counts = list(torch.full((len(params),), float(state.updates), device=device))
        settings: dict = dict(beta1=0.9, beta2=0.999, eps=1e-8, amsgrad=False, maximize=False, fused=True)
        adamw(params, gradients, means, squares, [], counts, lr=rate, weight_decay=weight_decay, **settings)
    state.updates += 1
    if state.updates % SCALE_GROWS_EVERY == 0:
        state.loss_scale = min(2 * state.loss_scale, 2.0**24)
