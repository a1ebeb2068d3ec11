"""How tensors are computed: on what device, in what type, in batches of what shape, and whether compiled."""

import ctypes
import platform
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from nanorl.config import Hardware
from nanorl.distributed import local_device
from nanorl.model import Params
from nanorl.packing import Layout

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
ROW = 1024  # tokens. Attention costs a row's width squared, and rows much shorter than this are hard to fill


@dataclass(frozen=True)
class Compute:
    layout: Layout
    dtype: torch.dtype
    compiled: bool
    recompute: bool
    decode_rows: int


def choose_compute(cfg: Hardware, longest: int = 0, spare: int = 0) -> Compute:
    """Rows fit `longest` tokens, and `spare` more if a micro-batch has room."""
    device = local_device()
    cuda = device.type == "cuda"
    usual = "fp32" if not cuda else "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    dtype = DTYPES[usual] if cfg.dtype == "auto" else DTYPES.get(cfg.dtype) or getattr(torch, cfg.dtype)
    compiled, tokens = (
        cfg.compile == "on" or cfg.compile == "auto" and cuda,
        cfg.micro_tokens or (8192 if cuda else 2048),
    )
    width = max(longest, min(tokens, max(ROW, longest + spare)))
    return Compute(
        Layout(tokens, -(-width // 16) * 16, compiled, device), dtype, compiled, cfg.recompute, cfg.decode_rows
    )


def keep_freed_memory() -> None:
    """glibc returns large blocks to the system at once, and each step on the CPU would pay to fault them in again."""
    if platform.libc_ver()[0] == "glibc" and not torch.cuda.is_available():
        mallopt, trim_threshold, mmap_max = ctypes.CDLL(None).mallopt, -1, -4
        mallopt(trim_threshold, -1)
        mallopt(mmap_max, 0)


def frozen(params: Params, compute: Compute) -> Params:
    """A copy that is not trained: on the device, in the compute type."""
    return {name: tensor.to(compute.layout.device, compute.dtype, copy=True) for name, tensor in params.items()}


@cache
def jit(function: Callable, compute: Compute) -> Callable:
    """`function`, compiled as one graph if the run compiles."""
    return torch.compile(function, fullgraph=True, dynamic=False) if compute.compiled else function


def varies(compute: Compute, *tensors: Tensor, dim: int = 0) -> None:
    """Tell the compiler that this size changes from call to call, so that one graph serves them all."""
    if compute.compiled:
        for tensor in tensors:
            torch._dynamo.maybe_mark_dynamic(tensor, dim)
