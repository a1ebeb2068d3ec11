"""Merging LoRA adapters into their base, and reading and writing peft's folders."""

import math
import re
from itertools import product
from pathlib import Path

import torch
from torch import Tensor

from nanorl.errors import blame, require
from nanorl.io.files import read_json, read_tensors, write_json, write_tensors
from nanorl.lora import TOKEN_ROWS, with_token_rows
from nanorl.model import EMBEDDING, LORA_SCALE, Params
from nanorl.rounding import round_stochastically
from nanorl.weights.lazy import lazily

CONFIG, WEIGHTS, PREFIX = "adapter_config.json", "adapter_model.safetensors", "base_model.model."
VARIANTS = r"use_(?!rslora).*|alora_invocation_tokens|layer_replication|target_parameters|arrow_config|lora_bias"


def merge(params: Params, ids: tuple[int, ...]) -> Params:
    """Plain weights for a `base | adapter`, or a layer of it, whose token rows are those of `ids`."""
    merged = {name: tensor for name, tensor in params.items() if ".lora_" not in name}
    for name, a in params.items():
        if name.endswith(".lora_A.weight"):
            target, b = name.replace(".lora_A", ""), params[name.replace("lora_A", "lora_B")]
            exact = torch.addmm(params[target].float(), b.float(), a.float(), alpha=LORA_SCALE)
            merged[target] = round_stochastically(exact, params[target].dtype)
    return with_token_rows(merged, ids)


def read_adapter(folder: Path) -> tuple[dict, Params]:
    """The config and the tensors. Any method other than W + scale·B·A on an unchanged base is refused."""
    config = read_json(folder / CONFIG)
    with blame(folder / CONFIG):
        require(config.get("peft_type") == "LORA", f"peft_type {config.get('peft_type')!r} is not supported")
        for key, value in config.items():
            require(not (value and re.fullmatch(VARIANTS, key)), f"{key} is not supported")
        start = config.get("init_lora_weights", True)
        unchanged = start in (True, False, "gaussian", "eva", "orthogonal")
        require(unchanged, f"init_lora_weights {start!r} is not supported, since it changes the base")
    tensors = {name: t for name, t in read_tensors(folder / WEIGHTS).items() if ".original_module." not in name}
    wrappers = re.compile(r"(\.token_adapter)?\.base_layer|\.modules_to_save")
    return config, {wrappers.sub("", name.removeprefix(PREFIX)): tensor for name, tensor in tensors.items()}


def unties(adapter: Params) -> bool:
    """Whether the adapter changes the embedding or the head alone, so that they can no longer be one tensor."""
    return any(re.search("embed_tokens|lm_head", name) and TOKEN_ROWS not in name for name in adapter)


def scale_of(config: dict, module: str, rank: int) -> float:
    own = [v for key, v in (config.get("alpha_pattern") or {}).items() if re.match(rf"(.*\.)?({key})$", module)]
    return [*own, config["lora_alpha"]][0] / (math.sqrt(rank) if config.get("use_rslora") else rank)


def token_ids_of(config: dict) -> tuple[int, ...]:
    ids = config.get("trainable_token_indices") or []
    lists = list(ids.values()) if isinstance(ids, dict) else [ids]
    require(all(other == lists[0] for other in lists), "trainable_token_indices must be the same for all layers")
    return tuple(lists[0])


def adapted(weights: Params, config: dict, adapter: Params) -> Params:
    """`weights` with any adapter of peft's merged in, in fp32. A tensor that is not LoRA's replaces the base's.

    `merge` can differ from this in the last bit, and a resumed run knows its starting model by a hash of these bits.
    """
    if "lm_head.weight" not in weights and unties(adapter):  # peft gives a tied head the embedding's trained rows
        rows = [tensor for name, tensor in adapter.items() if TOKEN_ROWS in name]
        weights = {"lm_head.weight": weights[EMBEDDING]} | dict(zip(["lm_head" + TOKEN_ROWS], rows)) | weights
    weights = weights | {name: t for name, t in adapter.items() if not re.search(r"\.lora_(embedding_)?[AB]\b", name)}
    weights = with_token_rows(weights, token_ids_of(config))
    for name, a in adapter.items():
        if match := re.fullmatch(r"(.*)\.lora_(embedding_)?A(\.weight)?", name):
            module, b = match[1], adapter[name.replace("_A", "_B")]
            scale, target = scale_of(config, module, len(a)), f"{module}.weight"
            weights[target] = lazily(changed, weights[target], scale * b.float(), a.float(), bool(match[2]))
    return weights


def changed(weight: Tensor, b: Tensor, a: Tensor, transposed: bool) -> Tensor:
    return weight.float() + ((b @ a).T if transposed else b @ a)


def with_whole_experts(adapter: Params, targets: tuple) -> tuple[Params, tuple]:
    """peft fuses the experts, and opens an adapter on their first projections only if it has all three. Add zeros."""
    pattern = re.compile(r"(.*\.)(?:gate|up)_proj\.lora_A\.weight")
    found = [match for name in adapter if (match := pattern.fullmatch(name))]
    if not any(".experts." in match[1] for match in found):
        return adapter, targets
    zeros = {}
    for match, part in product(found, ("gate", "up", "down")):
        a, b = adapter[match[0]], adapter[match[0].replace("lora_A", "lora_B")]
        for half, like in zip("AB", (b.T, a.T) if part == "down" else (a, b)):
            zeros[f"{match[1]}{part}_proj.lora_{half}.weight"] = torch.zeros(like.shape)
    return zeros | adapter, tuple(dict.fromkeys([*targets, "gate_proj", "up_proj", "down_proj"]))


def write_peft(folder: Path, base: str, adapter: Params, targets: tuple, ids: tuple) -> None:
    """`base` is the origin of the weights that it adapts, and `ids` are the tokens whose rows it has."""
    adapter, targets = with_whole_experts(adapter, targets)
    rank = max(len(a) for name, a in adapter.items() if name.endswith(".lora_A.weight"))
    task = "SEQ_CLS" if "score.weight" in adapter else "CAUSAL_LM"
    config: dict = dict(peft_type="LORA", task_type=task, r=rank, lora_alpha=LORA_SCALE * rank, target_modules=targets)
    name, _, commit = (base, "", "") if Path(base).is_absolute() else base.partition("@")
    config |= dict(base_model_name_or_path=name, revision=commit or None)
    if layers := [name.removesuffix(TOKEN_ROWS).removeprefix("model.") for name in adapter if TOKEN_ROWS in name]:
        config["trainable_token_indices"] = dict.fromkeys(layers, ids)
    write_json(folder / CONFIG, config)
    write_tensors(folder / WEIGHTS, {PREFIX + name: tensor for name, tensor in adapter.items()})
