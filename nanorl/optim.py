"""The state that training changes, the optimiser that changes it, and the learning rate's schedule."""

from __future__ import annotations

import math
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from threading import RLock

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from nanorl.compute import Compute
from nanorl.config import Config
from nanorl.distributed import gather, is_sharded
from nanorl.lora import TOKEN_ROWS, token_rate
from nanorl.model import Params
from nanorl.rounding import round_into_
from nanorl.sharding import from_rows, local_part, sharded_update_
from nanorl.trees import Tree

CRITIC = "critic."  # the critic's tensors sit beside the policy's, under this prefix
SCALE_GROWS_EVERY = 1000  # updates between doublings of the loss scale


@dataclass
class State:
    """All that training changes. A checkpoint holds all but the last four fields."""

    params: Params  # what is trained, in fp32: the weights or a LoRA adapter, and the critic
    optimizer: Tree  # the optimiser's own state
    algorithm: Tree = None  # the algorithm's own state, if it has `init`
    step: int = 0  # steps finished
    updates: int = 0  # updates applied; a step may have several
    loss_scale: float = 2.0**16  # for fp16, whose small gradients would round to 0
    bad_steps: int = 0  # steps in a row whose gradient was not finite
    run_id: str = field(default_factory=lambda: uuid.uuid4().hex)
    unlogged: dict = field(default_factory=dict)  # the last step's metrics, until it has been evaluated and logged
    working: Params = field(default_factory=dict)  # in 16 bits and without --shard, the copy that the model uses
    leaner: Compute | None = None  # how gradients are computed, once the run's own way has run out of memory
    can_be_saved: bool = True  # false from a step's first update to its end, when the weights match no finished step
    lock: RLock = field(default_factory=RLock)  # a signal saves from another thread, and holds this meanwhile


@dataclass(frozen=True)
class Optimizer:
    """`init(params) -> state`, and `update(params, grads, state, rates, count, cfg) -> state`.

    `update` changes `params` in place. `rates` has each tensor's learning rate, and `count` is the updates so far.
    """

    init: Callable[[Params], Tree]
    update: Callable[[Params, Params, Tree, dict[str, float], int, Config], Tree]


def adamw_init(params: Params) -> dict[str, Params]:
    """The running means of the gradient and of its square."""
    return {moment: {name: torch.zeros_like(p) for name, p in params.items()} for moment in ("mean", "square")}


def adamw_update_(params: Params, grads: Params, state: dict, rates: dict[str, float], count: int, cfg: Config) -> dict:
    """Update the tensors that `state` has, by torch's fused kernel. Loshchilov and Hutter 2017, arXiv:1711.05101."""
    settings: dict = dict(beta1=0.9, beta2=0.999, eps=1e-8, amsgrad=False, maximize=False, fused=True)
    decays = {name: p.ndim > 1 and "norm" not in name and "bias" not in name for name, p in params.items()}
    groups = {name: (rates[name], cfg.weight_decay * decays[name]) for name in state["mean"]}
    for lr, decay in set(groups.values()):
        names = [name for name in groups if groups[name] == (lr, decay)]
        p, g, mean, square = ([tree[n] for n in names] for tree in (params, grads, state["mean"], state["square"]))
        counts = list(torch.full((len(names),), float(count), device=p[0].device))
        adamw(p, g, mean, square, [], counts, lr=lr, weight_decay=decay, **settings)
    return state


ADAMW = Optimizer(adamw_init, adamw_update_)


def new_state(params: Params, optimizer: Optimizer = ADAMW) -> State:
    return State(params, optimizer.init(params))


def update_(optimizer: Optimizer, state: State, grads: Params, lr: float, critic_lr: float, cfg: Config) -> None:
    """One step of the optimiser. The critic and LoRA's token rows have learning rates of their own."""
    rates = {name: critic_lr if name.startswith(CRITIC) else lr for name in state.params}
    rates |= {name: token_rate(rows, lr, cfg) for name, rows in state.params.items() if TOKEN_ROWS in name}
    update = partial(sharded_update_, optimizer.update) if is_sharded() else optimizer.update
    with state.lock:  # waits for a save that has begun
        state.can_be_saved = False
    state.optimizer = update(state.params, grads, state.optimizer, rates, state.updates, cfg)
    state.updates += 1
    if state.updates % SCALE_GROWS_EVERY == 0:
        state.loss_scale = min(2 * state.loss_scale, 2.0**24)


def end_step_(state: State, metrics: dict, finite: bool, own: Tree) -> None:
    """Count the step, and keep the algorithm's `own` state. The metrics wait here, to outlast a failed evaluation."""
    with state.lock:
        state.step, state.bad_steps = state.step + 1, 0 if finite else state.bad_steps + 1
        state.algorithm, state.unlogged, state.can_be_saved = own, metrics, True


def working_copy_(state: State, compute: Compute) -> Params:
    """The trained weights in the compute type. They always go into the same tensors, for CUDA graphs.

    Under --shard there is no copy: each layer rounds the master weights as it gathers them.
    """
    if state.working:
        round_into_(state.working, state.params, compute)
    return state.working or state.params


def split_critic(params: Params) -> tuple[Params, Params]:
    """The policy's tensors, and the critic's without their prefix."""
    critic = {name.removeprefix(CRITIC): tensor for name, tensor in params.items() if name.startswith(CRITIC)}
    return {name: tensor for name, tensor in params.items() if not name.startswith(CRITIC)}, critic


def flat_like(params: Params) -> Tensor:
    """Room for this rank's gradients, end to end."""
    parts = [local_part(tensor) for tensor in params.values()]
    return torch.zeros(sum(part.numel() for part in parts), device=parts[0].device)


def views(flat: Tensor, like: Params) -> Params:
    """One flat tensor seen as a dict with the shapes of `like`, and split as that is."""
    pieces = flat.split([local_part(tensor).numel() for tensor in like.values()])
    rows = {name: piece.view_as(local_part(like[name])) for name, piece in zip(like, pieces)}
    return {name: from_rows(rows[name], like[name].shape) for name in like} if is_sharded() else rows


def leaves_into(grads: Params, params: Params) -> Params:
    """`params` as autograd's leaves. Each backward pass adds their gradients to `grads`, which are fp32."""

    def add_(total: Tensor, leaf: Tensor) -> None:
        assert leaf.grad is not None
        total += leaf.grad
        leaf.grad = None

    leaves = {name: tensor.detach().requires_grad_() for name, tensor in params.items()}
    for name, leaf in leaves.items():
        leaf.register_post_accumulate_grad_hook(partial(add_, grads[name]))
    return leaves


def l2_norm(flat: Tensor) -> float:
    """Of the whole gradient, from the norms of short rows, since one long sum in fp32 loses its small terms."""
    rows, rest = flat.tensor_split([len(flat) // 4096 * 4096])
    norm = float(torch.cat([rows.view(-1, 4096).norm(dim=1), rest]).double().norm())
    return math.hypot(*gather(norm)) if is_sharded() else norm


def cosine_lr(step: int, lr: float, total: int, warmup: int = 0, floor: float = 0.1) -> float:
    """lr·(floor + (1 - floor)·(1 + cos(π·step/total))/2), times a linear warm-up. The first update is step 0.

    Loshchilov and Hutter 2016, "SGDR", arXiv:1608.03983.
    """
    ramp = min(1.0, (step + 1) / warmup) if warmup else 1.0
    return lr * (floor + (1 - floor) / 2 * (1 + math.cos(math.pi * step / total))) * ramp
