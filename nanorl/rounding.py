"""From fp32 master weights to the 16 bits that the model computes with.

An update is usually far smaller than the gap between two bf16 numbers, so rounding to the nearest would undo it.
Here a weight that has gone a tenth of the way to the next number gets there one time in ten: on average, none is lost.
Gupta et al. 2015, "Deep Learning with Limited Numerical Precision", arXiv:1502.02551.
"""

import re
from functools import cache
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nanorl.compute import Compute, jit
from nanorl.model import Params

DROPPED_BITS = {torch.bfloat16: 16, torch.float16: 13}  # of the 23 in an fp32 mantissa


@cache
def _dither(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Random values for each weight's dropped bits, the same at every step and on every rank.

    Weight [i,j] gets number i + j of one short list, so a whole matrix costs the memory of a row and a column.
    """
    numbers = np.random.RandomState(0).randint(2 ** DROPPED_BITS[dtype], size=sum(shape), dtype=np.int32)
    return torch.from_numpy(numbers).to(device).as_strided(shape, [1] * len(shape))


def _round(weight: Tensor, dither: Tensor, dtype: torch.dtype) -> Tensor:
    bits = weight.float().view(torch.int32) + dither
    return bits.bitwise_and_(-(2 ** DROPPED_BITS[dtype])).view(torch.float32).to(dtype)


def round_stochastically(weight: Tensor, dtype: torch.dtype, shape: tuple = (), rows: Any = ...) -> Tensor:
    """`weight` in `dtype`. One that is exact there stays as it is, and a gradient passes straight through.

    Under --shard, `weight` is some `rows` of a tensor of this `shape`, and is rounded as it would be there.
    """
    if dtype == weight.dtype or dtype not in DROPPED_BITS:
        return weight.to(dtype)
    result = _round(weight.detach(), _dither(shape or weight.shape, dtype, weight.device)[rows], dtype)
    return result + (weight - weight.detach()).to(dtype) if weight.requires_grad else result


def rounded(params: Params, dtype: torch.dtype) -> Params:
    return {name: round_stochastically(tensor, dtype) for name, tensor in params.items()}


def round_into_(copies: Params, params: Params, compute: Compute) -> None:
    """Write `rounded(params)` into `copies`. Compiled, a whole layer takes one kernel."""
    for _, names in groupby(params, lambda name: re.findall(r"\d+", name)):
        layer = [(copies[n], params[n], _dither(params[n].shape, copies[n].dtype, params[n].device)) for n in names]
        jit(_round_layer_, compute)(*zip(*layer))


def _round_layer_(copies: tuple, weights: tuple, dithers: tuple) -> None:
    torch._foreach_copy_(copies, [_round(weight, dither, copies[0].dtype) for weight, dither in zip(weights, dithers)])
