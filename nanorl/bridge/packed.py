"""The fast way: the model calls our attention, so it gets our packing and our KV cache. Tokens lie in one row."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from itertools import repeat
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from nanorl.attention import Span, attend_in_spans, packed_attention, sees
from nanorl.bridge.module import call
from nanorl.compute import Compute
from nanorl.errors import require
from nanorl.model import Model
from nanorl.packing import Batch

QUERIES_AT_ONCE = 256  # in a layer with a sliding window


@dataclass(frozen=True)
class Mask:
    """What a layer gets in place of a mask [T,T]."""

    window: int  # how many tokens a query sees, with itself. 0 is all


def as_mask(config: Any, local_size: int | None = None, use_vmap: bool = False, **_: Any) -> Mask:
    """For transformers' AttentionMaskInterface. Other masks are refused here, since a few tokens do not show them."""
    chunked = local_size and local_size == getattr(config, "attention_chunk_size", None)
    require(not chunked and not use_vmap, "its mask is neither causal nor a sliding window")
    return Mask(local_size or 0)


def attention(layer: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: Any, **options: Any) -> tuple[Tensor, None]:
    """For transformers' AttentionInterface. [1,H,T,E] -> [1,T,H,E]. Values may be narrower than keys."""
    extras = [name for name, value in options.items() if torch.is_tensor(value) or name == "softcap" and value]
    extras = [name for name in extras if "position_ids" not in name]
    require(not extras, f"its attention takes {', '.join(extras)}")
    require(isinstance(attention_mask, Mask) and "attentions" in options, "its layers do not pass our arguments on")
    width, narrower = q.shape[-1], v.shape[-1]
    q = q * (options["scaling"] * math.sqrt(width)) if options.get("scaling") else q
    v = F.pad(v, (0, width - narrower)) if narrower < width else v
    q, k, v = (rearrange(x, "1 h t e -> t h e").to(v.dtype) for x in (q, k, v))
    attended = next(options["attentions"])(q, k, v, attention_mask.window)
    return rearrange(attended, "t (h e) -> 1 t h e", e=width)[..., :narrower], None


def step(model: Model, compute: Compute, ids: Tensor, positions: Tensor, attentions: Iterable[Callable]) -> Tensor:
    """[T] -> [T,D]. With a mask of ones, transformers does not look for packed samples by itself."""
    row: dict = dict(input_ids=ids[None], position_ids=positions[None], attention_mask=torch.ones_like(ids)[None])
    return call(model, compute, **row, attentions=iter(attentions))[1][0]


def forward(model: Model, compute: Compute, batch: Batch) -> Tensor:
    """[N,D]"""

    @cache
    def within(window: int) -> Callable:
        slides = 0 < window <= batch.positions.max()
        return sliding_attention(compute, batch, window) if slides else packed_attention(model.arch, compute, batch)

    attentions = repeat(lambda q, k, v, window: within(window)(q, k, v))
    return step(model, compute, batch.ids, batch.positions, attentions).index_select(0, batch.index)


def sliding_attention(compute: Compute, batch: Batch, window: int) -> Callable:
    """The window is measured in positions, since a branch may lie far from its parent in the batch."""
    segments, parents, positions = torch.stack([batch.segments, batch.parents, batch.positions]).cpu()
    tokens, parts, device = torch.arange(len(segments)), [], compute.layout.device
    for queries in tokens[:, None].split(QUERIES_AT_ONCE):
        seen = sees(segments, parents, queries, tokens) & (positions[queries] - positions < window)
        keys = tokens[seen.any(0)]
        mask = torch.where(seen[:, keys], 0, -torch.inf).to(device, compute.dtype)
        parts.append(Span(len(queries), keys.to(device), mask))
    return lambda q, k, v: attend_in_spans(parts, torch.cat([part.keys for part in parts]), q, k, v)
