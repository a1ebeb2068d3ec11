"""How tensors are computed: on what device, in what type, in batches of what shape, and whether compiled."""

import ctypes
import platform
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from nanorl.config import Hardware
from nanorl.distributed import local_device
from nanorl.model import Params
from nanorl.packing import Layout
from nanorl.rounding import round_stochastically

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Compute:
    layout: Layout
    dtype: torch.dtype
    compiled: bool
    recompute: bool
    decode_rows: int
    longest: int = 0  # sample, where that is known


def choose_compute(cfg: Hardware, longest: int = 0, spare: int = 0, most: int | None = None) -> Compute:
    """No sample or pair is over `longest` tokens. A group may have `spare` more, and a step `most` in all."""
    device = local_device()
    cuda = device.type == "cuda"
    usual = "fp32" if not cuda else "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    dtype = DTYPES[usual] if cfg.dtype == "auto" else DTYPES.get(cfg.dtype) or getattr(torch, cfg.dtype)
    compiled = cfg.compile == "on" or cfg.compile == "auto" and cuda
    tokens = cfg.micro_tokens or (8192 if cuda else 2048)
    if compiled and most:  # the compiled head is cut into chunks to suit this size
        tokens = min(tokens, max(most, 1024))
    width = max(tokens, longest + min(spare, longest // 8))  # a little more memory, rather than a long prompt twice
    layout = Layout(tokens, width, compiled, device)
    return Compute(layout, dtype, compiled, cfg.recompute, cfg.decode_rows, longest)


def keep_freed_memory() -> None:
    """glibc returns large blocks to the system at once, and each step on the CPU would pay to fault them in again."""
    if platform.libc_ver()[0] == "glibc" and not torch.cuda.is_available():
        mallopt, trim_threshold, mmap_max = ctypes.CDLL(None).mallopt, -1, -4
        mallopt(trim_threshold, -1)
        mallopt(mmap_max, 0)


def frozen(params: Params, compute: Compute) -> Params:
    """A copy that is not trained: on the device, and rounded as the policy is, so that the two start equal."""
    device, dtype = compute.layout.device, compute.dtype
    return {name: round_stochastically(tensor.to(device, copy=True), dtype) for name, tensor in params.items()}


@cache
def jit(function: Callable, compute: Compute) -> Callable:
    """`function`, compiled as one graph if the run compiles. The first size of each tensor argument may vary."""
    if not compute.compiled:
        return function
    torch._dynamo.config.recompile_limit = 64  # a graph for each model, with and without a gradient; 8 is too few
    # Mixed-order kernels are for long batches only, so the first such batch would be compiled anew.
    compiled = torch.compile(function, fullgraph=True, dynamic=False, options={"triton.mix_order_reduction": False})

    def call(*args: Any, **keywords: Any) -> Any:
        varies(compute, *(arg for arg in args if isinstance(arg, Tensor)))
        # A gradient inside `function` must be traced on this thread. On CUDA's own, torch 2.11 fails to record guards.
        with torch.autograd.set_multithreading_enabled(False):
            return compiled(*args, **keywords)

    return call


def varies(compute: Compute, *tensors: Tensor, dim: int = 0) -> None:
    """Tell the compiler that this size changes from call to call, so that one graph serves them all."""
    if compute.compiled:
        for tensor in tensors:
            if tensor.ndim:
                torch._dynamo.maybe_mark_dynamic(tensor, dim)
