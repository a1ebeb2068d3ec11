"""All that stays the same during a run, and how it is set up. Cheap checks come before long work."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from threading import RLock
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nanorl.algorithm import Algorithm, check_flags, check_sampling, ignored_flags
from nanorl.cache import read_example
from nanorl.compute import Compute, choose_compute, frozen, jit, keep_freed_memory
from nanorl.config import Config
from nanorl.data import Dataset, steps_per_epoch
from nanorl.distributed import all_sum, gather, world_size
from nanorl.encoders import is_prompt
from nanorl.environments import tools_on_offer
from nanorl.episodes import Generate
from nanorl.errors import require
from nanorl.files import load_function
from nanorl.forward import Outputs, detached, forward, sampled_logprobs
from nanorl.hf import Source, fingerprint, read_weights
from nanorl.inputs import has_chats, input_digests, open_data, open_models, unknown_markers
from nanorl.lora import merge, new_adapter, new_token_rows, with_token_rows
from nanorl.model import EMBEDDING, Model, Params
from nanorl.optim import CRITIC, State, new_state, split_critic
from nanorl.origins import Origins, last_saved, on_hub
from nanorl.packing import Batch, Updates, distinct, per_token
from nanorl.report import say
from nanorl.rewards import Reward, load_rewards
from nanorl.rollout import Engine, Sampler, torch_rollout
from nanorl.rounding import rounded
from nanorl.servers import check_server, loaded_server, mismatch, server_rollout
from nanorl.sharding import from_rows, own_rows, sharded, whole
from nanorl.tokenizer import decode


@dataclass
class Saves:
    """A signal saves from another thread, so saves and updates take turns."""

    lock: Any = field(default_factory=RLock)
    step: int = 0  # the newest that this rank has saved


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
    working: Params = field(default_factory=dict)  # in 16 bits or under --shard, the whole weights that compute
    library: bool = False  # whether `fit` started it, and not a command
    origins: Origins = field(default_factory=dict)  # of the models that it reads
    token_ids: tuple[int, ...] = ()  # under LoRA, the tokens whose embeddings train too
    env: Callable | None = None  # --env
    inputs: dict[str, str] = field(default_factory=dict)  # a digest of each that it reads, for a resume to compare
    mesh: Any = None  # under --shard, the ranks that the state is split over
    saves: Saves = field(default_factory=Saves)


def working_copy_(run: Run, masters: Params) -> Params:
    """The trained weights in the compute type. They always land in the same tensors, which a CUDA graph reads."""
    for name, tensor in run.working.items():
        tensor.copy_(whole(masters[name], tensor.dtype))
    return run.working or masters


def policy(run: Run, params: Params) -> Model:
    trained = rounded(split_critic(params)[0], run.compute.dtype)
    return Model(run.source.arch, with_token_rows(run.base | trained, run.token_ids))


def merged_policy(run: Run, params: Params) -> Model:
    """The policy in plain weights. In 16 bits, a merged adapter is right only on average."""
    trained = rounded(split_critic(params)[0], run.compute.dtype)
    return Model(run.source.arch, with_token_rows(merge(run.base, trained), run.token_ids))


def critic(run: Run, params: Params) -> Model:
    return Model(run.source.arch, run.base | rounded(split_critic(params)[1], run.compute.dtype))


def loaded_engine(run: Run, params: Params) -> Generate:
    """The engine with the policy's weights, for all of a step's turns. Only the built-in one knows of adapters."""
    kind = getattr(run.engine, "func", None)
    weights = (policy if kind is torch_rollout else merged_policy)(run, params).params
    if kind is server_rollout:
        return loaded_server(run.cfg, run.source, run.compute, run.sampler, weights)
    return partial(run.engine, weights)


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


def plan(cfg: Config, algo: Algorithm, functions: dict | None = None) -> Run:
    """All of a run but the policy's and the teacher's weights, which a dry run does without."""
    check_flags(cfg, algo)
    saved = last_saved(cfg.out)
    origins = {name: origin for name, origin in saved.get("origins", {}).items() if on_hub(origin)}
    source, teacher = open_models(cfg, algo, origins)
    inputs: dict[str, str] = {}
    rewards = {} if cfg.dry_run else load_rewards(cfg.reward, choose_compute(cfg), functions, origins, cfg, inputs)
    env = (functions or {}).get(cfg.env) or load_function(cfg.env) if cfg.env else None
    data, held_out, questions = open_data(cfg, algo, source.tokenizer, env)
    if not algo.samples and is_prompt(read_example(data.shards[0], 0)[0]):
        algo = replace(algo, samples=True)
    check_sampling(cfg, algo, bool(tools_on_offer(env)))
    chats = has_chats(algo, data, source.tokenizer)
    if ignored := ignored_flags(cfg, algo, bool(source.arch.experts_per_token), chats or bool(questions)):
        say(f"warning: this run of --algo {cfg.algo} ignores {', '.join(ignored)}.")
    longest = max(int(dataset.lengths.max()) for dataset in (data, held_out) if dataset)
    new = cfg.max_new_tokens if algo.samples else 0
    if env and algo.samples:  # an episode may grow to --max-len before its last turn
        new += max(cfg.max_len - longest, 0)
    if min(longest, cfg.max_len) + new > (context := source.config.get("max_position_embeddings", math.inf)):
        say(f"warning: some samples may be longer than the model's context of {context} tokens.")
    spare = cfg.group_size * (new + 1) if new else 0
    compute = choose_compute(cfg, longest + new, spare, most=cfg.batch_size * (longest + spare))
    vocab = source.tokenizer.size
    token_ids = unknown_markers(source) if cfg.lora_rank and chats and not algo.classifier else ()
    if saved:  # a resumed run keeps its own, which an earlier release chose in another way
        if token_ids and not saved.get("token_ids"):
            say("warning: this run's adapter lacks the end of turn's embedding, so it will hardly learn to stop.")
            say(f"  A new run has it, and can start from this one: --model {cfg.out}")
        vocab, token_ids = saved.get("vocab", vocab - len(source.tokenizer.late)), tuple(saved.get("token_ids", ()))
    sampler = Sampler(vocab, source.tokenizer.stops, cfg.temperature, cfg.top_k, cfg.top_p)
    engine = partial(torch_rollout, source.arch, compute, sampler, kept={})
    if cfg.rollout != "torch":
        engine = partial(server_rollout, cfg, source, compute, sampler)
        algo = replace(algo, prepare=partial(with_server_check, algo.prepare))
    steps = math.ceil((cfg.epochs or 1) * steps_per_epoch(len(data.lengths), cfg.batch_size))
    steps = steps if cfg.steps is None else cfg.steps
    say(f"{cfg.algo} on {cfg.model}: {len(data.lengths):,} examples, {steps:,} steps of {cfg.batch_size}.")
    run = Run(cfg, algo, source, compute, sampler, steps, data, held_out, questions, rewards, engine, teacher)
    inputs |= input_digests(cfg, data, held_out or questions, functions or {})
    return replace(run, origins=origins, token_ids=token_ids, env=env, inputs=inputs)


def has_reference(run: Run) -> bool:
    """Under LoRA the base is the reference, at no cost in memory, so a server is always checked against it."""
    return run.algo.reference and run.cfg.beta > 0 or bool(run.cfg.lora_rank and run.cfg.rollout_url)


def to_train(run: Run, weights: Params) -> Params:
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
    return params | new_token_rows(weights, run.token_ids)


def trainable(run: Run, weights: Params) -> Params:
    """The master weights: copies in fp32 on the device, and under --shard only this rank's rows."""

    def master(tensor: Tensor) -> Tensor:
        rows = tensor if run.mesh is None else tensor[own_rows(len(tensor))]
        rows = rows.to(run.compute.layout.device, torch.float32, copy=True)
        return rows if run.mesh is None else from_rows(rows, tensor.shape, run.mesh)

    return {name: master(tensor) for name, tensor in to_train(run, weights).items()}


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
        "eval-share": cfg.eval_share if cfg.data and not cfg.eval_data else 0.0,
    }
    refers = has_reference(run)
    start = frozen(weights, run.compute) if refers or cfg.lora_rank else {}
    run = replace(run, base=start if cfg.lora_rank else {}, reference=Model(run.source.arch, start) if refers else None)
    if run.teacher_source:
        teacher = read_weights(run.teacher_source)
        identity["teacher"] = fingerprint(run.teacher_source, teacher)
        run = replace(run, teacher=Model(run.teacher_source.arch, frozen(teacher, run.compute)))
    require(all(other == identity for other in gather(identity)), "the ranks differ in their model, data or flags")
    if run.mesh is not None:
        run = replace(run, algo=replace(run.algo, optimizer=sharded(run.algo.optimizer, run.mesh)))
    masters = trainable(run, weights)
    del weights
    state = new_state(masters, run.algo.optimizer)
    if run.compute.dtype != torch.float32 or run.mesh is not None:
        run = replace(run, working={name: whole(tensor, run.compute.dtype) for name, tensor in masters.items()})
    keep_freed_memory()
    count, dtype = sum(t.numel() for t in state.params.values()), str(run.compute.dtype).removeprefix("torch.")
    where = f"{world_size()} x {run.compute.layout.device.type}, {dtype}" + ", compiled" * run.compute.compiled
    where += ", sharded" * (run.mesh is not None)
    if run.token_ids:
        tokens = " ".join(decode(run.source.tokenizer, [id]) for id in run.token_ids)
        say(f"The model's config is a base model's, so the embeddings of {tokens} train beside the adapter.")
    say(f"Training {count:,} parameters on {where}, in {cfg.out}.")
    return replace(run, identity=identity), state
