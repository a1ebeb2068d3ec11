"""--dry-run: which tokens would train, and the memory that a rank would need. docs/scaling.md checks that estimate."""

import math
from dataclasses import replace
from itertools import groupby

import numpy as np
import torch

from nanorl.bridge.module import bridge_of
from nanorl.distributed import world_size
from nanorl.envs.episodes import conversations
from nanorl.envs.rewards import names_a_model
from nanorl.experience import Episode, with_reply
from nanorl.forward import LOGITS_AT_ONCE
from nanorl.io.terminal import say
from nanorl.io.trees import tensors_of
from nanorl.losses import IGNORE
from nanorl.model import EMBEDDING, Arch, Params, layers
from nanorl.rollout import Reply
from nanorl.run import Example
from nanorl.runtime.evaluate import in_process
from nanorl.runtime.run import FullRun, problem_seed
from nanorl.runtime.setup import has_reference, to_train
from nanorl.runtime.steps import usual_numbers
from nanorl.text.data import examples_before, take
from nanorl.text.tokenizer import decode
from nanorl.weights.configs import shapes_of
from nanorl.weights.hf import open_model

GIB = 2**30
OVERHEAD = {
    "cpu": (0.8 if torch.version.cuda else 0.5) * GIB,  # Python and torch, whose CUDA build loads more libraries
    "cuda": 2 * GIB,  # CUDA's context and NCCL's buffers
}


def preview(run: FullRun) -> None:
    """Print the first step's first rows, with what trains between ⟦ and ⟧, and how the sources are mixed."""
    lengths, examples = run.data.lengths, take(run.data, usual_numbers(run, 0)[:3])
    if run.env and run.algo.samples:
        show_samples(run, play_one_turn(run, examples))
    else:
        show_samples(run, [sample for example in examples for sample in example.samples])
        if run.env and run.questions:
            play_one_turn(in_process(run), take(run.questions, np.arange(1)))
    low, median, high, most = np.percentile(lengths, [0, 50, 95, 100])
    say("⟦Trained tokens⟧ are marked.")
    if most > 1:  # or `reset` writes all the prompts
        say(f"Tokens an example: min {low:.0f}, median {median:.0f}, 95% {high:.0f}, max {most:.0f}.")
    if len(run.data.files) > 1 and not run.algo.choose:
        show_mix(run)


def show_samples(run: FullRun, samples: list) -> None:
    for sample in samples:
        spans = groupby(zip(map(int, sample.ids), np.array(sample.labels) != IGNORE), key=lambda token: token[1])
        texts = [(decode(run.source.tokenizer, (id for id, _ in span)), trained) for trained, span in spans]
        say("".join(f"⟦{text}⟧" if trained else text for text, trained in texts) + "\n" + "-" * 40)


def play_one_turn(run: FullRun, examples: list[Example]) -> list[Episode]:
    """An episode of each example, after a made-up reply and the environment's answer to it."""
    cfg, tokenizer = replace(run.cfg, group_size=1), run.source.tokenizer
    ids = tokenizer.literal.encode("A made-up reply.", add_special_tokens=False).ids + [tokenizer.stops[0]]
    episodes = {i: Episode(e.samples[0].ids.tolist(), e.samples[0].labels.tolist()) for i, e in enumerate(examples)}
    seeds = [problem_seed(run, example, 0) for example in examples]
    with conversations(run.env, tokenizer, cfg, examples, seeds) as (opened, respond):
        played = respond({i: with_reply(episode, Reply(ids, [], True)) for i, episode in (episodes | opened).items()})
    for episode in list(played.values())[:1]:
        say(f"For a made-up reply, the environment gave the reward {episode.reward} and the numbers {episode.numbers}.")
    return list(played.values())


def show_mix(run: FullRun) -> None:
    sizes = [len(file.index) for file in run.data.files]
    total = examples_before(len(run.data), run.cfg.batch_size, run.steps)
    weights = run.cfg.data_weights or sizes
    for file, size, share in zip(run.data.files, sizes, np.divide(weights, sum(weights))):
        say(f"{file.path}: {size:,} examples, {share:.1%} of the mix, each seen {share * total / size:.3g} times.")


def shapes_only(config: dict, arch: Arch | None = None) -> Params:
    shapes = shapes_of(config, arch or Arch(()))
    return {name: torch.empty(shape, device="meta") for name, shape in shapes.items()}


def count(params: Params) -> int:
    return sum(tensor.numel() for tensor in params.values())


def kept_by_layer(run: FullRun, layer: Params) -> int:
    """How many numbers a layer keeps of each token for the backward pass."""
    width, queries, keys = (len(layer[f"self_attn.{name}_proj.weight"]) for name in "oqk")
    attention = 6 * width + 3 * queries + 2 * keys  # with both norms
    if "mlp.gate.weight" not in layer:
        return attention + 4 * len(layer["mlp.up_proj.weight"])
    return attention + run.source.arch.experts_per_token * (4 * len(layer["mlp.experts.0.up_proj.weight"]) + 3 * width)


def per_layer(run: FullRun, weights: Params) -> tuple[list[int], int]:
    """The numbers that each layer keeps of a token for the backward pass, and the width of all layers' keys.

    For transformers' code both are rough. Its layers keep about 1.5 times what goes into and out of their matrices.
    """
    if not (bridge := bridge_of(run)):
        blocks = layers(weights)
        return [kept_by_layer(run, p) for p in blocks], sum(len(p["self_attn.k_proj.weight"]) for p in blocks)
    blocks = [names.values() for path, (_, names) in bridge.blocks.items() if path] or [bridge.names.values()]
    sides = {name: sum(tensor.shape[-2:]) for name, tensor in weights.items() if tensor.ndim > 1}
    config, kept = run.source.text_config, [int(1.5 * sum(sides.get(name, 0) for name in names)) for names in blocks]
    heads = config.get("num_attention_heads", 1)
    return kept, len(blocks) * config["hidden_size"] * config.get("num_key_value_heads", heads) // heads


def micro_batch_tokens(run: FullRun, ranks: int) -> float:
    """The tokens in a micro-batch. A step may have too few to fill one."""
    cfg, lengths = run.cfg, run.data.lengths
    replies = cfg.group_size * (run.compute.longest - lengths.max()) if run.algo.samples else 0
    share = lengths.max() + replies + (math.ceil(cfg.batch_size / ranks) - 1) * (lengths.mean() + replies)
    return min(share, run.compute.layout.width)


def estimate(run: FullRun, ranks: int) -> dict[str, float]:
    """The bytes on the device for each purpose, from shapes alone."""
    cfg, compute, weights = run.cfg, run.compute, shapes_only(run.source.config, run.arch)
    size, device = compute.dtype.itemsize, compute.layout.device.type
    trained = {name: tensor.to("meta", torch.float32) for name, tensor in to_train(run, weights).items()}
    optimizer = sum(tensor.nbytes for tensor in tensors_of(run.algo.optimizer.init(trained)).values())
    parts = ranks if cfg.shard else 1
    state = (4 * count(trained) + optimizer) / parts

    frozen = [run.source] if cfg.lora_rank or has_reference(run) else []
    frozen += [run.teacher_source] if run.teacher_source else []
    frozen += [open_model(spec, run.origins, cfg.model_impl) for spec in cfg.reward if names_a_model(spec)]

    tokens, (kept, keys) = micro_batch_tokens(run, ranks), per_layer(run, weights)
    vocab, width = weights[EMBEDDING].shape
    per_token = len(kept) * width + 2 * max(kept) if cfg.recompute else sum(kept)
    logits = min(tokens * vocab, LOGITS_AT_ONCE[device] * (8 if compute.compiled else 1))
    per_logit = (2 * size if compute.compiled else 2 * size + 12) * (2 if run.algo.teacher else 1)

    replies = cfg.group_size * math.ceil(cfg.batch_size / ranks) if run.algo.samples else 0
    cached = min(replies, cfg.decode_rows) * compute.longest if cfg.rollout == "torch" else 0
    if compute.compiled and device == "cuda":  # the cache then also serves evaluation, and stays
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


def show_estimate(run: FullRun) -> None:
    parts, dtype = estimate(run, world_size()), str(run.compute.dtype).removeprefix("torch.")
    where = f"{world_size()} x {run.compute.layout.device.type}, {dtype}"
    say(f"Estimated memory of a rank, on {where}: {sum(parts.values()) / GIB:.1f} GiB.")
    for name, size in parts.items():
        if size:
            say(f"  {size / GIB:6.2f}  {name}")
    split = replace(run, cfg=replace(run.cfg, shard=True))
    totals = [f"{sum(estimate(split, ranks).values()) / GIB:.1f} GiB on {ranks}" for ranks in (2, 8)]
    say(f"With --shard: {' ranks, '.join(totals)}.")
