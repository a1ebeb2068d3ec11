"""--dry-run: which tokens would train, and the memory that a rank would need. docs/results.md checks that estimate."""

import math
from dataclasses import replace
from itertools import groupby

import numpy as np
import torch

from nanorl.bridge.module import bridge_of
from nanorl.distributed import world_size
from nanorl.envs.rewards import names_a_model
from nanorl.experience import with_reply
from nanorl.forward import LOGITS_AT_ONCE
from nanorl.io.terminal import say
from nanorl.losses import IGNORE
from nanorl.model import EMBEDDING, Arch, Params, layers
from nanorl.rollout import Reply
from nanorl.run import Episode, Example, Run
from nanorl.runtime.evaluate import for_evaluation
from nanorl.runtime.folder import Folder
from nanorl.runtime.setup import has_reference, most_added, to_train
from nanorl.step import examples_before, take, usual_numbers
from nanorl.text.dataset import Dataset
from nanorl.text.tokenizer import Tokenizer, decode
from nanorl.trees import tensors_of
from nanorl.weights.configs import shapes_of
from nanorl.weights.hf import open_model

GIB = 2**30
OVERHEAD = {
    "cpu": (0.8 if torch.version.cuda else 0.5) * GIB,  # Python and torch, whose CUDA build loads more libraries
    "cuda": 2 * GIB,  # CUDA's context and NCCL's buffers
}


def preview(run: Run, folder: Folder) -> None:
    """Print the first step's first rows, with what trains between ⟦ and ⟧, and how the sources are mixed."""
    tokenizer, examples = folder.source.tokenizer, take(run.data, usual_numbers(run, 0, 0)[:3])
    samples: list = [sample for example in examples for sample in example.samples]
    for sample in play_one_turn(run, tokenizer, examples) if run.cfg.env and run.algo.samples else samples:
        spans = groupby(zip(map(int, sample.ids), np.array(sample.labels) != IGNORE), key=lambda token: token[1])
        texts = [(decode(tokenizer, (id for id, _ in span)), trained) for trained, span in spans]
        say("".join(f"⟦{text}⟧" if trained else text for text, trained in texts) + "\n" + "-" * 40)
    if run.cfg.env and folder.questions and not run.algo.samples:
        play_one_turn(for_evaluation(run, folder.world, 0), tokenizer, take(folder.questions, np.arange(1)))
    low, median, high, most = np.percentile(folder.data.lengths, [0, 50, 95, 100])
    say("⟦Trained tokens⟧ are marked.")
    if most > 1:  # or `reset` writes all the prompts
        say(f"Tokens an example: min {low:.0f}, median {median:.0f}, 95% {high:.0f}, max {most:.0f}.")
    if len(folder.data.files) > 1 and not run.algo.choose:
        show_mix(run, folder.data)


def play_one_turn(run: Run, tokenizer: Tokenizer, examples: list[Example]) -> list:
    """An episode of each example, after a made-up reply and the environment's answer to it."""
    ids = tokenizer.literal.encode("A made-up reply.", add_special_tokens=False).ids + [tokenizer.stops[0]]
    episodes = {i: Episode(e.samples[0].ids.tolist(), e.samples[0].labels.tolist()) for i, e in enumerate(examples)}
    with run.environment(replace(run, cfg=replace(run.cfg, group_size=1)), examples, 0) as (opened, respond):
        played: dict = respond({i: with_reply(e, Reply(ids, [], True)) for i, e in (episodes | opened).items()})
    for episode in list(played.values())[:1]:
        say(f"For a made-up reply, the environment gave the reward {episode.reward} and the numbers {episode.numbers}.")
    return list(played.values())


def show_mix(run: Run, data: Dataset) -> None:
    total, weights = examples_before(len(data), run.cfg.batch_size, run.steps), run.cfg.data_weights or data.sizes
    for file, size, share in zip(data.files, data.sizes, np.divide(weights, sum(weights))):
        say(f"{file.path}: {size:,} examples, {share:.1%} of the mix, each seen {share * total / size:.3g} times.")


def shapes_only(config: dict, arch: Arch) -> Params:
    return {name: torch.empty(shape, device="meta") for name, shape in shapes_of(config, arch).items()}


def count(params: Params) -> int:
    return sum(tensor.numel() for tensor in params.values())


def kept_by_layer(run: Run, layer: Params) -> int:
    """How many numbers a layer keeps of each token for the backward pass."""
    width, queries, keys = (len(layer[f"self_attn.{name}_proj.weight"]) for name in "oqk")
    attention = 6 * width + 3 * queries + 2 * keys  # with both norms
    if "mlp.gate.weight" not in layer:
        return attention + 4 * len(layer["mlp.up_proj.weight"])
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


def micro_batch_tokens(run: Run, lengths: np.ndarray, ranks: int) -> float:
    """The tokens in a micro-batch. A step may have too few to fill one."""
    replies = run.cfg.group_size * most_added(run.cfg, run.algo, lengths.max())
    share = lengths.max() + replies + (math.ceil(run.cfg.batch_size / ranks) - 1) * (lengths.mean() + replies)
    return min(share, run.compute.layout.width)


def estimate(run: Run, folder: Folder, ranks: int) -> dict[str, float]:
    """The bytes on the device for each purpose, from shapes alone."""
    cfg, compute, weights = run.cfg, run.compute, shapes_only(folder.source.config, run.arch)
    size, device = compute.dtype.itemsize, compute.layout.device.type
    trained = {name: tensor.to("meta", torch.float32) for name, tensor in to_train(run, weights).items()}
    optimizer = sum(tensor.nbytes for tensor in tensors_of(run.algo.optimizer.init(trained)).values())
    parts = ranks if cfg.shard else 1
    state = (4 * count(trained) + optimizer) / parts

    frozen = [folder.source] if cfg.lora_rank or has_reference(run) else []
    frozen += [folder.teacher] if folder.teacher else []
    frozen += [open_model(spec, folder.origins, cfg.model_impl) for spec in cfg.reward if names_a_model(spec)]

    lengths, (kept, keys) = folder.data.lengths, per_layer(run, folder.source.text_config, weights)
    tokens, longest = micro_batch_tokens(run, lengths, ranks), lengths.max() + most_added(cfg, run.algo, lengths.max())
    vocab, width = weights[EMBEDDING].shape
    per_token = len(kept) * width + 2 * max(kept) if cfg.recompute else sum(kept)
    logits = min(tokens * vocab, LOGITS_AT_ONCE[device] * (8 if compute.compiler.on else 1))
    per_logit = (2 * size if compute.compiler.on else 2 * size + 12) * (2 if run.algo.teacher else 1)

    replies = cfg.group_size * math.ceil(cfg.batch_size / ranks) if run.algo.samples else 0
    cached = min(replies, cfg.decode_rows) * longest if cfg.rollout == "torch" else 0
    if compute.compiler.on and device == "cuda":  # the cache then also serves evaluation, and stays
        cached = max(cached, math.prod(compute.cache_shape))
    return {
        "master weights and optimiser": state,
        "gradient": 4 * count(trained),
        "working copy": size * count(trained) if size < 4 or parts > 1 else 0,
        "frozen models": size * sum(count(shapes_only(source.config, source.arch)) for source in frozen),
        "activations": size * tokens * per_token * (2 if run.algo.critic else 1),
        "head": 0 if run.algo.classifier else logits * per_logit + 3 * size * vocab * width,
        "KV cache": size * cached * 2 * keys,
        "overhead": OVERHEAD[device],
    }


def show_estimate(run: Run, folder: Folder) -> None:
    parts, dtype = estimate(run, folder, world_size()), str(run.compute.dtype).removeprefix("torch.")
    where = f"{world_size()} x {run.compute.layout.device.type}, {dtype}"
    say(f"Estimated memory of a rank, on {where}: {sum(parts.values()) / GIB:.1f} GiB.")
    for name, size in parts.items():
        if size:
            say(f"  {size / GIB:6.2f}  {name}")
    if run.algo.samples:
        say("That is if all replies reach their limits. Shorter ones take less.")
    split = replace(run, cfg=replace(run.cfg, shard=True))
    totals = [f"{sum(estimate(split, folder, ranks).values()) / GIB:.1f} GiB on {ranks}" for ranks in (2, 8)]
    say(f"With --shard: {' ranks, '.join(totals)}.")
