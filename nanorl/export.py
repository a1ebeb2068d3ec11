"""The models that a run leaves: OUT/model, under LoRA OUT/adapter, and with --keep-best OUT/best."""

import math
from dataclasses import replace
from functools import partial
from pathlib import Path

from nanorl.adapters import write_peft
from nanorl.distributed import on_first_rank
from nanorl.errors import require
from nanorl.files import digest, read_json, write_json
from nanorl.folders import publish
from nanorl.hf import Source, write_model
from nanorl.inputs import has_chats
from nanorl.lora import merge, with_token_rows
from nanorl.model import Params
from nanorl.optim import State, split_critic
from nanorl.report import say
from nanorl.rounding import rounded
from nanorl.run import Run, working_copy_
from nanorl.sharding import whole
from nanorl.tokenizer import write_tokenizer

LOSSES = ("eval/loss", "eval/value_loss", "eval/ce", "eval/kd", "eval/kl", "eval/balance")


def on_cpu(params: Params) -> Params:
    return {name: tensor.cpu() for name, tensor in params.items()}


def source_of(run: Run) -> Source:
    """A model that has seen no chats gets a base model's end token."""
    if has_chats(run.algo, run.data, run.source.tokenizer):
        return run.source
    return replace(run.source, config={"eos_token_id": run.source.tokenizer.eos} | run.source.config)


def gathered(run: Run, state: State) -> State:
    """The state with whole weights, as rank 0 needs them to export. All ranks call it."""
    if run.mesh is None:
        return state
    if not run.cfg.lora_rank:  # an adapter is merged before it is rounded
        return replace(state, params=working_copy_(run, state.params))
    return replace(state, params={name: whole(tensor) for name, tensor in state.params.items()})


def write_policy(folder: Path, run: Run, state: State) -> None:
    """With LoRA merged, and in the compute type, rounded as it was in training."""
    params = on_cpu(split_critic(state.params)[0])
    if run.cfg.lora_rank:
        params = with_token_rows(merge(on_cpu(run.base), params), run.token_ids)
    write_model(folder, source_of(run), rounded(params, run.compute.dtype), state.step)


def export(run: Run, state: State) -> None:
    cfg, source, out = run.cfg, source_of(run), Path(f"{run.cfg.out}")
    if cfg.lora_rank:
        adapter, origin = on_cpu(split_critic(state.params)[0]), source.origin
        if source.base or not origin:  # peft needs the starting model as a plain folder
            with publish(out / "base") as new:
                write_model(new, source, on_cpu(run.base))
            origin = str((out / "base").absolute())
        with publish(out / "adapter") as new:
            write_peft(new, origin, adapter, cfg.lora_rank, cfg.lora_targets, run.token_ids)
            write_tokenizer(new, source.tokenizer)
    with publish(out / "model") as new:
        write_policy(new, run, state)


def keep_best(run: Run, state: State, metrics: dict) -> None:
    """If `metrics` are an evaluation's, and the best so far, write OUT/best."""
    known = [name for name in metrics if name.startswith("eval/")]
    if run.cfg.keep_best and known:
        metric = "eval/" + run.cfg.keep_best.removeprefix("eval/")
        require(metric in known, f"--keep-best {run.cfg.keep_best}: this run's metrics are {', '.join(known)}")
        on_first_rank(partial(write_if_better, run, gathered(run, state), metric, metrics[metric]))


def write_if_better(run: Run, state: State, metric: str, value: float) -> None:
    """The value to beat is in the folder itself, so the two agree wherever a run was stopped. A tie keeps the first."""
    cfg, folder = run.cfg, Path(f"{run.cfg.out}", "best")
    held = [shard.info["identity"] for data in (run.held_out, run.questions) if data for shard in data.shards]
    measure = digest([metric, held, cfg.reward, cfg.env])
    if not math.isfinite(value):
        return
    if state.step and (folder / "best.json").exists():
        best = read_json(folder / "best.json")
        if best["measure"] != measure:
            say(f"{folder} was chosen by another metric, reward or held-out data, so the choice starts anew.")
        elif value >= best["value"] if metric in LOSSES else value <= best["value"]:
            return
    with publish(folder) as new:
        write_policy(new, run, state)
        write_json(new / "best.json", dict(metric=metric, value=value, step=state.step, measure=measure))
    say(f"{metric} {value:.4g} is the best so far, and that model is in {folder}.")
