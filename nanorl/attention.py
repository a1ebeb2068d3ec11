"""softmax(q·kᵀ/√E + mask)·v on a packed batch, in memory that is linear in its length. No [T,T] mask is ever built.

`sees` is the mask. Compiled on CUDA, FlexAttention runs it on the tiles in which it is ever true.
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
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from nanorl.compute import Compute, jit, varies
from nanorl.model import Arch
from nanorl.packing import TILE, Batch

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]  # q, k, v [T,H,E] -> [T,H·E]; k and v may have fewer heads
LONGEST_MASK = 1024  # queries


def sees(segments: Tensor, parents: Tensor, query: Tensor, key: Tensor) -> Tensor:
    """A token sees what comes no later than itself, in its own segment or in its parent."""
    return (key <= query) & ((segments[key] == segments[query]) | (segments[key] == parents[query]))


def packed_attention(arch: Arch, compute: Compute, batch: Batch) -> Attention:
    """The attention of one batch, worked out once for all layers."""
    if compute.compiled and batch.ids.is_cuda and 2 * len(arch.frequencies) >= 16:  # its kernel's narrowest head
        return by_tiles(compute, batch)
    return by_windows(compute, batch)


def heads_first(x: Tensor) -> Tensor:
    """[T,H,E] -> [1,H,T,E], as torch's kernels want it."""
    return x[None].transpose(1, 2)


def tokens_first(x: Tensor) -> Tensor:
    """[1,H,T,E] -> [T,H,E]"""
    return x.transpose(1, 2).squeeze(0)


# ── FlexAttention ──


def tiles(batch: Batch) -> tuple[Tensor, Tensor]:
    """For each tile of queries and each of keys: whether some query may see some key, and whether all see all."""
    segments, parents = batch.segments.view(-1, TILE), batch.parents.view(-1, TILE)
    low, high = segments.aminmax(dim=1)
    own, parent = segments[:, :1], parents[:, :1]  # only a tile's first token can have relatives in earlier tiles
    some = (own <= high) | ((low <= parent) & (parent <= high))
    every = (low == high) & (uniform(segments) & (own == low) | uniform(parents) & (parent == low))
    return some.tril(), every.tril(-1)


def uniform(rows: Tensor) -> Tensor:
    return (rows == rows[:, :1]).all(1, keepdim=True)


def by_tiles(compute: Compute, batch: Batch) -> Attention:
    """FlexAttention takes each table of tiles as counts and lists: by rows, and for its backward pass by columns."""
    some, every = tiles(batch)
    lists = []
    for table in (some & ~every, every, (some & ~every).T, every.T):
        table = table.int().contiguous()[None, None]
        counts, chosen = table.sum(-1).int(), table.argsort(descending=True, stable=True).int()
        varies(compute, counts, chosen, dim=2)
        varies(compute, chosen, dim=3)
        lists += [counts, chosen]
    return partial(attend_in_tiles, lists, compute, batch)


def attend_in_tiles(lists: list[Tensor], compute: Compute, batch: Batch, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    q, k, v = map(heads_first, (q, k, v))
    varies(compute, q, k, v, dim=2)
    return tokens_first(jit(flex, compute)(lists, batch.segments, batch.parents, q, k, v)).flatten(1)


def flex(lists: list, segments: Tensor, parents: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Any:
    def mask_mod(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return sees(segments, parents, query, key)

    mask = BlockMask((q.shape[2], k.shape[2]), *lists, BLOCK_SIZE=(TILE, TILE), mask_mod=mask_mod)  # type: ignore[misc]
    return flex_attention(q, k, v, block_mask=mask, enable_gqa=True)


# ── Windows ──


@dataclass(frozen=True)
class Window:
    """Whole segments that lie side by side. Their keys are their own tokens, after the parent if that lies outside."""

    queries: int
    keys: Tensor  # [K] places on the token axis
    mask: Tensor | None  # [queries,K], 0 or -inf; None where attention is simply causal


def by_windows(compute: Compute, batch: Batch) -> Attention:
    """Short segments share a window of up to TILE tokens, and a longer one has its own."""
    segments, parents = batch.segments.cpu().numpy(), batch.parents.cpu().numpy()
    edges = np.flatnonzero(np.diff(segments, prepend=-1, append=-1))
    cuts = [0]
    for start, stop in zip(edges[1:], edges[2:]):
        if stop - cuts[-1] > TILE:
            cuts.append(start)
    windows = []
    for start, stop in zip(cuts, [*cuts[1:], len(segments)]):
        parent, own = np.flatnonzero(segments[:start] == parents[start]), np.arange(start, stop)
        keys, mask = torch.from_numpy(np.r_[parent, own]).to(batch.ids.device), None
        if segments[start] != segments[stop - 1] or len(own) < min(len(parent), LONGEST_MASK):
            seen = sees(batch.segments, batch.parents, keys[len(parent) :, None], keys)
            mask = torch.where(seen, 0, -torch.inf).to(compute.dtype)
        windows.append(Window(len(own), keys, mask))
    return partial(attend_in_windows, windows, torch.cat([window.keys for window in windows]))


def attend_in_windows(windows: list[Window], keys: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    if q.is_cuda:  # where only some kernels let query heads share a key
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    qs = q.split([window.queries for window in windows])
    ks, vs = (x.index_select(0, keys).split([len(window.keys) for window in windows]) for x in (k, v))
    outputs = []
    for window, q, k, v in zip(windows, qs, ks, vs):
        causal = window.mask is None
        if causal and len(k) > len(q):  # a causal kernel lines up query i with key i, so the parent gets blank queries
            q = F.pad(q, (0, 0, 0, 0, len(k) - len(q), 0))
        attended = F.scaled_dot_product_attention(
            heads_first(q), heads_first(k), heads_first(v), window.mask, is_causal=causal, enable_gqa=q.is_cpu
        )
        outputs.append(tokens_first(attended)[-window.queries :])
    return torch.cat(outputs).flatten(1)
