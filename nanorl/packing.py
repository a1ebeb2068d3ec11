"""The one batch format: samples packed end to end, with the prompt of a pair or a group held once.

group      prompt [a b c], answers [x y] and [z]
ids        a b | c x y | c z      each branch starts with the prompt's last token,
positions  0 1 | 2 3 4 | 2 3      so a trained token is always predicted by the one before it
segments   1 1 | 2 2 2 | 3 3      a token sees its own segment and its parent, and nothing else
parents    1 1 | 1 1 1 | 1 1
"""

from dataclasses import dataclass, field
from itertools import chain

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from nanorl.losses import IGNORE

TILE = 128  # tokens: what an attention kernel takes at a time


@dataclass(frozen=True)
class Sample:
    ids: np.ndarray  # [T]
    labels: np.ndarray  # [T], not shifted: IGNORE, or the id to predict here. The first is always IGNORE
    extra: dict[str, np.ndarray] = field(default_factory=dict)  # each has a number for every trained token


Group = list[Sample]  # samples with the same prompt: a single one, a pair, or a prompt's replies


@dataclass(frozen=True)
class Layout:
    """How large a micro-batch is."""

    tokens: int  # in a micro-batch, unless one group alone is longer
    width: int  # in a group: enough for any sample or pair
    fixed: bool  # for the compiler: pad to whole tiles, and cut every batch's logits into as many chunks
    device: torch.device


@dataclass(eq=False)
class Batch:
    """A micro-batch of T tokens, of which N are trained. Losses work on those N alone."""

    ids: Tensor  # [T]
    positions: Tensor  # [T]
    segments: Tensor  # [T], 0 on padding
    parents: Tensor  # [T]
    shapes: list[tuple[int, int]]  # (1, length) for each run of tokens that sees no other
    index: Tensor  # [N] the token that predicts each target
    targets: Tensor  # [N], IGNORE on padding
    sample: Tensor  # [N] the sample of each target; a pair is 2i and 2i + 1
    extra: dict[str, Tensor]  # [N, ...] each: what `prepare` worked out for the loss
    tokens: int  # the samples' total length
    backward: bool = True  # false where the gradient is known to be 0
    capacity: int = 0  # in a fixed layout, the most tokens that any micro-batch has


def as_sample(prompt: list[int] | np.ndarray, answer: list[int], **extra: np.ndarray) -> Sample:
    """A sample that trains `answer`."""
    return Sample(np.array([*prompt, *answer]), np.array([IGNORE] * len(prompt) + answer), extra)


def shared_length(group: Group) -> int:
    """How many tokens are held once: those that all samples start with and none trains, but for the last of them."""
    if len(group) == 1:
        return 0
    n = min(len(sample.ids) for sample in group)
    shared = np.all([(s.ids[:n] == group[0].ids[:n]) & (s.labels[:n] == IGNORE) for s in group], axis=0)
    return max(int(shared.cumprod().sum()) - 1, 0)


def packed_length(group: Group) -> int:
    return sum(len(sample.ids) for sample in group) - (len(group) - 1) * shared_length(group)


def split_group(group: Group, width: int) -> list[Group]:
    """Cut a group that is longer than `width` into groups that fit. Each repeats the prompt."""
    shared = shared_length(group)
    return [[group[i] for i in row] for row in fill([len(s.ids) - shared for s in group], width - shared)]


def fill(sizes: list[int], capacity: int) -> list[list[int]]:
    """Indices in few bins of `capacity`: largest first, each into the first bin with room."""
    bins: list[list[int]] = []
    room = np.full(len(sizes), capacity)
    for i in sorted(range(len(sizes)), key=lambda i: -sizes[i]):
        first = int(np.argmax((room >= sizes[i]) | (room == capacity)))
        if first == len(bins):
            bins.append([])
        bins[first].append(i)
        room[first] -= sizes[i]
    return bins


def pack(groups: list[Group], layout: Layout) -> list[Batch]:
    """Groups into micro-batches."""
    bins = fill([packed_length(group) for group in groups], layout.tokens)
    return [collate([[groups[i]] for i in numbers], layout) for numbers in bins]


def collate(rows: list[list[Group]], layout: Layout) -> Batch:
    """Lay lists of groups end to end, as the top of this file shows."""
    lengths = [sum(map(packed_length, row)) for row in rows]
    if layout.fixed:  # at least two tiles, since the compiler treats a size of 1 as a case of its own
        lengths.append(max(-sum(lengths) % TILE, 2 * TILE - sum(lengths)))
    ids, positions, segments, parents = np.zeros((4, sum(lengths)), np.int64)
    labels, owners = np.full_like(ids, IGNORE), np.zeros_like(ids)
    samples: list[Sample] = []
    at = segment = 0
    for group in chain(*rows):
        shared, parent = shared_length(group), segment + 1
        for sample, start, stop in [(group[0], 0, shared), *((s, shared, len(s.ids)) for s in group)]:
            here = slice(at, at + stop - start)
            at, segment = here.stop, segment + 1
            ids[here], labels[here] = sample.ids[start:stop], sample.labels[start:stop]
            positions[here], segments[here], parents[here] = np.arange(start, stop), segment, parent
            owners[here] = len(samples) + segment - parent - 1
        samples += group

    index = np.flatnonzero(labels[1:] != IGNORE)
    padding = (0, -len(index) % TILE if layout.fixed else 0)

    def tensor(array: np.ndarray, padding: tuple[int, int] = (0, 0), value: int = 0) -> Tensor:
        return F.pad(torch.from_numpy(array), padding, value=value).to(layout.device, non_blocking=True)

    extra = {name: np.concatenate([s.extra[name] for s in samples], dtype=np.float32) for name in samples[0].extra}
    return Batch(
        tensor(ids),
        tensor(positions),
        tensor(segments),
        tensor(parents),
        shapes=[(1, length) for length in lengths if length],
        index=tensor(index, padding),
        targets=tensor(labels[index + 1], padding, IGNORE),
        sample=tensor(owners[index], padding),
        extra={name: tensor(array, padding) for name, array in extra.items()},
        tokens=sum(len(sample.ids) for sample in samples),
        capacity=max(layout.tokens, layout.width) if layout.fixed else 0,
    )


def per_token(batch: Batch) -> Tensor:
    """The weights of a mean over trained tokens. [N]"""
    return (batch.targets != IGNORE).float()


def pair_sums(values: Tensor, batch: Batch) -> Tensor:
    """Each sample's sum. [N] -> [2,P], chosen and rejected. P has room to spare, which keeps the shape fixed."""
    sums = values.new_zeros(2 * len(batch.ids)).index_add(0, batch.sample, values * per_token(batch))
    return sums.view(-1, 2).T


def per_pair(batch: Batch) -> Tensor:
    """The weights of a mean over pairs. [P]"""
    return (pair_sums(per_token(batch), batch)[0] > 0).float()


def by_position(values: Tensor, batch: Batch) -> Tensor:
    """Each value at the token that predicts it, and 0 elsewhere, as between any two samples. [N] -> [T]."""
    return values.new_zeros(len(batch.ids)).index_add(0, batch.index, values * per_token(batch))


def by_sample(values: Tensor, batch: Batch) -> Tensor:
    """A row for each sample, padded with 0. [N] -> [samples, longest]."""
    real = batch.targets != IGNORE
    return pad_sequence(list(values[real].split(batch.sample[real].bincount().tolist())), batch_first=True)


def by_token(rows: Tensor, batch: Batch) -> Tensor:
    """The inverse of `by_sample`. [samples, longest] -> [N]."""
    values = rows[by_sample(per_token(batch), batch).bool()]
    return F.pad(values, (0, len(batch.targets) - len(values)))
