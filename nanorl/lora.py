"""LoRA: train W + 2·B·A in place of W, with A [r,in] and B [out,r]. Hu et al. 2021, arXiv:2106.09685.

An adapter is a dict with peft's names. `base | adapter` is a model that can run, since `model.linear` adds x·Aᵀ·Bᵀ.
"""

import numpy as np
import torch

from nanorl.config import Config
from nanorl.errors import require
from nanorl.model import EMBEDDING, Params

TOKEN_ROWS = ".token_adapter.trainable_tokens_delta"  # despite peft's name, these replace the base's rows
USUAL_RMS = 0.02  # the size of weights that --base-lr, and most published learning rates, are meant for
LORA_RATE = 10  # an adapter's default learning rate over the full model's


def new_adapter(base: Params, rank: int, targets: tuple[str, ...], seed: int) -> Params:
    """A seeded A and a zero B for each projection whose name ends in one of `targets`, so it starts as the base."""
    random, adapter = np.random.RandomState(seed), {}
    projections = sorted(name.removesuffix(".weight") for name in base if base[name].ndim == 2 and name != EMBEDDING)
    for target in targets:
        matches = [name for name in projections if name.endswith(f".{target}")]
        require(matches, f"--lora-targets: the model has no projection named {target!r}")
        for name in matches:
            outputs, inputs = base[f"{name}.weight"].shape
            adapter[f"{name}.lora_A.weight"] = torch.tensor(random.uniform(-1, 1, (rank, inputs)) / inputs**0.5).float()
            adapter[f"{name}.lora_B.weight"] = torch.zeros(outputs, rank)
    return adapter


def new_token_rows(base: Params, ids: tuple[int, ...]) -> Params:
    """These tokens' rows of the embedding and the head, to train beside an adapter. [len(ids),D] each

    A base model has never seen a chat's markers. Their rows are almost equal, so the layers cannot tell them apart.
    """
    tables = [name for name in (EMBEDDING, "lm_head.weight") if name in base and ids]
    return {name.removesuffix(".weight") + TOKEN_ROWS: base[name][list(ids)] for name in tables}


def token_rate(rows: torch.Tensor, lr: float, cfg: Config) -> float:
    """Scale the learning rate by the rows' RMS over that of the weights which it is meant for."""
    scaled = cfg.lr / (cfg.base_lr * LORA_RATE) if "lr" in cfg.automatic and cfg.lr else 1
    rows = rows.full_tensor() if hasattr(rows, "full_tensor") else rows  # under --shard, a rank has only some
    return lr * max(float(rows.square().mean().sqrt()) / (USUAL_RMS * scaled), 1)


def with_token_rows(params: Params, ids: tuple[int, ...]) -> Params:
    """`params`, with the trained rows of the tokens `ids` written into copies of the embedding and the head."""
    result = {name: tensor for name, tensor in params.items() if TOKEN_ROWS not in name}
    for name in params.keys() - result.keys():
        if (table := name.replace(TOKEN_ROWS, ".weight")) in params:  # else the head is tied
            places = torch.tensor(ids).to(params[name].device, non_blocking=True)
            result[table] = params[table].to(params[name].dtype).index_copy(0, places, params[name])
    return result
