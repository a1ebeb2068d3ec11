"""Llama and its relatives as one set of pure functions over a dict of tensors with Hugging Face's names.

The families differ in which tensors they have: biases, norms on queries and keys, a router.
Tokens lie along one axis, T. D is the model's width, H the number of heads and E a head's width.
`forward.py` stacks these parts into layers.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from nanorl.compute import project

Params = dict[str, Tensor]
EMBEDDING = "model.embed_tokens.weight"
LORA_SCALE = 2  # α / r


@dataclass(eq=False)
class Network:
    """All that training and sampling need of an architecture that is not this file's, such as one of transformers'.

    Both functions give the hidden states that `head(params)` turns into logits. docs/forking.md has an example.
    """

    forward: Callable  # (model, compute, batch) -> [N,D] at the trained tokens, or that and a balance term
    step: Callable  # (model, compute, ids, positions, attentions) -> [T,D]. Each of `attentions` has a layer's KV cache
    kv_shapes: list[tuple[int, int]]  # for each of those layers, the number of key heads and their width
    decode: Callable | None = None  # replaces the sampler's scheduler, for a model whose state is not keys and values
    static: bool = False  # whether `step` never reads a tensor's value on the host, so that a CUDA graph can hold it


@dataclass(frozen=True)
class Arch:
    """The parts of the architecture that cannot be read from the weights' shapes."""

    frequencies: tuple[float, ...]  # RoPE's, E/2 of them
    norm_eps: float = 1e-6
    experts_per_token: int = 0  # 0 for a dense model
    renormalise: bool = False  # whether the chosen experts' weights are scaled to sum to 1
    unrotated: tuple[int, ...] = ()  # the layers without RoPE
    network: Network | None = None  # other code, which runs in place of this file's
    pooled_balance: bool = False  # see `balance_term` in forward.py


@dataclass(frozen=True)
class Model:
    arch: Arch
    params: Params
    name: str = "the policy"  # under --shard, the ranks check that they run a model of the same name


def linear(p: Params, name: str, x: Tensor) -> Tensor:
    """x·Wᵀ + b, plus 2·x·Aᵀ·Bᵀ where the layer has a LoRA adapter. [T,in] -> [T,out]. `project(x, W)` is x @ W.T."""
    weight = p[f"{name}.weight"].to(x.dtype)
    if f"{name}.lora_A.weight" not in p:
        y = project(x, weight)
    else:
        update = linear(p, f"{name}.lora_B", LORA_SCALE * linear(p, f"{name}.lora_A", x))
        # Added to a product that is already rounded to 16 bits, a small update would vanish. addmm rounds once.
        y = update + project(x, weight) if x.dtype == torch.float32 else torch.addmm(update, x, weight.T)
    return y + p[f"{name}.bias"].to(x.dtype) if f"{name}.bias" in p else y


def rms_norm(arch: Arch, weight: Tensor, x: Tensor) -> Tensor:
    """weight·x / √(mean(x²) + ε) along the last axis. Zhang and Sennrich 2019, arXiv:1910.07467."""
    return F.rms_norm(x, weight.shape, weight.to(x.dtype), arch.norm_eps)


@cache
def _frequencies(arch: Arch, device: torch.device) -> Tensor:
    """Cached, since every copy to the GPU makes the host wait."""
    return torch.tensor(arch.frequencies, device=device)


def rope_table(arch: Arch, positions: Tensor) -> Tensor:
    """Cosine and sine of position·frequency. [T] -> [T,2,E/2]."""
    angles = positions[:, None] * _frequencies(arch, positions.device)
    return torch.stack([angles.cos(), angles.sin()], 1)


def rotate(x: Tensor, rope: Tensor) -> Tensor:
    """Turn each pair (x[i], x[i + E/2]) by its angle. [T,H,E] -> [T,H,E]. Su et al. 2021, arXiv:2104.09864."""
    (a, b), (cos, sin) = x.chunk(2, -1), rope.chunk(2, 1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(x.dtype)


def qkv(arch: Arch, p: Params, x: Tensor, rope: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A block up to its attention. [T,D] -> three of [T,H,E]; keys and values may have fewer heads."""
    x, width = rms_norm(arch, p["input_layernorm.weight"], x), 2 * len(arch.frequencies)
    q, k, v = (rearrange(linear(p, f"self_attn.{n}_proj", x), "... (h e) -> ... h e", e=width) for n in "qkv")
    if "self_attn.q_norm.weight" in p:
        q, k = rms_norm(arch, p["self_attn.q_norm.weight"], q), rms_norm(arch, p["self_attn.k_norm.weight"], k)
    return rotate(q, rope), rotate(k, rope), v


def mlp(p: Params, name: str, x: Tensor) -> Tensor:
    """down(silu(gate(x))·up(x)). [T,D] -> [T,D]. Shazeer 2020, arXiv:2002.05202."""
    return linear(p, f"{name}.down_proj", F.silu(linear(p, f"{name}.gate_proj", x)) * linear(p, f"{name}.up_proj", x))


def mixture(arch: Arch, p: Params, x: Tensor, real: Tensor) -> tuple[Tensor, Tensor]:
    """Send each token through its top experts; padding has no weight. [T,D], [T] -> [T,D] and the load.

    The load [2,X] has each of the X experts' share of the choices, and its mean probability.
    """
    probs = linear(p, "mlp.gate", x).float().softmax(-1) * real[:, None]
    weights, chosen = probs.topk(arch.experts_per_token)
    if arch.renormalise:
        weights = F.normalize(weights, p=1, dim=-1)
    routed = torch.zeros_like(probs).scatter(1, chosen, 1.0) * real[:, None]
    order = chosen.flatten().argsort(stable=True)  # each choice of each token, sorted by expert
    token = order // arch.experts_per_token
    counts = (chosen.view(-1, 1) == torch.arange(probs.shape[1], device=x.device)).sum(0).tolist()  # the host waits
    shares = x.index_select(0, token).split(counts)
    outputs = torch.cat([mlp(p, f"mlp.experts.{i}", share) for i, share in enumerate(shares) if len(share)])
    y = torch.zeros_like(x).index_add_(0, token, outputs * weights.view(-1, 1)[order].to(x.dtype))
    return y, torch.stack([routed.sum(0) / routed.sum(), probs.sum(0) / real.sum()])


def after_attention(arch: Arch, p: Params, x: Tensor, attended: Tensor, real: Tensor) -> tuple[Tensor, list]:
    """The rest of a block. [T,D], [T,H·E], [T] -> [T,D], and a list with the experts' load if it has experts."""
    x = x + linear(p, "self_attn.o_proj", attended)
    normed = rms_norm(arch, p["post_attention_layernorm.weight"], x)
    y, *load = mixture(arch, p, normed, real) if "mlp.gate.weight" in p else [mlp(p, "mlp", normed)]
    return x + y, load


def layers(params: Params) -> list[Params]:
    """Each layer's tensors without "model.layers.N.", so that one compiled block serves them all."""
    found: dict[int, Params] = defaultdict(dict)
    for name, tensor in params.items():
        if name.startswith("model.layers."):
            _, _, number, rest = name.split(".", 3)
            found[int(number)][rest] = tensor
    return [found[number] for number in sorted(found)]


def head(params: Params) -> Tensor:
    """The output layer: a classifier's [1,D], or else the language model's [V,D], which may be the embedding."""
    weight = params.get("score.weight", params.get("lm_head.weight", params[EMBEDDING]))
    if "lm_head.bias" in params and "score.weight" not in params:  # one more column, for which hidden states have a 1
        return torch.cat([weight, F.pad(params["lm_head.bias"][:, None], (0, 7))], 1)  # cuBLAS wants multiples of 8
    return weight


def unembed(hidden: Tensor, head: Tensor) -> Tensor:
    """The logits. [T,D], [V,D] -> [T,V]. A model that caps them, as Gemma does, has the cap in an extra column."""
    if hidden.shape[1] > head.shape[1]:
        return hidden[:, -1:] * project(hidden[:, :-1].contiguous(), head).tanh()
    return project(hidden, head)
