"""The run's folder: claiming it, and going on from its newest whole checkpoint."""

import os
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import yaml
from filelock import FileLock, Timeout
from torch import Tensor

from nanorl.checkpoint import unfinished
from nanorl.config import Config, public, settings
from nanorl.distributed import gather, on_first_rank, rank, together, world_size
from nanorl.errors import UserError, blame, require
from nanorl.folders import sync
from nanorl.logs import LOGS
from nanorl.migrate import check_reading
from nanorl.optim import State
from nanorl.origins import checkpoints, exported_step
from nanorl.report import say
from nanorl.run import Run
from nanorl.sharding import from_rows, is_split, local, own_rows, replicated
from nanorl.snapshot import (
    FORMAT,
    KINDS,
    check,
    file_names,
    joined,
    read_description,
    read_outline,
    read_pieces,
    remove,
    shape_of,
)
from nanorl.trees import outline, rebuild, tensors_of, types_of

READING = "--columns, --system, --template-args or --special-tokens"
HEADER = "# Written by nanorl. To repeat the run, give this file to --config.\n"
SCRATCH = {*".lock .config.new config.yaml checkpoints pushed best .best.new .best.old wandb".split(), *LOGS}


@contextmanager
def claim(cfg: Config) -> Iterator[Config]:
    """Hold the run's folder, and give the config with `out` filled in. Someone else's folder is refused."""
    lock = None

    def take() -> str:
        nonlocal lock
        out = Path(cfg.out or f"runs/{cfg.algo}-{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}")
        names = {path.name for path in out.iterdir()} - {".lock", ".config.new"} if out.exists() else set()
        ours = "config.yaml" in names and (out / "config.yaml").read_bytes().startswith(HEADER.encode())
        unsaved = not names or ours and names <= SCRATCH
        require(unsaved or checkpoints(out), f"{out} holds other files and no checkpoint; choose another --out")
        try:
            (lock := FileLock(out / ".lock", timeout=0)).acquire()
        except Timeout:
            raise UserError(f"{out} is in use by another run") from None
        return str(out)

    out = on_first_rank(take)
    try:
        yield replace(cfg, out=out)
    finally:
        if lock:
            lock.release()
            if not cfg.out and os.listdir(out) in ([], [".lock"]):  # the run never started
                shutil.rmtree(out)


def read_checked(folder: Path) -> dict:
    """The checkpoint's description. Each rank checks a share of its files."""
    saved = read_description(folder)
    if saved["format"] <= FORMAT:
        check(folder, saved, file_names(saved["parts"])[rank() :: world_size()])
        read_pieces(folder, saved)  # in format 1, only this finds a file that was cut short
    return saved


def changes(run: Run, saved: dict) -> list[str]:
    """The settings and the inputs' contents that are not the checkpoint's."""
    before, inputs = public(saved["settings"]), saved.get("inputs", {})
    flags = [(name, value) for name, value in settings(run.cfg).items() if before.get(name, value) != value]
    said = [f"--{name.replace('_', '-')} changes from {before[name]} to {value}" for name, value in flags]
    return said + [f"{name} has changed" for name, digest in run.inputs.items() if inputs.get(name, digest) != digest]


def check_same_run(run: Run, folder: Path, saved: dict) -> None:
    later = f"{folder} has format {saved['format']}, but this version of nanorl reads formats up to {FORMAT}"
    require(saved["format"] <= FORMAT, later)
    flags = {"data": f"data, --max-len or --tokenize-fn (or {READING})", "model": "model or tokenizer or template"}
    identity = {"eval-share": 0.0} | saved["identity"]
    others = [f"--{flags.get(key, key)}" for key, value in identity.items() if run.identity.get(key, value) != value]
    refusal = f"{run.cfg.out} holds a run with another {', '.join(others)}; choose another --out"
    require(not others, ". ".join([refusal, *changes(run, saved)]))
    if "origins" not in saved:
        check_reading(run, folder)


def fill_(run: Run, state: State, folder: Path, saved: dict) -> None:
    """Each rank takes what it holds, however many ranks wrote it."""
    pieces, device = read_pieces(folder, saved), run.compute.layout.device
    params = {KINDS["params"] + name: tensor for name, tensor in state.params.items()}
    shapes = {path: shape_of(parts) for path, parts in pieces.items() if path.startswith(KINDS["params"])}
    require(shapes == {path: tensor.shape for path, tensor in params.items()}, f"{folder} lacks this run's tensors")
    for path, tensor in params.items():
        local(tensor).copy_(joined(pieces[path], own_rows(len(tensor)) if is_split(tensor) else None))

    shape, types = read_outline(folder, saved) or outline(state.optimizer), types_of(state.optimizer)
    split = {path: is_split(tensor) for path, tensor in tensors_of(state.optimizer).items()}
    plain = [path for path, tensor in tensors_of(state.optimizer).items() if local(tensor) is tensor]
    require(split.keys() <= pieces.keys(), f"{folder} has another optimiser's state; choose another --out")
    state.optimizer = None  # so that memory never holds two

    def tensor_at(path: str, on_device: bool) -> Tensor:
        """It is placed as `init` placed it. One that `update` has added since is split, unless it is a scalar."""
        size, where = shape_of(pieces[path]), device if on_device else "cpu"
        if run.mesh is not None and split.get(path, len(size) > 0):
            return from_rows(joined(pieces[path], own_rows(size[0])).to(device, copy=True), size, run.mesh)
        tensor = joined(pieces[path]).to(where, copy=True)
        return replicated(tensor, run.mesh) if path in split and path not in plain else tensor

    with blame(f"{folder} has another optimiser's state", KeyError, TypeError):
        state.optimizer = rebuild(shape, lambda path, kind: tensor_at(path, kind == device.type), types)
    vars(state).update(saved["state"])


def load_(run: Run, state: State) -> None:
    """Fill `state` from the newest checkpoint that is whole, if there are any. All ranks call it."""
    outline(state.optimizer)  # fails now if it cannot be saved
    found = checkpoints(Path(f"{run.cfg.out}"))
    agreed = all(names == [path.name for path in found] for names in gather([path.name for path in found]))
    require(agreed, f"the ranks see different checkpoints: {run.cfg.out} must be on a shared disk")
    for folder in reversed(found):
        try:
            saved = together(partial(read_checked, folder))
        except UserError as error:
            require(folder != found[0], f"no checkpoint can be read; {folder}: {error}")
            say(f"Passing over {folder}, which is damaged: {error}")
            continue
        together(partial(check_same_run, run, folder, saved))
        for change in changes(run, saved):
            say(f"{change}.")
        return together(partial(fill_, run, state, folder, saved))


def resume_(run: Run, state: State) -> bool:
    """Go on from the folder's checkpoint, if it has one. Returns whether there is anything left to do."""
    out = Path(f"{run.cfg.out}")
    load_(run, state)
    run.saves.step = state.step
    if state.step >= run.steps and on_first_rank(lambda: exported_step(out)) == state.step:
        say(f"{out} has already finished, at step {state.step}. Ask for more --steps to go on.")
        return False
    if state.step:
        say(f"Resuming {out} after step {state.step}.")

    def prepare_folder() -> None:
        for folder in unfinished(out):  # another start's parts must never join this one's
            remove(folder)
        (out / ".config.new").write_text(HEADER + yaml.safe_dump(settings(run.cfg), sort_keys=False), "utf-8")
        sync(out / ".config.new")
        (out / ".config.new").replace(out / "config.yaml")

    on_first_rank(prepare_folder)
    return True
