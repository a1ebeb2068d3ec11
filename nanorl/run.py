"""All that stays the same during a run, and how it is set up. Cheap checks come before long work."""

import hashlib
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nanorl.algorithm import Algorithm, check_flags, check_sampling, ignored_flags
from nanorl.cache import read_example
from nanorl.compute import Compute, choose_compute, frozen, jit, keep_freed_memory
from nanorl.config import Config
from nanorl.data import Dataset, open_dataset, steps_per_epoch
from nanorl.distributed import all_sum, gather, world_size
from nanorl.encoders import encode_prompt, is_prompt
from nanorl.errors import require
from nanorl.files import digest
from nanorl.forward import Outputs, detached, forward, sampled_logprobs
from nanorl.hf import Source, fresh_source, is_classifier, open_source, read_weights
from nanorl.lora import merge, new_adapter
from nanorl.model import EMBEDDING, Model, Params
from nanorl.optim import CRITIC, State, new_state, split_critic
from nanorl.packing import Batch, Updates, distinct, per_token
from nanorl.report import say
from nanorl.rewards import Reward, load_rewards
from nanorl.rollout import Engine, Sampler, torch_rollout
from nanorl.rounding import round_stochastically, rounded
from nanorl.servers import check_server, mismatch, server_rollout
from nanorl.tasks import task_files
from nanorl.tokenizer import Tokenizer


@dataclass(frozen=True)
class Run:
    cfg: Config
    algo: Algorithm
    source: Source
    compute: Compute
    sampler: Sampler
    steps: int
    data: Dataset
    held_out: Dataset | None  # for the held-out loss
    questions: Dataset | None  # held-out prompts, whose greedy answers are scored
    rewards: dict[str, Reward]
    engine: Engine
    teacher_source: Source | None
    # `load_weights` fills in the rest.
    base: Params = field(default_factory=dict)  # under LoRA, the weights that are not trained
    reference: Model | None = None  # the starting policy
    teacher: Model | None = None
    identity: dict = field(default_factory=dict)  # what a resumed run must share with its checkpoint
    working: Params = field(default_factory=dict)  # in 16 bits, where `working_copy_` puts the trained weights
    library: bool = False  # whether `fit` started it, and not a command


def working_copy_(run: Run, masters: Params) -> Params:
    """The trained weights in the compute type. They always land in the same tensors, which a CUDA graph reads."""
    for name, tensor in run.working.items():
        tensor.copy_(round_stochastically(masters[name], tensor.dtype))
    return run.working or masters


def policy(run: Run, params: Params) -> Model:
    return Model(run.source.arch, run.base | rounded(split_critic(params)[0], run.compute.dtype))


def merged_policy(run: Run, params: Params) -> Model:
    """The policy in plain weights. In 16 bits, a merged adapter is right only on average."""
    return Model(run.source.arch, merge(run.base, rounded(split_critic(params)[0], run.compute.dtype)))


def critic(run: Run, params: Params) -> Model:
    return Model(run.source.arch, run.base | rounded(split_critic(params)[1], run.compute.dtype))


def infer(run: Run, read: Callable, model: Model, batch: Batch) -> Any:
    """`read(run, outputs, batch)` for a model that is not being trained, compiled as a loss is."""
    return jit(read, run.compute)(run, detached(forward(model, run.compute, batch), batch, run.compute), batch)


def policy_logprobs(run: Run, out: Outputs, batch: Batch) -> tuple[Tensor, ...]:
    """Log-probs [N] and entropies [N] of sampled tokens, at the sampler's temperature."""
    return sampled_logprobs(out, batch, run.sampler.vocab, run.cfg.temperature)


def total_weight(run: Run, batches: list[Batch]) -> float:
    """What a term's sum is divided by: the weights of these micro-batches and of the other ranks'."""
    return sum(gather(float(sum(run.algo.weight(batch).sum() for batch in batches))))


def loss_denominator(run: Run, batches: list[Batch], total: float) -> float:
    """What the loss's sum is divided by: the `total` weight, unless the algorithm has its own denominator."""
    own = run.algo.denominator
    return sum(gather(float(sum(own(run, batch) for batch in batches)))) if own else total


def with_server_check(prepare: Callable, run: Run, params: Params, examples: list, step: int) -> tuple[Updates, dict]:
    """`prepare`, and then a check that the server which sampled has the trainer's weights."""
    updates, metrics = prepare(run, params, examples, step)
    if getattr(run.engine, "func", None) is torch_rollout:  # as for held-out rows
        return updates, metrics
    parts = []
    for batch in distinct(updates):
        if (sampled := batch.extra.get("sampled")) is not None:
            old = (
                batch.extra["old"]
                if "old" in batch.extra
                else infer(run, policy_logprobs, policy(run, params), batch)[0]
            )
            logps = {"server_gap": old, "server_gap_to_reference": batch.extra.get("reference")}
            gaps = {name: mismatch(run.cfg, logp, sampled).sum() for name, logp in logps.items() if logp is not None}
            parts.append(gaps | {"tokens": per_token(batch).sum()})
    sums = all_sum(parts)
    tokens = sums.pop("tokens", 0)
    means = {name: value / tokens for name, value in sums.items()}
    check_server(run.cfg, means, tokens)
    return updates, metrics | means


def open_models(cfg: Config, algo: Algorithm) -> tuple[Source, Source | None]:
    """The policy and the teacher, without their weights."""
    source = fresh_source(cfg.shape or {}, cfg.tokenizer) if cfg.model == "tiny" else open_source(cfg.model)
    teacher = open_source(cfg.teacher) if cfg.teacher else None
    require(algo.classifier or not is_classifier(source.config), f"{cfg.model} is not a language model")
    if teacher:
        require(not is_classifier(teacher.config), f"{cfg.teacher} is not a language model")
        ours, theirs = (model.tokenizer.backend.get_vocab().items() for model in (source, teacher))
        require(ours == theirs, f"--teacher {cfg.teacher} has other tokens, such as {sorted(ours ^ theirs)[:2]}")
    if source.tokenizer.note:
        say(source.tokenizer.note)
    if source.arch.experts_per_token == 1 and source.arch.renormalise:
        say("warning: with one expert a token, norm_topk_prob cuts the router off from the language loss.")
    return source, teacher


def open_data(cfg: Config, algo: Algorithm, tokenizer: Tokenizer) -> tuple[Dataset, Dataset | None, Dataset | None]:
    """The training data, the held-out data and the held-out questions."""
    files, held_files = cfg.data, cfg.eval_data
    if not files:
        train, held = task_files(cfg.cache_dir)
        files, held_files = (train,), held_files or (held,)
    data, held_out, questions = open_dataset(files, algo.encode, tokenizer, cfg, cfg.tokenize_fn), None, None
    if held_files and not algo.rewards:
        held_out = open_dataset(held_files, algo.encode, tokenizer, cfg, cfg.tokenize_fn)
    if held_files and cfg.reward and not algo.classifier:
        # --max-len may be a pretraining window, far shorter than the prompts.
        questions = open_dataset(held_files, encode_prompt, tokenizer, replace(cfg, max_len=max(cfg.max_len, 1024)))
    return data, held_out, questions


def plan(cfg: Config, algo: Algorithm, functions: dict | None = None) -> Run:
    """All of a run but the policy's and the teacher's weights, which a dry run does without."""
    check_flags(cfg, algo)
    source, teacher = open_models(cfg, algo)
    rewards = {} if cfg.dry_run else load_rewards(cfg.reward, choose_compute(cfg), functions)
    data, held_out, questions = open_data(cfg, algo, source.tokenizer)
    if not algo.samples and is_prompt(read_example(data.shards[0], 0)[0]):
        algo = replace(algo, samples=True)
    check_sampling(cfg, algo)
    if ignored := ignored_flags(cfg, algo, experts=bool(source.arch.experts_per_token)):
        say(f"warning: this run of --algo {cfg.algo} ignores {', '.join(ignored)}.")
    longest = max(int(dataset.lengths.max()) for dataset in (data, held_out) if dataset)
    new = cfg.max_new_tokens if algo.samples else 0
    if min(longest, cfg.max_len) + new > (context := source.config.get("max_position_embeddings", math.inf)):
        say(f"warning: some samples may be longer than the model's context of {context} tokens.")
    spare = cfg.group_size * (new + 1) if new else 0
    compute = choose_compute(cfg, longest + new, spare, most=cfg.batch_size * (longest + spare))
    sampler = Sampler(source.tokenizer.size, source.tokenizer.stops, cfg.temperature, cfg.top_k, cfg.top_p)
    engine = partial(torch_rollout, source.arch, compute, sampler, kept={})
    if cfg.rollout != "torch":
        engine = partial(server_rollout, cfg, source, compute, sampler)
        algo = replace(algo, prepare=partial(with_server_check, algo.prepare))
    steps = math.ceil((cfg.epochs or 1) * steps_per_epoch(len(data.lengths), cfg.batch_size))
    steps = steps if cfg.steps is None else cfg.steps
    say(f"{cfg.algo} on {cfg.model}: {len(data.lengths):,} examples, {steps:,} steps of {cfg.batch_size}.")
    return Run(cfg, algo, source, compute, sampler, steps, data, held_out, questions, rewards, engine, teacher)


def fingerprint(source: Source, weights: Params) -> str:
    """Identifies a model by its contents, wherever it lies."""
    described = digest([source.config, source.tokenizer.backend.get_vocab(), source.tokenizer.template])
    hashed = hashlib.sha256(described.encode())
    for name in sorted(weights) if source.name else []:  # a fresh model is its config and the seed
        hashed.update(weights[name].flatten().view(torch.uint8).numpy().data)
    return hashed.hexdigest()


def trainable(run: Run, weights: Params) -> Params:
    """The weights or an adapter. A classifier has a score head, and a critic is a copy of them that has one."""
    cfg, width = run.cfg, weights[EMBEDDING].shape[1]
    params = new_adapter(weights, cfg.lora_rank, cfg.lora_targets, cfg.seed) if cfg.lora_rank else weights
    score = weights.get(
        "score.weight", torch.tensor(np.random.RandomState(cfg.seed).normal(0, 0.1 / width, (1, width)))
    )
    scorer = {name: tensor for name, tensor in params.items() if name != "lm_head.weight"} | {"score.weight": score}
    if run.algo.classifier:
        params = scorer
    if run.algo.critic:
        params = params | {CRITIC + name: tensor for name, tensor in scorer.items()}
    return {name: tensor.to(run.compute.layout.device, torch.float32, copy=True) for name, tensor in params.items()}


def load_weights(run: Run) -> tuple[Run, State]:
    """Add the frozen models to the run, and make the state of step 0."""
    cfg, weights = run.cfg, read_weights(run.source, run.cfg.seed)
    identity = {
        "algo": cfg.algo,
        "model": fingerprint(run.source, weights),
        "data": [shard.info["identity"] for shard in run.data.shards],
        "seed": cfg.seed,
        "batch-size": cfg.batch_size,
        "lora-rank": cfg.lora_rank,
        "lora-targets": cfg.lora_rank and sorted(cfg.lora_targets),
        "teacher": None,
    }
    # Under LoRA the base is the reference, at no cost in memory, and a server is then checked against it too.
    refers = run.algo.reference and cfg.beta > 0 or bool(cfg.lora_rank and cfg.rollout_url)
    start = frozen(weights, run.compute) if refers or cfg.lora_rank else {}
    run = replace(run, base=start if cfg.lora_rank else {}, reference=Model(run.source.arch, start) if refers else None)
    if run.teacher_source:
        teacher = read_weights(run.teacher_source)
        identity["teacher"] = fingerprint(run.teacher_source, teacher)
        run = replace(run, teacher=Model(run.teacher_source.arch, frozen(teacher, run.compute)))
    require(all(other == identity for other in gather(identity)), "the ranks differ in their model, data or flags")
    state = new_state(trainable(run, weights), run.algo.optimizer)
    if run.compute.dtype != torch.float32:
        run = replace(run, working=rounded(state.params, run.compute.dtype))
    keep_freed_memory()
    count, dtype = sum(t.numel() for t in state.params.values()), str(run.compute.dtype).removeprefix("torch.")
    where = f"{world_size()} x {run.compute.layout.device.type}, {dtype}" + ", compiled" * run.compute.compiled
    say(f"Training {count:,} parameters on {where}, in {cfg.out}.")
    return replace(run, identity=identity), state
