"""Names that an earlier release offered and that training no longer uses. There is nothing here to read.

Importing this puts each back in its module, so that programs written against that release go on working.
"""

from collections.abc import Callable, Iterator

import einops
import torch
import torch.nn.functional as F
from torch import Tensor

from nanorl import compute, model, packing, rollout
from nanorl.compute import Compute
from nanorl.kv_cache import attend_to_cache_, new_slots, prefill_
from nanorl.model import Arch, Model, Params, after_attention, layers, qkv, rms_norm, rope_table
from nanorl.packing import Batch


def attention_masks(batch: Batch, dtype: torch.dtype) -> list[Tensor]:
    """For each of the batch's shapes, [R,1,W,W]: 0 where a query may see a key, else -inf."""
    sizes, masks = [rows * width for rows, width in batch.shapes], []
    for (rows, _), segments, parents in zip(batch.shapes, batch.segments.split(sizes), batch.parents.split(sizes)):
        keys = segments.view(rows, 1, 1, -1)
        seen = ((keys == segments.view(rows, 1, -1, 1)) | (keys == parents.view(rows, 1, -1, 1))).tril()
        masks.append(torch.zeros_like(seen, dtype=dtype).masked_fill(~seen, -torch.inf))
    return masks


def attend(q: Tensor, k: Tensor, v: Tensor, masks: list[Tensor]) -> Tensor:
    """softmax(q·kᵀ/√E + mask)·v. [T,H,E] -> [T,H·E]. Each mask, [R,1,W,W], covers the next R rows of W tokens."""
    heads, sizes, outputs = q.shape[1], [len(mask) * mask.shape[-1] for mask in masks], []
    for mask, *parts in zip(masks, q.split(sizes), k.split(sizes), v.split(sizes)):
        q, k, v = (einops.repeat(x, "(r w) h e -> r (h g) w e", r=len(mask), g=heads // x.shape[1]) for x in parts)
        outputs.append(einops.rearrange(F.scaled_dot_product_attention(q, k, v, mask), "r h w e -> (r w) (h e)"))
    return torch.cat(outputs)


def block(arch: Arch, p: Params, x: Tensor, rope: Tensor, masks: list[Tensor], real: Tensor) -> tuple[Tensor, Tensor]:
    """One transformer layer. [T,D] -> [T,D] and the balance term. `real` [T] is false on padding."""
    return after_attention(arch, p, x, attend(*qkv(arch, p, x, rope), masks), real)


def hidden_states(
    model: Model, x: Tensor, positions: Tensor, masks: list[Tensor], real: Tensor, block: Callable = block
) -> tuple[Tensor, Tensor]:
    """From embedded tokens to the last hidden states. [T,D] -> [T,D] and the sum of the layers' balance terms."""
    rope, total = rope_table(model.arch, positions), torch.zeros((), device=x.device)
    for p in layers(model.params):
        x, balance = block(model.arch, p, x, rope, masks, real)
        total = total + balance
    return rms_norm(model.arch, model.params["model.norm.weight"], x), total


def prefill(model: Model, compute: Compute, prompts: list, group: int, size: int) -> list[Tensor]:
    """The keys and values of each layer in turn, [B,H,S,E] each, with every prompt in `group` rows."""
    slots = new_slots(model, compute, len(prompts) * group, size, 0, ())
    prefill_(model, compute, slots, prompts, torch.zeros(len(prompts), group, 0))
    return [tensor[:, :, :size].clone() for tensor in slots.cache.flatten(0, 1)]


def decode_block_(arch: Arch, p: Params, x: Tensor, rope: Tensor, keys: Tensor, values: Tensor, at: Tensor) -> Tensor:
    """`block` for one new token in each row, which it adds to the cache at position `at` [B]. [B,D] -> [B,D]."""
    places = torch.arange(len(x), device=x.device), at
    seen = torch.arange(keys.shape[2], device=x.device) <= at[:, None, None, None]
    attended = attend_to_cache_((keys, values), places, seen, *qkv(arch, p, x, rope))  # type: ignore[arg-type]
    return after_attention(arch, p, x, attended, real=torch.ones_like(at, dtype=torch.bool))[0]


def repeat(step_: Callable[[], None], graph: bool) -> Iterator[None]:
    """Run `step_` once for each item taken. As a CUDA graph, its hundreds of kernels cost one launch."""
    step_()
    yield
    if graph:
        with torch.cuda.graph(recording := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
            step_()
        step_ = recording.replay
    while True:
        step_()
        yield


vars(compute).update(ROW=1024)
vars(model).update(attend=attend, block=block, hidden_states=hidden_states)
vars(packing).update(attention_masks=attention_masks)
vars(rollout).update(prefill=prefill, decode_block_=decode_block_, repeat=repeat)
