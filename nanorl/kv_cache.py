"""The KV cache: a slot for each reply that is being decoded, with the keys and values of its tokens so far.

A slot keeps them after its reply ends. A prompt that starts with the same tokens, as an episode's next turn does, takes
them over and reads only the rest. B is the number of slots, and S the most tokens in a slot.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from nanorl.compute import Compute
from nanorl.forward import blocks
from nanorl.model import EMBEDDING, Model, layers

_LONGEST_READ = 512  # the most tokens that a slot reads in one pass, which bounds the mask's size


@dataclass
class KVCache:
    kv: list[Tensor]  # [2,B,H,S,E] each layer's keys and values
    ids: np.ndarray  # [B,S] the tokens that they belong to, and then -1
    x: Tensor  # a decoding step's embeddings [B,D], or a Network's ids [B]. A CUDA graph needs inputs that never move
    at: Tensor  # [B] the position of each slot's new token
    version: object  # that of the session whose keys and values it holds
    graphs: dict = field(default_factory=dict)  # a CUDA graph for each shape of the decoding step
    pool: Any = None  # the memory that they share


@dataclass
class Session:
    """Calls of the sampler between which the weights do not change, such as the turns of a step's episodes."""

    lasting: dict = field(default_factory=dict)  # holds the cache for the whole run, if CUDA graphs point into it
    passing: dict = field(default_factory=dict)  # holds it otherwise, so that training gets its memory back
    version: object = field(default_factory=object)  # unique to the session, so it identifies the weights


@contextmanager
def open_cache(model: Model, compute: Compute, session: Session, graphs: bool) -> Iterator[KVCache]:
    """The session's cache. After an error it is dropped, since a slot may be half written."""
    home = session.lasting if graphs else session.passing
    read = [model.params] if model.arch.network else layers(model.params)  # by the graphs
    key = tuple(tensor.data_ptr() for params in read for tensor in params.values())
    cache = home.pop(key, None) or _empty(model, compute, session.version)
    session.lasting.clear()
    if cache.version is not session.version:
        for layer in cache.kv:
            layer.zero_()  # a NaN that other weights left would get through the mask
        cache.ids[:], cache.version = -1, session.version
    yield cache
    home[key] = cache


def _empty(model: Model, compute: Compute, version: object) -> KVCache:
    network, width = model.arch.network, 2 * len(model.arch.frequencies)
    own = ((len(p["self_attn.k_proj.weight"]) // width, width) for p in layers(model.params))
    zeros = partial(torch.zeros, dtype=compute.dtype, device=compute.layout.device)
    kv = [zeros(2, 0, h, 0, e) for h, e in (network.kv_shapes if network else own)]
    at, embeddings = zeros(0, dtype=torch.long), zeros(0, model.params[EMBEDDING].shape[1])
    return KVCache(kv, np.zeros((0, 0), int), at if network else embeddings, at, version)


def grow_(cache: KVCache, slots: int, size: int) -> None:
    """Make room for this many slots of this many tokens. One layer is copied at a time, to save memory."""
    more_slots, more_tokens = max(slots - len(cache.ids), 0), max(size - cache.ids.shape[1], 0)
    cache.graphs, cache.pool = {}, None  # they point into the old tensors
    cache.ids = np.pad(cache.ids, [(0, more_slots), (0, more_tokens)], constant_values=-1)
    cache.x, cache.at = (x.new_zeros(len(cache.ids), *x.shape[1:]) for x in (cache.x, cache.at))
    for i, layer in enumerate(cache.kv):
        cache.kv[i] = F.pad(layer, (0, 0, 0, more_tokens, 0, 0, 0, more_slots))


def on_device(compute: Compute, *arrays: Any) -> list[Tensor]:
    return [torch.as_tensor(array).to(compute.layout.device, non_blocking=True) for array in arrays]


def copy_slots_(compute: Compute, cache: KVCache, sources: dict[int, int]) -> None:
    """Give each slot the contents that its source had. The copies are simultaneous, so two slots can swap."""
    if moves := [(slot, source) for slot, source in sources.items() if slot != source]:
        slots, origins = np.array(moves).T
        cache.ids[slots], used = cache.ids[origins], (cache.ids[origins] >= 0).sum(1).max()
        slots, origins = on_device(compute, slots, origins)
        for layer in cache.kv:
            layer[:, slots, :, :used] = layer[:, origins, :, :used]


def load_prompts_(model: Model, compute: Compute, cache: KVCache, prompts: dict[int, np.ndarray]) -> None:
    """Put a prompt into each of these slots, less its last token, which the first decoding step reads."""
    firsts: dict[bytes, int] = {}  # equal prompts are read once, in the first of their slots
    twins = {slot: firsts.setdefault(ids.tobytes(), slot) for slot, ids in prompts.items()}
    wanted = {slot: prompts[slot][:-1] for slot in firsts.values()}
    # How many of a prompt's first tokens each slot holds, [B]. The -2 matches nothing, so there is a first mismatch.
    held = {slot: (cache.ids[:, : len(ids) + 1] != np.append(ids, -2)).argmax(1) for slot, ids in wanted.items()}
    copy_slots_(compute, cache, {slot: int(n.argmax()) for slot, n in held.items() if n.max() > n[slot]})
    for slot, ids in wanted.items():
        cache.ids[slot, : len(ids)], cache.ids[slot, len(ids) :] = ids, -1
    unread = [(slot, held[slot].max(), len(ids)) for slot, ids in wanted.items()]
    while unread := [(slot, start, end) for slot, start, end in unread if start < end]:
        count = _read_(model, compute, cache, *np.array(unread).T)
        unread = [(slot, start + count, end) for slot, start, end in unread]
    copy_slots_(compute, cache, twins)


def _read_(model: Model, compute: Compute, cache: KVCache, slots: Any, starts: np.ndarray, ends: np.ndarray) -> int:
    """Prefill: compute the keys and values of up to Q more tokens in each of R slots, and return Q. [R] each

    The tokens go through the model on one axis. Only attention lays them on a grid [R,Q], which has padding.
    """
    count = min((ends - starts).max(), -(-compute.layout.tokens // len(slots)), _LONGEST_READ)
    grid = starts[:, None] + np.arange(count)
    real = grid < ends[:, None]
    owners, at, span = slots[real.nonzero()[0]], grid[real], int(grid.max()) + 1
    ids, owners, at, slots, grid = on_device(compute, cache.ids[owners, at], owners, at, slots, grid)
    to_grid, from_grid = on_device(compute, real.cumsum() - 1, np.flatnonzero(real))
    mask = causal_mask(compute, cache, grid, span)

    def attention(layer: Tensor, q: Tensor, *rest: Any) -> Tensor:
        return attend_(layer, slots, (owners, at), mask, q[to_grid], *rest)[from_grid]

    attentions = [partial(attention, layer) for layer in cache.kv]
    if network := model.arch.network:
        network.step(model, compute, ids, at, attentions)
    else:
        blocks(model, compute, F.embedding(ids, model.params[EMBEDDING]), at, ids >= 0, attentions)
    return count


def attentions_of(compute: Compute, cache: KVCache, rows: int, span: int) -> list[Callable]:
    """Each layer's attention, for one new token in each of the first `rows` slots."""
    at = cache.at[:rows]
    places, mask = (torch.arange(rows, device=at.device), at), causal_mask(compute, cache, at[:, None], span)
    return [partial(attend_, layer, slice(rows), places, mask) for layer in cache.kv]


def causal_mask(compute: Compute, cache: KVCache, positions: Tensor, span: int) -> Tensor:
    """0 for a slot's tokens up to each query's position, and -inf for the rest of `span`. [R,Q] -> [R,1,Q,span]"""
    later = torch.arange(min(span, cache.ids.shape[1]), device=positions.device) > positions[:, None, :, None]
    return torch.zeros_like(later, dtype=compute.dtype).masked_fill_(later, -torch.inf)


def attend_(kv: Tensor, slots: Any, to: tuple, mask: Tensor, q: Tensor, k: Tensor, v: Tensor, window: int = 0) -> Any:
    """Write k and v `to` their places in one layer's cache, and attend to R `slots` with Q queries each.

    [R·Q,H,E] -> [R·Q,H·E]. The g query heads that share a key head act as its queries, so the cache is read only once.
    """
    (keys, values), (owners, at) = kv, to
    keys[owners, :, at], values[owners, :, at] = k, v
    keys, values = kv[..., : mask.shape[-1], :][:, slots]
    if window:  # a sliding window hides a key if the one that many places later is visible
        mask = mask.masked_fill(F.pad(mask, (0, window), value=-torch.inf)[..., window:] == 0, -torch.inf)
    g = q.shape[1] // k.shape[1]
    mask = mask.repeat_interleave(g, 2) if mask.shape[2] > 1 else mask
    q = rearrange(q, "(r q) (h g) e -> r h (q g) e", r=len(keys), g=g)
    return rearrange(F.scaled_dot_product_attention(q, keys, values, mask), "r h (q g) e -> (r q) (h g e)", g=g)
