"""Choosing how to run a model, with no list of families: each way is compared with the model's own forward pass.

The comparison is in fp32 on the CPU, on a few tokens. A block's weights are widened only while that block runs.
"""

import textwrap
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import repeat

import numpy as np
import torch
from torch import Tensor

from nanorl.bridge import packed, plain
from nanorl.bridge.module import Bridge, call, library
from nanorl.compute import Compute
from nanorl.errors import UserError, require
from nanorl.forward import forward
from nanorl.io.terminal import blame
from nanorl.losses import logprobs
from nanorl.model import EMBEDDING, Arch, Model, Params, unembed
from nanorl.packing import as_sample, pack
from nanorl.rollout import Sampler, torch_rollout

FP32 = Compute(recompute=True)
TOLERANCE = 1e-3  # as a share of the logits' standard deviation
PROMPTS = [np.arange(10, 15), np.arange(20, 23)]
WAYS = {
    "with nanorl's packing and KV cache": (packed.forward, None),
    "with one sample to a row, and its own cache": (plain.forward, partial(plain.decode_, plain.read_with_cache)),
    "with one sample to a row, and no cache": (plain.forward, partial(plain.decode_, plain.read_without_cache)),
}


def choose_way_(bridge: Bridge, weights: Params) -> str:
    """Give `bridge` the first way that is right, and describe it."""
    library().AttentionInterface.register("nanorl", packed.attention)
    library().AttentionMaskInterface.register("nanorl", packed.as_mask)
    model, config = Model(Arch((), network=bridge), for_checking(bridge, weights)), bridge.decoder.config
    own, cause = config._attn_implementation, ""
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
                bridge.step, bridge.kv_shapes = packed.step, [] if bridge.decode else cache_shapes(model)
                compare(model, own_logits)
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

    packed.step(model, FP32, torch.tensor(PROMPTS[1]), torch.arange(len(PROMPTS[1])), repeat(record))
    require(shapes, "its layers do not call transformers' AttentionInterface")
    return shapes


def compare(model: Model, own_logits: Callable) -> None:
    """Sample two replies to each prompt and pack them. The sampler and the trainer must give the model's logits."""
    sampler, uniform = Sampler(64, (), temperature=4.0), torch.linspace(0.05, 0.95, 12).view(2, 2, 3)
    replies = torch_rollout(model.arch, FP32, sampler, model.params, PROMPTS, uniform)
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
