"""Which examples a step trains on and which rank takes each: functions of the seed and the step alone."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from nanorl.cache import Shard, open_shard, read_example, remarks_of
from nanorl.config import Config
from nanorl.distributed import gather, rank, world_size
from nanorl.encoders import Encoder
from nanorl.errors import require
from nanorl.packing import Group
from nanorl.report import say
from nanorl.tasks import is_task
from nanorl.tokenizer import Tokenizer


@dataclass(frozen=True)
class Dataset:
    shards: list[Shard]
    lengths: np.ndarray  # [examples] tokens once packed


@dataclass(frozen=True)
class Example:
    samples: Group
    row: dict  # for a prompt, the row that it came from
    index: int  # in the batch over all ranks


def open_dataset(
    paths: Sequence[str], encode: Encoder, tokenizer: Tokenizer, cfg: Config, custom: str | None = None
) -> Dataset:
    """Says at every start what the rows hold and does not train. The built-in task's spare keys are no news."""
    shards = [open_shard(path, encode, tokenizer, cfg, custom) for path in paths]
    for path, shard in zip(paths, shards):
        remarks = remarks_of(shard)
        require(len(shard.index), f"{path}: no rows left to use: {'; '.join(remarks) or 'the file is empty'}")
        for remark in remarks:
            if not (is_task(path, cfg.cache_dir) and "with the key" in remark):
                say(f"{path}: {remark}.")
    return dataset_of(shards)


def dataset_of(shards: list[Shard]) -> Dataset:
    return Dataset(shards, np.concatenate([shard.index[:, -1] for shard in shards]))


def split_off(data: Dataset, share: float) -> tuple[Dataset, Dataset]:
    """Each file's first examples, and its last `share` of them."""
    cuts = [(shard, len(shard.index) - round(share * len(shard.index))) for shard in data.shards]
    first = dataset_of([replace(shard, index=shard.index[:cut]) for shard, cut in cuts])
    last = dataset_of([replace(shard, index=shard.index[cut:]) for shard, cut in cuts])
    require(len(first.lengths) and len(last.lengths), f"--eval-share {share} cannot split {len(data.lengths)} examples")
    return first, last


@lru_cache(maxsize=1)
def shuffled(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.RandomState([seed, epoch]).permutation(count)  # RandomState never changes between versions


def steps_per_epoch(count: int, batch_size: int) -> int:
    return -(-count // batch_size)


def batch_numbers(count: int, batch_size: int, seed: int, step: int) -> np.ndarray:
    """The examples of a step, counted from 0. An epoch's last batch is short."""
    epoch, within = divmod(step, steps_per_epoch(count, batch_size))
    return shuffled(count, seed, epoch)[within * batch_size : (within + 1) * batch_size]


def deal(lengths: np.ndarray, ranks: int) -> np.ndarray:
    """A rank for each example, so that all get about the same work: longest first, to the rank with the least."""
    owners, work = np.zeros(len(lengths), int), np.zeros(ranks)
    for i in np.argsort(-lengths, kind="stable"):
        owners[i] = work.argmin()
        work[owners[i]] += lengths[i]
    return owners


def take(data: Dataset, numbers: np.ndarray) -> list[Example]:
    """This rank's share of the examples with these numbers."""
    starts, examples = np.cumsum([0, *(len(shard.index) for shard in data.shards)]), []
    for index in np.flatnonzero(deal(data.lengths[numbers], world_size()) == rank()):
        file = np.searchsorted(starts, numbers[index], side="right") - 1
        examples.append(Example(*read_example(data.shards[file], numbers[index] - starts[file]), int(index)))
    return examples


def whole_batch(examples: list[Example]) -> list[Example]:
    """The examples of all ranks, in the order of their `index`."""
    return sorted((example for share in gather(examples) for example in share), key=lambda example: example.index)
