"""The token cache: each file is encoded once, into arrays that are then mapped from the disk."""

import json
import os
import sys
from collections import Counter, deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from tqdm import tqdm

from nanorl.closures import describe
from nanorl.columns import Row, filled, unused
from nanorl.config import Config
from nanorl.encoders import Encoder, checked_groups, encode_with, is_prompt, truncate
from nanorl.errors import Drop, blame, require
from nanorl.files import digest, load_function, read_json, write_json
from nanorl.folders import build_once
from nanorl.formats import MAX_ROW, contents_digest, format_of, read_rows
from nanorl.packing import Group, Sample, packed_length
from nanorl.report import say
from nanorl.tokenizer import Tokenizer, for_row

ENCODING_MODULES = "cache chat columns encoders formats packing rows templates tokenizer".split()
CHUNK = 2**18  # characters that a thread encodes at a time
PLAIN = Config()  # rows as they are, with no --columns or --system


@dataclass(frozen=True)
class Shard:
    """One encoded file."""

    tokens: np.ndarray  # [tokens, 2] ids and labels
    index: np.ndarray  # [examples, 6] where its tokens start, first split and end; where its notes lie; its cost
    rows: np.ndarray  # bytes: each example's notes, as `notes_of` writes them
    info: dict  # what identifies the data, and the count of each remark on its rows


def notes_of(group: Group, row: dict) -> bytes:
    """Up to two lines of JSON: a prompt's row, which rewards see, and each sample's length and `extra`."""
    notes = json.dumps(row) if is_prompt(group) else ""
    if len(group) > 2 or group[0].extra:
        notes += "\n" + json.dumps([(len(sample.ids), sample.extra) for sample in group], default=np.ndarray.tolist)
    return notes.encode()


def read_example(shard: Shard, number: int) -> tuple[Group, dict]:
    start, middle, end, notes_start, notes_end, _ = shard.index[number]
    row, _, samples = shard.rows[notes_start:notes_end].tobytes().partition(b"\n")
    plain: list = [(length, {}) for length in (middle - start, end - middle) if length]
    group = []
    for length, extra in json.loads(samples) if samples else plain:
        ids, labels = shard.tokens[start : start + length].astype(np.int64).T
        group.append(Sample(ids, labels, {name: np.array(values) for name, values in extra.items()}))
        start += length
    return group, json.loads(row or "{}")


def remarks_of(shard: Shard) -> list[str]:
    return [f"{count:,} {'row' if count == 1 else 'rows'} {text}" for text, count in shard.info["counts"].items()]


def open_shard(path: str, encode: Encoder, tokenizer: Tokenizer, cfg: Config, custom: str | None = None) -> Shard:
    """Encode `path`, by the user's function `custom` if there is one, unless the cache has it already."""
    identity = None if cfg.cache_tag else identify(path, cfg, custom)
    if cfg.cache_tag:
        named = getattr(encode, "func", encode)  # a partial has no name
        key: list = [cfg.cache_tag, os.path.abspath(path), getattr(named, "__name__", type(named).__name__)]
        key += reading_flags(cfg)
    else:
        code = describe([encode, *(sys.modules[f"nanorl.{name}"] for name in ENCODING_MODULES)])
        words = [tokenizer.backend.to_str(), tokenizer.template, tokenizer.named, tokenizer.stops, tokenizer.pad]
        key = [identity, format_of(path), digest([code, words, tokenizer.late])]
    folder = Path(cfg.cache_dir).expanduser() / digest(key)[:32]
    if cfg.cache_tag and folder.exists():
        say(f"{path}: using the cache pinned by --cache-tag {cfg.cache_tag}, whatever has changed since.")

    def build(new: Path) -> None:
        if not os.path.isfile(path) or os.path.getsize(path) > 1e7:
            say(f"Encoding {path} into {folder} ...")
        function = partial(encode_with, load_function(custom)) if custom else encode
        before = identity or identify(path, cfg, custom)
        counts = write_shard(new, path, function, tokenizer, cfg.max_len, cfg)
        contents = contents_digest(path)
        after = identify(path, cfg, custom, contents)
        require(after == before, f"{path} or its encoder changed while it was being encoded")
        write_json(new / "info.json", {"identity": before, "contents": contents, "counts": counts})

    build_once(folder, build, ["tokens", "index", "rows", "info.json"])

    def mapped(name: str, dtype: type) -> np.ndarray:
        return np.memmap(folder / name, dtype, "r") if (folder / name).stat().st_size else np.zeros(0, dtype)

    damaged = f"the cache {folder} is damaged; remove it, and {path} is encoded again"
    with blame(damaged, ValueError):
        tokens, index = mapped("tokens", np.int32).reshape(-1, 2), mapped("index", np.int64).reshape(-1, 6)
    require(len(tokens) == index[-1:, 2].sum(), damaged)  # all that can be checked of a cache with no checksums
    return Shard(tokens, index, mapped("rows", np.uint8), read_json(folder / "info.json"))


def identify(path: str, cfg: Config, custom: str | None, contents: str | None = None) -> str:
    """What the user chose that decides a file's tokens. Its `contents`, if they are known, spare reading it."""
    contents = contents or contents_digest(path)
    file, _, name = (custom or "").rpartition(":")
    return digest([contents, cfg.max_len, file and digest(Path(file)), name, *reading_flags(cfg)])


def reading_flags(cfg: Config) -> list:
    """Those that are set."""
    names = "columns system template_args special_tokens".split()
    return [[name, repr(value)] for name in names if (value := getattr(cfg, name))]


def write_shard(
    folder: Path, path: str, encode: Encoder, tokenizer: Tokenizer, max_len: int, cfg: Config = PLAIN
) -> Counter:
    counts: Counter = Counter()
    with (
        open(folder / "tokens", "wb") as tokens,
        open(folder / "index", "wb") as index,
        open(folder / "rows", "wb") as rows,
    ):
        at = 0
        for examples, chunk_counts in encode_file(path, encode, tokenizer, max_len, cfg):
            counts += chunk_counts
            for group, notes in examples:
                lengths = [len(sample.ids) for sample in group]
                spans = [at, at + lengths[0], at + sum(lengths), rows.tell(), rows.tell() + len(notes)]
                index.write(np.array([*spans, packed_length(group)], np.int64).tobytes())
                tokens.writelines(np.stack([s.ids, s.labels], 1).astype(np.int32).tobytes() for s in group)
                rows.write(notes)
                at += sum(lengths)
    return counts


def encode_row(raw: dict, encode: Encoder, tokenizer: Tokenizer, max_len: int, cfg: Config) -> tuple[list, set[str]]:
    """The row's examples, each a group and its notes, and remarks on all that does not train as the row has it."""
    row = Row(plain := filled(raw, cfg.columns, cfg.system))
    try:
        groups = checked_groups(encode(row, for_row(tokenizer, row), max_len), tokenizer.size)
        cut = [truncate(group, max_len) for group in groups]
    except Drop as reason:
        return [], {f"dropped, since {reason}"}
    if any(len(sample.ids) > max_len for group in groups for sample in group):
        row.remarks.add("cut to --max-len")
    used = {str((cfg.columns or {}).get(key, key)) for key in row.read}
    fate = "which only rewards see" if any(map(is_prompt, groups)) else "which is not used"
    keys = {f'with the key "{path}", {fate}' for path in unused(raw, used)}
    return [(group, notes_of(group, plain)) for group in cut], row.remarks | keys


def encode_file(
    path: str, encode: Encoder, tokenizer: Tokenizer, max_len: int, cfg: Config = PLAIN
) -> Iterator[tuple[list, Counter]]:
    """Chunks of examples in the file's order. Only a few are in flight, so memory does not grow with the file."""
    first_extra: list[list[str]] = []
    first_row: dict[str, str] = {}  # of each remark

    def encode_chunk(chunk: list[tuple[str, dict]]) -> tuple[list, list]:
        examples, remarks = [], []
        for where, row in chunk:
            with blame(where, UnicodeError, KeyError):
                new, texts = encode_row(row, encode, tokenizer, max_len, cfg)
                for names in (sorted(sample.extra) for group, _ in new for sample in group):
                    first_extra[:] = first_extra or [names]
                    require(names == first_extra[0], f"a sample's extra has {names}, but one has {first_extra[0]}")
            examples += new
            remarks += [(text, where.removeprefix(f"{path}, ")) for text in sorted(texts)]
        return examples, remarks

    def counted(future: Future) -> tuple[list, Counter]:
        examples, remarks = future.result()
        return examples, Counter(f"{text} (first: {first_row.setdefault(text, where)})" for text, where in remarks)

    threads, packed = min(os.cpu_count() or 1, 8), path.endswith((".gz", ".parquet")) or not os.path.isfile(path)
    total = None if packed else os.path.getsize(path)
    bar = tqdm(desc=f"Encoding {Path(path).name}", total=total, unit="B", unit_scale=True, disable=None)
    pending: deque[tuple[Future, int]] = deque()
    with bar, ThreadPoolExecutor(threads) as pool:
        for chunk, size in chunks(path):
            # A tokenizer takes some 170 bytes a character, so the longest rows go through one at a time.
            while len(pending) > threads or pending and size + sum(n for _, n in pending) > MAX_ROW:
                yield counted(pending.popleft()[0])
            pending.append((pool.submit(encode_chunk, chunk), size))
            bar.update(size)
        yield from (counted(future) for future, _ in pending)
        bar.update((total or bar.n) - bar.n)  # sizes are in characters, which may be fewer than the bytes


def chunks(path: str) -> Iterator[tuple[list[tuple[str, dict]], int]]:
    """Lists of rows with where they stand, and the size of each list."""
    chunk, total = [], 0
    for where, row, size in read_rows(path):
        chunk.append((where, row))
        if (total := total + size) >= CHUNK:
            yield chunk, total
            chunk, total = [], 0
    yield chunk, total
