"""The ways to run a model of transformers, and how one is chosen with no list of families.

Each way is compared with the model's own forward pass, in fp32 on the CPU, on a few tokens. A block's weights are
widened only while that block runs.
"""

import math
import textwrap
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import repeat
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor
from torch._subclasses import FakeTensorMode
from torch.nn.utils.rnn import pad_sequence

from nanorl.attention import Span, attend_in_spans, packed_attention, sees
from nanorl.bridge.module import Bridge, call, library
from nanorl.compute import Compute
from nanorl.distributed import most
from nanorl.errors import UserError, blame, require
from nanorl.forward import forward
from nanorl.kv_cache import Session, on_device
from nanorl.losses import logprobs
from nanorl.model import EMBEDDING, Arch, Model, Params, unembed
from nanorl.packing import Batch, as_sample, pack
from nanorl.rollout import Decoding, Sampler, extend_, pick, torch_rollout, trim
from nanorl.sharding import has_split

# ── The fast way: the model calls our attention, so it gets our packing and our KV cache ──

QUERIES_AT_ONCE = 256  # in a layer with a sliding window


@dataclass(frozen=True)
class Mask:
    """What a layer gets in place of a mask [T,T]."""

    window: int  # how many tokens a query sees, with itself. 0 is all

    def __getitem__(self, _: object) -> "Mask":
        """Gemma 4 takes the rows of the queries whose logits are wanted, which are all."""
        return self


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
    require(isinstance(attention_mask, Mask) and "attend" in options, "its layers do not pass our arguments on")
    width, narrower = q.shape[-1], v.shape[-1]
    q = q * (options["scaling"] * math.sqrt(width)) if options.get("scaling") else q
    v = F.pad(v, (0, width - narrower)) if narrower < width else v
    q, k, v = (rearrange(x, "1 h t e -> t h e").to(v.dtype) for x in (q, k, v))
    attended = options["attend"](q, k, v, attention_mask.window)
    return rearrange(attended, "t (h e) -> 1 t h e", e=width)[..., :narrower], None


def as_row(ids: Tensor, positions: Tensor, attentions: Iterable) -> dict:
    """The module's inputs. With a mask, transformers does not look for packed samples by itself."""
    row = dict(input_ids=ids[None], position_ids=positions[None], attention_mask=torch.ones_like(ids)[None])
    each = iter(attentions)
    return row | {"attend": lambda *args: next(each)(*args)}


def packed_step(model: Model, compute: Compute, ids: Tensor, positions: Tensor, attentions: Iterable) -> Tensor:
    """[T] -> [T,D]"""
    return call(model, compute, **as_row(ids, positions, attentions))[1][0]


def balanced_call(model: Model, compute: Compute, real: Tensor, **inputs: Any) -> tuple[Tensor, Tensor]:
    """The hidden states [B,T,D], and the model's own balance term over the `real` tokens [B,T], or 0."""
    routing: dict = dict(attention_mask=real.long(), output_router_logits=True) if model.arch.experts_per_token else {}
    output, hidden = call(model, compute, **inputs | routing)
    return hidden, torch.as_tensor(output.get("aux_loss", 0), dtype=torch.float32, device=real.device)


def packed_forward(model: Model, compute: Compute, batch: Batch) -> tuple[Tensor, Tensor]:
    """[N,D], and the balance term."""

    @cache
    def within(window: int) -> Callable:
        slides = 0 < window <= batch.on_host[0].max()
        return sliding_attention(compute, batch, window) if slides else packed_attention(model.arch, compute, batch)

    row = as_row(batch.ids, batch.positions, repeat(lambda q, k, v, window: within(window)(q, k, v)))
    hidden, balance = balanced_call(model, compute, batch.segments[None] > 0, **row)
    return hidden[0].index_select(0, batch.index), balance


def sliding_attention(compute: Compute, batch: Batch, window: int) -> Callable:
    """The window is measured in positions, since a branch may lie far from its parent in the batch."""
    positions, segments, parents = torch.from_numpy(batch.on_host)
    tokens, parts = torch.arange(len(segments)), []
    for queries in tokens[:, None].split(QUERIES_AT_ONCE):
        seen = sees(segments, parents, queries, tokens) & (positions[queries] - positions < window)
        keys = tokens[seen.any(0)]
        mask = torch.where(seen[:, keys], 0, -torch.inf).to(compute.dtype)
        parts.append(Span(len(queries), *on_device(compute, keys, mask)))
    return partial(attend_in_spans, parts, torch.cat([part.keys for part in parts]))


# ── The plain way: one sample to a row. Recurrent layers would carry one packed sample into the next ──


def hidden_states(model: Model, compute: Compute, rows: list[Tensor]) -> tuple[list[Tensor], Tensor]:
    """[T] -> [T,D] for each row, and the balance term. Rows of about one length share a call, padded on the right."""
    waiting = sorted(range(len(rows)), key=lambda i: -len(rows[i]))
    states, balances = dict[int, Tensor](), list[Tensor]()
    while most(len(waiting)) if has_split(model.params) else waiting:
        if not waiting:  # under --shard, keep step with the other ranks, also in the backward pass. This adds 0
            token = rows[0][None, :1]
            balances[0] = balances[0] + balanced_call(model, compute, token >= 0, input_ids=token)[0][:0].sum()
            continue
        longest = len(rows[waiting[0]])
        alike = [i for i in waiting if len(rows[i]) >= 0.8 * longest][: max(compute.layout.tokens // longest, 1)]
        ids, waiting = pad_sequence([rows[i] for i in alike], True, -1), waiting[len(alike) :]
        hidden, balance = balanced_call(model, compute, ids >= 0, input_ids=ids.clamp(min=0))
        states, balances = states | dict(zip(alike, hidden)), balances + [balance] * len(alike)
    return [states[i][: len(row)] for i, row in enumerate(rows)], torch.stack(balances).mean()


def plain_forward(model: Model, compute: Compute, batch: Batch) -> tuple[Tensor, Tensor]:
    """[N,D], and the balance term. Each branch of the batch becomes a row, after a copy of its parent."""
    _, segments, parents = batch.on_host
    branches = dict(zip(segments[segments > parents], parents[segments > parents]))
    rows = [np.flatnonzero((segments == parent) | (segments == own)) for own, parent in branches.items()]
    places = np.concatenate(rows)  # where each token of the rows lies in the batch
    among_rows = np.zeros_like(segments)
    among_rows[places] = np.arange(len(places))
    if len(places) > 1.5 * max(compute.layout.tokens, len(segments)):  # the copies would take far more memory
        compute = replace(compute, recompute=True)
    ids = batch.ids[places].split([len(row) for row in rows])
    states, balance = hidden_states(model, compute, list(ids))
    return torch.cat(states)[batch.index.new_tensor(among_rows)[batch.index]], balance


def first_that_fit(compute: Compute, waiting: list[Decoding]) -> list[Decoding]:
    """Up to --decode-rows sequences, whose different prompts are within --micro-tokens when padded to the first."""
    prompts, most = set[bytes](), max(compute.layout.tokens // len(waiting[0].ids), 1)
    for count, sequence in enumerate(waiting[: compute.decode_rows]):
        if len(prompts := prompts | {sequence.ids.tobytes()}) > most:
            return waiting[:count]
    return waiting[: compute.decode_rows]


def decode_(read: Callable, model: Model, compute: Compute, sampler: Sampler, sequences: list[Decoding]) -> Iterator:
    """Sample a few sequences at a time, and yield after each token. Those that end are dropped."""
    waiting = sorted(sequences, key=lambda s: -len(s.ids))
    while waiting:
        running, kept = first_that_fit(compute, waiting), dict[str, Any]()
        waiting = waiting[len(running) :]
        while running:
            hidden = read(model, compute, running, kept)
            uniform = torch.tensor([[s.uniform[0]] for s in running], device=hidden.device)
            ids, logprobs = pick(model, sampler, hidden, uniform)
            for s, id, logprob in zip(running, ids.tolist(), logprobs.tolist()):
                extend_(s, trim([id], [logprob], sampler.stops))
            running = [s for s in running if len(s.uniform)]
            yield


def read_with_cache(model: Model, compute: Compute, running: list[Decoding], kept: dict) -> Tensor:
    """The hidden state at each sequence's last token. [B,D]. Equal prompts are read once, padded on the left."""
    if not kept:
        rows: dict[bytes, int] = {}
        order = [rows.setdefault(s.ids.tobytes(), len(rows)) for s in running]
        prompts = [torch.as_tensor(running[order.index(row)].ids) for row in rows.values()]
        ids = pad_sequence(prompts, True, -1, "left").to(compute.layout.device)
        ids, mask, cache = ids.clamp(min=0), (ids >= 0).long(), {}
    else:
        before, mask, cache = [kept["rows"][id(s)] for s in running], kept["mask"], kept["cache"]
        if before != list(range(len(mask))):  # a prompt's replies part ways, or some have ended
            next(iter(cache.values())).reorder_cache(mask.new_tensor(before))
        ids, mask = mask.new_tensor([[s.ids[-1]] for s in running]), F.pad(mask[before], (0, 1), value=1)
        order = list(range(len(running)))
    positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
    inputs: dict = dict(input_ids=ids, attention_mask=mask, position_ids=positions, use_cache=True)
    output, hidden = call(model, compute, **inputs, **cache)
    cache = {name: value for name, value in output.items() if hasattr(value, "reorder_cache")}
    require(cache, "its cache cannot be reordered")
    kept.update(rows=dict(zip(map(id, running), order)), mask=mask, cache=cache)
    return hidden[order, -1]


def read_without_cache(model: Model, compute: Compute, running: list[Decoding], kept: dict) -> Tensor:
    """The same, by reading every sequence again from its start."""
    rows = [torch.as_tensor(s.ids, device=compute.layout.device) for s in running]
    return torch.stack([states[-1] for states in hidden_states(model, compute, rows)[0]])


# ── Choosing ──

FP32 = Compute(recompute=True)
TOLERANCE = 1e-3  # as a share of the logits' standard deviation
PROMPTS = [np.arange(10, 15), np.arange(20, 23)]
WAYS = {
    "with nanorl's packing and KV cache": (packed_forward, None),
    "with one sample to a row, and its own cache": (plain_forward, partial(decode_, read_with_cache)),
    "with one sample to a row, and no cache": (plain_forward, partial(decode_, read_without_cache)),
}


def choose_way_(bridge: Bridge, weights: Params) -> str:
    """Give `bridge` the first way that is right, and describe it."""
    library().AttentionInterface.register("nanorl", attention)
    library().AttentionMaskInterface.register("nanorl", as_mask)
    model, config = Model(Arch((), network=bridge), for_checking(bridge, weights)), bridge.decoder.config
    own, cause = config._attn_implementation, ""
    experts = any("expert" in name for name in weights)  # on some GPUs they read values on the host
    own_head = partial(torch.nn.Linear.forward, bridge.module.get_output_embeddings())

    def own_logits(ids: Tensor) -> Tensor:
        """[B,T] -> [B,T,V]"""
        chosen, config._attn_implementation = config._attn_implementation, own
        output, _ = call(model, FP32, own_head, input_ids=ids)
        config._attn_implementation = chosen
        return output.logits

    versions = [tensor._version for tensor in bridge.module.parameters()]
    with blame("nanorl cannot use its output layer", Exception):
        measure_head_(bridge, model)
    require(versions == [tensor._version for tensor in bridge.module.parameters()], "it changes its weights as it runs")
    for way, (bridge.forward, bridge.decode) in WAYS.items():
        config._attn_implementation = own if bridge.decode else "nanorl"
        try:
            with torch.no_grad():
                bridge.step, bridge.kv_shapes = packed_step, [] if bridge.decode else cache_shapes(model)
                compare(model, own_logits)
                bridge.static = not bridge.decode and not experts and is_static(bridge, model.params)
            one_each = len(bridge.kv_shapes) == len(bridge.blocks) - 1  # attention, in each block
            bridge.traceable = bridge.static and one_each and bridge.module._can_compile_fullgraph
            return f"{way}, since {cause}" if cause else way
        except UserError as error:
            cause = str(error)
        except Exception as error:  # any model's code may meet inputs that it was not written for
            cause = f"trying it {way} gave {type(error).__name__}: {textwrap.shorten(str(error), 200)}"
    raise UserError(f"nanorl cannot run it as transformers does: {cause}")


def for_checking(bridge: Bridge, weights: Params) -> Params:
    """The weights of a language model. A tensor of zeros could hide a fault until it has trained, so it gets noise."""
    noise, outside = partial(torch.randn, generator=torch.Generator().manual_seed(0)), bridge.blocks[""][1].values()
    params = {name: t if t.flatten()[-4096:].any() else 0.02 * noise(t.shape) for name, t in weights.items()}
    params.pop("score.weight", None)
    return params | {name: params[name].float() for name in outside if name in params}


@torch.no_grad()
def measure_head_(bridge: Bridge, model: Model) -> None:
    """Find what the model does to its head's output, by having the head give a small, a usual and a huge number."""
    given = torch.tensor([2.0**-10, 16.0, 2.0**30])
    output, _ = call(model, FP32, lambda x: given.repeat(*x.shape[:-1], 1), input_ids=torch.tensor(PROMPTS[1])[None])
    small, _, huge = (logits := output.logits[0, 0]).tolist()
    bridge.scale = small / 2.0**-10
    bridge.cap = huge if huge < bridge.scale * 2.0**29 else 0.0
    expected = bridge.cap * (bridge.scale * given / bridge.cap).tanh() if bridge.cap else bridge.scale * given
    require(torch.allclose(logits, expected), "it changes its logits by more than a scale and a soft cap")


def cache_shapes(model: Model) -> list[tuple[int, int]]:
    """The keys' heads and width, for each call of our attention in one pass."""
    shapes = []

    def record(q: Tensor, k: Tensor, v: Tensor, window: int) -> Tensor:
        shapes.append((k.shape[1], k.shape[2]))
        return q.flatten(1)

    packed_step(model, FP32, torch.tensor(PROMPTS[1]), torch.arange(len(PROMPTS[1])), repeat(record))
    require(shapes, "its layers do not call transformers' AttentionInterface")
    return shapes


def is_static(bridge: Bridge, weights: Params) -> bool:
    """Fake tensors have no values, so code that reads one fails on them. Dynamic RoPE is such code.

    transformers skips its optional reads for them, as it does in a capture.
    """
    with suppress(Exception):
        twin = deepcopy(replace(bridge, others={}))  # a module may keep tensors that it has made
        with FakeTensorMode(allow_non_fake_inputs=True):
            ids, attentions = torch.arange(3), repeat(lambda q, *_: q.flatten(1))
            packed_step(Model(Arch((), network=twin), weights), FP32, ids, ids, attentions)
        return True
    return False


def compare(model: Model, own_logits: Callable) -> None:
    """Sample two replies to each prompt and pack them. The sampler and the trainer must give the model's logits."""
    sampler, uniform = Sampler(64, (), temperature=4.0), torch.linspace(0.05, 0.95, 12).view(2, 2, 3)
    replies = torch_rollout(model, FP32, sampler, Session(), PROMPTS, uniform)
    groups = [[as_sample(prompt, reply.ids) for reply in group] for prompt, group in zip(PROMPTS, replies)]
    (batch,) = pack(groups, FP32.layout)
    with torch.enable_grad():  # a leak can be far smaller than any tolerance, but its gradient is never exactly 0
        embedding = model.params[EMBEDDING].detach().requires_grad_()
        out = forward(replace(model, params=model.params | {EMBEDDING: embedding}), FP32, batch)
        (gradient,) = torch.autograd.grad(out["hidden"][-3, 0], embedding)  # at the last prompt's last token
    reached = set(gradient.any(1).nonzero()[:, 0].tolist())
    require(reached <= set(PROMPTS[1]), "a token's state depends on later tokens or on other samples in its row")

    rows = [torch.tensor(np.array([sample.ids for sample in group])) for group in groups]
    theirs = torch.cat([own_logits(ids)[:, -4:-1].flatten(0, 1) for ids in rows])
    limit = TOLERANCE * theirs.std()
    require((unembed(out["hidden"], out["head"]) - theirs).abs().max() < limit, "packing changes its logits")
    sampled = torch.tensor([reply.logprobs for group in replies for reply in group]).flatten()
    gap = sampled - logprobs(theirs[:, : sampler.vocab] / sampler.temperature, batch.targets)
    require(gap.abs().max() * sampler.temperature < limit, "decoding several prompts with a cache changes its logits")
