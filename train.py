"""Pretraining, SFT, DPO, reward models, GRPO, PPO and distillation: one table of algorithms and one loop.

    draw(seed, step) ─ prepare ─ pack ─ loss ─ gradient ─ sum over ranks ─ update ─ checkpoint

`prepare` runs once a step, with no gradient, and returns the step's updates, each a list of micro-batches.
`loss` gets the model's outputs at a micro-batch's N trained tokens and averages nothing: the loop does that.
To add an algorithm, add an entry to ALGORITHMS, as the files of docs/examples do. docs/tour.md explains the rest.
"""

from __future__ import annotations  # the compiler cannot trace the annotations of inner functions

import math
import time
from collections.abc import Callable

import torch
from torch import Tensor

import nanorl.runtime as runtime  # the one door to the plumbing: flags, files, text, logs and checkpoints
from nanorl import cosine_lr, dpo_loss, gae, grpo_advantages, kd_loss
from nanorl.compute import jit
from nanorl.distributed import all_reduce_, all_sum, most
from nanorl.experience import as_groups, minibatches, moments, sample_episodes, with_logprobs, with_teacher
from nanorl.forward import Outputs, cross_entropy, detached, forward, logits_of, over_chunks, scores, target_logprobs
from nanorl.losses import bradley_terry_loss, cispo_loss, clipped_loss, kl_estimate, sampler_weight, value_loss
from nanorl.model import Model, Params
from nanorl.optim import State, end_step_, flat_like, l2_norm, leaves_into, update_, views, working_copy_
from nanorl.packing import Batch, Updates, in_step, pack, pair_sums, per_pair, per_token, repack, unpack, with_extra
from nanorl.run import Algorithm, Example, Run, critic, infer, outputs, policy_logprobs, total_weight
from nanorl.runtime import encode_chat, encode_pair, encode_prompt, encode_scored_pair, encode_text
from nanorl.step import Terms, checked, draw, loss_denominator, step_metrics, weighted_sum, with_retries
from nanorl.trees import copy_of

# ── Pretraining and SFT ──


def prepare_rows(run: Run, params: Params, examples: list[Example], step: int) -> tuple[Updates, dict]:
    return [pack([example.samples for example in examples], run.compute.layout)], {}


def next_token_loss(run: Run, out: Outputs, batch: Batch) -> Terms:
    return {"loss": -target_logprobs(out, batch)}


# ── Preferences: DPO and reward models ──


def data_logprobs(run: Run, out: Outputs, batch: Batch) -> Tensor:
    """The log-probs of the data's own tokens. [N]"""
    return target_logprobs(out, batch)


def prepare_dpo(run: Run, params: Params, examples: list[Example], step: int) -> tuple[Updates, dict]:
    updates, _ = prepare_rows(run, params, examples, step)
    return with_extra(updates, lambda batch: {"reference": infer(run, data_logprobs, run.reference, batch)}), {}


def preference_loss(run: Run, out: Outputs, batch: Batch) -> Terms:
    chosen, rejected = pair_sums(data_logprobs(run, out, batch), batch)
    ref_chosen, ref_rejected = pair_sums(batch.extra["reference"], batch)
    ratios, ref_ratios = chosen - rejected, ref_chosen - ref_rejected
    return {"loss": dpo_loss(ratios, ref_ratios, run.cfg.beta), "margin": run.cfg.beta * (ratios - ref_ratios)}


def ranking_loss(run: Run, out: Outputs, batch: Batch) -> Terms:
    chosen, rejected = pair_sums(scores(out), batch)
    return {"loss": bradley_terry_loss(chosen - rejected), "accuracy": chosen > rejected}


# ── Reinforcement learning: GRPO and PPO. P prompts get G episodes each: replies, or with --env several turns. ──


def prepare_grpo(
    run: Run, params: Params, examples: list[Example], step: int, advantages_of: Callable = grpo_advantages
) -> tuple[Updates, dict]:
    """Every sampled token of an episode gets one advantage: how far the episode beat the others from its prompt."""
    episodes = sample_episodes(run, params, examples, step)
    rewards, metrics = run.score(run, examples, episodes)  # [P,G]
    advantages = advantages_of(rewards)  # [P,G]
    groups = as_groups(examples, episodes, advantage=advantages)
    idle = [run.cfg.beta == 0 and not group.any() for group in advantages]
    updates = with_logprobs(run, params, minibatches(run, examples, groups, idle))
    return updates * run.cfg.passes, metrics


def token_advantages(run: Run, value_model: Model, batch: Batch) -> Terms:
    """The reward is given at an episode's last token. GAE and the critic spread it over the others. [N] each"""
    values = scores(forward(value_model, run.compute, batch))
    scored = per_token(batch) * batch.extra["reward"].isfinite()
    mask = unpack(scored, batch)  # [S,L], a row for each episode
    is_last = mask.cumsum(1) == mask.sum(1, keepdim=True)
    rewards = unpack(batch.extra["reward"].nan_to_num(), batch) * is_last
    advantages, returns = (repack(rows, batch) for rows in gae(rewards, unpack(values, batch), mask))
    return {"advantage": advantages, "value": values, "return": returns, "scored": scored}


def prepare_ppo(run: Run, params: Params, examples: list[Example], step: int) -> tuple[Updates, dict]:
    """Each token has an advantage of its own. They are whitened over all ranks."""
    episodes = sample_episodes(run, params, examples, step)
    rewards, metrics = run.score(run, examples, episodes)
    updates = with_logprobs(run, params, minibatches(run, examples, as_groups(examples, episodes, reward=rewards)))
    updates = with_extra(updates, lambda batch: token_advantages(run, critic(run, params), batch))
    mean, variance = moments(updates, "advantage")
    _, of_returns = moments(updates, "return")
    std = math.sqrt(variance + 1e-8)
    updates = with_extra(updates, lambda b: {"advantage": (b.extra["advantage"] - mean) / std * b.extra["scored"]})
    explained = 1 - variance / of_returns if of_returns else math.nan  # advantage = return - value
    return updates * run.cfg.passes, metrics | {"explained_variance": explained}


def policy_terms(run: Run, out: Outputs, batch: Batch) -> tuple[Tensor, Tensor, Terms]:
    """The log-probs of sampled tokens now [N] and before the step's first update [N], and what RL logs of them."""
    logp, entropy = policy_logprobs(run, out, batch)
    old = batch.extra.get("old", logp.detach())
    terms = {"entropy": entropy, "rollout_gap": (logp - batch.extra["sampled"]).abs()}
    terms["approx_kl"] = terms["drift"] = kl_estimate(old, logp)  # logged over all updates, and for the first alone
    if run.reference:
        terms["kl"] = kl_estimate(logp, batch.extra["reference"])
    return logp, old, terms


def surrogate(run: Run, logp: Tensor, old: Tensor, batch: Batch) -> Terms:
    """The policy-gradient loss of each token, and whether its ratio is out of bounds. [N] each"""
    cfg, advantages, ratio = run.cfg, batch.extra["advantage"], (logp - old).exp()
    if cfg.loss == "cispo":
        loss, clipped = cispo_loss(logp, old, advantages, cfg.cispo_cap), ratio > cfg.cispo_cap
    else:
        loss = clipped_loss(logp, old, advantages, cfg.clip_low, cfg.clip_high)
        clipped = (ratio < cfg.clip_low) | (ratio > cfg.clip_high)
    if cfg.sampler_cap:
        loss = loss * sampler_weight(old, batch.extra["sampled"], cfg.sampler_cap)
    return {"loss": loss, "clip_fraction": clipped}


def policy_loss(run: Run, out: Outputs, batch: Batch) -> Terms:
    logp, old, terms = policy_terms(run, out, batch)
    terms |= surrogate(run, logp, old, batch)
    return terms | {"loss": terms["loss"] + run.cfg.beta * terms.get("kl", 0)}


def ppo_loss(run: Run, out: Outputs, batch: Batch) -> Terms:
    terms, extra = policy_loss(run, out, batch), batch.extra
    critic_loss = value_loss(out["values"], extra["value"], extra["return"]) * extra["scored"]
    return terms | {"loss": terms["loss"] + 0.5 * critic_loss, "value_loss": critic_loss}


# ── Distillation ──


def prepare_distill(run: Run, params: Params, examples: list[Example], step: int) -> tuple[Updates, dict]:
    return with_teacher(run, run.teacher, prepare_rows(run, params, examples, step)[0]), {}


def prepare_on_policy(run: Run, params: Params, examples: list[Example], step: int) -> tuple[Updates, dict]:
    """The student samples, and the teacher scores. Agarwal et al. 2023, arXiv:2306.13649."""
    episodes = sample_episodes(run, params, examples, step)
    _, metrics = run.score(run, examples, episodes)
    updates = with_logprobs(run, params, minibatches(run, examples, as_groups(examples, episodes)))
    return with_teacher(run, run.teacher, updates) * run.cfg.passes, metrics


def distill_loss(run: Run, out: Outputs, batch: Batch) -> Terms:
    cfg, vocab, teacher_head = run.cfg, run.sampler.vocab, batch.common["teacher_head"]
    rows = min(len(out["head"]), len(teacher_head))  # the two heads may have different numbers of spare rows

    def chunk(hidden: Tensor, student_head: Tensor, teacher_hidden: Tensor, targets: Tensor) -> Tensor:
        student_logits = logits_of(hidden, student_head[:rows], vocab)
        teacher_logits = logits_of(teacher_hidden, teacher_head[:rows], vocab)
        kd = kd_loss(teacher_logits, student_logits, cfg.kd_temperature, cfg.kd_reverse)[0, :-1]
        return torch.stack([cross_entropy(student_logits, targets), kd], 1)

    ce, kd = over_chunks(chunk, batch, out["hidden"], out["head"], batch.extra["teacher"], batch.targets).T
    terms = policy_terms(run, out, batch)[2] if "sampled" in batch.extra else {}
    return terms | {"loss": cfg.alpha * ce + (1 - cfg.alpha) * kd, "ce": ce, "kd": kd}


# ── The table. Among the defaults, `steps` is for the built-in task; your own data gets one epoch. ──

# fmt: off
ALGORITHMS = {
    "pretrain": Algorithm(encode_text, prepare_rows, next_token_loss, defaults=dict(max_len=1024, steps=30)),
    "sft": Algorithm(encode_chat, prepare_rows, next_token_loss, defaults=dict(steps=30)),
    "dpo": Algorithm(encode_pair, prepare_dpo, preference_loss, per_pair, reference=True, lora_rate=30,
                     defaults=dict(base_lr=1e-6, beta=0.15, steps=30)),
    "reward": Algorithm(encode_scored_pair, prepare_rows, ranking_loss, per_pair, classifier=True,
                        defaults=dict(base_lr=1e-5, steps=50)),
    "grpo": Algorithm(encode_prompt, prepare_grpo, policy_loss, samples=True, rewards=True, reference=True,
                      lora_rate=30, defaults=dict(base_lr=2e-6, beta=0.1, batch_size=4, steps=18)),
    "ppo": Algorithm(encode_prompt, prepare_ppo, ppo_loss, samples=True, rewards=True, reference=True, critic=True,
                     defaults=dict(base_lr=1e-6, beta=0.02, batch_size=4, group_size=4, passes=2, minibatches=2,
                                   max_drift=0.25, steps=16)),
    "distill": Algorithm(encode_chat, prepare_distill, distill_loss, teacher=True, defaults=dict(steps=30)),
    "distill-on-policy": Algorithm(encode_prompt, prepare_on_policy, distill_loss, samples=True, teacher=True,
                                   defaults=dict(alpha=0.0, group_size=1, steps=30)),
}
# fmt: on

# ── The gradient ──


def loss_terms(run: Run, out: Outputs, batch: Batch) -> Terms:
    """The algorithm's terms. A mixture of experts adds its balance term to the loss."""
    terms, balance = run.algo.loss(run, out, batch), run.cfg.balance * out["balance"]
    return terms | {"loss": terms["loss"] + balance, "balance": balance} if run.arch.experts_per_token else terms


def value_and_grad(run: Run, out: Outputs, batch: Batch, free: list[str], scale: Tensor) -> tuple[Terms, Outputs]:
    """The weighted sum of each term, and the gradient of scale·loss with respect to the outputs named in `free`."""

    def weighted_sums(changing: Outputs) -> tuple[Tensor, Terms]:
        terms, weights = loss_terms(run, out | changing, batch), run.algo.weight(batch)
        sums = {name: weighted_sum(term, weights) for name, term in terms.items()}
        return scale * sums["loss"], sums

    grads, sums = torch.func.grad(weighted_sums, has_aux=True)({name: out[name] for name in free})
    return sums, grads


def micro_step_(run: Run, params: Params, batch: Batch, scale: float) -> Terms:
    """The sums of one micro-batch's terms. The gradient of scale·loss is added to the parameters that require one.

    torch.func differentiates the head and the loss, and autograd carries that back through the blocks.
    Split so, one compiled block serves every layer.
    """
    out = outputs(run, params, batch)
    free = [name for name, tensor in out.items() if tensor.requires_grad]
    scale = 0.0 if batch.borrowed else scale  # under --shard, this rank may only be keeping step with the others
    factor = torch.full((), scale, device=batch.ids.device)  # as a tensor, so that a new value compiles nothing
    sums, grads = jit(value_and_grad, run.compute)(run, detached(out, batch, run.compute), batch, free, factor)
    # A batch that was expected to have no gradient skips the blocks' backward pass, unless it has one after all.
    if most(batch.backward or any(grad.any() for grad in grads.values())):
        torch.autograd.backward([out[name] for name in free], [grads[name] for name in free])
    return sums


def gradient_(run: Run, state: State, params: Params, batches: list[Batch], total: float, flat: Tensor) -> dict:
    """Put the clipped gradient of the loss over all micro-batches and ranks in `flat`, and return each term's mean.

    `params` is the working copy of the state's weights, and `total` is the micro-batches' weight.
    """
    scale = state.loss_scale if run.compute.dtype == torch.float16 else 1.0
    denominator = loss_denominator(run, batches, total)

    def accumulate_(run: Run, batches: list[Batch]) -> list[Terms]:
        leaves = leaves_into(views(flat.zero_(), params), params)
        return in_step(lambda batch: micro_step_(run, leaves, batch, scale / denominator), batches)

    sums = all_sum(with_retries(accumulate_, run, state, batches))  # if the compiler fails or memory runs out
    all_reduce_(flat)
    norm = l2_norm(flat) / scale
    if not math.isfinite(norm) and math.isfinite(sums["loss"]) and scale > 1:  # fp16 overflowed: try a lower scale
        state.loss_scale /= 2
        return gradient_(run, state, params, batches, total, flat)
    flat *= min(1.0, run.cfg.grad_clip / (norm + 1e-6)) / scale
    means = {name: value / total for name, value in sums.items()}
    return means | {"loss": sums["loss"] / denominator, "grad_norm": norm}


# ── The loop ──


def step_(run: Run, state: State, flat: Tensor) -> None:
    """Draw examples, prepare their updates, and apply each. All ranks see the same means, so take the same branches."""
    cfg, algo, started, applied = run.cfg, run.algo, time.perf_counter(), state.updates
    peaks = cfg.lr, cfg.lr if cfg.critic_lr is None else cfg.critic_lr
    lr, critic_lr = (cosine_lr(state.step, peak, run.steps, cfg.warmup, cfg.lr_floor) for peak in peaks)
    params = working_copy_(state, run.compute)
    own = copy_of(state.algorithm)  # None, unless the algorithm has `init`
    examples = draw(run, state.step, own=own)
    with torch.no_grad():
        prepared = algo.prepare(run, params, examples, state.step, *([own] if algo.init else []))
    updates, metrics, own = checked(run, state, prepared)
    if cfg.rollout_url:
        metrics = metrics | runtime.verify_server(run, params, updates)
    history, finite = [], True
    for batches in updates:
        if not (total := total_weight(run, batches)):
            continue
        params = working_copy_(state, run.compute) if state.updates > applied else params
        history.append(means := gradient_(run, state, params, batches, total, flat))
        finite = math.isfinite(means["grad_norm"])
        if not finite or means.get("approx_kl", 0) > (cfg.max_drift or math.inf):
            break
        update_(algo.optimizer, state, views(flat, state.params), lr, critic_lr, cfg)
    metrics = metrics | step_metrics(updates, history) | {"lr": lr, "updates": state.updates - applied}
    end_step_(state, metrics | {"seconds": time.perf_counter() - started}, finite, own)


def finish_step(run: Run, state: State, folder: runtime.Folder, log: Callable[[], None]) -> None:
    """Evaluate if that is due, log the step's metrics, and save if that is due."""
    if runtime.evaluation_is_due(run, state):
        runtime.evaluate_(run, state, folder, loss_terms)
    log()
    runtime.require_progress(run, state, folder)
    if runtime.checkpoint_is_due(run, state, folder):
        runtime.save(run, state, folder)


def train(run: Run, state: State, folder: runtime.Folder) -> None:
    """Train until the last step. A signal or an error saves the last finished step, and raises."""
    flat = flat_like(state.params)
    with runtime.reporter(run, state, folder) as log:
        if state.step == 0 or state.unlogged:  # a new run, or one that was stopped in an evaluation
            finish_step(run, state, folder, log)
        with runtime.saving_on_exit(run, state, folder) as signalled:
            while not signalled() and state.step < run.steps:
                step_(run, state, flat)
                finish_step(run, state, folder, log)


def fit(**flags: object) -> runtime.Result:
    """From Python: `fit(algo="grpo", data=rows, reward=function)` gives the metrics and the model's folder."""
    return runtime.run_call(train, ALGORITHMS, flags)


def main(args: list[str]) -> None:
    runtime.run_command(train, ALGORITHMS, args)


def cli(*defaults: str) -> None:
    """The command, with `defaults` before its own flags."""
    runtime.run_main(main, *defaults)


if __name__ == "__main__":
    cli()
