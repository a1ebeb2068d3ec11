"""Both ways of attending, against each sample attended to alone."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import create_block_mask
from torch.testing import assert_close

from nanorl.attention import _by_spans, _by_tiles, _tiles, sees, suits_flex
from nanorl.compute import Compiler, Compute
from nanorl.model import Arch
from nanorl.packing import TILE, Layout, as_sample, pack

COMPUTE = Compute(Layout(99_999, 99_999, True, torch.device("cpu")))
ON_GPU = replace(COMPUTE, layout=replace(COMPUTE.layout, device=torch.device("cuda")))  # for choices, not for tensors
PARTS = ("num_blocks", "indices")
SHAPES = [  # of each group: the prompt's length, then its answers'
    [(1, 1)],
    [(9, 3), (20, 7), (3, 50), (40, 40)],
    [(129, 127, 127, 127), (1, 127), (1, 255)],  # segments that end where tiles do
    [(700, 2, 9, 130, 5, 5, 300), (5, 600, 3)],
    [(1300, 1100, 20)],  # an answer too long for a mask
    *(
        [tuple(rng.choice([3, 30, 300], rng.randint(2, 6)) + rng.randint(9)) for _ in range(4)]
        for rng in map(np.random.RandomState, range(5))
    ),
]


def batch_of(shape, layout=COMPUTE.layout):
    groups = [[as_sample([1] * prompt, [2 + i] * n) for i, n in enumerate(answers)] for prompt, *answers in shape]
    return pack(groups, layout)[0]


def inputs(batch):
    generator = torch.Generator().manual_seed(0)
    tensors = [torch.randn(len(batch.ids), heads, 16, generator=generator) for heads in (6, 2, 2)]
    return [tensor.to(batch.ids.device) for tensor in tensors]


def alone(batch, q, k, v):
    """Plain causal attention for each segment with its parent before it."""
    result = torch.zeros_like(q)
    for segment in batch.segments.unique():
        own = batch.segments == segment
        row = own | (batch.segments == batch.parents[own][0])
        keys, values = (x[row].repeat_interleave(3, 1) for x in (k, v))
        scores = torch.einsum("qhe,khe->hqk", q[row], keys) / 4
        weights = scores.masked_fill(torch.ones_like(scores).triu(1).bool(), -torch.inf).softmax(-1)
        result[own] = torch.einsum("hqk,khe->qhe", weights, values)[own[row]]
    return result.flatten(1)


def assert_right(batch, attention, tolerance=1e-4):
    leaves = [tensor.requires_grad_() for tensor in inputs(batch)]
    results = attention(*leaves), alone(batch, *leaves)
    ours, expected = ([out, *torch.autograd.grad(out.sin().sum(), leaves)] for out in results)
    assert_close(ours, expected, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("shape", SHAPES)
def test_spans_give_each_samples_own_attention_and_gradient(shape):
    batch = batch_of(shape)
    assert_right(batch, _by_spans(COMPUTE, batch))


@pytest.mark.parametrize("shape", SHAPES)
def test_a_gpus_wider_spans_give_each_samples_own_attention(shape):
    batch = batch_of(shape)
    assert_right(batch, _by_spans(ON_GPU, batch))


@pytest.mark.parametrize("compute, count", [(COMPUTE, 16), (ON_GPU, 2)])
def test_short_samples_share_a_call(compute, count, monkeypatch):
    batch, calls, real = batch_of([(8, 8)] * 128), [], F.scaled_dot_product_attention
    monkeypatch.setattr(F, "scaled_dot_product_attention", lambda *a, **k: calls.append(1) or real(*a, **k))
    _by_spans(compute, batch)(*inputs(batch))
    assert len(calls) == count


@pytest.mark.parametrize(
    "card, dtype, head, flex",
    [((7, 5), torch.float16, 64, False), ((7, 5), torch.bfloat16, 64, False), ((8, 6), torch.float32, 128, False)]
    + [((8, 0), torch.bfloat16, 128, True), ((9, 0), torch.float16, 64, True), ((9, 0), torch.bfloat16, 8, False)],
)
def test_flex_attention_is_chosen_by_the_card_and_the_type(card, dtype, head, flex, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: card)
    arch, compute = Arch((1.0,) * (head // 2)), replace(ON_GPU, dtype=dtype)
    assert suits_flex(arch, replace(compute, compiler=Compiler(on=True, required=True))) == flex and not suits_flex(
        arch, compute
    )


@pytest.mark.parametrize("shape", SHAPES)
def test_the_tiles_are_those_that_torch_finds_in_the_whole_mask(shape):
    batch = batch_of(shape)
    size, real = len(batch.ids), (batch.segments.view(-1, TILE) > 0).all(1)
    theirs = create_block_mask(lambda b, h, q, k: sees(batch.segments, batch.parents, q, k), 1, 1, size, size, "cpu")
    some, needed = _tiles(batch)[0], theirs.to_dense()[0, 0].bool()
    assert (some >= needed).all() and torch.equal(some[real][:, real], needed[real][:, real])
    if real.all():
        names = [f"{full}{axis}_{part}" for axis in ("kv", "q") for full in ("", "full_") for part in PARTS]
        assert_close(_by_tiles(COMPUTE, batch).args[0][0], [getattr(theirs, name) for name in names])


@pytest.mark.slow
def test_flex_attention_gives_the_same_numbers_and_compiles_once():
    torch._dynamo.reset()
    for number, shape in enumerate(SHAPES):
        batch = batch_of(shape)
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            ours = _by_tiles(replace(COMPUTE, compiler=Compiler(on=True, required=True)), batch)(*inputs(batch))
        assert_close(ours, _by_spans(COMPUTE, batch)(*inputs(batch)), atol=1e-4, rtol=0)


@pytest.mark.cuda
@pytest.mark.parametrize("way", [_by_tiles, _by_spans])
def test_both_ways_are_right_on_cuda(way):
    compute = replace(
        COMPUTE, compiler=Compiler(on=True, required=True), layout=replace(COMPUTE.layout, device=torch.device("cuda"))
    )
    for shape in SHAPES:
        batch = batch_of(shape, compute.layout)
        assert_right(batch, way(compute, batch), 2e-3)
