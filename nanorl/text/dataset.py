"""From sources to a Dataset: each is encoded into the token cache, whose arrays are then mapped from the disk.

nanorl's own encoders run on all cores, and each source is an entry of the cache. A user's encoder may keep state, so it
runs in this process over all the run's sources in order, and they are one entry.
"""

import hashlib
import json
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import chdir, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from nanorl.config import Config
from nanorl.errors import UserError, blame, require
from nanorl.io.files import build_once, checksums, digest, load_function, read_json, write_json
from nanorl.io.privacy import is_private, only_for_owner
from nanorl.io.processes import count_cores, map_on_cores, on_first_rank
from nanorl.io.terminal import say
from nanorl.packing import Group, Sample, packed_length
from nanorl.text.encoders import OVERLONG, OWN_ENCODERS, Encoder, Reading, encode_row, encode_with, is_prompt
from nanorl.text.formats import contents_digest, format_of, read_rows
from nanorl.text.messages import comparable, prompt_of
from nanorl.text.remarks import UNUSED_KEY, Drop, collecting_remarks
from nanorl.text.rows import MAX_ROW, has_any, with_columns
from nanorl.text.tasks import is_task

CHUNK = 2**17  # characters that a worker encodes at a time
PARTS = ("tokens", "index", "rows", "info.json")  # a source's files in the cache
KEY, NO_KEY = 5, 0  # the index's column for `key_of`, and the key that matches no other


@dataclass(frozen=True)
class EncodedFile:
    """One source in the cache."""

    tokens: np.ndarray  # [tokens, 2] ids and labels
    index: np.ndarray  # [examples, 7] its tokens' start, second sample and end; its notes' span; its key and length
    rows: np.ndarray  # bytes: each example's notes, as `notes_of` writes them
    info: dict  # digests of the source and of its "examples", and the "counts" of the remarks on its rows
    path: str = ""  # of the source


@dataclass(frozen=True)
class Dataset(Sequence):
    """The examples of several files. Each is read from the cache when it is asked for, as its samples and its row."""

    files: list[EncodedFile]

    @cached_property
    def lengths(self) -> np.ndarray:
        """Each example's tokens, once it is packed."""
        return np.concatenate([file.index[:, -1] for file in self.files])

    @cached_property
    def sizes(self) -> list[int]:
        """The number of examples in each file."""
        return [len(file.index) for file in self.files]

    @property
    def spans(self) -> list[np.ndarray]:
        """The numbers of each file's examples."""
        return np.split(np.arange(len(self)), np.cumsum(self.sizes)[:-1])

    def __len__(self) -> int:
        return sum(self.sizes)

    def __getitem__(self, number: Any) -> Any:
        number = range(len(self))[number]  # -1 is the last, and one out of range raises IndexError
        for file in self.files:
            if number < len(file.index):
                return read_example(file, number)
            number -= len(file.index)


def notes_of(group: Group, raw: dict, cfg: Config) -> bytes:
    """Up to two lines of JSON: the row, if rewards will see it, and each sample's length and `extra`."""
    notes = json.dumps(with_columns(raw, cfg.columns, cfg.system)) if keeps_rows(cfg) or is_prompt(group) else ""
    if len(group) > 2 or group[0].extra:
        notes += "\n" + json.dumps([(len(sample.ids), sample.extra) for sample in group], default=np.ndarray.tolist)
    return notes.encode()


def read_example(file: EncodedFile, number: int) -> tuple[Group, dict]:
    start, middle, end, notes_start, notes_end = file.index[number, :KEY]
    row, _, samples = file.rows[notes_start:notes_end].tobytes().partition(b"\n")
    plain: list = [(length, {}) for length in (middle - start, end - middle) if length]
    group = []
    for length, extra in json.loads(samples) if samples else plain:
        ids, labels = file.tokens[start : start + length].astype(np.int64).T
        group.append(Sample(ids, labels, {name: np.array(values) for name, values in extra.items()}))
        start += length
    return group, json.loads(row or "{}")


def split_off(data: Dataset, share: float) -> tuple[Dataset, Dataset]:
    """Each file's first examples, and its last `share` of them."""
    cuts = [(file, len(file.index) - round(share * len(file.index))) for file in data.files]
    first = Dataset([replace(file, index=file.index[:cut]) for file, cut in cuts])
    last = Dataset([replace(file, index=file.index[cut:]) for file, cut in cuts])
    require(first and last, f"--eval-share {share} cannot split {len(data)} examples")
    return first, last


def key_of(group: Group, raw: dict, cfg: Config) -> int:
    """Equal for examples that pose one problem: by the prompt, or with --env the row, or for a text the tokens."""
    row, problem = with_columns(raw, cfg.columns, cfg.system), None
    if not cfg.tokenize_fn and len(group[0].prompt) > 1:
        with suppress(UserError, Drop), collecting_remarks():  # a fork's encoder may read rows that nanorl cannot
            problem = row if cfg.env else [*map(comparable, prompt_of(row)), row.get("tools")]
    key = int(digest(problem or [sample.ids.tolist() for sample in group])[:15], 16)
    return key if len(group[0].ids) > 1 else NO_KEY  # one token stands for a prompt from `reset`


def repeated(data: Dataset, held_out: Dataset) -> list[int]:
    """The numbers of the examples whose problems are also held out."""
    keys, held = (np.concatenate([file.index[:, KEY] for file in each.files]) for each in (data, held_out))
    return np.flatnonzero(np.isin(keys, held[held != NO_KEY])).tolist()


def without(data: Dataset, numbers: list[int]) -> Dataset:
    files = [replace(file, index=file.index[~np.isin(span, numbers)]) for file, span in zip(data.files, data.spans)]
    return Dataset(files)


# ── Opening ──


def open_dataset(paths: Sequence[str], reading: Reading) -> Dataset:
    """Encode the sources or find them in the cache, and print the remarks on their rows."""
    cfg, root = reading.cfg, Path(reading.cfg.cache_dir).expanduser()
    pinned = cfg.cache_tag and all((root / pinned_key([path], reading)).exists() for path in paths)
    apart = pinned or reading.encode in OWN_ENCODERS and not cfg.tokenize_fn
    files = []
    for entry in [[path] for path in paths] if apart else [paths]:
        with only_for_owner(any(map(is_private, entry))):
            files += open_entry(entry, reading, root)
    for file in files:
        remarks = [f"{n:,} {'row' if n == 1 else 'rows'} {text}" for text, n in file.info["counts"].items()]
        lost = sum(n for text, n in file.info["counts"].items() if OVERLONG in text)
        too_many = f"{lost:,} of {lost + len(file.index):,} rows have more than the {cfg.max_len:,} tokens that fit"
        advice = "Give --max-len, which truncates longer samples and drops longer prompts"
        require(cfg.truncates or 9 * lost <= len(file.index), f"{file.path}: {too_many}. {advice}")
        require(len(file.index), f"{file.path}: no rows left to use: {'; '.join(remarks) or 'the file is empty'}")
        if file.info.get("without_columns"):
            say(f"{file.path} has none of the keys that --columns names, so it is read without that flag.")
        for text in remarks:
            if not (UNUSED_KEY in text and is_task(file.path, cfg.cache_dir)):  # its rows have keys for every algorithm
                say(f"{file.path}: {text}.")
    return Dataset(files)


def open_entry(paths: Sequence[str], reading: Reading, root: Path) -> list[EncodedFile]:
    """The sources of one entry. The names of the files of all but the first start with its number."""
    cfg, prefixes = reading.cfg, [f"{number}-" if number else "" for number in range(len(paths))]
    identities = [None if cfg.cache_tag else identify(path, cfg) for path in paths]
    names = [prefix + part for prefix in prefixes for part in PARTS]

    def build(new: Path) -> None:
        used = reading
        if cfg.tokenize_fn:
            used = Reading(partial(encode_with, load_function(cfg.tokenize_fn)), reading.tokenizer, cfg)
        for path, prefix, identity in zip(paths, prefixes, identities):
            write_source(f"{new}/{prefix}", path, used, identity or identify(path, cfg))

    def build_anew() -> str:
        """The entry is named by its contents, so that the same examples take no more room."""
        root.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=root, prefix=".") as scratch:
            build(Path(scratch))
            key = digest(checksums(Path(scratch, name) for name in names))[:32]
            build_once(root / key, lambda new: [Path(scratch, name).rename(new / name) for name in names], names)
        return key

    if cfg.cache_tag:
        if (root / (key := pinned_key(paths, reading))).exists():
            say(f"{' '.join(paths)}: using the cache pinned by --cache-tag {cfg.cache_tag}, whatever has changed.")
    elif cfg.tokenize_fn or reading.encode in OWN_ENCODERS:
        key = digest([identities, [*map(format_of, paths)], all_that_encodes(reading)])[:32]
    else:
        key = on_first_rank(build_anew)
    build_once(root / key, build, names)
    return [map_source(root / key, prefix, path) for path, prefix in zip(paths, prefixes)]


def name_of(encode: Encoder) -> str:
    named = getattr(encode, "func", encode)  # a partial has no name
    return getattr(named, "__name__", type(named).__name__)


def pinned_key(paths: Sequence[str], reading: Reading) -> str:
    cfg = reading.cfg
    return digest([cfg.cache_tag, *map(os.path.abspath, paths), name_of(reading.encode), *reading_flags(cfg)])[:32]


def all_that_encodes(reading: Reading) -> list:
    """All that decides a source's examples, besides its identity."""
    here, t = Path(__file__).parent, reading.tokenizer
    code = [name_of(reading.encode), *map(digest, [*sorted(here.glob("*.py")), here.parent / "packing.py"])]
    words = [t.backend.to_str(), t.template, t.named, t.stops, t.pad, t.trailer, t.late, t.other_templates]
    words += [t.date] * ("strftime_now" in str(words[1:]))
    return [code, words, reading.tools, reading.resets, bool(reading.cfg.env), keeps_rows(reading.cfg)]


def identify(path: str, cfg: Config, contents: str | None = None) -> str:
    """A digest of the file and of the user's choices that decide its tokens. `contents` is the file's, if known."""
    contents = contents or contents_digest(path)
    script, _, name = (cfg.tokenize_fn or "").rpartition(":")
    limit = cfg.max_len if cfg.truncates else [cfg.max_len, "whole"]
    return digest([contents, limit, script and digest(Path(script)), name, *reading_flags(cfg)])


def reading_flags(cfg: Config) -> list:
    """The flags that affect tokenization and differ from their defaults."""
    names = "columns system template_args special_tokens".split()
    return [[name, repr(value)] for name in names if (value := getattr(cfg, name))]


def keeps_rows(cfg: Config) -> bool:
    """Whether rewards may need the row of any example, and not only of a prompt, because it may be held out."""
    return bool(cfg.eval_share and (cfg.reward or cfg.env))


def map_source(folder: Path, prefix: str, path: str) -> EncodedFile:
    def mapped(part: str, dtype: type) -> np.ndarray:
        """numpy's map keeps its file open, and a run may have hundreds. torch's does not, but must fit in memory."""
        if (size := (file := folder / f"{prefix}{part}").stat().st_size) > 2**28:
            return np.memmap(file, dtype, "r")
        return np.frombuffer(torch.from_file(str(file), size=size, dtype=torch.uint8).numpy(), dtype)

    info = read_json(folder / f"{prefix}info.json")
    damaged = f"the cache {folder} is damaged; remove it, and {path} is encoded again"
    with blame(damaged, ValueError):
        tokens, index = mapped("tokens", np.int32).reshape(-1, 2), mapped("index", np.int64)
        # A cache that an earlier release pinned has no keys.
        index = index.reshape(-1, 7) if info.get("keys") else np.insert(index.reshape(-1, 6), KEY, NO_KEY, axis=1)
    require(len(tokens) == index[-1:, 2].sum(), damaged)  # all that can be checked of a cache with no checksums
    return EncodedFile(tokens, index, mapped("rows", np.uint8), info, path)


# ── Encoding ──


def write_source(prefix: str, path: str, reading: Reading, identity: str) -> None:
    """Encode a source into files whose paths start with `prefix`. Few of its chunks are in memory at a time."""
    cfg, cores = reading.cfg, count_cores() if reading.encode in OWN_ENCODERS else 1
    if not os.path.isfile(path) or os.path.getsize(path) > 1e7:
        say(f"Encoding {path} into {cfg.cache_dir} ...")
    optional = cfg.columns if cfg.data and cfg.data != (path,) else None  # if there are other sources
    if plain := bool(optional and not any(has_any(row, optional) for _, row, _ in read_rows(path))):
        reading = replace(reading, cfg=replace(cfg, columns=None))
    counts, first_row, examples, at = Counter[str](), dict[str, str](), hashlib.sha256(), 0
    usual = ""  # the names in the first sample's `extra`
    create: Callable = partial(open, mode="wb")
    with create(f"{prefix}tokens") as tokens, create(f"{prefix}index") as index, create(f"{prefix}rows") as rows:
        # A tokenizer takes some 170 bytes a character, so the longest rows go through one at a time.
        for part in map_on_cores(partial(encode_chunk, reading), chunks(path), MAX_ROW, cores):
            for names, where in part.info["extra"].items():
                usual = usual or names
                require(names == usual, f"{where}: a sample's extra has {names}, but one has {usual}")
            for text, where in part.info["remarks"]:
                counts[f"{text} (first: {first_row.setdefault(text, where).removeprefix(f'{path}, ')})"] += 1
            index.write((part.index + [at, at, at, rows.tell(), rows.tell(), 0, 0]).tobytes())
            tokens.write(part.tokens.tobytes())
            rows.write(part.rows.tobytes())
            examples.update(part.info["digests"])
            at += len(part.tokens)
    contents = contents_digest(path)
    require(identify(path, cfg, contents) == identity, f"{path} or its encoder changed while it was being encoded")
    digests = dict(identity=identity, contents=contents, examples=examples.hexdigest())
    write_json(Path(f"{prefix}info.json"), digests | {"keys": True, "without_columns": plain, "counts": counts})


def chunks(path: str) -> Iterator[tuple[list[tuple[str, dict]], int]]:
    """Lists of rows with their places in the file, and the size of each list. A progress bar follows the reading."""
    packed, chunk, total = path.endswith((".gz", ".parquet")) or not os.path.isfile(path), [], 0
    whole = None if packed else os.path.getsize(path)
    with tqdm(desc=f"Encoding {Path(path).name}", total=whole, unit="B", unit_scale=True, disable=None) as bar:
        for where, row, size in read_rows(path):
            chunk.append((where, row))
            bar.update(size)
            if (total := total + size) >= CHUNK:
                yield chunk, total
                chunk, total = [], 0
        if chunk:
            yield chunk, total
        bar.update((whole or bar.n) - bar.n)  # sizes are in characters, which may be fewer than the bytes


def encode_chunk(reading: Reading, chunk: list[tuple[str, dict]]) -> EncodedFile:
    """Rows as a small cache. Its info has their remarks and digests, and the first with each set of `extra`."""
    tokens, index, rows, at = [np.zeros((0, 2), np.int32)], [], bytearray(), 0
    info: dict = {"remarks": [], "digests": bytearray(), "extra": {}}
    for where, row in chunk:
        with blame(where, UnicodeError, KeyError), nullcontext() if reading.encode in OWN_ENCODERS else chdir("."):
            examples, remarks = encode_row(row, reading)
        info["remarks"] += [(text, where) for text in sorted(remarks)]
        for group in examples:
            notes, key = notes_of(group, row, reading.cfg), key_of(group, row, reading.cfg)
            arrays = [np.array([sample.ids, sample.labels], np.int32).T for sample in group]
            middle, end = at + len(arrays[0]), at + sum(map(len, arrays))
            index.append([at, middle, end, len(rows), len(rows) + len(notes), key, packed_length(group)])
            tokens += arrays
            rows += notes
            at = end
            info["digests"] += hashlib.sha256(b"|".join([*map(bytes, arrays), notes.partition(b"\n")[2]])).digest()
            for sample in group:
                info["extra"].setdefault(str(sorted(sample.extra)), where)
    return EncodedFile(np.concatenate(tokens), np.array(index, np.int64).reshape(-1, 7), np.asarray(rows), info)
