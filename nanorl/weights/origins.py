"""From what the user calls a model to its files: a folder, a run's newest weights, or one commit on the Hub."""

import re
import sys
from contextlib import suppress
from pathlib import Path

from huggingface_hub import hf_hub_download, snapshot_download
from huggingface_hub.utils import disable_progress_bars
from safetensors import safe_open

from nanorl.io.terminal import EXPECTED, blame, waiting_for
from nanorl.weights.snapshot import LaterFormat, own_files, read_description

Origins = dict[str, str]  # what each model's name resolved to when it was first used: NAME@COMMIT, or an absolute path


def locate(name: str, patterns: list[str], origins: Origins | None = None) -> Path:
    """The folder, with at least the files that match `patterns`. A name that `origins` lacks is added to it."""
    origins = {} if origins is None else origins
    origin = origins.get(name, name)
    if Path(origin).is_dir():
        folder = newest(Path(origin))
        origins[name] = str(folder.absolute())
        return folder
    if not sys.stderr.isatty():
        disable_progress_bars()
    repository, _, revision = origin.partition("@")
    failure = f"{origin} is not a folder, and could not be fetched from the Hugging Face Hub"
    with blame(failure, Exception), waiting_for(f"the Hugging Face Hub to send {origin}"):
        # Take the commit that transformers would load. A mirror may list a newer one than it serves.
        with suppress(Exception):  # an adapter or a tokenizer has no config.json, and the next line reports all else
            revision = Path(hf_hub_download(repository, "config.json", revision=revision or None)).parent.name
        folder = Path(snapshot_download(repository, revision=revision or None, allow_patterns=patterns))
    origins[name] = f"{repository}@{folder.name}"
    return folder


def on_hub(origin: str) -> bool:
    return not Path(origin).is_absolute()


def newest(folder: Path) -> Path:
    """A run's exported model or its last checkpoint, whichever is later. Any other folder is returned as it is."""
    saved = checkpoints(folder)
    if (folder / "model/config.json").exists() and not (saved and step_of(saved[-1]) > (exported_step(folder) or 0)):
        return folder / "model"
    return saved[-1] if saved and not (folder / "config.json").exists() else folder


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step-"))


def checkpoints(out: Path) -> list[Path]:
    """Oldest first."""
    named = [path for path in out.glob("checkpoints/*") if re.fullmatch(r"step-\d+", path.name)]
    return sorted(filter(own_files, named), key=step_of)


def is_checkpoint(folder: Path) -> bool:
    return (folder / "state.json").exists() and any(folder.glob("params*.safetensors"))


def exported_step(out: Path) -> int | None:
    with suppress(*EXPECTED), safe_open(out / "model/model.safetensors", "pt") as file:
        return int((file.metadata() or {}).get("step", -1))
    return None


def last_saved(out: str | None) -> dict:
    """The newest state.json of the run that can be read, if any. A resumed run keeps the choices in it."""
    for folder in reversed(checkpoints(Path(out)) if out else []):
        try:
            return read_description(folder)
        except LaterFormat:
            raise
        except EXPECTED:
            continue
    return {}
