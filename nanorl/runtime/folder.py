"""The run's folder: claiming it, saving checkpoints, and going on from the newest intact one."""

import os
import re
import shutil
import time
import uuid
from collections.abc import Container, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import yaml
from filelock import FileLock, Timeout

from nanorl import __version__
from nanorl.config import Config, Hardware
from nanorl.distributed import gather, is_sharded, rank, world_size
from nanorl.envs.episodes import World
from nanorl.errors import UserError, blame, require
from nanorl.io.files import read_json, sync
from nanorl.io.processes import on_first_rank, together
from nanorl.io.terminal import EXPECTED, say
from nanorl.optim import State
from nanorl.run import Run
from nanorl.runtime.flags import DERIVED, settings, without_secrets
from nanorl.runtime.inputs import has_chats
from nanorl.text.dataset import Dataset, identify
from nanorl.text.formats import HUB_NAME, arrow_digest, format_of
from nanorl.text.tokenizer import with_own_defaults
from nanorl.weights.checkpoints import add_part, checkpoints, digest_of, read_checked, read_state_, tidy
from nanorl.weights.hf import ModelSpec, Origins, exported_step
from nanorl.weights.stages import Stages

READING = "--columns, --system, --template-args or --special-tokens"
OTHER_EXAMPLES = (
    "The encoder or the environment's tools have changed, or the encoder draws random numbers with no seed, or it "
    "remembers an earlier call of `fit`. Undo that, or choose another --out"
)
# Flags that leave a finished run's result as it is. A model or data that differs is refused by its contents.
INCIDENTAL = {*vars(Hardware()), *"model base teacher data cache_dir cache_tag wandb save_every reward_workers".split()}
INCIDENTAL |= {"model_impl", "rollout_url", "rollout_timeout", "max_gap"}
LOGS = "metrics.jsonl", "samples.jsonl", "eval_samples.jsonl", "scores.jsonl"
METRICS_LOG, SAMPLES_LOG, EVAL_LOG, SCORES_LOG = LOGS
HEADER = "# Written by nanorl. To repeat the run, give this file to --config.\n"
SCRATCH = {*".lock .config.new config.yaml checkpoints pushed base best .best.new .best.old wandb".split(), *LOGS}


@dataclass
class Folder:
    """A run's bookkeeping: all that evaluating, logging, saving and exporting need, and a step does not."""

    out: Path
    source: ModelSpec  # the starting model
    teacher: ModelSpec | None
    world: World
    data: Dataset
    held_out: Dataset | None  # for the held-out loss
    questions: Dataset | None  # held-out prompts, whose greedy answers are scored
    origins: Origins  # of the models that the run reads
    inputs: dict[str, str]  # a digest of each input, for a resumed run to compare
    functions: dict | None  # those that a program passed to `fit`. None if a command started the run
    leaked: list[int] = field(default_factory=list)  # the examples that `data` lacks, since they are also held out
    private: bool = False  # whether other users cannot read the data, and so must not read the logged samples
    log: list[dict] = field(default_factory=list)  # the metrics of each step so far
    kept: dict = field(default_factory=dict)  # the automatic settings that a resumed run takes from its checkpoint
    stages: Stages | None = None  # under LoRA, what the starting model is made of
    identity: dict = field(default_factory=dict)  # what a resumed run must share with its checkpoint
    written: int = 0  # the newest step that this rank has written
    saved: int = 0  # the newest step that all ranks saved together
    saved_at: float = field(default_factory=time.monotonic)
    home: Path = field(default_factory=Path.cwd)  # where the run began, since a reward may have gone elsewhere

    @property
    def longest(self) -> int:
        """The tokens of the longest example that has a loss."""
        return max(int(dataset.lengths.max()) for dataset in (self.data, self.held_out) if dataset)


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
        only_copy = "best" in names and not checkpoints(out) and read_json(out / "best/best.json")["step"] > 0
        require(not only_copy, f"a new run would overwrite {out / 'best'}; choose another --out")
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


# ── Saving ──


def checkpoint_is_due(run: Run, state: State, folder: Folder) -> bool:
    """After the last step, and every --save-every steps or 15 minutes, whichever is sooner."""
    every, overdue = run.cfg.save_every, any(gather(time.monotonic() - folder.saved_at > 900))
    return state.step > 0 and (state.step >= run.steps or every > 0 and (state.step % every == 0 or overdue))


def save(run: Run, state: State, folder: Folder) -> None:
    """All ranks call it, and go on once the checkpoint is complete."""
    if run.algo.init and world_size() > 1 and len(set(gather(digest_of(state.algorithm)))) > 1:
        say("warning: the algorithm's own state differs between the ranks, and only rank 0's is saved.")
    together(lambda: is_writer() and write_checkpoint(run, state, folder))
    folder.saved, folder.saved_at = state.step, time.monotonic()


def is_writer() -> bool:
    """Without --shard all ranks hold the same state, and rank 0 saves it."""
    return rank() == 0 or is_sharded()


def write_checkpoint(run: Run, state: State, folder: Folder) -> bool:
    """Write this rank's part, and return whether that completes the checkpoint."""
    out, described = folder.home / folder.out, dict[str, object](version=__version__, settings=settings(run.cfg))
    described |= dict(identity=folder.identity, inputs=folder.inputs, origins=folder.origins, leaked=folder.leaked)
    described |= dict(template=folder.source.tokenizer.template, token_ids=run.token_ids, vocab=run.sampler.vocab)
    described |= dict(exported_template=source_of(run, folder).tokenizer.template)
    with state.lock, blame(f"saving step {state.step}", *EXPECTED):
        for log in LOGS:
            with suppress(OSError):
                sync(out / log)
        complete = add_part(out, state, bool(run.algo.init), described)
        folder.written = state.step
    return complete


# ── Resuming ──


def changes(run: Run, folder: Folder, saved: dict, ignored: Container[str] = ()) -> list[str]:
    """A sentence for each setting and each input that differs from the checkpoint's."""
    before, inputs = without_secrets(saved["settings"]), saved["inputs"]
    now = {name: value for name, value in settings(run.cfg).items() if name not in ignored and name != "automatic"}
    flags = [(name, value) for name, value in now.items() if before.get(name, value) != value]
    said = [f"--{name.replace('_', '-')} changes from {before[name]} to {value}" for name, value in flags]
    return said + [f"{name} has changed" for name, new in folder.inputs.items() if inputs.get(name, new) != new]


def identity_before_0_3(path: str, cfg: Config) -> str | None:
    """A data set was then known by the files that `datasets` made of it, and so was any folder named as OWNER/NAME."""
    if not cfg.cache_tag and (format_of(path) == "dataset" or os.path.isdir(path) and re.fullmatch(HUB_NAME, path)):
        return identify(path, cfg, arrow_digest(path))
    return None


def check_same_run(run: Run, folder: Folder, saved: dict) -> None:
    flags = {"data": f"data, --max-len or --tokenize-fn (or {READING})", "model": "model or tokenizer or template"}
    identity, out = saved["identity"], folder.out
    if not saved["version"]:
        say("warning: a release before 0.3 started this run, and read some rows differently. See docs/changelog.md.")
        today = {identity_before_0_3(file.path, run.cfg): file.info["identity"] for file in folder.data.files}
        identity["data"] = [today.get(then, then) for then in identity["data"]]
    others = [key for key, value in identity.items() if folder.identity.get(key, value) != value]
    if "date" not in saved["settings"]:  # its release read some rows differently
        others = [key for key in others if key != "examples"]
        if saved["version"] and has_chats(run.algo, folder.data, folder.source.tokenizer):
            say("warning: an earlier release started this run, and read some chats differently. See docs/changelog.md.")
    require(others != ["examples"], f"{out} holds a run whose data was encoded to other examples. {OTHER_EXAMPLES}")
    named = ", ".join(f"--{flags.get(key, key)}" for key in others if key != "examples")
    refusal = f"{out} holds a run with another {named}; choose another --out"
    require(not others, ". ".join([refusal, *changes(run, folder, saved)]))
    lost = "algorithm" in saved["state"] and not run.algo.init
    require(not lost, f"{out} has an algorithm's own state, but --algo {run.cfg.algo} has no `init`")
    if run.algo.init and "algorithm" not in saved["state"]:
        say(f"{out} has no state of the algorithm's own, so that starts anew.")


def load_(run: Run, state: State, folder: Folder) -> dict:
    """Fill `state` from the newest checkpoint that is intact, if any, and return its description. All ranks call it."""
    found = checkpoints(folder.out)
    agreed = all(names == [path.name for path in found] for names in gather([path.name for path in found]))
    require(agreed, f"the ranks see different checkpoints: {folder.out} must be on a shared disk")
    for checkpoint in reversed(found):
        try:
            saved = together(partial(read_checked, checkpoint))
        except UserError as error:
            require(checkpoint != found[0], f"no checkpoint can be read; {checkpoint}: {error}")
            say(f"Passing over {checkpoint}, which is damaged: {error}")
            continue
        together(partial(check_same_run, run, folder, saved))
        for change in changes(run, folder, saved):
            say(f"{change}.")
        if folder.functions:
            say(f"nanorl cannot compare the functions given to `fit` with those that {folder.out} was trained with.")
        together(partial(read_state_, state, checkpoint, saved, run.compute.layout.device))
        return saved
    return {}


def config_file(cfg: Config) -> str:
    """The settings that followed the model are comments, so that they follow any other that the file is used with."""
    values = settings(cfg)
    automatic = [f"# {name}: {values.pop(name)} (automatic)\n" for name in values.pop("automatic") if name in DERIVED]
    if "lr" in values:
        del values["base_lr"]
    text = re.sub(r"(?m)^(\w+): None$", r"\1: 'None'", yaml.safe_dump(values, sort_keys=False))
    return "".join([HEADER, text, *automatic])


def resume_(run: Run, state: State, folder: Folder) -> bool:
    """Go on from the folder's checkpoint, if it has one. Returns whether there is anything left to do."""
    out, saved = folder.out, load_(run, state, folder)
    folder.written = folder.saved = state.step
    if state.step >= run.steps and on_first_rank(lambda: exported_step(out)) == state.step:
        others = changes(run, folder, saved, INCIDENTAL) if saved else []
        advice = "Choose another --out for a new run, or ask for more --steps to go on"
        require(not others, f"{out} has already finished, with other settings: {'; '.join(others)}. {advice}")
        say(f"{out} has already finished, at step {state.step}. Ask for more --steps to go on.")
        return False
    if state.step:
        say(f"Resuming {out} after step {state.step}.")

    def prepare_folder() -> None:
        tidy(out, finished=state.step if state.step == exported_step(out) else 0)
        (out / ".config.new").write_text(config_file(run.cfg), "utf-8")
        sync(out / ".config.new")
        (out / ".config.new").replace(out / "config.yaml")

    on_first_rank(prepare_folder)
    return True


# ── The exported model's description ──


def source_of(run: Run, folder: Folder) -> ModelSpec:
    """The model as it is exported. One that has seen no chats gets a base model's end token."""
    source = replace(folder.source, tokenizer=with_own_defaults(folder.source.tokenizer, run.cfg.system))
    if has_chats(run.algo, folder.data, folder.source.tokenizer):
        return source
    end = source.text_config.get("eos_token_id", source.tokenizer.eos)
    return replace(source, config={"eos_token_id": end} | source.config)
