"""--shard: each rank keeps and updates only its own rows of the master weights and of the optimiser's state.

These are DTensors. The model never meets one: it computes with a whole working copy, which is gathered after each
update, and its gradient is summed as without --shard. That is ZeRO's first stage: Rajbhandari et al. 2019,
arXiv:1910.02054. DTensor takes a second to import, so the functions that make one import it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from nanorl.distributed import IN_COLLECTIVE, rank, world_size
from nanorl.io.trees import tensors_of, with_tensors
from nanorl.model import Params
from nanorl.optim import State
from nanorl.rounding import round_stochastically
from nanorl.run import Run


def new_mesh(device: torch.device) -> Any:
    """A one-dimensional mesh of all ranks, on the existing process group."""
    mesh = DeviceMesh.from_group(dist.group.WORLD, device.type)  # type: ignore[arg-type]
    # Only the compiler reads this. It would keep the group alive, whose threads can then abort the exit.
    vars(mesh).get("_pg_registry", {}).clear()
    return mesh


def is_split(tensor: Any) -> bool:
    return any(placement.is_shard(0) for placement in getattr(tensor, "placements", ()))


def local_part(tensor: Any) -> Tensor:
    """What this rank holds of any tensor."""
    return tensor.to_local() if hasattr(tensor, "placements") else tensor


def own_rows(count: int) -> slice:
    """This rank's share of `count` rows, as DTensor splits them: the last ranks may have fewer, or none."""
    size = -(-count // world_size())
    return slice(min(rank() * size, count), min((rank() + 1) * size, count))


def from_rows(rows: Tensor, shape: torch.Size, mesh: Any) -> Any:
    """The DTensor of this `shape` whose `own_rows` are `rows`. Nothing is copied."""
    from torch.distributed.tensor import DTensor, Shard

    return DTensor.from_local(rows, mesh, [Shard(0)], shape=shape, stride=torch.empty(shape, device="meta").stride())


def replicated(tensor: Tensor, mesh: Any) -> Any:
    from torch.distributed.tensor import DTensor

    return DTensor.from_local(tensor, mesh)


def gather_and_cast(tensor: Any, dtype: torch.dtype = torch.float32) -> Tensor:
    """A whole master weight in `dtype`. Each rank rounds its rows before it sends them. All ranks call it."""
    if not is_split(tensor):
        return round_stochastically(tensor, dtype)
    rows = round_stochastically(local_part(tensor), dtype, tensor.shape, own_rows(len(tensor)))
    with IN_COLLECTIVE:
        return from_rows(rows, tensor.shape, tensor.device_mesh).full_tensor()


def working_copy_(run: Run, masters: Params) -> Params:
    """The trained weights, whole and in the compute type. They always go into the same tensors, for CUDA graphs."""
    for name, tensor in run.working.items():
        tensor.copy_(gather_and_cast(masters[name], tensor.dtype))
    return run.working or masters


def by_rows(tree: Any) -> Any:
    """`tree` with each DTensor split by rows or replicated, as a checkpoint needs. A sum can leave other layouts."""
    from torch.distributed.tensor import DTensor, Replicate, Shard

    others: dict = {
        path: tensor.redistribute(placements=[Shard(0) if tensor.ndim else Replicate()])
        for path, tensor in tensors_of(tree).items()
        if isinstance(tensor, DTensor) and not is_split(tensor) and not tensor.placements[0].is_replicate()
    }
    return with_tensors(tree, others) if others else tree


@contextmanager
def own_shard(grads: Params, state: State) -> Iterator[Params]:
    """Around an update: gives the gradients, split as the weights are. A plain tensor counts as replicated."""
    if (mesh := getattr(next(iter(state.params.values())), "device_mesh", None)) is None:
        yield grads
        return
    from torch.distributed.tensor.experimental import implicit_replication

    with implicit_replication():
        yield {name: from_rows(grad[own_rows(len(grad))], grad.shape, mesh) for name, grad in grads.items()}
        state.optimizer = by_rows(state.optimizer)
