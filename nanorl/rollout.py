"""Generation in torch, with continuous batching: when a reply ends, its slot in the KV cache goes to the next prompt.

`schedule` is the loop. B is the number of replies being decoded, and T the most new tokens in one.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nanorl.compute import Compute, jit, with_fallback
from nanorl.forward import blocks
from nanorl.kv_cache import KVCache, Session, attentions_of, copy_slots_, grow_, load_prompts_, on_device, open_cache
from nanorl.losses import logprobs
from nanorl.model import EMBEDDING, Model, head, rms_norm, unembed
from nanorl.sampling import apply_temperature, sample_logits

Prompts = list[np.ndarray]
TOKENS_AT_ONCE = 16  # with CUDA graphs, since reading a token makes the host wait


@dataclass(frozen=True)
class Sampler:
    vocab: int  # ids from here up are never sampled
    stops: tuple[int, ...]  # the ids that end a reply
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    context: int = 2**31  # a reply is cut off where it would fill the model's context


@dataclass(frozen=True)
class Reply:
    ids: list[int]  # with the stop token, if it got that far
    logprobs: list[float]
    finished: bool
    left_out: str = ""  # if a server gave nothing that can be trained, why


Generate = Callable[[Prompts, Tensor], list[list[Reply]]]  # as `torch_rollout`, with its first four arguments given


def room_after(prompt: np.ndarray, sampler: Sampler, limit: int) -> int:
    """The most tokens in a reply. Servers want the context's last place to stay free."""
    return max(min(limit, sampler.context - len(prompt) - 1), 1)


def trim(ids: list[int], logprobs: list[float], stops: tuple[int, ...]) -> Reply:
    """A reply ends with its first stop token."""
    length = next((i + 1 for i, id in enumerate(ids) if id in stops), len(ids))
    return Reply(ids[:length], logprobs[:length], ids[length - 1] in stops)


def pick(model: Model, sampler: Sampler, x: Tensor, uniform: Tensor) -> tuple[Tensor, Tensor]:
    """The next ids and their log-probs, at the temperature but before top-k and top-p. [B,D], [B,1] -> [B], [B]."""
    hidden = x if model.arch.network else rms_norm(model.arch, model.params["model.norm.weight"], x)
    logits = unembed(hidden, head(model.params))[:, : sampler.vocab]  # cut afterwards: an odd size slows the product
    ids = sample_logits(logits, uniform, sampler.temperature, sampler.top_k, sampler.top_p)[:, 0]
    return ids, logprobs(apply_temperature(logits, sampler.temperature), ids)


# ── The scheduler ──


@dataclass
class Decoding:
    ids: np.ndarray  # the prompt, and the reply so far
    uniform: np.ndarray  # a random number for each token that it may still add. Empty once the reply has ended
    logprobs: list[float] = field(default_factory=list)


def torch_rollout(
    model: Model, compute: Compute, sampler: Sampler, session: Session, prompts: Prompts, uniform: Tensor
) -> list[list[Reply]]:
    """For each prompt, a group of replies. `uniform` [P,G,T] has one random number for each new token."""
    progress = with_fallback(compute, lambda: list(schedule(model, compute, sampler, session, prompts, uniform)))
    groups = progress[-1] if progress else []
    return [[trim(s.ids[-len(s.logprobs) :].tolist(), s.logprobs, sampler.stops) for s in group] for group in groups]


@torch.no_grad()
def schedule(
    model: Model, compute: Compute, sampler: Sampler, session: Session, prompts: Prompts, uniform: Tensor
) -> Iterator[list[list[Decoding]]]:
    """Yields each prompt's sequences whenever they have grown. The running ones have the first slots, in order."""
    draws = [u[:, : room_after(ids, sampler, u.shape[1])] for ids, u in zip(prompts, uniform.cpu().numpy())]
    groups = [[Decoding(np.asarray(ids), u) for u in its] for ids, its in zip(prompts, draws)]
    waiting, running = [sequence for group in groups for sequence in group], list[Decoding]()
    if model.arch.network and model.arch.network.decode:
        yield from (groups for _ in model.arch.network.decode(model, compute, sampler, waiting))
        return
    graphs = _can_capture(model, compute)
    slots, most = compute.cache_shape if graphs else (0, 0)  # the whole run's, since growing needs new graphs
    slots = max(min(max(slots, len(waiting)), compute.decode_rows), 2)  # the compiler treats 1 as a case of its own
    most = max([most, *(len(s.ids) + len(s.uniform) for s in waiting)])
    with open_cache(model, compute, session, graphs) as cache:
        while waiting or running:
            free = compute.decode_rows - len(running)
            needed = max(len(s.ids) + len(s.uniform[:TOKENS_AT_ONCE]) for s in running + waiting[:free])
            if needed > cache.ids.shape[1] or slots > len(cache.ids):  # it doubles as the replies grow
                grow_(cache, slots, min(_round_up(needed, 256 if graphs else 16), most + -most % 16))
            load_prompts_(model, compute, cache, {slot: s.ids for slot, s in enumerate(waiting[:free], len(running))})
            running, waiting = running + waiting[:free], waiting[free:]
            _decode_(model, compute, sampler, cache, running)
            # Each reply that has ended swaps slots with one from the back that goes on.
            alive = [slot for slot, s in enumerate(running) if len(s.uniform)]
            holes, movers = sorted(set(range(len(alive))) - set(alive)), [slot for slot in alive if slot >= len(alive)]
            copy_slots_(compute, cache, swaps := dict(zip(holes + movers, movers + holes)))
            running = [running[swaps.get(slot, slot)] for slot in range(len(alive))]
            yield groups


# ── Decoding ──


def _decode_(model: Model, compute: Compute, sampler: Sampler, cache: KVCache, running: list[Decoding]) -> None:
    """Add a token to each sequence. With CUDA graphs, add up to TOKENS_AT_ONCE."""
    graphs, live, (slots, size) = _can_capture(model, compute), len(running), cache.ids.shape
    count = min(TOKENS_AT_ONCE if graphs else 1, *(len(s.uniform) for s in running))
    # Graphs need few shapes, so the step then runs on some spare rows, and attends over a longer span.
    rows = min(_round_up(live, 8), slots) if graphs or compute.compiler.on else live
    span = max(len(s.ids) for s in running) + count - 1
    shape = rows, min(_round_up(span, 256), size) if graphs else span
    step_ = partial(_decode_step_, model, compute, cache, *shape)
    # The spare rows write at their slots' last position, which no sequence reaches.
    spare = [Decoding(np.zeros(size, int), np.zeros(count, np.float32))] * (rows - live)
    columns = zip(*((s.ids[-1], len(s.ids) - 1, s.uniform[:count]) for s in running + spare))
    tokens, cache.at[:rows], uniform = on_device(compute, *map(np.array, columns))
    picked = []  # each step's tokens [B] and their log-probs [B]
    for t in range(count):
        cache.x[:rows] = tokens if model.arch.network else F.embedding(tokens, model.params[EMBEDDING])
        x = cache.graphs.get(shape, step_)()
        if graphs and shape not in cache.graphs:
            cache.graphs[shape] = capture_graph(step_, cache)
        tokens, logp = jit(pick, compute)(model, sampler, x, uniform[:, t, None].contiguous())
        cache.at[:live] += 1
        picked.append((tokens, logp))
    ids, logps = torch.stack([torch.stack(steps, 1).double() for steps in zip(*picked)]).cpu().numpy()  # one wait
    for slot, s in enumerate(running):
        extend_(s, trim(ids[slot].astype(int).tolist(), logps[slot].tolist(), sampler.stops))
        cache.ids[slot, : len(s.ids) - 1] = s.ids[:-1]


def extend_(s: Decoding, new: Reply) -> None:
    s.ids, s.logprobs = np.append(s.ids, new.ids), s.logprobs + new.logprobs
    s.uniform = s.uniform[:0] if new.finished else s.uniform[len(new.ids) :]


def _decode_step_(model: Model, compute: Compute, cache: KVCache, rows: int, span: int) -> Tensor:
    """Take `cache.x` through the blocks, for the first `rows` slots, which reach no further than `span`. [rows,D]

    A CUDA graph captures this. It has neither our embedding, which LoRA may replace, nor the sampler's settings.
    """
    x, at, attentions = cache.x[:rows], cache.at[:rows], attentions_of(compute, cache, rows, span)
    if network := model.arch.network:
        return network.step(model, compute, x, at, attentions)
    return blocks(model, compute, x, at, at >= 0, attentions)[0]


def capture_graph(step_: Callable[[], Tensor], cache: KVCache) -> Callable[[], Tensor]:
    """`step_` as a CUDA graph, whose hundreds of kernels cost one launch. Capturing does not run it."""
    cache.pool = cache.pool or torch.cuda.graph_pool_handle()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), cache.pool, capture_error_mode="thread_local"):
        output = step_()

    def replay() -> Tensor:
        graph.replay()
        return output

    return replay


def _can_capture(model: Model, compute: Compute) -> bool:
    """A graph cannot hold a mixture of experts, whose routing reads values on the host. Other code may do so too."""
    static = not model.arch.experts_per_token and (not model.arch.network or model.arch.network.static)
    return compute.compiler.on and compute.layout.device.type == "cuda" and static


def _round_up(n: int, least: int) -> int:
    """To a power of two, which keeps the number of shapes, and so of CUDA graphs, small."""
    return max(1 << (n - 1).bit_length(), least)
