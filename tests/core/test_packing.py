import numpy as np
import pytest
import torch
from helpers import by_sample
from torch.testing import assert_close

from nanorl.compute import Compute
from nanorl.forward import forward, target_logprobs
from nanorl.model import Model
from nanorl.packing import Layout, Sample, as_sample, pack, packed_length, repack, split_group, unpack
from nanorl.weights.hf import fresh_model, read_weights

CPU = torch.device("cpu")
SOURCE = fresh_model({})
MODEL = Model(SOURCE.arch, {name: t * (5 if t.ndim == 2 else 1) for name, t in read_weights(SOURCE).items()})
LOOSE = Layout(999, 999, False, CPU)


def logprobs(batch):
    return target_logprobs(forward(MODEL, Compute(LOOSE), batch), batch)


def transitions(batch):
    return list(zip(batch.ids[batch.index].tolist(), batch.targets.tolist()))


def test_exactly_the_answer_and_its_end_train():
    assert transitions(pack([[as_sample([11, 12], [13, 2])]], LOOSE)[0]) == [(12, 13), (13, 2)]


def test_packed_samples_do_not_see_each_other():
    a, b = (pack([[as_sample([first], [4, 8])], [as_sample([5], [6, 7])]], LOOSE)[0] for first in (3, 9))
    assert a.positions.tolist() == [0, 1, 2, 0, 1, 2] and transitions(a) == [(3, 4), (4, 8), (5, 6), (6, 7)]
    assert torch.equal(logprobs(a)[2:], logprobs(b)[2:]) and logprobs(a)[0] != logprobs(b)[0]


def test_a_group_holds_its_prompt_once():
    (batch,) = pack([[as_sample([1, 2, 3], [4, 5]), as_sample([1, 2, 3], [6])]], LOOSE)
    assert batch.ids.tolist() == [1, 2, 3, 4, 5, 3, 6] and batch.positions.tolist() == [0, 1, 2, 3, 4, 2, 3]


@pytest.mark.parametrize("seed", range(20))
def test_any_packing_gives_each_sample_the_logprobs_it_has_alone(seed):
    rng, groups, alone = np.random.RandomState(seed), [], {}
    for _ in range(rng.randint(1, 9)):
        prompt = rng.randint(9, size=rng.randint(1, 12))
        groups.append([])
        for _ in range(rng.randint(1, 6)):
            sample = as_sample(prompt, rng.randint(9, size=rng.randint(1, 12)).tolist())
            sample.labels[:-1][rng.rand(len(sample.ids) - 1) < 0.2] = -100
            name = np.full((sample.labels != -100).sum(), len(alone))
            groups[-1].append(Sample(sample.ids, sample.labels, {"name": name}))
            alone[len(alone)] = logprobs(pack([[sample]], LOOSE)[0])
    layout = Layout(rng.randint(10, 100), 24, bool(seed % 2), CPU)
    rows = [row for group in groups for row in split_group(group, layout.width)]
    assert max(map(packed_length, rows)) <= layout.width
    batches = pack(rows, layout)
    assert sorted(number for batch in batches for number in batch.groups) == list(range(len(rows)))
    for batch in batches:
        assert (batch.segments > 0).sum() <= max(layout.tokens, layout.width)
        packed = logprobs(batch)
        assert torch.equal(repack(unpack(packed, batch), batch), packed)
        for names, row in zip(by_sample(batch.extra["name"], batch), by_sample(packed, batch)):
            expected = alone.pop(int(names[0]))
            assert_close(row, expected, atol=1e-4, rtol=0)
    assert not alone


def test_a_compiled_batch_is_padded_to_whole_tiles_and_no_further():
    def sizes(*lengths):
        return [len(batch.ids) for batch in pack([[as_sample([1], [2] * (n - 1))] for n in lengths], layout)]

    layout = Layout(8192, 30_000, True, CPU)
    assert sizes(5) == sizes(97, 97) == [256] and sizes(256, 256) == [512]
    assert sizes(30_000, 300, 40) == [30_080, 384]
