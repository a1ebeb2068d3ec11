"""Which examples a step trains on, and which rank takes each: functions of the seed and the step alone."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cache, cached_property, lru_cache
from typing import Any

import numpy as np

from nanorl.config import Config
from nanorl.distributed import gather, rank, world_size
from nanorl.errors import require
from nanorl.io.terminal import say
from nanorl.packing import Group, packed_length
from nanorl.run import Example
from nanorl.text.cache import EncodedFile, open_encoded, read_example
from nanorl.text.encoders import Encoder
from nanorl.text.rows import UNUSED_KEY
from nanorl.text.tasks import is_task
from nanorl.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Dataset(Sequence):
    """The examples of several files. Each is read from the cache when it is asked for, as its samples and its row."""

    files: list[EncodedFile]

    @cached_property
    def lengths(self) -> np.ndarray:
        """Each example's tokens, once it is packed."""
        return np.concatenate([file.index[:, -1] for file in self.files])

    @property
    def spans(self) -> list[np.ndarray]:
        """The numbers of each file's examples."""
        return np.split(np.arange(len(self)), np.cumsum([len(file.index) for file in self.files])[:-1])

    def __len__(self) -> int:
        return sum(len(file.index) for file in self.files)

    def __getitem__(self, number: Any) -> Any:
        number = range(len(self))[number]  # -1 is the last, and one out of range raises IndexError
        for file in self.files:
            if number < len(file.index):
                return read_example(file, number)
            number -= len(file.index)


def open_dataset(paths: Sequence, encode: Encoder, tokenizer: Tokenizer, cfg: Config, custom: Any = None) -> Dataset:
    """Encode the files or find them in the cache, and print the remarks on their rows."""
    files = [open_encoded(path, encode, tokenizer, cfg, custom) for path in paths]
    for path, file in zip(paths, files):
        remarks = [f"{n:,} {'row' if n == 1 else 'rows'} {text}" for text, n in file.info["counts"].items()]
        require(len(file.index), f"{path}: no rows left to use: {'; '.join(remarks) or 'the file is empty'}")
        if file.info.get("without_columns"):
            say(f"{path} has none of the keys that --columns names, so it is read without that flag.")
        for text in remarks:
            if not (UNUSED_KEY in text and is_task(path, cfg.cache_dir)):  # its rows have keys for every algorithm
                say(f"{path}: {text}.")
    return Dataset(files)


def split_off(data: Dataset, share: float) -> tuple[Dataset, Dataset]:
    """Each file's first examples, and its last `share` of them."""
    cuts = [(file, len(file.index) - round(share * len(file.index))) for file in data.files]
    first = Dataset([replace(file, index=file.index[:cut]) for file, cut in cuts])
    last = Dataset([replace(file, index=file.index[cut:]) for file, cut in cuts])
    require(first and last, f"--eval-share {share} cannot split {len(data)} examples")
    return first, last


def count_repeated(file: EncodedFile, data: Dataset, with_rows: bool) -> int:
    """How many of the file's examples are also in `data`. One of a single token stands for a prompt from `reset`."""

    def sketches(file: EncodedFile) -> np.ndarray:
        """Each example's length and two of its tokens as one number, so that few need to be read whole."""
        start, length = file.index[:, 0], file.index[:, 2] - file.index[:, 0]
        ids = [file.tokens[start + length * eighths // 8, 0].astype(np.int64) for eighths in (4, 7)]
        return length << 40 | ids[0] << 20 | ids[1]

    def contents(file: EncodedFile, chosen: np.ndarray) -> Iterator[int]:
        for start, _, end, row_start, row_end, _ in file.index[chosen]:
            yield hash(file.tokens[start:end, 0].tobytes() + file.rows[row_start:row_end].tobytes() * with_rows)

    held = sketches(file)
    trained = {value for other in data.files for value in contents(other, np.isin(sketches(other), held))}
    return sum(value in trained for value in contents(file, file.index[:, -1] > 1))


@cache
def orders(count: int, seed: int) -> Callable[[int], np.ndarray]:
    """Each epoch's order, of which the last is remembered. RandomState never changes between versions."""
    return lru_cache(maxsize=1)(lambda epoch: np.random.RandomState([seed, epoch]).permutation(count))


def shuffled(count: int, seed: int, epoch: int) -> np.ndarray:
    return orders(count, seed)(epoch)


def steps_per_epoch(count: int, batch_size: int) -> int:
    return -(-count // batch_size)


def batch_numbers(count: int, batch_size: int, seed: int, step: int) -> np.ndarray:
    """The numbers of a step's examples. An epoch's last batch is short."""
    epoch, within = divmod(step, steps_per_epoch(count, batch_size))
    return shuffled(count, seed, epoch)[within * batch_size : (within + 1) * batch_size]


def examples_before(count: int, batch_size: int, step: int) -> int:
    """How many examples the steps before `step` take."""
    epoch, within = divmod(step, steps_per_epoch(count, batch_size))
    return epoch * count + within * batch_size


def shares_of(total: int, weights: Sequence[float]) -> list[int]:
    """How many of a mix's first `total` examples each source gives. No count ever falls as `total` grows."""
    counts, rest = list[int](), sum(map(Fraction, weights))
    for weight in map(Fraction, weights):
        counts.append(int((total - sum(counts)) * weight / rest + Fraction(1, 2)) if weight else 0)
        rest -= weight
    return counts


def mixed_numbers(data: Any, weights: Sequence[float], batch_size: int, seed: int, step: int) -> np.ndarray:
    """The numbers of a step's examples under --data-weights. Each source goes through epochs of its own."""
    before, after = (shares_of(examples_before(len(data), batch_size, s), weights) for s in (step, step + 1))
    numbers, first = list[int](), 0
    for source, size in enumerate(len(file.index) for file in data.files):
        for epoch, place in (divmod(n, size) for n in range(before[source], after[source])):
            numbers.append(first + shuffled(size, (seed + source) % 2**32, epoch)[place])
        first += size
    return np.array(numbers)


def assign_ranks(lengths: np.ndarray, ranks: int) -> np.ndarray:
    """A rank for each example, so that all get about the same work: longest first, to the rank with the least."""
    owners, work = np.zeros(len(lengths), int), np.zeros(ranks)
    for i in np.argsort(-lengths, kind="stable"):
        owners[i] = work.argmin()
        work[owners[i]] += lengths[i]
    return owners


def take(data: Sequence[tuple[Group, dict]], numbers: np.ndarray, first: int = 0) -> list[Example]:
    """This rank's share of the examples with these numbers, indexed from `first`. Of a Dataset, no others are read."""
    lengths = data.lengths[numbers] if isinstance(data, Dataset) else [packed_length(data[n][0]) for n in numbers]
    mine = np.flatnonzero(assign_ranks(np.array(lengths), world_size()) == rank())
    read = {i: data[numbers[i]] for i in mine.tolist()}
    return [Example(samples, row, first + i, number=int(numbers[i])) for i, (samples, row) in read.items()]


def whole_batch(examples: list[Example]) -> list[Example]:
    """The examples of all ranks, in the order of their `index`."""
    return sorted((example for share in gather(examples) for example in share), key=lambda example: example.index)
