"""--shard: each rank keeps only its own rows of every weight, of its gradient and of the optimiser's state.

They are DTensors. A layer gathers its weights as it starts, and again when it is recomputed in the backward pass. Its
gradients are then summed over the ranks, and each rank keeps its rows of the sum. This is ZeRO's third stage
(Rajbhandari et al. 2019, arXiv:1910.02054), in the form of SimpleFSDP (Zhang et al. 2024, arXiv:2411.00284).

DTensor takes a second to import, so the functions that make one import it.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from nanorl.distributed import IN_COLLECTIVE, SHARDING, gather, is_sharded, rank, world_size
from nanorl.errors import RankError, is_out_of_memory
from nanorl.model import EMBEDDING, Params
from nanorl.rounding import round_stochastically
from nanorl.trees import Tree, map_tensors

ENDS = EMBEDDING.removesuffix("weight"), "model.norm.", "lm_head.", "score."  # what is before and after the layers

# ── A rank's rows ──


def is_split(tensor: Any) -> bool:
    return any(placement.is_shard(0) for placement in getattr(tensor, "placements", ()))


def has_split(params: Params) -> bool:
    return is_sharded() and any(map(is_split, params.values()))


def local_part(tensor: Any) -> Tensor:
    """What this rank holds of any tensor."""
    return tensor.to_local() if hasattr(tensor, "placements") else tensor


def own_rows(count: int) -> slice:
    """This rank's share of `count` rows, as DTensor splits them: the last ranks may have fewer, or none."""
    size = -(-count // world_size())
    return slice(min(rank() * size, count), min((rank() + 1) * size, count))


def from_rows(rows: Tensor, shape: torch.Size) -> Any:
    """The DTensor of this `shape` whose `own_rows` are `rows`. Nothing is copied."""
    from torch.distributed.tensor import DTensor, Shard

    stride = torch.empty(shape, device="meta").stride()
    return DTensor.from_local(rows, SHARDING.mesh, [Shard(0)], shape=shape, stride=stride)


def placed(tensor: Tensor, device: torch.device, dtype: torch.dtype, split: bool) -> Tensor:
    """A copy on the device, of all its rows or only this rank's. Either way, each number is rounded alike."""
    rows = own_rows(len(tensor)) if split else ...
    copy = round_stochastically(tensor[rows].to(device, copy=True), dtype, tensor.shape, rows)
    return from_rows(copy, tensor.shape) if split else copy


# ── Whole weights, while they are used ──


def gather_and_cast(tensor: Any, dtype: torch.dtype) -> Tensor:
    """The whole of a split tensor, in `dtype`. Each rank rounds its rows before it sends them. All ranks call it."""
    rows = round_stochastically(local_part(tensor), dtype, tensor.shape, own_rows(len(tensor)))
    return from_rows(rows, tensor.shape).full_tensor()


def sum_and_split(grad: Tensor) -> Tensor:
    """The sum of the ranks' whole gradients, in fp32 and split by rows: a reduce-scatter."""
    from torch.distributed.tensor import DTensor, Partial, Shard

    return DTensor.from_local(grad.float(), SHARDING.mesh, [Partial()]).redistribute(placements=[Shard(0)])


@contextmanager
def _exchanging(what: str) -> Iterator[None]:
    """Layers have equal shapes, so ranks at different ones would silently mix them. `gather` checks that none is."""
    gather(None, what)
    try:
        with IN_COLLECTIVE:
            yield
    except Exception as error:
        if is_out_of_memory(error):  # the others have begun to send, so this pass cannot start again
            raise RankError(f"out of memory for {what}: use more ranks, or lower --micro-tokens") from error
        raise


class _Gather(torch.autograd.Function):
    """One node for a whole layer, so that each rank sends all its gradients, even an idle expert's zeros."""

    @staticmethod
    def forward(ctx: Any, what: str, dtype: torch.dtype, *tensors: Tensor) -> tuple:
        ctx.what = what
        return tuple(gather_and_cast(tensor, dtype) for tensor in tensors)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple:
        with _exchanging(f"the gradient of {ctx.what}"):
            return None, None, *map(sum_and_split, grads)


def whole(params: Params, dtype: torch.dtype, what: str) -> Params:
    """`params` with each split tensor gathered, in `dtype`. All ranks call it with the same name, `what`."""
    if not has_split(params):
        return params
    trained = {name: tensor for name, tensor in params.items() if is_split(tensor) and tensor.requires_grad}
    with _exchanging(what):
        params = params | dict(zip(trained, _Gather.apply(what, dtype, *trained.values())))
        return {name: gather_and_cast(t, dtype) if is_split(t) else t for name, t in params.items()}


def with_whole_ends(params: Params, dtype: torch.dtype) -> Params:
    return params | whole({name: t for name, t in params.items() if name.startswith(ENDS)}, dtype, "the embedding")


# ── The optimiser's and the algorithm's state ──


def by_rows(tree: Tree) -> Tree:
    """`tree` with each DTensor split by rows or replicated, as a checkpoint needs. A sum can leave other layouts."""
    if not is_sharded():
        return tree
    from torch.distributed.tensor import DTensor, Replicate, Shard

    def laid_out(tensor: Tensor) -> Tensor:
        if not isinstance(tensor, DTensor) or is_split(tensor) or tensor.placements[0].is_replicate():
            return tensor
        return tensor.redistribute(placements=[Shard(0) if tensor.ndim else Replicate()])

    return map_tensors(laid_out, tree, tree)


def sharded_update_(update: Callable, *args: object) -> Tree:
    """An optimiser's `update` of this rank's rows. In it, a plain tensor counts as the same on all ranks."""
    from torch.distributed.tensor.experimental import implicit_replication

    with implicit_replication():
        return by_rows(update(*args))
