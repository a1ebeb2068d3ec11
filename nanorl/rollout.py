"""Generation in torch: each prompt is read once for its whole group, then all replies grow together.

An engine is a function (params, prompts, uniform) -> replies, such as `torch_rollout` with its other arguments bound.
B is the number of replies being decoded, S the length of the cache and T the most new tokens.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nanorl.compute import Compute, jit, varies
from nanorl.losses import logprobs
from nanorl.model import (
    EMBEDDING,
    Arch,
    Model,
    Params,
    after_attention,
    attend,
    head,
    layers,
    project,
    qkv,
    rms_norm,
    rope_table,
)
from nanorl.packing import as_sample, attention_masks, collate, fill
from nanorl.sampling import apply_temperature, sample_logits


@dataclass(frozen=True)
class Sampler:
    vocab: int  # ids from here up are never sampled
    stops: tuple[int, ...]
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0


@dataclass(frozen=True)
class Reply:
    ids: list[int]  # with the stop token, if it got that far
    logprobs: list[float]
    finished: bool


Engine = Callable[[Params, list[np.ndarray], Tensor], list[list[Reply]]]


def trim(ids: list[int], logprobs: list[float], stops: tuple[int, ...]) -> Reply:
    """A reply ends with its first stop token."""
    length = next((i + 1 for i, id in enumerate(ids) if id in stops), len(ids))
    return Reply(ids[:length], logprobs[:length], ids[length - 1] in stops)


def prefill(model: Model, compute: Compute, prompts: list[np.ndarray], group: int, size: int) -> list[Tensor]:
    """The keys and values of each layer in turn, [B,H,S,E] each, with every prompt in `group` rows."""
    cache: list[Tensor] = []
    layout = replace(compute.layout, fixed=False)
    for numbers in fill([len(prompt) for prompt in prompts], layout.tokens):
        batch = collate([[[as_sample(prompts[i], [])]] for i in numbers], layout)
        owner = torch.tensor(np.repeat(numbers, [len(prompts[i]) for i in numbers]), device=layout.device)
        x = F.embedding(batch.ids, model.params[EMBEDDING])
        rope, masks = rope_table(model.arch, batch.positions), attention_masks(batch, x.dtype)
        for i, p in enumerate(layers(model.params)):
            q, k, v = qkv(model.arch, p, x, rope)
            for j, new in enumerate([k, v], 2 * i):
                if j == len(cache):
                    cache.append(new.new_zeros(len(prompts), group, new.shape[1], size, new.shape[2]))
                cache[j][owner, :, :, batch.positions] = new[:, None]
            x, _ = after_attention(model.arch, p, x, attend(q, k, v, masks), batch.segments > 0)
    return [tensor.flatten(0, 1) for tensor in cache]


def decode_block_(arch: Arch, p: Params, x: Tensor, rope: Tensor, keys: Tensor, values: Tensor, at: Tensor) -> Tensor:
    """`model.block` for one new token in each row, which it adds to the cache at position `at` [B]. [B,D] -> [B,D]."""
    q, k, v = qkv(arch, p, x, rope)
    rows = torch.arange(len(x), device=x.device)
    keys[rows, :, at], values[rows, :, at] = k, v
    seen = torch.arange(keys.shape[2], device=x.device) <= at[:, None, None, None]
    q = q.unflatten(1, (keys.shape[1], -1))  # heads that share a key stand as its queries, so the cache is read once
    attended = F.scaled_dot_product_attention(q, keys, values, seen).flatten(1)
    return after_attention(arch, p, x, attended, real=torch.ones_like(at, dtype=torch.bool))[0]


def pick(model: Model, sampler: Sampler, x: Tensor, uniform: Tensor) -> tuple[Tensor, Tensor]:
    """The next ids and their log-probs, at the temperature but before top-k and top-p. [B,D], [B,1] -> [B], [B]."""
    logits = project(rms_norm(model.arch, model.params["model.norm.weight"], x), head(model.params)[: sampler.vocab])
    ids = sample_logits(logits, uniform, sampler.temperature, sampler.top_k, sampler.top_p)[:, 0]
    return ids, logprobs(apply_temperature(logits, sampler.temperature), ids)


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


@torch.no_grad()
def decode(
    model: Model, compute: Compute, sampler: Sampler, prompts: list[np.ndarray], uniform: Tensor
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yields the ids and log-probs so far, [B,t] each, after every token. `uniform` is [prompts, group, T]."""
    device, (_, group, limit) = compute.layout.device, uniform.shape
    size, blocks = -(-(max(map(len, prompts)) + limit) // 16) * 16, layers(model.params)
    cache, uniform = prefill(model, compute, prompts, group, size), uniform.flatten(0, 1).to(device)
    rope, stops = rope_table(model.arch, torch.arange(size, device=device)), torch.tensor(sampler.stops, device=device)
    ids, logps = torch.zeros_like(uniform, dtype=torch.long), torch.zeros_like(uniform, dtype=torch.float32)
    # The first step reads each prompt's last token again.
    token = torch.tensor([int(prompt[-1]) for prompt in prompts], device=device).repeat_interleave(group)
    at = torch.tensor([len(prompt) - 1 for prompt in prompts], device=device).repeat_interleave(group)
    rows, done, t = torch.arange(len(ids), device=device), torch.zeros_like(at).bool(), at.new_zeros(1)
    block_, choose = jit(decode_block_, compute), jit(pick, compute)

    def step_() -> None:
        """Works in place and never reads a tensor's value on the host, so it can be recorded."""
        x, angles, draws = F.embedding(token, model.params[EMBEDDING]), rope[at], uniform[rows[:, None], t]
        for p, keys, values in zip(blocks, cache[::2], cache[1::2]):
            varies(compute, x, angles, at, keys, values)
            varies(compute, keys, values, dim=2)
            x = block_(model.arch, p, x, angles, keys, values, at)
        varies(compute, x, draws)
        new, logp = choose(model, sampler, x, draws)
        ids[rows, t], logps[rows, t] = new, logp
        token.copy_(new)
        done.logical_or_((new[:, None] == stops).any(-1))
        at.add_(1)
        t.add_(1)

    graph = compute.compiled and device.type == "cuda" and not model.arch.experts_per_token  # routing needs the host
    steps = repeat(step_, graph)
    for count in range(1, limit + 1):
        next(steps)
        yield ids[:, :count], logps[:, :count]
        if count % (16 if graph else 1) == 0:  # looking at `done` waits for the GPU
            alive = (~done).nonzero()[:, 0]
            if len(alive) == 0:
                return
            if len(alive) <= len(rows) // 2 and (len(alive) >= 8 or not compute.compiled):  # go on without the rest
                token, at, rows, done, steps = token[alive], at[alive], rows[alive], done[alive], repeat(step_, graph)
                for i, tensor in enumerate(cache):
                    cache[i] = tensor[alive]


def torch_rollout(
    arch: Arch, compute: Compute, sampler: Sampler, params: Params, prompts: list[np.ndarray], uniform: Tensor
) -> list[list[Reply]]:
    """For each prompt, a group of replies. `uniform` [prompts, group, T] is all the randomness."""
    model = Model(arch, {name: tensor.to(compute.dtype) for name, tensor in params.items()})
    group, replies = uniform.shape[1], []
    at_once = max(compute.decode_rows // group, 1)
    for i in range(0, len(prompts), at_once):
        *_, (ids, logps) = decode(model, compute, sampler, prompts[i : i + at_once], uniform[i : i + at_once])
        replies += [trim(*row, sampler.stops) for row in zip(ids.tolist(), logps.tolist())]
    return [replies[i : i + group] for i in range(0, len(replies), group)]
