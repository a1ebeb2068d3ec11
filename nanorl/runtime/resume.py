"""The run's folder: claiming it, and going on from its newest intact checkpoint."""

import os
import re
import shutil
import time
import uuid
from collections.abc import Container, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import yaml
from filelock import FileLock, Timeout

from nanorl.config import Config, Hardware
from nanorl.distributed import gather, rank, world_size
from nanorl.errors import UserError, require
from nanorl.io.files import sync
from nanorl.io.processes import on_first_rank, together
from nanorl.io.terminal import say
from nanorl.io.trees import outline
from nanorl.optim import State
from nanorl.runtime.checkpoint import unfinished
from nanorl.runtime.flags import settings, without_secrets
from nanorl.runtime.report import EVAL_LOG, LOGS
from nanorl.runtime.run import FullRun
from nanorl.text.cache import identify
from nanorl.text.formats import HUB_NAME, arrow_digest, format_of
from nanorl.weights.checkpoints import (
    checkpoints,
    file_names,
    read_description,
    read_pieces,
    read_state_,
    remove,
    verify_files,
)
from nanorl.weights.hf import exported_step

READING = "--columns, --system, --template-args or --special-tokens"
# Flags that leave a finished run's result as it is. A model or data that differs is refused by its contents.
INCIDENTAL = {*vars(Hardware()), *"model base teacher data cache_dir cache_tag wandb save_every reward_workers".split()}
INCIDENTAL |= {"model_impl", "rollout_url", "rollout_timeout", "max_gap"}
HEADER = "# Written by nanorl. To repeat the run, give this file to --config.\n"
SCRATCH = {*".lock .config.new config.yaml checkpoints pushed best .best.new .best.old wandb".split(), *LOGS, EVAL_LOG}


@contextmanager
def claim_folder(cfg: Config) -> Iterator[Config]:
    """Hold the run's folder, and give the config with `out` filled in. A folder with other files is refused."""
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
    verify_files(folder, saved, file_names(saved["parts"])[rank() :: world_size()])
    read_pieces(folder, saved)  # in format 1, only this finds a file that was cut short
    return saved


def changes(run: FullRun, saved: dict, ignored: Container[str] = ()) -> list[str]:
    """A sentence for each setting and each input that differs from the checkpoint's."""
    before, inputs = without_secrets(saved["settings"]), saved["inputs"]
    now = {name: value for name, value in settings(run.cfg).items() if name not in ignored}
    flags = [(name, value) for name, value in now.items() if before.get(name, value) != value]
    said = [f"--{name.replace('_', '-')} changes from {before[name]} to {value}" for name, value in flags]
    return said + [f"{name} has changed" for name, digest in run.inputs.items() if inputs.get(name, digest) != digest]


def identity_before_0_3(path: str, cfg: Config) -> str | None:
    """A data set was then known by the files that `datasets` made of it, and so was any folder named as OWNER/NAME."""
    if not cfg.cache_tag and (format_of(path) == "dataset" or os.path.isdir(path) and re.fullmatch(HUB_NAME, path)):
        return identify(path, cfg, cfg.tokenize_fn, arrow_digest(path))
    return None


def check_same_run(run: FullRun, folder: Path, saved: dict) -> None:
    flags = {"data": f"data, --max-len or --tokenize-fn (or {READING})", "model": "model or tokenizer or template"}
    identity = saved["identity"]
    if not saved["version"]:
        say("warning: a release before 0.3 started this run, and read some rows differently. See docs/changelog.md.")
        today = {identity_before_0_3(file.path, run.cfg): file.info["identity"] for file in run.data.files}
        identity["data"] = [today.get(then, then) for then in identity["data"]]
    others = [f"--{flags.get(key, key)}" for key, value in identity.items() if run.identity.get(key, value) != value]
    refusal = f"{run.cfg.out} holds a run with another {', '.join(others)}; choose another --out"
    require(not others, ". ".join([refusal, *changes(run, saved)]))
    lost = "algorithm" in saved["state"] and not run.algo.init
    require(not lost, f"{folder} has an algorithm's own state, but the row of --algo {run.cfg.algo} has no `init`")
    if run.algo.init and "algorithm" not in saved["state"]:
        say(f"{folder} has no state of the algorithm's own, so that starts anew.")


def load_(run: FullRun, state: State) -> dict:
    """Fill `state` from the newest checkpoint that is intact, if any, and return its description. All ranks call it."""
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
        together(partial(read_state_, state, folder, saved, run.compute.layout.device, run.mesh))
        return saved
    return {}


def resume_(run: FullRun, state: State) -> bool:
    """Go on from the folder's checkpoint, if it has one. Returns whether there is anything left to do."""
    out = Path(f"{run.cfg.out}")
    saved = load_(run, state)
    run.saves.step = run.saves.checkpoint = state.step
    if state.step >= run.steps and on_first_rank(lambda: exported_step(out)) == state.step:
        others = changes(run, saved, INCIDENTAL) if saved else []
        advice = "Choose another --out for a new run, or ask for more --steps to go on"
        require(not others, f"{out} has already finished, with other settings: {'; '.join(others)}. {advice}")
        say(f"{out} has already finished, at step {state.step}. Ask for more --steps to go on.")
        return False
    if state.step:
        say(f"Resuming {out} after step {state.step}.")

    def prepare_folder() -> None:
        for folder in unfinished(out):  # parts that an earlier start left must not be mixed with this one's
            remove(folder)
        text = yaml.safe_dump(settings(run.cfg), sort_keys=False)
        (out / ".config.new").write_text(HEADER + re.sub(r"(?m)^(\w+): None$", r"\1: 'None'", text), "utf-8")
        sync(out / ".config.new")
        (out / ".config.new").replace(out / "config.yaml")

    on_first_rank(prepare_folder)
    return True
