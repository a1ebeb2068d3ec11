"""Setting up a run from its settings. Cheap checks come before long work."""

import ctypes
import datetime
import math
import platform
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from nanorl.bridge.module import bridge_of
from nanorl.compute import Compiler, Compute
from nanorl.config import Config, Hardware
from nanorl.distributed import gather, is_sharded, world_size
from nanorl.envs.episodes import World, connected, tools_on_offer
from nanorl.envs.rewards import load_rewards
from nanorl.envs.servers import server_engine
from nanorl.errors import blame, require
from nanorl.io.files import load_function
from nanorl.io.privacy import is_private
from nanorl.io.processes import local_device
from nanorl.io.terminal import say
from nanorl.lora import new_adapter, new_token_rows
from nanorl.model import EMBEDDING, Model, Params
from nanorl.optim import CRITIC, State
from nanorl.packing import Layout
from nanorl.rounding import rounded
from nanorl.run import Algorithm, Run, torch_engine
from nanorl.runtime.defaults import WARMUP, as_started, for_model, sampler_for, with_defaults, with_learning_rate
from nanorl.runtime.flags import check_flags, check_sampling, ignored_flags
from nanorl.runtime.folder import Folder
from nanorl.runtime.inputs import added_tokens, has_chats, input_digests, open_data, open_models, untrained_markers
from nanorl.sharding import by_rows, placed
from nanorl.step import steps_per_epoch
from nanorl.text.encoders import is_prompt
from nanorl.text.messages import has_prompt
from nanorl.text.tokenizer import decode
from nanorl.trees import copy_of, outline
from nanorl.weights.checkpoints import last_saved
from nanorl.weights.configs import without_head
from nanorl.weights.hf import ModelSpec, fingerprint, frozen, on_hub, read_weights
from nanorl.weights.stages import stages_of

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def choose_compute(cfg: Hardware, longest: int = 0, spare: int = 0, most: int | None = None) -> Compute:
    """The device, the type and the size of a micro-batch.

    No sample or pair is over `longest` tokens. A group may have `spare` more, and a whole step has at most `most`.
    """
    device = local_device()
    cuda = device.type == "cuda"
    usual = "fp32" if not cuda else "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    dtype = DTYPES[usual] if cfg.dtype == "auto" else DTYPES.get(cfg.dtype) or getattr(torch, cfg.dtype)
    compiled = cfg.compile == "on" or cfg.compile == "auto" and cuda
    tokens = cfg.micro_tokens or (8192 if cuda else 2048)
    if compiled and most:  # the compiled head is cut into chunks to suit this size
        tokens = min(tokens, max(most, 1024))
    width = max(tokens, longest + min(spare, longest // 8))  # a little more memory, rather than a long prompt twice
    layout, compiler = Layout(tokens, width, compiled, device), Compiler(on=compiled, required=cfg.compile == "on")
    if cuda:
        torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for each length, and ours always vary
    return Compute(layout, dtype, compiler, cfg.recompute or cfg.shard and world_size() > 1, cfg.decode_rows)


def tune_malloc() -> None:
    """Have glibc keep the memory that tensors free, or each step on the CPU would pay to fault it in again.

    Under --shard it returns every large block instead, since the gaps that gathered layers leave would add up.
    """
    trim_threshold, mmap_threshold, mmap_max = -1, -3, -4  # mallopt's options
    if platform.libc_ver()[0] == "glibc" and not torch.cuda.is_available():
        for option, value in [(mmap_threshold, 2**17)] if is_sharded() else [(trim_threshold, -1), (mmap_max, 0)]:
            ctypes.CDLL(None).mallopt(option, value)


def plan(cfg: Config, algo: Algorithm, functions: dict | None) -> tuple[Run, Folder]:
    """The whole run except the policy's and the teacher's weights, which a dry run does not need."""
    check_flags(cfg, algo)
    saved, given = last_saved(cfg.out), functions or {}
    origins = {name: origin for name, origin in saved.get("origins", {}).items() if on_hub(origin)}
    not_given, (cfg, kept) = cfg.automatic, as_started(cfg, saved)
    cfg = replace(cfg, date=cfg.date or gather(str(datetime.date.today()))[0])  # machines may differ in their day
    source, teacher = open_models(cfg, algo, origins)
    cfg = for_model(cfg, kept, algo, source)
    inputs: dict[str, str] = {}
    rewards = load_rewards(cfg, choose_compute(cfg), given, origins, inputs)
    env = given.get(cfg.env) or load_function(cfg.env) if cfg.env else None
    data, held_out, questions, leaked = open_data(cfg, algo, source.tokenizer, env, saved)
    if not algo.samples and is_prompt(data[0][0]):
        algo = replace(algo, samples=True)
    check_sampling(cfg, algo, bool(tools_on_offer(env)))
    chats = has_chats(algo, data, source.tokenizer)
    if ignored := ignored_flags(cfg, algo, bool(source.arch.experts_per_token), chats or bool(questions), not_given):
        say(f"warning: this run of --algo {cfg.algo} ignores {', '.join(ignored)}.")
    vocab, token_ids = vocabulary(source, saved, cfg.lora_rank > 0 and chats and not algo.classifier, cfg.out)
    steps = math.ceil((cfg.epochs or 1) * steps_per_epoch(len(data), cfg.batch_size))
    steps = steps if cfg.steps is None else cfg.steps
    cfg = with_defaults(cfg, kept, warmup=int(WARMUP * steps))
    inputs |= input_digests(cfg, data, held_out or questions, given)
    world = World(source.tokenizer, rewards, env)
    folder = Folder(Path(cfg.out or ""), source, teacher, world, data, held_out, questions, origins, inputs, functions)
    folder.kept, folder.leaked, folder.private = kept, leaked, any(map(is_private, [*cfg.data, *cfg.eval_data]))
    sampler, compute = sampler_for(cfg, source, vocab), compute_for(cfg, algo, folder)
    engine = partial(server_engine, source, world) if cfg.rollout_url else partial(torch_engine, lasting={})
    run = Run(cfg=cfg, algo=algo, arch=source.arch, sampler=sampler, steps=steps, data=data, compute=compute)
    announce(run, folder, chats)
    return connected(replace(run, token_ids=token_ids, load_engine=engine), world), folder


def vocabulary(source: ModelSpec, saved: dict, adapts_chats: bool, out: str | None) -> tuple[int, tuple[int, ...]]:
    """How many tokens can be sampled, and those whose embeddings train under LoRA. A resumed run keeps its own."""
    size, token_ids = source.tokenizer.size, untrained_markers(source) if adapts_chats else ()
    if not saved:
        return size, token_ids
    if token_ids and not saved["token_ids"]:
        say("warning: this run's adapter lacks the end of turn's embedding, so it will hardly learn to stop.")
        say(f"  A new run has it, and can start from this one: --model {out}")
    return saved["vocab"] or size - len(source.tokenizer.late), tuple(saved["token_ids"])


def announce(run: Run, folder: Folder, chats: bool) -> None:
    cfg, data, longest, context = run.cfg, run.data, folder.longest, folder.source.context
    listed = cfg.data or has_prompt(data[0][1]) or not run.algo.samples
    examples = f"{len(data):,} examples" if listed else "new problems"
    say(f"{cfg.algo} on {cfg.model}: {examples}, {run.steps:,} steps of {cfg.batch_size}.")
    if chats and not cfg.truncates:
        replies = f", and a reply {cfg.max_new_tokens:,}" * bool(run.algo.samples or folder.questions)
        say(f"A sample may have {cfg.max_len:,} tokens{replies}.")
    if min(cfg.max_len, longest + most_added(cfg, run.algo, longest)) > context:
        say(f"warning: --max-len lets samples exceed {context:,} tokens, the model's context. See docs/data.md.")


def compute_for(cfg: Config, algo: Algorithm, folder: Folder) -> Compute:
    longest, new = folder.longest, most_added(cfg, algo, folder.longest)
    spare = cfg.group_size * (new + 1) if new else 0
    compute = choose_compute(cfg, longest + new, spare, most=cfg.batch_size * (longest + spare))
    return replace(compute, cache_shape=cache_shape(cfg, algo, folder))


def most_added(cfg: Config, algo: Algorithm, prompt: int) -> int:
    """The tokens that sampling may add to a prompt. An episode may grow to --max-len before its last turn."""
    return cfg.max_new_tokens + (max(cfg.max_len - prompt, 0) if cfg.env else 0) if algo.samples else 0


def cache_shape(cfg: Config, algo: Algorithm, folder: Folder) -> tuple[int, int]:
    """The slots and the most tokens of a KV cache that serves both training and evaluation."""
    group = cfg.group_size * algo.samples
    sources = (folder.data, cfg.batch_size, 0 if cfg.rollout_url else group), (folder.held_out, 256, group)
    slots = tokens = 0
    for data, most, replies in [*sources, (folder.questions, math.inf, cfg.eval_samples or 1)]:
        if data and replies:
            slots = max(slots, replies * math.ceil(min(most, len(data)) / world_size()))
            tokens = max(tokens, int(data.lengths.max()), cfg.max_len if cfg.env else 0)
    return min(slots, cfg.decode_rows), tokens + cfg.max_new_tokens


def has_reference(run: Run) -> bool:
    """Under LoRA the base is the reference, at no cost in memory, so a server is always checked against it."""
    return run.algo.reference and run.cfg.beta > 0 or bool(run.cfg.lora_rank and run.cfg.rollout_url)


def adapter_for(run: Run, weights: Params) -> Params:
    """Other families name their projections in other ways, so for them the default --lora-targets stands for all."""
    cfg, bridge = run.cfg, bridge_of(run)
    layers = [f"{path}.weight" for path in bridge.linears] if bridge else [n for n in weights if "_proj.weight" in n]
    targets, found = cfg.lora_targets, {name.split(".")[-2] for name in layers}
    if bridge and targets == Config.lora_targets:
        targets = (*(name for name in targets if name in found), *sorted(found - set(targets)))
    require(found, f"--lora-rank: {cfg.model} has no plain linear layers to adapt")
    with blame(f"{cfg.model}, whose projections are {', '.join(sorted(found))}"):
        return new_adapter({name: weights[name] for name in layers}, cfg.lora_rank, targets, cfg.seed)


def to_train(run: Run, weights: Params) -> Params:
    """The weights or an adapter. A classifier has a score head, and a critic is a copy of them that has one."""
    cfg, width = run.cfg, weights[EMBEDDING].shape[1]
    params = adapter_for(run, weights) if cfg.lora_rank else weights
    new_score = np.random.RandomState(cfg.seed).normal(0, 0.1 / width, (1, width))
    score = weights.get("score.weight", torch.tensor(new_score))
    scorer = without_head(params) | {"score.weight": score}
    if run.algo.classifier:
        params = scorer
    if run.algo.critic:
        params = params | {CRITIC + name: tensor for name, tensor in scorer.items()}
    return params | new_token_rows(weights, run.token_ids)


def load_weights(run: Run, folder: Folder) -> tuple[Run, State]:
    """Give the run its frozen models and the folder its identity, and make the state of step 0."""
    weights = read_weights(folder.source, run.cfg.seed)
    run = replace(run, cfg=(cfg := with_learning_rate(run.cfg, folder.kept, run.algo, weights)))
    if cfg.lora_rank:
        folder.stages = stages = stages_of(folder.source, cfg.model_impl)
        if stages and stages.adapters:
            say(f"The adapter will hold the earlier stages of LoRA too, and its base is {stages.base}.")
        if not (run.algo.classifier or last_saved(cfg.out)):  # a resumed run keeps its own
            added = added_tokens(folder.source.tokenizer, folder.data, weights[EMBEDDING])
            run = replace(run, token_ids=tuple(sorted({*run.token_ids, *added})))
    folder.identity = identity = {
        "algo": cfg.algo,
        "model": fingerprint(folder.source, weights),
        "data": [file.info["identity"] for file in folder.data.files],
        "examples": [file.info.get("examples") for file in folder.data.files],  # an old pinned cache has no such digest
        "data-weights": [round(weight / sum(cfg.data_weights), 12) for weight in cfg.data_weights],
        "seed": cfg.seed,
        "batch-size": cfg.batch_size,
        "lora-rank": cfg.lora_rank,
        "lora-targets": cfg.lora_rank and sorted(cfg.lora_targets),
        "teacher": None,
        "eval-share": cfg.eval_share if cfg.data and not cfg.eval_data else 0.0,
    }
    refers, split, device = has_reference(run), is_sharded(), run.compute.layout.device
    start = frozen(weights, run.compute, split) if refers or cfg.lora_rank else {}
    reference = Model(run.arch, start, "the reference") if refers else None
    run = replace(run, base=start if cfg.lora_rank else {}, reference=reference)
    if folder.teacher:
        teacher = read_weights(folder.teacher)
        identity["teacher"] = fingerprint(folder.teacher, teacher)
        run = replace(run, teacher=Model(folder.teacher.arch, frozen(teacher, run.compute, split), "the teacher"))
    require(all(other == identity for other in gather(identity)), "the ranks differ in their model, data or flags")
    masters = {name: placed(tensor, device, torch.float32, split) for name, tensor in to_train(run, weights).items()}
    del weights
    state = State(masters, by_rows(run.algo.optimizer.init(masters)))
    outline(state.optimizer)  # fails now if it cannot be saved
    if run.compute.dtype != torch.float32 and not split:
        state.working = rounded(masters, run.compute.dtype)
    if run.algo.init:
        with torch.no_grad(), blame("the state from `init`"):  # it is copied, since it may be the very weights
            state.algorithm = copy_of(by_rows(run.algo.init(run, state.working or masters)))
    tune_malloc()
    count, dtype = sum(t.numel() for t in state.params.values()), str(run.compute.dtype).removeprefix("torch.")
    where = f"{world_size()} x {device.type}, {dtype}" + ", compiled" * run.compute.compiler.on
    where += ", sharded" * split
    if run.token_ids:
        tokens = " ".join(decode(folder.source.tokenizer, [id]) for id in run.token_ids)
        say(f"The embeddings of {tokens} train beside the adapter, since those tokens are new to the model.")
    say(f"Training {count:,} parameters on {where}, in {cfg.out}.")
    return run, state
