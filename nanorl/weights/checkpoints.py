"""A checkpoint's files. docs/runs.md has the formats.

Under --shard each rank writes a part, with its own rows. No rank talks to another for that, since they may be stuck.
"""

import fcntl
import hashlib
import json
import os
import re
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from nanorl.distributed import SHARDING, is_sharded, rank, world_size
from nanorl.errors import UserError, blame, require
from nanorl.io import files
from nanorl.io.privacy import only_for_owner
from nanorl.io.terminal import EXPECTED
from nanorl.model import Params
from nanorl.optim import State
from nanorl.sharding import from_rows, is_split, local_part, own_rows
from nanorl.trees import Tree, outline, rebuild, tensors_of, types_of
from nanorl.weights.lazy import lazily

FORMAT = 2
KEEP = 2  # the newest checkpoints
SPARED = "keep"  # a checkpoint with a file of this name is never removed
# Each kind of file, and how the paths of its tensors start. The last has any other state.
KINDS = {"params": "params/", "mean": "/mean/", "square": "/square/", "optimizer": ""}
OWN = "algorithm"  # starts the paths of an algorithm's own tensors, and names their outline
NUMBERS = "step updates loss_scale bad_steps run_id unlogged".split()  # the fields of State that are plain data
TEMPORARY = r"\.tmp\w{6}"  # what safetensors leaves if it is killed
OWN_FILE = re.compile(rf"state\.json|{files.SUMS}|{TEMPORARY}|({'|'.join(KINDS)})(-\d+-of-\d+)?\.safetensors")


class LaterFormat(UserError):
    """Such a checkpoint is not damaged, so a run must not pass over it."""


def file_name(kind: str, part: int, parts: int) -> str:
    return f"{kind}.safetensors" if parts == 1 else f"{kind}-{part}-of-{parts}.safetensors"


def file_names(parts: int, kinds: tuple[str, ...] = tuple(KINDS)) -> list[str]:
    return [file_name(kind, part, parts) for kind in kinds for part in range(parts)]


def digest_of(tree: Tree) -> bytes:
    """Of all that should be the same on every rank."""
    contents = [files.bytes_of(local_part(tensor)) for tensor in tensors_of(tree).values() if not is_split(tensor)]
    return hashlib.sha256(b"".join([f"{outline(tree)}".encode(), *contents])).digest()


def add_part(out: Path, state: State, has_own: bool, described: dict) -> bool:
    """Write this rank's part. If that completes the checkpoint, publish it, remove old ones and return True."""
    new, parts = out / f"checkpoints/.step-{state.step:06}.new", world_size() if is_sharded() else 1
    try:
        complete = write_part(new, state, has_own, described, parts)
    except EXPECTED:
        if parts == 1:  # under --shard the others' parts may be complete, and this rank may still add its own
            remove(new)
        raise
    if complete:
        files.replace_folder(out / f"checkpoints/step-{state.step:06}", new)
        files.sync(out)
        older = [path for path in checkpoints(out) if step_of(path) <= state.step and not (path / SPARED).exists()]
        for path in [*older[:-KEEP], *(path for path in unfinished(out) if path.name < new.name)]:
            remove(path)
    return complete


def write_part(folder: Path, state: State, has_own: bool, described: dict, parts: int) -> bool:
    """Add this rank's files to `folder`, unless they are there. Returns whether the checkpoint is now complete.

    `has_own` says whether the algorithm has a state. Tensors that are not split are rank 0's to save.
    """
    numbers = {name: getattr(state, name) for name in NUMBERS} | ({OWN: outline(state.algorithm)} if has_own else {})
    tensors = tensors_of(state.params, "params") | tensors_of(state.optimizer) | tensors_of(state.algorithm, OWN)
    rest = {path: local_part(tensor) for path, tensor in tensors.items() if is_split(tensor) or rank() == 0}
    paths = [folder / file_name(kind, rank(), parts) for kind in KINDS]
    folder.mkdir(parents=True, exist_ok=True)
    with suppress(FileNotFoundError):
        if paths[0].name in (folder / files.SUMS).read_text():
            return False
    for path, start in zip(paths, KINDS.values()):
        tensors = {name.removeprefix(start): rest.pop(name) for name in list(rest) if name.startswith(start)}
        metadata = None if start else {"outline": json.dumps(outline(state.optimizer))}
        files.write_tensors(path, tensors, metadata)
    if rank() == 0:
        paths.append(folder / "state.json")
        with only_for_owner("samples" in state.unlogged):  # they quote the user's rows
            files.write_json(paths[-1], dict(format=FORMAT, parts=parts, state=numbers) | described)
    for path in paths:
        files.sync(path)
    lines = files.checksums(paths)
    with (folder / files.SUMS).open("a+") as sums:
        fcntl.flock(sums, fcntl.LOCK_EX)
        sums.writelines(lines)
        sums.seek(0)
        return len(sums.readlines()) == len(file_names(parts)) + 1


def own_files(folder: Path) -> list[Path]:
    return [path for path in folder.glob("*") if OWN_FILE.fullmatch(path.name)]


def remove(folder: Path) -> None:
    """Remove a checkpoint, but not the files that the user has put there."""
    for path in own_files(folder):
        path.unlink(missing_ok=True)
    with suppress(OSError):
        os.rmdir(folder)


def tidy(out: Path, finished: int) -> None:
    """At a start, remove the parts that an earlier one left. If it extends a `finished` run, keep that checkpoint."""
    for path in unfinished(out):
        remove(path)
    if finished:
        (out / f"checkpoints/step-{finished:06}" / SPARED).touch()


def read_description(folder: Path) -> dict:
    """state.json, checked and upgraded. One of a later format is refused."""
    saved = files.read_json(folder / "state.json")
    require(isinstance(saved, dict) and isinstance(saved.get("format"), int), "state.json names no format")
    if saved["format"] > FORMAT:
        raise LaterFormat(f"{folder} has format {saved['format']}, but this nanorl reads formats up to {FORMAT}")
    verify_files(folder, saved, ["state.json"])
    with blame("state.json", KeyError, TypeError):
        return upgraded(saved)


def upgraded(saved: dict) -> dict:
    """A state.json of any release, with the keys that it predates. Each gets the value that its run had."""
    new: dict = dict(version=None, parts=1, origins={}, inputs={}, template=None, token_ids=[], vocab=None, leaked=[])
    identity = {"eval-share": 0.0, "data-weights": []} | saved["identity"]
    settings = {"model_impl": "auto", "base": None, "automatic": []} | saved["settings"]
    return new | saved | {"identity": identity, "settings": settings}


def read_checked(folder: Path) -> dict:
    """The checkpoint's description. Each rank checks a share of its files."""
    saved = read_description(folder)
    verify_files(folder, saved, file_names(saved["parts"])[rank() :: world_size()])
    read_pieces(folder, saved)  # in format 1, only this finds a file that was cut short
    return saved


def verify_files(folder: Path, saved: dict, names: list[str]) -> None:
    """Refuse files that do not match their checksums. Format 1 has none."""
    cause = files.find_damage(folder, names) if saved["format"] > 1 else None
    require(not cause, f"{cause}")


def read_pieces(folder: Path, saved: dict, kinds: tuple[str, ...] = tuple(KINDS)) -> dict[str, list[Tensor]]:
    """By each tensor's path, its pieces. They are mapped from the disk, and only what is used is read."""
    pieces: dict[str, list[Tensor]] = {}
    for kind in kinds:
        for path in (folder / name for name in file_names(saved["parts"], (kind,))):
            absent = kind == "optimizer" and not path.exists()  # format 1 allows that
            for name, tensor in {} if absent else files.read_tensors(path).items():
                pieces.setdefault(KINDS[kind] + name, []).append(tensor)
    return pieces


def read_outline(folder: Path, saved: dict) -> object:
    """The structure of the optimiser's state. None stands for AdamW's."""
    with suppress(FileNotFoundError), safe_open(folder / file_name("optimizer", 0, saved["parts"]), "pt") as file:
        return json.loads(file.metadata()["outline"])
    return None


def shape_of(pieces: list[Tensor]) -> torch.Size:
    return torch.Size([sum(map(len, pieces)), *pieces[0].shape[1:]]) if len(pieces) > 1 else pieces[0].shape


def joined(pieces: list[Tensor], rows: slice | None = None) -> Tensor:
    """The tensor that `pieces` make up, or some of its `rows`."""
    if rows is not None:
        starts = accumulate(map(len, pieces), initial=0)
        pieces = [piece[max(rows.start - at, 0) : max(rows.stop - at, 0)] for piece, at in zip(pieces, starts)]
    return torch.cat(pieces) if len(pieces) > 1 else pieces[0]


def read_params(folder: Path, saved: dict) -> Params:
    verify_files(folder, saved, file_names(saved["parts"], ("params",)))
    pieces = read_pieces(folder, saved, ("params",))
    return {path.removeprefix(KINDS["params"]): lazily(joined, parts) for path, parts in pieces.items()}


def read_state_(state: State, folder: Path, saved: dict, device: torch.device) -> None:
    """Each rank reads its own part of the state, however many ranks wrote the checkpoint."""
    pieces, params = read_pieces(folder, saved), tensors_of(state.params, "params")
    shapes = {path: shape_of(parts) for path, parts in pieces.items() if path.startswith(KINDS["params"])}
    require(shapes == {path: tensor.shape for path, tensor in params.items()}, f"{folder} lacks this run's tensors")
    for path, tensor in params.items():
        local_part(tensor).copy_(joined(pieces[path], own_rows(len(tensor)) if is_split(tensor) else None))

    shape, types = read_outline(folder, saved) or outline(state.optimizer), types_of(state.optimizer)
    initial: Any = tensors_of(state.optimizer) | tensors_of(state.algorithm, OWN)
    split = {path: is_split(tensor) for path, tensor in initial.items()}
    replicated = [path for path, tensor in initial.items() if local_part(tensor) is not tensor]
    known = tensors_of(state.optimizer).keys() <= pieces.keys()
    require(known, f"{folder} has another optimiser's state; choose another --out")
    state.optimizer = initial = None  # so that memory never holds two

    def tensor_at(path: str, kind: str) -> Tensor:
        """A tensor is laid out as `init` laid it out.

        One that came later is split if it was saved so or is named as a weight, and an optimiser's unless a scalar.
        """
        size, where = shape_of(pieces[path]), device if kind == device.type else "cpu"
        as_weight = len(pieces[path]) > 1 or shapes.get(KINDS["params"] + path.rpartition("/")[2]) == size
        if is_sharded() and split.get(path, as_weight if path.startswith(OWN) else len(size) > 0):
            return from_rows(joined(pieces[path], own_rows(size[0])).to(device, copy=True), size)
        tensor = joined(pieces[path]).to(where, copy=True)
        return torch.distributed.tensor.DTensor.from_local(tensor, SHARDING.mesh) if path in replicated else tensor

    with blame(f"{folder} has another optimiser's state", KeyError, TypeError):
        state.optimizer = rebuild(shape, tensor_at, types)
    with blame(f"{folder} has another state than this algorithm's", KeyError, TypeError):
        numbers = dict(saved["state"])
        if OWN in numbers:
            numbers[OWN] = rebuild(numbers[OWN], tensor_at, types_of(state.algorithm), OWN)
    vars(state).update(numbers)


# ── Finding a run's checkpoints ──


def unfinished(out: Path) -> list[Path]:
    return list(out.glob("checkpoints/.step-*"))


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step-"))


def checkpoints(out: Path) -> list[Path]:
    """Oldest first."""
    named = [path for path in out.glob("checkpoints/*") if re.fullmatch(r"step-\d+", path.name)]
    return sorted(filter(own_files, named), key=step_of)


def is_checkpoint(folder: Path) -> bool:
    return (folder / "state.json").exists() and any(folder.glob("params*.safetensors"))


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
