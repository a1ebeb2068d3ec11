"""The forward pass on a packed batch, in two parts: the blocks, and then the output layer (the head).

The head is applied only at the N trained tokens, and a chunk of them at a time, since its logits [N,V] are huge.
"""

from __future__ import annotations  # the compiler cannot trace the annotations of inner functions

import math
from collections.abc import Callable, Iterable
from functools import partial
from itertools import repeat
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map
from torch.utils.checkpoint import checkpoint

from nanorl.attention import Attention, packed_attention
from nanorl.compute import Compute, jit, mark_dynamic, with_fallback
from nanorl.distributed import IN_STEP, SHARDING, gather, in_lockstep
from nanorl.errors import RankError
from nanorl.losses import IGNORE, entropy, shifted_ce
from nanorl.model import EMBEDDING, Model, Params, after_attention, head, layers, qkv, rms_norm, rope_table, unembed
from nanorl.packing import Batch, unpadded
from nanorl.sampling import apply_temperature
from nanorl.sharding import has_split, whole, with_whole_ends

Outputs = dict[str, Tensor]
NEVER = -1e30  # a logit with no probability. It is finite at any temperature, so that p·log p is 0
LOGITS_AT_ONCE = {"cuda": 2**27, "cpu": 2**26}
COMPILED_LOGITS = 16  # times as many, since compiled code makes fewer copies


def blocks(model: Model, compute: Compute, x: Tensor, positions: Tensor, real: Tensor, attentions: Iterable) -> tuple:
    """From embeddings [T,D] to the states before the last norm [T,D], and the experts' balance term.

    `real` [T] is false on padding. Training, prefill and decoding differ only in each layer's attention.
    """

    def block(i: int, p: Params, x: Tensor, rope: Tensor, attention: Attention) -> tuple[Tensor, list]:
        """One layer. Each half is compiled once, for all layers and lengths."""
        p = whole(p, compute.dtype, f"layer {i}")  # only under --shard is there anything to gather
        q, k, v = jit(qkv, compute)(model.arch, p, x, rope)
        routed = "mlp.gate.weight" in p  # an expert's share of the tokens has no fixed size, so it is not compiled
        second_half = after_attention if routed else jit(after_attention, compute)
        return second_half(model.arch, p, x, attention(q, k, v), real)

    recompute = compute.recompute and torch.is_grad_enabled()
    layer = partial(checkpoint, block, use_reentrant=False) if recompute else block
    x, rope, loads = x.to(compute.dtype), rope_table(model.arch, positions), list[Tensor]()
    no_rope = rope_table(model.arch, 0 * positions) if model.arch.unrotated else rope
    for i, (p, attention) in enumerate(zip(layers(model.params), attentions)):
        x, load = layer(i, p, x, no_rope if i in model.arch.unrotated else rope, attention)
        loads += load
    return x, balance_term(model, loads) if loads else torch.zeros((), device=x.device)


def balance_term(model: Model, loads: list[Tensor]) -> Tensor:
    """X·Σ share·probability, which is 1 for an even load. Fedus et al. 2021, "Switch Transformers", arXiv:2101.03961.

    It is summed over the layers. transformers pools their loads instead, and counts shares of the tokens.
    """
    shares, probs = torch.stack(loads).unbind(1)  # [L,X] each
    if model.arch.pooled_balance:
        shares, probs = model.arch.experts_per_token * shares.mean(0), probs.mean(0)
    return probs.shape[-1] * (shares * probs).sum()


def forward(model: Model, compute: Compute, batch: Batch) -> Outputs:
    """The model up to its output layer.

    `hidden` [N,D] is the state that predicts each target, and `head` [V,D] turns it into logits. `real` [N] is false
    on padding. `balance` is the experts' load-balancing term, or 0.
    """
    if split := has_split(model.params):
        if not SHARDING.depth:
            raise RankError(f"a model was run where the ranks are not kept in step. {IN_STEP}")
        gather(None, model.name)  # ranks that ran different models would mix their rows
    model = Model(model.arch, with_whole_ends(model.params, compute.dtype))

    def run_blocks() -> tuple[Tensor, Tensor]:
        if network := model.arch.network:
            result = network.forward(model, compute, batch)
            return result if isinstance(result, tuple) else (result, torch.zeros((), device=result.device))
        attentions = repeat(packed_attention(model.arch, compute, batch))
        x = F.embedding(batch.ids, model.params[EMBEDDING])
        x, balance = blocks(model, compute, x, batch.positions, batch.segments > 0, attentions)
        return rms_norm(model.arch, model.params["model.norm.weight"], x.index_select(0, batch.index)), balance

    hidden, balance = with_fallback(compute, partial(in_lockstep, run_blocks) if split else run_blocks)
    real, weight = batch.targets != IGNORE, head(model.params).to(compute.dtype)
    return {"hidden": unpadded(hidden, batch), "real": real, "head": weight, "balance": balance}


def detached(out: Outputs, batch: Batch, compute: Compute) -> Outputs:
    """`out`, detached from the blocks' graph. The compiler is told that T and N vary between batches."""
    out = {name: tensor.detach() for name, tensor in out.items()}
    per_target = [tensor for name, tensor in out.items() if name not in ("head", "balance")]
    mark_dynamic(compute, *per_target, batch.index, batch.targets, batch.sample, *batch.extra.values())
    mark_dynamic(compute, batch.ids, batch.positions, batch.segments, batch.parents)
    return out


class _Remat(torch.autograd.Function):
    """`value`, which is `f(hidden, head, *fixed)`. For the gradient, f runs again, as under jax.remat.

    torch.func refuses torch.utils.checkpoint.
    """

    @staticmethod
    def forward(f: Callable, value: Tensor, *inputs: Tensor) -> Tensor:
        return value.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: Tensor) -> None:
        ctx.f = inputs[0]
        ctx.save_for_backward(*inputs[2:])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple:
        hidden, head, *fixed = (tensor.detach() for tensor in ctx.saved_tensors)  # else a second-order graph is kept
        hidden = hidden + 0 * grad.detach().sum().to(hidden.dtype).sign()  # else the compiler keeps the first logits
        pullback = torch.func.vjp(lambda hidden, head: ctx.f(hidden, head, *fixed), hidden, head)[1]
        return None, None, *pullback(grad.detach(), retain_graph=False, create_graph=False), *[None] * len(fixed)


def _remat(f: Callable, *inputs: Tensor) -> Any:
    """`f(*inputs)`, keeping only the inputs for the backward pass. An output that the loss does not use gets none."""
    result = f(*(tensor.detach() for tensor in inputs))
    if not any(tensor.requires_grad for tensor in inputs[:2]):
        return result
    if isinstance(result, Tensor):
        return _Remat.apply(f, result, *inputs)
    return tuple(_Remat.apply(lambda *x, n=n: f(*x)[n], value, *inputs) for n, value in enumerate(result))


def over_chunks(f: Callable, batch: Batch, hidden: Tensor, head: Tensor, *fixed: Tensor) -> Any:
    """`f(hidden, head, *fixed)` a few tokens at a time, so that the logits [N,V] never exist all at once.

    f gives a tensor [n, ...] or a tuple of them. No gradient reaches `fixed`.
    """
    tokens, limit = len(hidden), LOGITS_AT_ONCE[hidden.device.type]
    if torch.compiler.is_compiling():  # one graph must serve every batch
        tokens, limit = max(batch.layout.tokens, batch.layout.width), COMPILED_LOGITS * limit
    excess = tokens * len(head) / limit
    if excess <= 1:
        return tree_map(lambda values: unpadded(values, batch), f(hidden, head, *fixed))
    count = min(2 ** math.ceil(math.log2(excess)), 64)  # divides a padded N
    chunks = zip(*(tensor.chunk(count) for tensor in (hidden, *fixed)))
    results = [_remat(f, first, head, *rest) for first, *rest in chunks]
    return tree_map(lambda *parts: unpadded(torch.cat(parts), batch), *results)


def logits_of(hidden: Tensor, head: Tensor, vocab: int | None = None) -> Tensor:
    """[n,D] -> [1,n+1,V]. Row i has the logits of target i, and the last row is spare. Ids from `vocab` on never come.

    `shifted_ce` takes a sequence, in which each position predicts the next one's label. With the spare row, and the
    blank label that `cross_entropy` puts in front, any n trained tokens line up as such a sequence:

        logits   row 0    row 1     row 2     spare
        labels   IGNORE   target 0  target 1  target 2
    """
    logits = unembed(F.pad(hidden, (0, 0, 0, 1)), head)
    if logits.is_cpu and logits.requires_grad and not torch.compiler.is_compiling():
        logits.register_hook(partial(F.hardshrink, lambd=1e-30))  # denormal gradients make some CPUs ten times slower
    if vocab and vocab < len(head):  # after a slice, the compiler would keep the logits in fp32 for the backward pass
        logits = logits.float().masked_fill(torch.arange(len(head), device=head.device) >= vocab, NEVER)
    return logits[None]


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """-log p(target), from the logits that `logits_of` gives. [1,n+1,V], [n] -> [n]"""
    return shifted_ce(logits, F.pad(targets, (1, 0), value=IGNORE)[None])[0]


def target_logprobs(out: Outputs, batch: Batch) -> Tensor:
    """The log-prob of each trained token, over the whole head. [N]"""

    def chunk(hidden: Tensor, head: Tensor, targets: Tensor) -> Tensor:
        return -cross_entropy(logits_of(hidden, head), targets)

    return over_chunks(chunk, batch, out["hidden"], out["head"], batch.targets)


def sampled_logprobs(out: Outputs, batch: Batch, vocab: int, temperature: float) -> tuple[Tensor, ...]:
    """Log-probs and entropies as the sampler sees them: over the real tokens, at its temperature. [N], [N]"""

    def chunk(hidden: Tensor, head: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        logits = apply_temperature(logits_of(hidden, head, vocab), temperature)
        return -cross_entropy(logits, targets), entropy(logits)[0, :-1]

    return over_chunks(chunk, batch, out["hidden"], out["head"], batch.targets)


def scores(out: Outputs) -> Tensor:
    """A reward model's or a critic's score at each trained token, in fp32. [N]"""
    return (out["hidden"].float() @ out["head"][0].float()).where(out["real"], 0.0)
