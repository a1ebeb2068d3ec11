"""The models that a run leaves: OUT/model, under LoRA OUT/adapter, and with --keep-best OUT/best."""

import math
import re
from dataclasses import replace
from functools import partial
from pathlib import Path

from nanorl.bridge.module import bridge_of, to_theirs
from nanorl.errors import require
from nanorl.io.files import digest, publish, read_json, write_json
from nanorl.io.processes import on_first_rank
from nanorl.io.terminal import say
from nanorl.model import Params
from nanorl.optim import State, split_critic
from nanorl.rounding import rounded
from nanorl.runtime.inputs import has_chats
from nanorl.runtime.run import FullRun
from nanorl.text.tokenizer import write_tokenizer
from nanorl.weights.adapters import merge, write_peft
from nanorl.weights.hf import ModelSpec, write_model
from nanorl.weights.sharding import gather_and_cast, working_copy_

LOSSES = ("eval/loss", "eval/value_loss", "eval/ce", "eval/kd", "eval/kl", "eval/balance")


def on_cpu(params: Params) -> Params:
    return {name: tensor.cpu() for name, tensor in params.items()}


def source_of(run: FullRun) -> ModelSpec:
    """A model that has seen no chats gets a base model's end token."""
    if has_chats(run.algo, run.data, run.source.tokenizer):
        return run.source
    end = run.source.text_config.get("eos_token_id", run.source.tokenizer.eos)
    return replace(run.source, config={"eos_token_id": end} | run.source.config)


def gathered(run: FullRun, state: State) -> State:
    """The state with whole weights, as rank 0 needs them to export. All ranks call it."""
    if run.mesh is None:
        return state
    if not run.cfg.lora_rank:  # an adapter is merged before it is rounded
        return replace(state, params=working_copy_(run, state.params))
    return replace(state, params={name: gather_and_cast(tensor) for name, tensor in state.params.items()})


def write_policy(folder: Path, run: FullRun, state: State) -> None:
    """Write the policy with LoRA merged, and in the compute type, rounded as it was in training."""
    params = on_cpu(split_critic(state.params)[0])
    if run.cfg.lora_rank:
        params = merge(on_cpu(run.base), params, run.token_ids)
    write_model(folder, source_of(run), rounded(params, run.compute.dtype), state.step)


def export(run: FullRun, state: State) -> None:
    cfg, source, out = run.cfg, source_of(run), Path(f"{run.cfg.out}")
    if cfg.lora_rank:
        adapter, origin = on_cpu(split_critic(state.params)[0]), source.origin
        targets = cfg.lora_targets
        if bridge := bridge_of(source):  # by their whole names, since a vision tower has projections too
            adapter = to_theirs(bridge, adapter)
            targets = tuple(path for path in bridge.linears if f"{path}.lora_A.weight" in adapter)
        if source.base or not origin:  # peft needs the starting model as a plain folder
            with publish(out / "base") as new:
                write_model(new, source, on_cpu(run.base))
            origin = str((out / "base").absolute())
        with publish(out / "adapter") as new:
            write_peft(new, origin, adapter, cfg.lora_rank, targets, run.token_ids)
            write_tokenizer(new, source.tokenizer)
    with publish(out / "model") as new:
        write_policy(new, run, state)


def keep_best(run: FullRun, state: State, metrics: dict) -> None:
    """If `metrics` are an evaluation's, and the best so far, write OUT/best."""
    if run.cfg.keep_best and (known := [name for name in metrics if name.startswith("eval/")]):
        metric = "eval/" + re.sub("^(min:|max:)?(eval/)?", "", run.cfg.keep_best)
        require(metric in known, f"--keep-best {run.cfg.keep_best}: this run's metrics are {', '.join(known)}")
        on_first_rank(partial(write_if_better, run, gathered(run, state), metric, metrics[metric]))


def scale_of(run: FullRun, metric: str) -> str:
    """A digest of the code and the settings that decide what a value of `metric` means."""
    cfg = run.cfg
    if is_loss(metric) or not run.questions:
        return digest([cfg.beta, cfg.alpha, cfg.kd_temperature, cfg.balance])
    code = [contents for name, contents in run.inputs.items() if name.startswith(("--reward", "--env"))]
    sampling = [cfg.temperature, cfg.top_k, cfg.top_p] if "pass@" in metric else []
    return digest([code, cfg.reward_clip, cfg.max_new_tokens, cfg.max_turns, sampling])


def is_loss(metric: str) -> bool:
    return any(f"{metric}/".startswith(f"{loss}/") for loss in LOSSES)


def write_if_better(run: FullRun, state: State, metric: str, value: float) -> None:
    """The best value is saved in the folder with its model, so it survives a resume. A tie keeps the earlier model."""
    cfg, folder = run.cfg, Path(f"{run.cfg.out}", "best")
    held = [file.info["identity"] for data in (run.held_out, run.questions) if data for file in data.files]
    usual = "min" if is_loss(metric) else "max"
    way = next((way for way in ("min", "max") if f"{cfg.keep_best}".startswith(f"{way}:")), usual)
    measure, scale = digest([metric, held, cfg.reward, cfg.env, *{way} - {usual}]), scale_of(run, metric)
    if not math.isfinite(value):
        return
    if state.step and (folder / "best.json").exists():
        best = read_json(folder / "best.json")
        if best["measure"] != measure or best.get("scale", scale) != scale:
            say(f"{folder} was chosen by another metric, reward or held-out data, so the choice starts anew.")
        elif value >= best["value"] if way == "min" else value <= best["value"]:
            return
    with publish(folder) as new:
        write_policy(new, run, state)
        write_json(new / "best.json", dict(metric=metric, value=value, step=state.step, measure=measure, scale=scale))
    better = "lower" if way == "min" else "higher"
    say(f"{metric} {value:.4g} is the best so far ({better} is better), and that model is in {folder}.")
