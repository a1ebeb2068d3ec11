"""The run's folder: claiming it, and saving and resuming the state.

A checkpoint of format 1 is OUT/checkpoints/step-N/ with state.json and params, mean and square.safetensors.
What an optimiser holds besides AdamW's two moments is in optimizer.safetensors, which may be absent.
"""

import json
import os
import shutil
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from nanorl.config import Config, settings
from nanorl.distributed import gather, on_first_rank, rank, together
from nanorl.errors import EXPECTED, UserError, blame, require
from nanorl.files import publish, read_json, sync, write_json
from nanorl.migrate import check_reading
from nanorl.optim import State
from nanorl.origins import checkpoints, exported_step, step_of
from nanorl.report import LOGS, how_to_resume, say
from nanorl.run import Run
from nanorl.signals import on_signal
from nanorl.trees import nodes, outline, rebuild, tensors_of

FORMAT = 1
KEEP = 2
READING = "--columns, --system, --template-args or --special-tokens"
HEADER = "# Written by nanorl. To repeat the run, give this file to --config.\n"
SCRATCH = {
    ".lock",
    ".config.new",
    "config.yaml",
    "checkpoints",
    "pushed",
    "best",
    ".best.new",
    ".best.old",
    "wandb",
    *LOGS,
}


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


def write_optimizer(folder: Path, tree: Any) -> None:
    """Each tensor is copied, since safetensors refuses those that share memory or are transposed."""
    rest = tensors_of(tree)
    for file, prefix in [("mean", "/mean/"), ("square", "/square/"), ("optimizer", "")]:
        paths = [path for path in rest if path.startswith(prefix)]
        tensors = {path.removeprefix(prefix): rest.pop(path).to("cpu", copy=True).contiguous() for path in paths}
        metadata = None if prefix else {"outline": json.dumps(outline(tree))}
        save_file(tensors, folder / f"{file}.safetensors", metadata)


def read_optimizer(folder: Path) -> tuple[dict, str | None]:
    """The tensors by their paths, and the outline if there is one."""
    tensors = tensors_of({moment: load_file(folder / f"{moment}.safetensors") for moment in ("mean", "square")})
    if not (path := folder / "optimizer.safetensors").exists():
        return tensors, None
    with safe_open(path, "pt") as file:
        return tensors | load_file(path), file.metadata()["outline"]


def write_checkpoint(run: Run, state: State) -> None:
    """Old checkpoints go only once the new one is whole."""
    out = Path(f"{run.cfg.out}")
    numbers = {name: value for name, value in vars(state).items() if name not in ("params", "optimizer")}
    described = dict(format=FORMAT, state=numbers, identity=run.identity, settings=settings(run.cfg))
    described |= dict(origins=run.origins, template=run.source.tokenizer.template)
    described |= dict(token_ids=run.token_ids, vocab=run.sampler.vocab)
    with blame(f"saving step {state.step}", *EXPECTED):
        for log in filter(Path.exists, [out / name for name in LOGS]):
            sync(log)
        with publish(out / f"checkpoints/step-{state.step:06}") as new:
            save_file(state.params, new / "params.safetensors")
            write_optimizer(new, state.optimizer)
            write_json(new / "state.json", described)
        sync(out)
        older = [path for path in checkpoints(out) if step_of(path) <= state.step]
        for path in [*older[:-KEEP], *out.glob("checkpoints/.step-*")]:
            shutil.rmtree(path)


def save(run: Run, state: State) -> None:
    """Rank 0 writes, since all ranks hold the same state."""
    on_first_rank(lambda: write_checkpoint(run, state))


def save_is_due(cfg: Config, step: int, saved: float) -> bool:
    """Every --save-every steps, or 15 minutes after the time `saved` if that is sooner."""
    overdue = any(gather(time.monotonic() - saved > 900))
    return cfg.save_every > 0 and (step % cfg.save_every == 0 or overdue)


def rescue(run: Run, state: State) -> None:
    """Rank 0 saves without a word to the others, which may be busy or dead."""
    if rank() == 0 and state.step:
        try:
            write_checkpoint(run, state)
            say(how_to_resume(run.cfg, state.step, run.library))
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
def keeping_step(run: Run, state: State, log: Callable, metrics: dict) -> Iterator[None]:
    """If a reward or an environment fails in the block, the step that has just finished is still logged and saved."""
    try:
        yield
    except UserError:  # all ranks have it
        with rescue_on_error(run, state):
            log(metrics)
            raise


@contextmanager
def rescuing(run: Run, state: State) -> Iterator[Callable[[], None]]:
    """Until a step changes a tensor, the state is that of the last finished step, and a signal or an error saves it.

    Gives the function to call before any change, which waits for such a save and rules out later ones.
    """
    finished = replace(state)  # the same tensors, with counters that stay as they are
    with ExitStack() as watches:
        watches.enter_context(rescue_on_error(run, finished))
        watches.enter_context(on_signal(lambda: rescue(run, finished)))  # ends first, so two saves never overlap
        yield watches.close


def before_update(run: Run, action: Callable[[], None]) -> Run:
    """`run`, with an optimiser that calls `action` before it changes anything."""

    def update_(*args: Any) -> Any:
        action()
        return run.algo.optimizer.update(*args)

    return replace(run, algo=replace(run.algo, optimizer=replace(run.algo.optimizer, update=update_)))


def rescued(step_: Callable, run: Run, state: State, *args: Any) -> dict:
    """`step_(run, state, *args)`. Until its first update, a signal or an error saves the step before."""
    with rescuing(run, state) as before_change:
        return step_(before_update(run, before_change), state, *args)


def load_(run: Run, state: State) -> None:
    """Fill `state` from the newest checkpoint that is whole, if there are any."""
    found = checkpoints(Path(f"{run.cfg.out}"))
    fresh, paths = outline(state.optimizer), set(tensors_of(state.optimizer))  # fails now if it cannot be saved
    for folder in reversed(found):
        try:
            saved = read_json(folder / "state.json")
            if known := saved.get("format") == FORMAT:
                params, (tensors, shape) = load_file(folder / "params.safetensors"), read_optimizer(folder)
        except EXPECTED as error:
            require(folder != found[0], f"no checkpoint can be read; {folder}: {error}")
            say(f"Passing over {folder}, which is damaged: {error}")
            continue
        require(known, f"{folder} has format {saved.get('format')}, but this version of nanorl reads format {FORMAT}")
        flags = {"data": f"data, --max-len or --tokenize-fn (or {READING})", "model": "model or tokenizer or template"}
        identity = {"eval-share": 0.0} | saved["identity"]
        others = [
            f"--{flags.get(key, key)}" for key, value in identity.items() if run.identity.get(key, value) != value
        ]
        require(not others, f"{run.cfg.out} holds a run with another {', '.join(others)}; choose another --out")
        if "origins" not in saved:
            check_reading(run, folder)
        for name, value in settings(run.cfg).items():
            if saved["settings"].get(name, value) != value:
                say(f"--{name.replace('_', '-')} changes from {saved['settings'][name]} to {value}.")
        shapes = [{name: t.shape for name, t in part.items()} for part in (params, state.params)]
        require(shapes[0] == shapes[1], f"{folder}/params.safetensors does not have this run's tensors")
        require(paths <= tensors.keys(), f"{folder} has another optimiser's state; choose another --out")
        for name, tensor in state.params.items():
            tensor.copy_(params[name])
        types = {type(node).__name__: type(node) for _, node in nodes(state.optimizer)}
        state.optimizer = None  # so that memory never holds two
        with blame(f"{folder} has another optimiser's state", KeyError, TypeError):
            state.optimizer = rebuild(json.loads(shape) if shape else fresh, tensors, types, run.compute.layout.device)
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
