"""Exporting the trained model, and under LoRA its adapter."""

from dataclasses import replace
from pathlib import Path

import torch

from nanorl.bridge.module import bridge_of, to_theirs
from nanorl.distributed import gather_and_cast, rank
from nanorl.io.files import publish
from nanorl.lora import new_token_rows, with_token_rows
from nanorl.model import Params
from nanorl.optim import State, split_critic
from nanorl.rounding import rounded
from nanorl.run import Run
from nanorl.runtime.folder import Folder, source_of
from nanorl.text.tokenizer import write_tokenizer
from nanorl.weights.adapters import merge, write_peft
from nanorl.weights.configs import without_head
from nanorl.weights.hf import ModelSpec, write_generation_config, write_model
from nanorl.weights.stages import Stages, side_by_side


def on_cpu(params: Params) -> Params:
    return {name: tensor.cpu() for name, tensor in params.items()}


def export_dtype(run: Run, source: ModelSpec) -> torch.dtype:
    """By default, the type in which programs load the starting model. Their own rounding would undo small updates."""
    named = source.text_config.get("dtype") or source.text_config.get("torch_dtype")
    own = {"bfloat16": torch.bfloat16, "float16": torch.float16}.get(f"{named}", torch.float32)
    return own if run.cfg.dtype == "auto" else run.compute.dtype


def gathered(run: Run, state: State, folder: Folder) -> State:
    """The state with the policy's whole weights on rank 0's CPU, to export. All ranks call it."""
    dtype = torch.float32 if run.cfg.lora_rank else export_dtype(run, folder.source)  # an adapter is merged first
    whole = ((name, gather_and_cast(tensor, dtype)) for name, tensor in split_critic(state.params)[0].items())
    return replace(state, params={name: tensor.cpu() for name, tensor in whole if rank() == 0})


def write_policy(path: Path, run: Run, state: State, folder: Folder) -> None:
    """Write the policy of a `gathered` state, with LoRA merged, and rounded as it is in training."""
    params = merge(on_cpu(run.base), state.params, run.token_ids) if run.cfg.lora_rank else state.params
    write_model(path, source_of(run, folder), rounded(params, export_dtype(run, folder.source)), state.step)


def write_adapter(path: Path, run: Run, state: State, folder: Folder) -> None:
    """Write the adapter of a `gathered` state, with those of any earlier stages."""
    source, base = source_of(run, folder), on_cpu(run.base)
    if not (stages := folder.stages):  # peft needs the starting model as a plain folder
        with publish(folder.out / "base") as new:
            write_model(new, source, base)
        stages = Stages(str((folder.out / "base").absolute()))
    ids = tuple(sorted({*stages.token_ids, *run.token_ids}))
    tables = with_token_rows(base | state.params, run.token_ids)
    rows = new_token_rows(without_head(tables) if run.algo.classifier else tables, ids)
    adapter = state.params | side_by_side([*stages.adapters, state.params]) | rounded(rows, torch.float32)
    if bridge := bridge_of(source):
        adapter = to_theirs(bridge, adapter)
    # With transformers' code they get their whole names, since a vision tower has projections too.
    paths = [name.removesuffix(".lora_A.weight") for name in adapter if name.endswith(".lora_A.weight")]
    targets = tuple(sorted({path if bridge else path.rpartition(".")[2] for path in paths}))
    with publish(path) as new:
        write_peft(new, stages.base, adapter, targets, ids)
        write_tokenizer(new, source.tokenizer)
        if not run.algo.classifier:
            write_generation_config(new, source)


def export(run: Run, state: State, folder: Folder) -> None:
    if run.cfg.lora_rank:
        write_adapter(folder.out / "adapter", run, state, folder)
    with publish(folder.out / "model") as new:
        write_policy(new, run, state, folder)
