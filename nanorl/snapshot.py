"""A checkpoint's files. docs/runs.md has the formats.

Under --shard each rank writes a part, with its own rows. No rank talks to another for that, since they may be stuck.
"""

import fcntl
import json
import os
import re
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor

from nanorl.distributed import rank
from nanorl.errors import require
from nanorl.files import read_json, read_tensors, write_tensors
from nanorl.folders import SUMS, checksums, damage, sync
from nanorl.model import Params
from nanorl.optim import State
from nanorl.sharding import is_split, local
from nanorl.trees import outline, tensors_of

FORMAT = 2
# Each kind of file, and how the paths of its tensors start. The last has the rest of an optimiser's state.
KINDS = {"params": "params/", "mean": "/mean/", "square": "/square/", "optimizer": ""}
TEMPORARY = r"\.tmp\w{6}"  # what safetensors leaves if it is killed
OWN_FILE = re.compile(rf"state\.json|{SUMS}|{TEMPORARY}|({'|'.join(KINDS)})(-\d+-of-\d+)?\.safetensors")


class Snapshot(NamedTuple):
    """What this rank saves of a state."""

    numbers: dict  # the step, and the other plain fields
    tensors: dict[str, Tensor]  # by their paths
    outline: object  # of the optimiser's state


def snapshot(state: State) -> Snapshot:
    """The tensors are not copied. Those that are not split are rank 0's to save."""
    numbers = {name: value for name, value in vars(state).items() if name not in ("params", "optimizer")}
    tensors = {KINDS["params"] + name: tensor for name, tensor in state.params.items()} | tensors_of(state.optimizer)
    own = {path: local(tensor) for path, tensor in tensors.items() if is_split(tensor) or rank() == 0}
    return Snapshot(json.loads(json.dumps(numbers, default=str)), own, outline(state.optimizer))


def file_name(kind: str, part: int, parts: int) -> str:
    return f"{kind}.safetensors" if parts == 1 else f"{kind}-{part}-of-{parts}.safetensors"


def file_names(parts: int, kinds: tuple[str, ...] = tuple(KINDS)) -> list[str]:
    return [file_name(kind, part, parts) for kind in kinds for part in range(parts)]


def plain_tensors(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """safetensors refuses tensors that are transposed or share memory, so those are copied."""
    last_user = {tensor.untyped_storage().data_ptr(): name for name, tensor in tensors.items()}
    alone = set(last_user.values())
    return {name: tensor.to("cpu", copy=name not in alone).contiguous() for name, tensor in tensors.items()}


def write_part(folder: Path, taken: Snapshot, described: dict, parts: int) -> bool:
    """Add this rank's files to `folder`, unless they are there. Returns whether they were the last that it lacked."""
    paths, rest = [folder / file_name(kind, rank(), parts) for kind in KINDS], dict(taken.tensors)
    folder.mkdir(parents=True, exist_ok=True)
    with suppress(FileNotFoundError):
        if paths[0].name in (folder / SUMS).read_text():
            return False
    for path, start in zip(paths, KINDS.values()):
        tensors = {name.removeprefix(start): rest.pop(name) for name in list(rest) if name.startswith(start)}
        write_tensors(path, plain_tensors(tensors), None if start else {"outline": json.dumps(taken.outline)})
    if rank() == 0:
        paths.append(folder / "state.json")
        paths[-1].write_text(json.dumps(dict(format=FORMAT, parts=parts, state=taken.numbers) | described, indent=2))
    for path in paths:
        sync(path)
    lines = checksums(paths)
    with (folder / SUMS).open("a+") as sums:
        fcntl.flock(sums, fcntl.LOCK_EX)
        sums.writelines(lines)
        sums.seek(0)
        return len(sums.readlines()) == len(file_names(parts)) + 1


def own_files(folder: Path) -> list[Path]:
    return [path for path in folder.glob("*") if OWN_FILE.fullmatch(path.name)]


def remove(folder: Path) -> None:
    """Files that the user has put there stay."""
    for path in own_files(folder):
        path.unlink(missing_ok=True)
    with suppress(OSError):
        os.rmdir(folder)


def read_description(folder: Path) -> dict:
    """state.json, checked, unless it is of a later format."""
    saved = read_json(folder / "state.json")
    require(isinstance(saved, dict) and isinstance(saved.get("format"), int), "state.json names no format")
    if saved["format"] <= FORMAT:
        check(folder, saved, ["state.json"])
    return {"parts": 1} | saved


def check(folder: Path, saved: dict, names: list[str]) -> None:
    """Format 1 has no checksums."""
    cause = damage(folder, names) if saved["format"] > 1 else None
    require(not cause, f"{cause}")


def read_pieces(folder: Path, saved: dict, kinds: tuple[str, ...] = tuple(KINDS)) -> dict[str, list[Tensor]]:
    """By each tensor's path, its pieces. They are mapped from the disk, and only what is used is read."""
    pieces: dict[str, list[Tensor]] = {}
    for kind in kinds:
        for path in (folder / name for name in file_names(saved["parts"], (kind,))):
            absent = kind == "optimizer" and not path.exists()  # format 1 allows that
            for name, tensor in {} if absent else read_tensors(path).items():
                pieces.setdefault(KINDS[kind] + name, []).append(tensor)
    return pieces


def read_outline(folder: Path, saved: dict) -> object:
    """None stands for AdamW's."""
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
    check(folder, saved, file_names(saved["parts"], ("params",)))
    pieces = read_pieces(folder, saved, ("params",))
    return {path.removeprefix(KINDS["params"]): joined(parts) for path, parts in pieces.items()}
