"""The one batch format: samples packed end to end, with the prompt of a pair or a group held once.

group      prompt [a b c], answers [x y] and [z]
ids        a b | c x y | c z      each branch starts with the prompt's last token,
positions  0 1 | 2 3 4 | 2 3      so a trained token is always predicted by the one before it
segments   1 1 | 2 2 2 | 3 3      a token sees its own segment and its parent, and nothing else
parents    1 1 | 1 1 1 | 1 1
"""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field, replace
from itertools import chain
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils._pytree import tree_map_only

from nanorl.distributed import gather, in_lockstep, is_sharded, rank
from nanorl.errors import is_out_of_memory, require
from nanorl.losses import IGNORE

TILE = 128  # tokens: what an attention kernel takes at a time


@dataclass(frozen=True)
class Sample:
    ids: np.ndarray  # [T]
    labels: np.ndarray  # [T], not shifted: IGNORE, or the id to predict here. The first is always IGNORE
    extra: dict[str, Any] = field(default_factory=dict)  # each is one number, or has one for every trained token
    other_prompt: list[int] | None = None  # ids that a teacher reads in place of `prompt`

    @property
    def prompt(self) -> np.ndarray:
        """The ids before the first that is trained."""
        return self.ids[: (self.labels == IGNORE).cumprod().sum()]

    @property
    def answer(self) -> list[int]:
        """The ids that are trained."""
        return self.labels[self.labels != IGNORE].tolist()


Group = list[Sample]  # any number of samples that stay together, such as a pair or a prompt's replies


@dataclass(frozen=True)
class Layout:
    """How large a micro-batch is."""

    tokens: int = 2048  # the most tokens in a micro-batch, unless one group alone is longer
    width: int = 2048  # the most tokens in a group: enough for any sample or pair
    fixed: bool = False  # for the compiler: pad to whole tiles, and cut every batch's logits into as many chunks
    device: torch.device = torch.device("cpu")


@dataclass(eq=False)
class Batch:
    """A micro-batch of T tokens, of which N are trained. Losses work on those N alone."""

    ids: Tensor  # [T]
    positions: Tensor  # [T]
    segments: Tensor  # [T], 0 on padding
    parents: Tensor  # [T]
    _: KW_ONLY
    index: Tensor  # [N] the token that predicts each target
    targets: Tensor  # [N], IGNORE on padding
    sample: Tensor  # [N] the sample of each target; a group's samples have consecutive numbers
    extra: dict[str, Tensor]  # [N, ...] each: the samples' own numbers, and what `prepare` adds
    tokens: int  # the samples' total length
    groups: dict[int, Group]  # those that it holds, by their places in the list that `pack` was given
    lengths: list[int]  # the number of trained tokens in each sample
    group_size: int  # the largest number that divides the size of every group
    layout: Layout
    on_host: np.ndarray  # [3,T] positions, segments and parents. Reading them from a GPU would make the host wait
    common: dict[str, Tensor] = field(default_factory=dict)  # what else the loss needs, with no axis N
    backward: bool = True  # false where the gradient is expected to be 0
    borrowed: bool = False  # true where it is another rank's, and its result is dropped: see `take_turn`


Updates = list[list[Batch]]  # a step's updates, each a list of micro-batches


def as_sample(prompt: list[int] | np.ndarray, answer: list[int], **extra: Any) -> Sample:
    """A sample that trains `answer`."""
    return Sample(np.array([*prompt, *answer]), np.array([IGNORE] * len(prompt) + answer), extra)


def _extra_by_token(sample: Sample, name: str) -> np.ndarray:
    """`sample.extra[name]` for each trained token. [trained, ...]"""
    values, trained = np.asarray(sample.extra[name]), np.count_nonzero(sample.labels != IGNORE)
    require(values.shape[:1] in ((), (trained,)), f"extra[{name!r}] must be one number, or one for each trained token")
    return values if values.ndim else np.full(trained, values)


def shared_length(group: Group) -> int:
    """How many tokens a group stores only once: the untrained prefix that its samples share, less its last token."""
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
    branches = [len(sample.ids) - shared for sample in group]
    return [[group[i] for i in numbers] for numbers in _fill(branches, width - shared)]


def _fill(sizes: list[int], capacity: int) -> list[list[int]]:
    """Bin packing by first fit: the largest size first, each into the first bin with room. Gives each bin's indices."""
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
    """Pack groups into few micro-batches."""
    bins = _fill([packed_length(group) for group in groups], layout.tokens)
    return [_collate({i: groups[i] for i in numbers}, layout) for numbers in bins]


def _collate(groups: dict[int, Group], layout: Layout) -> Batch:
    """Lay groups end to end, as the top of this file shows."""
    length = sum(map(packed_length, groups.values()))
    if layout.fixed:  # at least two tiles, since the compiler treats a size of 1 as a case of its own
        length = max(length + -length % TILE, 2 * TILE)
    ids, positions, segments, parents = np.zeros((4, length), np.int64)
    labels, owners = np.full_like(ids, IGNORE), np.zeros_like(ids)
    samples: list[Sample] = []
    at = segment = 0
    for group in groups.values():
        shared, parent = shared_length(group), segment + 1
        branches = [(sample, shared, len(sample.ids)) for sample in group]
        for sample, start, stop in [(group[0], 0, shared), *branches]:
            here = slice(at, at + stop - start)
            at, segment = here.stop, segment + 1
            ids[here], labels[here] = sample.ids[start:stop], sample.labels[start:stop]
            positions[here], segments[here], parents[here] = np.arange(start, stop), segment, parent
            owners[here] = len(samples) + segment - parent - 1
        samples += group

    index = np.flatnonzero(labels[1:] != IGNORE)
    padding = -len(index) % TILE if layout.fixed else 0

    def tensor(array: np.ndarray, padding: int = 0, value: int = 0) -> Tensor:
        padded = F.pad(torch.from_numpy(array), (0, 0) * (array.ndim - 1) + (0, padding), value=value)
        return padded.to(layout.device, non_blocking=True)

    names = samples[0].extra.keys()
    require(all(s.extra.keys() == names for s in samples), "all samples must have the same names in `extra`")
    extra = {name: np.concatenate([_extra_by_token(s, name) for s in samples], dtype=np.float32) for name in names}
    return Batch(
        *map(tensor, (ids, positions, segments, parents)),
        index=tensor(index, padding),
        targets=tensor(labels[index + 1], padding, IGNORE),
        sample=tensor(owners[index], padding),
        extra={name: tensor(array, padding) for name, array in extra.items()},
        tokens=sum(len(sample.ids) for sample in samples),
        groups=groups,
        lengths=np.bincount(owners[index], minlength=len(samples)).tolist(),
        group_size=math.gcd(*map(len, groups.values())),
        layout=layout,
        on_host=np.stack([positions, segments, parents]),
    )


def divided(batch: Batch, tokens: float) -> list[Batch]:
    """The batch in halves, and those in halves, until each has at most this many tokens or only one group."""
    if len(batch.ids) <= tokens or len(batch.groups) == 1:
        return [batch]
    groups, parts, start = list(batch.groups.items()), [], 0
    for half in (groups[: len(groups) // 2], groups[len(groups) // 2 :]):
        part = _collate(dict(half), batch.layout)
        places = (start + torch.arange(len(part.targets), device=part.ids.device)) % len(batch.targets)
        extra = {name: unpadded(x[places], part).to(x.dtype) if x.ndim else x for name, x in batch.extra.items()}
        parts += divided(replace(part, extra=extra, common=batch.common, backward=batch.backward), tokens)
        start += sum(part.lengths)
    return parts


# ── Working through micro-batches ──


def take_turn(work: Callable[[Batch], Any], batch: Batch | None) -> list:
    """[work(batch)]. Under --shard, all ranks must run the model together, so a rank with no batch borrows one.

    It gives [] when no rank has a batch.
    """

    def turn() -> list:
        busy = gather(batch is not None, "a turn")
        if all(busy) or not any(busy):
            return [work(batch)] if batch else []
        lender = busy.index(True)
        lent = gather(_to_lend(batch) if batch and rank() == lender else None)[lender]
        return [work(batch or _borrowed(lent))]

    return in_lockstep(turn) if is_sharded() else [work(batch)] if batch else []


def _to_lend(batch: Batch) -> dict:
    """The fields of its first group, on the CPU. Of `common`, which may be large, only the shapes."""
    common = {name: tensor.to("meta") for name, tensor in batch.common.items()}
    return tree_map_only(Tensor, Tensor.cpu, vars(divided(batch, 0)[0]) | {"common": {}}) | {"common": common}


def _borrowed(lent: dict) -> Batch:
    device = torch.device(lent["layout"].device.type)  # with no number, it is this rank's own GPU
    fields = tree_map_only(Tensor, lambda t: torch.zeros_like(t, device=device) if t.is_meta else t.to(device), lent)
    return Batch(**fields | {"layout": replace(lent["layout"], device=device), "borrowed": True})


def in_parts(work: Callable[[Batch], Any], batch: Batch) -> list:
    """`take_turn`, or if that runs out of memory, the results for the batch's halves."""
    try:
        return take_turn(work, batch)
    except Exception as error:
        if not is_out_of_memory(error) or len(batch.groups) == 1:
            raise
    return [result for half in divided(batch, len(batch.ids) - 1) for result in in_parts(work, half)]


def in_step(work: Callable[[Batch], Any], batches: list[Batch], each: Callable = take_turn) -> list:
    """`work` of each of this rank's batches. Under --shard it then takes turns until all ranks have finished."""
    results = [result for batch in batches for result in each(work, batch)]
    while take_turn(work, None):
        pass
    return results


def distinct(updates: Updates) -> list[Batch]:
    """Each micro-batch once, however many passes train on it."""
    return list(dict.fromkeys(chain(*updates)))


def with_extra(updates: Updates, more: Callable[[Batch], dict]) -> Updates:
    """New micro-batches, whose `extra` also has `more(batch)`: tensors [N, ...], or single numbers."""

    def extended(batch: Batch) -> Batch:
        tensors = {name: torch.as_tensor(value, device=batch.ids.device) for name, value in more(batch).items()}
        return replace(batch, extra=batch.extra | tensors)

    new = {batch: in_parts(extended, batch) for batch in distinct(updates)}
    in_step(extended, [])  # this rank has finished, but others may not have
    return [[part for batch in batches for part in new[batch]] for batches in updates]


# ── From tokens to samples and groups. The axes S and P are padded, to keep shapes fixed. Padding has weight 0. ──


def unpadded(values: Tensor, batch: Batch) -> Tensor:
    """0 on padding. Unlike a product with 0, this also stops a NaN, and a NaN in the gradient. [N, ...]"""
    real = batch.targets != IGNORE
    return torch.where(real.view(-1, *[1] * (values.ndim - 1)), values, 0.0)


def group_sums(values: Tensor, batch: Batch, size: int) -> Tensor:
    """Each sample's sum, for P groups of `size` samples. [N] -> [size,P]"""
    fits = size == 1 or batch.group_size % size == 0
    require(fits, f"this loss takes groups of {size}, so it cannot use --tokenize-fn or an encoder of other sizes")
    values = unpadded(values, batch)
    sums = values.new_zeros(size * len(batch.ids)).index_add(0, batch.sample, values)
    return rearrange(sums, "(p size) -> size p", size=size)


def pair_sums(values: Tensor, batch: Batch) -> Tensor:
    """Chosen and rejected. [N] -> [2,P]"""
    return group_sums(values, batch, 2)


def sample_sums(values: Tensor, batch: Batch) -> Tensor:
    """[N] -> [S]"""
    return group_sums(values, batch, 1)[0]


def sample_means(values: Tensor, batch: Batch) -> Tensor:
    """[N] -> [S]"""
    return sample_sums(values, batch) / sample_sums(per_token(batch), batch).clamp(min=1)


def per_token(batch: Batch) -> Tensor:
    """The weights of a mean over trained tokens. [N]"""
    return (batch.targets != IGNORE).float()


def per_group(batch: Batch, size: int) -> Tensor:
    """The weights of a mean over groups of `size` samples. [P]"""
    return group_sums(per_token(batch), batch, size).any(0).float()


def per_pair(batch: Batch) -> Tensor:
    return per_group(batch, 2)


def per_sample(batch: Batch) -> Tensor:
    return per_group(batch, 1)


def unpack(values: Tensor, batch: Batch) -> Tensor:
    """A row for each of the S samples, with zeros after its last trained token. [N] -> [S,L]"""
    return pad_sequence(list(values[: sum(batch.lengths)].split(batch.lengths)), batch_first=True)


def repack(rows: Tensor | list[Tensor], batch: Batch) -> Tensor:
    """The inverse of `unpack`. [S,L, ...] -> [N, ...]"""
    values = torch.cat([row[:length] for row, length in zip(rows, batch.lengths, strict=True)])
    return torch.cat([values, values.new_zeros(len(batch.targets) - len(values), *values.shape[1:])])
