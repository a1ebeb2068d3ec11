"""Exporting the trained model, and under LoRA its adapter."""

from pathlib import Path

import torch

from nanorl.bridge.module import bridge_of, to_theirs
from nanorl.io.files import publish
from nanorl.io.processes import Fetch
from nanorl.lora import new_token_rows, with_token_rows
from nanorl.model import Params
from nanorl.optim import State, split_critic
from nanorl.rounding import rounded
from nanorl.run import Run
from nanorl.runtime.folder import Folder, source_of
from nanorl.sharding import ENDS
from nanorl.text.tokenizer import write_tokenizer
from nanorl.weights.adapters import merge, write_peft
from nanorl.weights.configs import without_head
from nanorl.weights.hf import ModelSpec, write_generation_config, write_model
from nanorl.weights.stages import Stages, side_by_side


def export_dtype(run: Run, source: ModelSpec) -> torch.dtype:
    """By default, the type in which programs load the starting model. Their own rounding would undo small updates."""
    named = source.text_config.get("dtype") or source.text_config.get("torch_dtype")
    own = {"bfloat16": torch.bfloat16, "float16": torch.float16}.get(f"{named}", torch.float32)
    return own if run.cfg.dtype == "auto" else run.compute.dtype


def write_policy(path: Path, run: Run, state: State, folder: Folder, fetch: Fetch) -> None:
    """Write the policy with LoRA merged, and rounded as it is in training."""

    def plain(layer: Params) -> Params:
        return rounded(merge(fetch(layer), run.token_ids), export_dtype(run, folder.source))

    write_model(path, source_of(run, folder), run.base | split_critic(state.params)[0], plain, state.step)


def write_adapter(path: Path, run: Run, state: State, folder: Folder, fetch: Fetch) -> None:
    """Write the adapter, with those of any earlier stages."""
    source, trained = source_of(run, folder), fetch(split_critic(state.params)[0])
    if not (stages := folder.stages):  # peft needs the starting model as a plain folder
        with publish(folder.out / "base") as new:
            write_model(new, source, run.base, fetch)
        stages = Stages(str((folder.out / "base").absolute()))
    ids = tuple(sorted({*stages.token_ids, *run.token_ids}))
    ends = fetch({name: tensor for name, tensor in run.base.items() if name.startswith(ENDS) and ids})
    tables = with_token_rows(ends | trained, run.token_ids)
    rows = new_token_rows(without_head(tables) if run.algo.classifier else tables, ids)
    lora = side_by_side([*stages.adapters, {name: tensor.cpu() for name, tensor in trained.items()}])
    adapter = trained | lora | rounded(rows, torch.float32)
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


def export(run: Run, state: State, folder: Folder, fetch: Fetch) -> None:
    if run.cfg.lora_rank:
        write_adapter(folder.out / "adapter", run, state, folder, fetch)
    with publish(folder.out / "model") as new:
        write_policy(new, run, state, folder, fetch)
