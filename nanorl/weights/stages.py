"""One adapter from many stages of LoRA. Side by side, two adapters are one of the summed rank:

    B₁·A₁ + B₂·A₂ = [B₁ B₂]·[A₁; A₂]

A run trains on the merged weights of the stages before it. Only its exported adapter holds them.
"""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import torch
import torch.nn.functional as F

from nanorl.io.terminal import EXPECTED
from nanorl.model import LORA_SCALE, Params
from nanorl.optim import split_critic
from nanorl.weights import adapters
from nanorl.weights.checkpoints import is_checkpoint, read_description, read_params
from nanorl.weights.hf import ModelSpec, in_our_names, locate, newest, open_model

LORA_RUN = b"\nlora_rank: [1-9]"  # in its config.yaml


@dataclass(frozen=True)
class Stages:
    """A model as a plain one, and what earlier stages have added to that."""

    base: str  # its origin
    adapters: list[Params] = field(default_factory=list)  # with nanorl's scale
    token_ids: tuple[int, ...] = ()  # the tokens whose rows they have trained


def merged_from(folder: Path, impl: str) -> Stages | None:
    """If `folder` is the model/ or the best/ of a LoRA run, the stages in its adapter. Their base may be gone."""
    with suppress(*EXPECTED):
        last = folder == newest(run := folder.parent) and re.search(LORA_RUN, (run / "config.yaml").read_bytes())
        if (adapter := (run if last else folder) / "adapter").is_dir() and (last or (folder / "best.json").exists()):
            return stages_of(open_model(str(adapter), impl=impl), impl)
    return None


def stages_of(source: ModelSpec, impl: str) -> Stages | None:
    """None if the model is not LoRA on a folder that peft can open, such as a fresh model or a full checkpoint."""
    if not source.origin:
        return None
    folder = locate(source.origin, ["config.json", adapters.WEIGHTS])
    if not source.base:
        return merged_from(folder, impl) or Stages(source.origin)
    if is_checkpoint(folder):
        saved = read_description(folder)
        tensors, ids = split_critic(read_params(folder, saved))[0], tuple(saved["token_ids"])
    else:
        config, tensors = adapters.read_adapter(folder)
        tensors, ids = in_our_names(source, tensors), adapters.token_ids_of(config)
        for name in (name for name in tensors if ".lora_B." in name):
            scale = adapters.scale_of(config, name.partition(".lora_B.")[0], tensors[name].shape[1])
            tensors[name] = tensors[name].float() * (scale / LORA_SCALE)
    only_lora = all(re.search(r"\.lora_[AB]\.|\.token_adapter\.|^score\.", name) for name in tensors)
    if not only_lora or adapters.unties(tensors) or source.base.origin == source.origin:
        return None
    under = stages_of(source.base, impl)
    lora = {name: tensor.to(torch.float32, copy=True) for name, tensor in tensors.items() if ".lora_" in name}
    return under and Stages(under.base, [*under.adapters, lora], under.token_ids + ids)


def side_by_side(stages: list[Params]) -> Params:
    """Their A's and B's as one adapter. Zeros give all layers the same rank, which is what servers expect."""
    parts: dict[str, list] = {}
    for name, tensor in (item for stage in stages for item in stage.items() if ".lora_" in item[0]):
        parts.setdefault(name, []).append(tensor.T if ".lora_B." in name else tensor)  # [r,in] or [r,out]
    rank = max(sum(map(len, tensors)) for tensors in parts.values())
    joined = {name: F.pad(torch.cat(ts), (0, 0, 0, rank - sum(map(len, ts)))) for name, ts in parts.items()}
    return {name: tensor.T.contiguous() if ".lora_B." in name else tensor for name, tensor in joined.items()}
