"""How tensors are computed: on what device, in what type, in batches of what size, and whether compiled."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import torch
from einops import rearrange
from torch import Tensor

from nanorl.errors import RankError, is_out_of_memory
from nanorl.packing import Layout

AMD = torch.cpu.get_capabilities().get("sse4a", False)  # only AMD's processors have these instructions
_AVX512 = torch.cpu.get_capabilities().get("avx512_f", False)
T = TypeVar("T")
# Inductor stores a value whose formula is longer than these limits. For logits [N,V] in fp32, redoing it costs less.
INDUCTOR: dict = {"realize_opcount_threshold": 300, "realize_reads_threshold": 24, "realize_acc_reads_threshold": 24}
INDUCTOR["triton.mix_order_reduction"] = False  # such kernels are for long batches, so the first would compile again


@dataclass(eq=False)
class Compiler:
    """The state of torch.compile in one run, on one rank."""

    on: bool = False  # a failure turns it off
    required: bool = False  # whether a failure ends the run
    failure: str = ""  # its cause, for the runtime to report
    trying: bool = False  # whether a call of `with_fallback` is under way
    functions: dict[Callable, Callable] = field(default_factory=dict)  # each with its compiled twin


@dataclass(frozen=True)
class Compute:
    layout: Layout = Layout()
    dtype: torch.dtype = torch.float32
    compiler: Compiler = field(default_factory=Compiler)
    recompute: bool = False  # whether each block runs again in the backward pass, to save memory
    decode_rows: int = 256  # the most replies that are generated at once
    cache_shape: tuple[int, int] = (0, 0)  # the slots, and the most tokens in each, that a whole run needs, if known


def with_fallback(compute: Compute, work: Callable[[], T]) -> T:
    """`work()`, which must be safe to repeat. If it fails compiled, compiling is turned off and it runs again."""
    compiler = compute.compiler
    if not compiler.on or compiler.trying:  # of nested calls, only the outermost starts again
        return work()
    try:
        compiler.trying = True
        return work()
    except Exception as error:
        if is_out_of_memory(error) or isinstance(error, RankError):
            raise
        cause = f"{type(error).__name__}: {error!s:.300}"  # the error itself would keep tensors alive
    finally:
        compiler.trying = False
    if compute.layout.device.type == "cuda":  # a failed capture leaves its own stream as the current one
        torch.cuda.set_stream(torch.cuda.default_stream())
    compiler.on = False
    try:
        result = work()  # an error that comes again was not the compiler's, and now has a plain traceback
    except Exception as error:
        compiler.on = is_out_of_memory(error)  # a smaller pass comes next, and settles that
        raise
    compiler.failure = " ".join(cause.split())
    if compiler.required:
        raise RankError(f"compiling failed ({compiler.failure}); --compile off trains without it")
    return result


def jit(function: Callable, compute: Compute) -> Callable:
    """`function`, compiled as one graph if the run compiles. The first size of each tensor argument may vary."""
    compiled = compute.compiler.functions

    def call(*args: Any) -> Any:
        if not compute.compiler.on:  # `with_fallback` has turned it off since
            return function(*args)
        if function not in compiled:
            compiled[function] = torch.compile(function, fullgraph=True, dynamic=False, options=INDUCTOR)
        torch._dynamo.config.recompile_limit = 64  # a graph for each model, with and without a gradient; 8 is too few
        torch._functorch.config.ban_recompute_materialized_backward = False  # redo the norms and SwiGLU, not keep them
        mark_dynamic(compute, *(arg for arg in args if isinstance(arg, Tensor)))
        # A gradient inside `function` must be traced on this thread. On CUDA's own, torch 2.11 fails to record guards.
        with torch.autograd.set_multithreading_enabled(False):
            return compiled[function](*args)

    return (lambda *args: with_fallback(compute, partial(call, *args))) if compute.compiler.on else function


def mark_dynamic(compute: Compute, *tensors: Tensor, dim: int = 0) -> None:
    """Tell the compiler that this size changes from call to call, so that one graph serves them all."""
    for tensor in tensors:
        if compute.compiler.on and tensor.ndim:
            torch._dynamo.maybe_mark_dynamic(tensor, dim)


def project(x: Tensor, weight: Tensor) -> Tensor:
    """x·Wᵀ. [T,in], [out,in] -> [T,out]. The CPU has faster ways to the same numbers, by the number of rows."""
    cpu = x.is_cpu and not torch.compiler.is_compiling()
    amd = cpu and AMD and x.dtype == torch.float32
    onednn = amd and _AVX512 and weight.numel() > 2**16
    if cpu and 1 < len(x) <= (5 if amd else 16):  # the few rows of a decoding step
        return (weight @ x.T).T.contiguous()
    if onednn and 1 < len(x) < 256 and not torch.is_grad_enabled():  # it rearranges its second matrix, so give it x
        return _by_onednn(weight, x).T.contiguous()
    if onednn and len(x) >= 128:
        return _by_onednn(x, weight)
    if amd and len(x) < 128 and len(weight) % 32 == 0 and not torch.is_grad_enabled():  # blocks that fit in the cache
        blocks = weight.unflatten(0, (-1, 32)).mT  # [n,in,32]. einops' own time would show here
        return torch.bmm(x.expand(len(blocks), -1, -1), blocks).transpose(0, 1).flatten(1)
    return x @ weight.T


def _by_onednn(a: Tensor, b: Tensor) -> Tensor:
    """a·bᵀ, as a 1×1 convolution. On AMD with AVX-512, oneDNN has twice MKL's speed, but torch sends it only those."""
    image = rearrange(a[None, None], "b y t i -> b i y t")
    product = torch.mkldnn_convolution(image, b[..., None, None], None, (0, 0), (1, 1), (1, 1), 1)
    return rearrange(product, "b o y t -> (b y t) o")
