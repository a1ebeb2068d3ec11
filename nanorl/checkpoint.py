"""The run's folder: claiming it, saving and resuming the state, and exporting the model.

A checkpoint of format 1 is OUT/checkpoints/step-N/ with state.json and params, mean and square.safetensors.
"""

import os
import re
import shutil
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import yaml
from filelock import FileLock, Timeout
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from nanorl.config import Config, settings
from nanorl.distributed import gather, on_first_rank, rank, together
from nanorl.errors import EXPECTED, UserError, blame, require
from nanorl.files import publish, read_json, sync, write_json
from nanorl.hf import read_weights, write_adapter, write_model
from nanorl.lora import merge
from nanorl.optim import State, split_critic
from nanorl.report import LOGS, how_to_resume, say
from nanorl.rounding import rounded
from nanorl.run import Run
from nanorl.signals import on_signal

FORMAT = 1
KEEP = 2
TREES = ("params", "mean", "square")
HEADER = "# Written by nanorl. To repeat the run, give this file to --config.\n"
SCRATCH = {".lock", ".config.new", "config.yaml", "checkpoints", "pushed", "wandb", *LOGS}


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step-"))


def checkpoints(out: Path) -> list[Path]:
    """Oldest first."""
    return sorted((path for path in out.glob("checkpoints/*") if re.fullmatch(r"step-\d+", path.name)), key=step_of)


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


def write_checkpoint(run: Run, state: State) -> None:
    """Old checkpoints go only once the new one is whole."""
    out, numbers = Path(f"{run.cfg.out}"), {name: value for name, value in vars(state).items() if name not in TREES}
    described = dict(format=FORMAT, state=numbers, identity=run.identity, settings=settings(run.cfg))
    with blame(f"saving step {state.step}", *EXPECTED):
        for log in filter(Path.exists, [out / name for name in LOGS]):
            sync(log)
        with publish(out / f"checkpoints/step-{state.step:06}") as new:
            for tree in TREES:
                save_file(getattr(state, tree), new / f"{tree}.safetensors")
            write_json(new / "state.json", described)
        sync(out)
        older = [path for path in checkpoints(out) if step_of(path) <= state.step]
        for path in [*older[:-KEEP], *out.glob("checkpoints/.step-*")]:
            shutil.rmtree(path)


def save(run: Run, state: State) -> None:
    """Rank 0 writes, since all ranks hold the same state."""
    on_first_rank(lambda: write_checkpoint(run, state))


def rescue(run: Run, state: State) -> None:
    """Rank 0 saves without a word to the others, which may be busy or dead."""
    if rank() == 0 and state.step:
        try:
            write_checkpoint(run, state)
            say(how_to_resume(run.cfg, state.step))
        except UserError as error:
            say(f"warning: {error}")


@contextmanager
def rescue_on_error(run: Run, state: State) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        rescue(run, state)
        if isinstance(error, UserError):
            gather(None)  # all ranks have this error. If the others left now, torchrun would cut a long save short
        raise


@contextmanager
def rescuing(run: Run, state: State) -> Iterator[Callable[[], None]]:
    """Until a step changes the state, it is still that of the last finished step, and a signal or an error saves it.

    Gives the function to call before any change, which waits for such a save and rules out later ones.
    """
    with ExitStack() as watches:
        watches.enter_context(rescue_on_error(run, state))
        watches.enter_context(on_signal(lambda: rescue(run, state)))  # ends first, so two saves never overlap
        yield watches.close


def load_(run: Run, state: State) -> None:
    """Fill `state` from the newest checkpoint that is whole, if there are any."""
    found = checkpoints(Path(f"{run.cfg.out}"))
    for folder in reversed(found):
        try:
            saved = read_json(folder / "state.json")
            trees = {tree: load_file(folder / f"{tree}.safetensors") for tree in TREES if saved.get("format") == FORMAT}
        except EXPECTED as error:
            require(folder != found[0], f"no checkpoint can be read; {folder}: {error}")
            say(f"Passing over {folder}, which is damaged: {error}")
            continue
        require(trees, f"{folder} has format {saved.get('format')}, but this version of nanorl reads format {FORMAT}")
        flags = {"data": "data, --max-len or --tokenize-fn", "model": "model or tokenizer"}
        others = [f"--{flags.get(key, key)}" for key, value in saved["identity"].items() if run.identity[key] != value]
        require(not others, f"{run.cfg.out} holds a run with another {', '.join(others)}; choose another --out")
        for name, value in settings(run.cfg).items():
            if saved["settings"].get(name, value) != value:
                say(f"--{name.replace('_', '-')} changes from {saved['settings'][name]} to {value}.")
        for tree, tensors in trees.items():
            shapes = [{name: t.shape for name, t in part.items()} for part in (tensors, state.params)]
            require(shapes[0] == shapes[1], f"{folder}/{tree}.safetensors does not have this run's tensors")
            for name, tensor in getattr(state, tree).items():
                tensor.copy_(tensors[name])
        vars(state).update(saved["state"])
        return


def resume_(run: Run, state: State) -> bool:
    """Go on from the folder's checkpoint, if it has one. Returns whether there is anything left to do."""
    out = Path(f"{run.cfg.out}")
    together(lambda: load_(run, state))
    require(len(set(gather(state.step))) == 1, f"the ranks see different checkpoints: {out} must be on a shared disk")
    if state.step >= run.steps and on_first_rank(lambda: exported_step(out)) == state.step:
        say(f"{out} has already finished, at step {state.step}. Ask for more --steps to go on.")
        return False
    if state.step:
        say(f"Resuming {out} after step {state.step}.")

    def write_config() -> None:
        (out / ".config.new").write_text(HEADER + yaml.safe_dump(settings(run.cfg), sort_keys=False), "utf-8")
        sync(out / ".config.new")
        (out / ".config.new").replace(out / "config.yaml")

    on_first_rank(write_config)
    return True


def exported_step(out: Path) -> int | None:
    with suppress(*EXPECTED), safe_open(out / "model/model.safetensors", "pt") as file:
        return int((file.metadata() or {}).get("step", -1))
    return None


def export(run: Run, state: State) -> None:
    """OUT/adapter under LoRA, then OUT/model in the compute type, rounded as it was in training."""
    cfg, params = run.cfg, {name: tensor.cpu() for name, tensor in split_critic(state.params)[0].items()}
    if cfg.lora_rank:
        with publish(Path(f"{cfg.out}", "adapter")) as new:
            write_adapter(new, run.source, params, cfg.lora_rank, cfg.lora_targets)
        # The base in memory may be rounded already, so it is read again.
        params = merge({name: t.float() for name, t in read_weights(run.source, cfg.seed).items()}, params)
    with publish(Path(f"{cfg.out}", "model")) as new:
        write_model(new, run.source, rounded(params, run.compute.dtype), state.step)
