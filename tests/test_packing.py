import numpy as np
import pytest
import torch
from torch.testing import assert_close

from nanorl.compute import Compute
from nanorl.data import batch_numbers, deal, steps_per_epoch
from nanorl.forward import forward, target_logprobs
from nanorl.hf import fresh_source, read_weights
from nanorl.model import Model
from nanorl.packing import (
    Layout,
    Sample,
    as_sample,
    by_sample,
    by_token,
    collate,
    in_a_row,
    pack,
    packed_length,
    per_token,
    places,
    split_group,
)

CPU = torch.device("cpu")
SOURCE = fresh_source({})
MODEL = Model(SOURCE.arch, {name: t * (5 if t.ndim == 2 else 1) for name, t in read_weights(SOURCE).items()})
LOOSE = Layout(999, 999, False, CPU)


def logprobs(batch):
    return target_logprobs(forward(MODEL, Compute(LOOSE, torch.float32, False, False, 1), batch), batch)


def transitions(batch):
    return list(zip(batch.ids[batch.index].tolist(), batch.targets.tolist()))


def test_exactly_the_answer_and_its_end_train():
    assert transitions(pack([[as_sample([11, 12], [13, 2])]], LOOSE)[0]) == [(12, 13), (13, 2)]


def test_packed_samples_do_not_see_each_other():
    a, b = (collate([[[as_sample([first], [4])], [as_sample([5], [6, 7])]]], LOOSE) for first in (3, 9))
    assert a.positions.tolist() == [0, 1, 0, 1, 2] and transitions(a) == [(3, 4), (5, 6), (6, 7)]
    assert torch.equal(logprobs(a)[1:], logprobs(b)[1:]) and logprobs(a)[0] != logprobs(b)[0]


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
    for batch in batches:
        assert (batch.segments > 0).sum() <= max(layout.tokens, layout.width)
        packed = logprobs(batch)
        assert torch.equal(by_token(by_sample(packed, batch), batch), packed)
        assert torch.equal(in_a_row(packed, batch)[0, places(batch)] * per_token(batch), packed)
        for names, row in zip(by_sample(batch.extra["name"], batch), by_sample(packed, batch)):
            expected = alone.pop(int(names[0]))
            assert_close(row[: len(expected)], expected, atol=1e-4, rtol=0)
    assert not alone


def test_a_compiled_batch_is_padded_to_whole_tiles_and_no_further():
    def sizes(*lengths):
        return [len(batch.ids) for batch in pack([[as_sample([1], [2] * (n - 1))] for n in lengths], layout)]

    layout = Layout(8192, 30_000, True, CPU)
    assert sizes(5) == sizes(97, 97) == [256] and sizes(256, 256) == [512]
    assert sizes(30_000, 300, 40) == [30_080, 384]


def test_an_epochs_last_batch_is_short():
    assert [len(batch_numbers(11, 4, 0, step)) for step in range(6)] == [4, 4, 3, 4, 4, 3]


@pytest.mark.parametrize("seed", range(20))
def test_each_row_comes_once_an_epoch_and_ranks_get_equal_work(seed):
    rng = np.random.RandomState(seed)
    count, size, ranks = rng.randint(20, 60), rng.randint(1, 25), rng.randint(1, 6)
    lengths, steps, epochs = rng.randint(1, 100, count), steps_per_epoch(count, size), [[], []]
    for step in range(2 * steps):
        numbers = batch_numbers(count, size, seed, step)
        shares = [numbers[deal(lengths[numbers], ranks) == rank] for rank in range(ranks)]
        assert np.ptp([lengths[share].sum() for share in shares]) <= lengths[numbers].max()
        epochs[step // steps] += np.concatenate(shares).tolist()
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(count)) and epochs[0] != epochs[1]
