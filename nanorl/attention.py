"""softmax(q·kᵀ/√E + mask)·v on a packed batch, in memory that is linear in its length. No [T,T] mask is ever built.

`sees` is the mask. Compiled on a recent GPU, FlexAttention runs it on the tiles in which it is ever true.
Elsewhere, a few neighbouring tokens at a time go to `scaled_dot_product_attention` with the keys that they may see.
"""

from __future__ import annotations  # the compiler cannot trace the annotations of inner functions

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from einops import rearrange, repeat
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from nanorl.compute import Compute, jit, mark_dynamic
from nanorl.model import Arch
from nanorl.packing import TILE, Batch

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]  # q, k, v [T,H,E] -> [T,H·E]; k and v may have fewer heads
_LONGEST_MASK = 1024  # the most queries that get an explicit mask


def sees(segments: Tensor, parents: Tensor, query: Tensor, key: Tensor) -> Tensor:
    """The mask: a token attends to itself and to earlier tokens, in its own segment or in that segment's parent."""
    return (key <= query) & ((segments[key] == segments[query]) | (segments[key] == parents[query]))


def packed_attention(arch: Arch, compute: Compute, batch: Batch) -> Attention:
    """The attention of one batch, worked out once for all layers."""
    return (_by_tiles if suits_flex(arch, compute) else _by_spans)(compute, batch)


def suits_flex(arch: Arch, compute: Compute) -> bool:
    """Its kernel needs heads of at least 16, and is slow before Ampere. Wide heads and fp32 outgrow shared memory."""
    widths = [width for _, width in arch.network.kv_shapes] if arch.network else [2 * len(arch.frequencies)]
    possible = compute.compiler.on and compute.layout.device.type == "cuda" and all(16 <= e <= 128 for e in widths)
    return possible and compute.dtype.itemsize == 2 and torch.cuda.get_device_capability(compute.layout.device)[0] >= 8


def _heads_first(x: Tensor) -> Tensor:
    """The layout that torch's kernels take."""
    return rearrange(x[None], "b t h e -> b h t e")


# ── FlexAttention ──


def _tiles(batch: Batch) -> tuple[Tensor, Tensor]:
    """For each tile of queries and each of keys: whether some query may see some key, and whether all see all."""
    segments, parents = (rearrange(x, "(n t) -> n t", t=TILE) for x in (batch.segments, batch.parents))
    low, high = segments.aminmax(dim=1)
    own, parent = segments[:, :1], parents[:, :1]  # only a tile's first token can have relatives in earlier tiles
    some = (own <= high) | ((low <= parent) & (parent <= high))
    every = (low == high) & (_all_equal(segments) & (own == low) | _all_equal(parents) & (parent == low))
    return some.tril(), every.tril(-1)


def _all_equal(rows: Tensor) -> Tensor:
    return (rows == rows[:, :1]).all(1, keepdim=True)


def _by_tiles(compute: Compute, batch: Batch) -> Attention:
    """FlexAttention takes each table of tiles as counts and lists: by rows, and for its backward pass by columns."""
    some, every = _tiles(batch)
    lists = []
    for table in (some & ~every, every, (some & ~every).T, every.T):
        table = table.int().contiguous()[None, None]
        counts, chosen = table.sum(-1).int(), table.argsort(descending=True, stable=True).int()
        mark_dynamic(compute, counts, chosen, dim=2)
        mark_dynamic(compute, chosen, dim=3)
        lists += [counts, chosen]
    # In 32 bits, these leave a card such as the RTX 4090 enough shared memory for its pipelined kernel.
    return partial(_attend_in_tiles, (lists, batch.segments.int(), batch.parents.int()), compute)


def _attend_in_tiles(mask: tuple, compute: Compute, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    q, k, v = map(_heads_first, (q, k, v))
    mark_dynamic(compute, q, k, v, dim=2)
    return rearrange(jit(_flex, compute)(*mask, q, k, v), "1 h t e -> t (h e)")


def _flex(lists: list, segments: Tensor, parents: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Any:
    def mask_mod(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return sees(segments, parents, query, key)

    mask = BlockMask((q.shape[2], k.shape[2]), *lists, BLOCK_SIZE=(TILE, TILE), mask_mod=mask_mod)  # type: ignore[misc]
    return flex_attention(q, k, v, block_mask=mask, enable_gqa=True)


# ── Spans: a few segments at a time ──


@dataclass(frozen=True)
class Span:
    """Neighbouring segments that share one call. Their keys are their own tokens, after any parent from outside."""

    queries: int
    keys: Tensor  # [K] places on the token axis
    mask: Tensor | None  # [queries,K], 0 or -inf; None where attention is simply causal


def _by_spans(compute: Compute, batch: Batch) -> Attention:
    """Short segments share a span of up to TILE tokens, and a longer one has its own.

    A GPU gets fewer, wider spans, since there a call costs more than the masked work.
    """
    _, segments, parents = batch.on_host
    edges = np.flatnonzero(np.diff(segments, prepend=-1, append=-1))
    cuts, widest = [0], _LONGEST_MASK if compute.layout.device.type == "cuda" else TILE
    for start, stop in zip(edges[1:], edges[2:]):
        if stop - cuts[-1] > widest:
            cuts.append(start)
    spans = []
    for start, stop in zip(cuts, [*cuts[1:], len(segments)]):
        parent, own = np.flatnonzero(segments[:start] == parents[start]), np.arange(start, stop)
        keys, mask = torch.from_numpy(np.r_[parent, own]).to(batch.ids.device, non_blocking=True), None
        if segments[start] != segments[stop - 1] or len(own) < min(len(parent), _LONGEST_MASK):
            seen = sees(batch.segments, batch.parents, keys[len(parent) :, None], keys)
            mask = torch.where(seen, 0, -torch.inf).to(compute.dtype)
        spans.append(Span(len(own), keys, mask))
    return partial(attend_in_spans, spans, torch.cat([span.keys for span in spans]))


def attend_in_spans(spans: list[Span], keys: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    if q.is_cuda:  # where only some kernels let query heads share a key
        k, v = (repeat(x, "t h e -> t (h g) e", g=q.shape[1] // x.shape[1]) for x in (k, v))
    qs = q.split([span.queries for span in spans])
    ks, vs = (x.index_select(0, keys).split([len(span.keys) for span in spans]) for x in (k, v))
    outputs = []
    for span, q, k, v in zip(spans, qs, ks, vs):
        causal = span.mask is None
        if causal and len(k) > len(q):  # a causal kernel lines up query i with key i, so the parent gets blank queries
            q = F.pad(q, (0, 0, 0, 0, len(k) - len(q), 0))
        q, k, v = map(_heads_first, (q, k, v))
        attended = F.scaled_dot_product_attention(q, k, v, span.mask, is_causal=causal, enable_gqa=q.is_cpu)
        outputs.append(rearrange(attended, "1 h t e -> t (h e)")[-span.queries :])
    return torch.cat(outputs)
