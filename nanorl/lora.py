"""LoRA: train W + 2·B·A in place of W, with A [r,in] and B [out,r]. Hu et al. 2021, arXiv:2106.09685.

An adapter is a dict with peft's names. `base | adapter` is a model that can run, since `model.linear` adds x·Aᵀ·Bᵀ.
"""

import numpy as np
import torch

from nanorl.errors import require
from nanorl.model import LORA_SCALE, Params
from nanorl.rounding import round_stochastically


def new_adapter(base: Params, rank: int, targets: tuple[str, ...], seed: int) -> Params:
    """A seeded A and a zero B for each projection whose name ends in one of `targets`, so it starts as the base."""
    random, adapter = np.random.RandomState(seed), {}
    projections = sorted(name.removesuffix(".weight") for name in base if name.endswith("_proj.weight"))
    for target in targets:
        matches = [name for name in projections if name.endswith(f".{target}")]
        require(matches, f"--lora-targets: the model has no projection named {target!r}")
        for name in matches:
            outputs, inputs = base[f"{name}.weight"].shape
            adapter[f"{name}.lora_A.weight"] = torch.tensor(random.uniform(-1, 1, (rank, inputs)) / inputs**0.5).float()
            adapter[f"{name}.lora_B.weight"] = torch.zeros(outputs, rank)
    return adapter


def merge(base: Params, adapter: Params) -> Params:
    """Plain weights for `base | adapter`. The merged ones are new tensors: the base is never written to."""
    merged = base | {name: tensor for name, tensor in adapter.items() if ".lora_" not in name}
    for name, a in adapter.items():
        if name.endswith(".lora_A.weight"):
            target, b = name.replace(".lora_A", ""), adapter[name.replace("lora_A", "lora_B")]
            exact = torch.addmm(base[target].float(), b.float(), a.float(), alpha=LORA_SCALE)
            merged[target] = round_stochastically(exact, base[target].dtype)
    return merged
