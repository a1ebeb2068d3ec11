"""The memory that a rank needs, and the settings with which a run fits its GPU. docs/results.md checks the estimate."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np
import torch

from nanorl.attention import suits_flex
from nanorl.bridge.module import bridge_of
from nanorl.compute import Compute
from nanorl.config import Config
from nanorl.distributed import gather, world_size
from nanorl.envs.rewards import names_a_model
from nanorl.errors import UserError
from nanorl.forward import COMPILED_LOGITS, LOGITS_AT_ONCE
from nanorl.io.processes import local_device
from nanorl.io.terminal import say
from nanorl.model import EMBEDDING, Params, layers
from nanorl.packing import TILE
from nanorl.run import Run
from nanorl.runtime.folder import Folder
from nanorl.runtime.setup import compute_for, has_reference, most_added, to_train
from nanorl.step import usual_numbers
from nanorl.trees import tensors_of
from nanorl.weights.configs import shapes_of
from nanorl.weights.hf import ModelSpec, by_layer, open_model

GIB = 2**30
# On the CPU, Python and torch, whose CUDA build loads more libraries. On a GPU, cuBLAS's workspaces and the batches.
OVERHEAD = {"cpu": (0.8 if torch.version.cuda else 0.5) * GIB, "cuda": 0.2 * GIB}
USABLE = 0.93  # of a GPU's free memory. The rest is for the allocator's gaps, and for kernels as they load
NCCL = GIB  # its buffers
SIZES = range(16384, 0, -1024)  # for --micro-tokens
SLOTS = 128, 64, 32, 16, 8, 4  # for --decode-rows

# ── The estimate ──


def shapes_only(source: ModelSpec | None) -> Params:
    shapes = shapes_of(source.config, source.arch) if source else {}
    return {name: torch.empty(shape, device="meta") for name, shape in shapes.items()}


def count(params: Params) -> int:
    return sum(tensor.numel() for tensor in params.values())


def kept_by_layer(run: Run, layer: Params) -> int:
    """How many numbers a layer keeps of each token for the backward pass."""
    width, queries, keys = (len(layer[f"self_attn.{name}_proj.weight"]) for name in "oqk")
    fused, flex = run.compute.compiler.on, suits_flex(run.arch, run.compute)  # compiled code keeps fewer of its steps
    keys = queries if run.compute.layout.device.type == "cuda" and not flex else keys  # a copy for each query head
    attention = (2 if flex else 3 if fused else 6) * width + (2 if flex else 3) * queries + 2 * keys  # with both norms
    if "mlp.gate.weight" not in layer:
        return attention + (2 if fused else 4) * len(layer["mlp.up_proj.weight"])
    return attention + run.arch.experts_per_token * (4 * len(layer["mlp.experts.0.up_proj.weight"]) + 3 * width)


def per_layer(run: Run, config: dict, weights: Params) -> tuple[list[int], int]:
    """The numbers that each layer keeps of a token for the backward pass, and the width of all layers' keys.

    For transformers' code both are rough. Its layers keep about 1.5 times what goes into and out of their matrices.
    """
    if not (bridge := bridge_of(run)):
        blocks = layers(weights)
        return [kept_by_layer(run, p) for p in blocks], sum(len(p["self_attn.k_proj.weight"]) for p in blocks)
    blocks = [names.values() for path, (_, names) in bridge.blocks.items() if path] or [bridge.names.values()]
    sides = {name: sum(tensor.shape[-2:]) for name, tensor in weights.items() if tensor.ndim > 1}
    kept = [int(1.5 * sum(sides.get(name, 0) for name in names)) for names in blocks]
    heads = config.get("num_attention_heads", 1)
    return kept, len(blocks) * config["hidden_size"] * config.get("num_key_value_heads", heads) // heads


def most_in_a_step(run: Run, lengths: np.ndarray, ranks: int) -> float:
    """The most tokens that a rank trains on in a step, if all replies reach their limits."""
    lengths = lengths + run.cfg.group_size * most_added(run.cfg, run.algo, lengths.max())
    steps = [lengths[usual_numbers(run, step, 0)].sum() for step in range(min(run.steps, 5000))]
    return max(steps, default=0) / ranks + lengths.max() * (1 - 1 / ranks)


def weights_memory(run: Run, folder: Folder, weights: Params, parts: int) -> dict[str, float]:
    """What stays for the whole run, where --shard splits it into this many `parts`. Reward models are never split."""
    cfg, size = run.cfg, run.compute.dtype.itemsize
    trained = {name: tensor.to("meta", torch.float32) for name, tensor in to_train(run, weights).items()}
    optimizer = sum(tensor.nbytes for tensor in tensors_of(run.algo.optimizer.init(trained)).values())
    frozen = [weights] * bool(cfg.lora_rank or has_reference(run)) + [shapes_only(folder.teacher)]
    rewards = [shapes_only(open_model(s, folder.origins, cfg.model_impl)) for s in cfg.reward if names_a_model(s)]
    return {
        "master weights and optimiser": (4 * count(trained) + optimizer) / parts,
        "gradient": 4 * count(trained) / parts,
        "working copy": size * count(trained) if size < 4 and parts == 1 else 0,
        "frozen models": size * (sum(map(count, frozen)) / parts + sum(map(count, rewards))),
        "overhead": OVERHEAD[run.compute.layout.device.type],
    }


def estimator(run: Run, folder: Folder, ranks: int) -> Callable[..., dict[str, float]]:
    """From shapes alone, the bytes for each purpose, as a function of how the passes and decoding are computed."""
    cfg, algo, lengths, weights = run.cfg, run.algo, folder.data.lengths, shapes_only(folder.source)
    split, (vocab, width) = cfg.shard and ranks > 1, weights[EMBEDDING].shape
    lasting = weights_memory(run, folder, weights, ranks if split else 1)
    kept, keys = per_layer(run, folder.source.text_config, weights)
    in_a_step, longest = most_in_a_step(run, lengths, ranks), lengths.max() + most_added(cfg, algo, lengths.max())
    replies = cfg.group_size * math.ceil(cfg.batch_size / ranks) if algo.samples and not cfg.rollout_url else 0
    tables = 3 if not cfg.lora_rank or run.token_ids else 0  # the head's gradient, the embedding's, and their sum
    gathered = max(map(count, by_layer(weights))) * (1 if cfg.lora_rank else 2)  # a layer or the tables, and gradients

    def parts(compute: Compute, share: float = 1) -> dict[str, float]:
        """A `share` below 1 allows for batches and replies that are shorter than they may be."""
        size, device, compiled = compute.dtype.itemsize, compute.layout.device.type, compute.compiler.on
        tokens, recompute = min(in_a_step, compute.layout.width) + TILE * compiled, compute.recompute or split
        per_token = len(kept) * width if recompute else sum(kept)
        per_token += 2 * max(kept) if recompute or compiled else 0  # a layer that runs again, whole or in part
        at_once = LOGITS_AT_ONCE[device] * (COMPILED_LOGITS if compiled else 1)
        logits = 0 if algo.classifier else min(tokens * vocab, at_once)
        per_logit = size * (2 + algo.teacher) if compiled else (2 * size + 12) * (1 + algo.teacher)
        cached = min(replies, compute.decode_rows) * longest
        if device == "cuda":  # with CUDA graphs, evaluation's cache also stays
            cached = max(cached, math.prod(compute.cache_shape))
        activations = share * size * tokens * per_token * (1 + algo.critic)
        head = share * max(logits * per_logit, tables * size * vocab * width)
        sampler = size * count(weights) - activations - head if compute.cache_shape[0] else 0  # it is freed for them
        cache, whole = share * size * cached * 2 * keys, max(size * gathered, sampler) * split
        return lasting | {"activations": activations, "head": head, "KV cache": cache, "gathered weights": whole}

    return parts


def estimate(run: Run, folder: Folder, ranks: int) -> dict[str, float]:
    return estimator(run, folder, ranks)(run.compute)


# ── Fitting the GPU ──


def free_memory() -> float:
    """The bytes that tensors can take on the fullest GPU of any rank, or 0 on the CPU. All ranks call it."""
    if (device := local_device()).type != "cuda":
        return 0
    torch.cuda.empty_cache()
    free = torch.cuda.mem_get_info(device)[0] - NCCL * (world_size() > 1)
    return max(min(gather(free)), 1)


def choices(cfg: Config, vocab: int) -> Iterator[Config]:
    """`cfg` with ever leaner settings, in place of those that are automatic. A resumed run's only get leaner."""

    def falling(name: str, first: int, later: Iterable[int]) -> list[int]:
        return [first, *(value for value in later if value < first and name in cfg.automatic)]

    whole = [size for size in SIZES if size * vocab <= COMPILED_LOGITS * LOGITS_AT_ONCE["cuda"]]  # with no chunks
    most = cfg.micro_tokens or (max(whole) if "micro_tokens" in cfg.automatic else 8192)  # as before 0.4
    recomputes = sorted({cfg.recompute, cfg.recompute or "recompute" in cfg.automatic})
    for rows, recompute in product(falling("decode_rows", cfg.decode_rows, SLOTS), recomputes):
        sizes = SIZES if recompute == recomputes[-1] else SIZES[:-1]  # recomputing is preferred to the smallest
        for tokens in falling("micro_tokens", most, sizes):
            yield replace(cfg, decode_rows=rows, recompute=recompute, micro_tokens=tokens)


def with_needs(run: Run, folder: Folder) -> Iterator[tuple[Config, float]]:
    """Each of the `choices`, and its bytes. They are tried for episodes of many turns, and then again for one turn.

    The default --max-len is far above most episodes, so those are taken to have --max-turns of the longest replies.
    """
    cfg = run.cfg
    usual = min(cfg.max_len, folder.longest + (cfg.max_turns - 1) * cfg.max_new_tokens)
    for max_len in (usual if "max_len" in cfg.automatic else cfg.max_len, 0):  # before the last turn, under --env
        parts = estimator(replace(run, cfg=replace(cfg, max_len=max_len)), folder, world_size())
        for choice in choices(cfg, folder.source.text_config["vocab_size"]):
            yield choice, sum(parts(compute_for(replace(choice, max_len=max_len), run.algo, folder)).values())


def fitted(run: Run, folder: Folder, free: float) -> Run:
    """The run with the first of its choices that fits in `free` bytes. One that cannot fit is refused."""
    for cfg, needed in with_needs(run, folder):
        run = replace(run, cfg=cfg, compute=compute_for(cfg, run.algo, folder))
        if needed <= USABLE * free:
            break
    else:
        require_room(run, folder, free)
    flags = f"--micro-tokens {cfg.micro_tokens} --{'' if run.compute.recompute else 'no-'}recompute"
    flags += f" --decode-rows {cfg.decode_rows}" * (run.compute.cache_shape[0] > 0)
    say(f"With {flags}, it needs up to {needed / GIB:.1f} GiB of the {free / GIB:.1f} that are free.")
    return run


def require_room(run: Run, folder: Folder, free: float) -> None:
    """The estimate of the passes is their most. A run is refused only if half of that, for one turn, is too much."""
    ranks = world_size()

    def needs(ranks: int, share: float = 1, **flags: Any) -> float:
        other = replace(run, cfg=(cfg := replace(run.cfg, env=None, **flags)))
        return sum(estimator(other, folder, ranks)(compute_for(cfg, run.algo, folder), share).values())

    if run.cfg.dry_run or needs(ranks, share=0.5) <= free:
        return
    leanest: dict = dict(micro_tokens=SIZES[-1], recompute=True, decode_rows=SLOTS[-1])
    others = {f"--micro-tokens {SIZES[-1]} --recompute --decode-rows {SLOTS[-1]}": needs(ranks, **leanest)}
    others["--lora-rank 16"] = needs(ranks, lora_rank=16, **leanest)
    others |= {f"--shard on {n} GPUs": needs(n, shard=True, **leanest) for n in (2, 4, 8, 16, 32, 64) if n >= ranks}
    fits = [f"{flags} ({size / GIB:.1f} GiB)" for flags, size in others.items() if size <= USABLE * free][:2]
    advice = f"It would fit with {' or '.join(fits)}" if fits else "Use a smaller model, or a shorter --max-len"
    raise UserError(f"the run needs {needs(ranks) / GIB:.1f} GiB, but the GPU has {free / GIB:.1f} free. {advice}")
