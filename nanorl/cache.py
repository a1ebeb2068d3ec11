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

from nanorl.config import Config
from nanorl.encoders import Drop, Encoder, encode_with, fit
from nanorl.errors import blame, require
from nanorl.files import build_once, digest, load_function, read_json, write_json
from nanorl.packing import Group, Sample, packed_length
from nanorl.report import say
from nanorl.rows import MAX_ROW, read_rows
from nanorl.tokenizer import Tokenizer

ENCODING_MODULES = ["cache", "chat", "encoders", "packing", "rows", "tokenizer"]
CHUNK = 2**18  # characters that a thread encodes at a time


@dataclass(frozen=True)
class Shard:
    """One encoded file."""

    tokens: np.ndarray  # [tokens, 2] ids and labels
    index: np.ndarray  # [examples, 6] where its tokens start, split and end; where its row starts and ends; its cost
    rows: np.ndarray  # bytes: for prompts, the JSON rows, which rewards see
    info: dict  # what identifies the data, and the counts of rows dropped or cut


def read_example(shard: Shard, number: int) -> tuple[Group, dict]:
    start, middle, end, row_start, row_end, _ = shard.index[number]
    parts = [shard.tokens[a:b].astype(np.int64) for a, b in [(start, middle), (middle, end)] if b > a]
    return [Sample(*part.T) for part in parts], json.loads(shard.rows[row_start:row_end].tobytes() or "{}")


def open_shard(path: str, encode: Encoder, tokenizer: Tokenizer, cfg: Config, custom: str | None = None) -> Shard:
    """Encode `path`, by the user's function `custom` if there is one, unless the cache has it already."""
    identity = None if cfg.cache_tag else identify(path, cfg, custom)
    if cfg.cache_tag:
        key: list = [cfg.cache_tag, os.path.abspath(path), encode.__name__]
    else:
        modules = [f"nanorl.{name}" for name in ENCODING_MODULES] + [encode.__module__]
        code = [digest(Path(str(sys.modules[name].__file__))) for name in modules]
        words = [tokenizer.backend.to_str(), tokenizer.template, tokenizer.named, tokenizer.stops, tokenizer.pad]
        key = [identity, encode.__name__, digest([code, words])]
    folder = Path(cfg.cache_dir).expanduser() / digest(key)[:32]
    if cfg.cache_tag and folder.exists():
        say(f"{path}: using the cache pinned by --cache-tag {cfg.cache_tag}, whatever has changed since.")

    def build(new: Path) -> None:
        if os.path.getsize(path) > 1e7:
            say(f"Encoding {path} into {folder} ...")
        function = partial(encode_with, load_function(custom)) if custom else encode
        before = identity or identify(path, cfg, custom)
        counts = write_shard(new, path, function, tokenizer, cfg.max_len)
        require(identify(path, cfg, custom) == before, f"{path} or its encoder changed while it was being encoded")
        write_json(new / "info.json", {"identity": before, "counts": counts})

    build_once(folder, build)

    def mapped(name: str, dtype: type) -> np.ndarray:
        return np.memmap(folder / name, dtype, "r") if (folder / name).stat().st_size else np.zeros(0, dtype)

    tokens, index = mapped("tokens", np.int32).reshape(-1, 2), mapped("index", np.int64).reshape(-1, 6)
    return Shard(tokens, index, mapped("rows", np.uint8), read_json(folder / "info.json"))


def identify(path: str, cfg: Config, custom: str | None) -> str:
    """What the user chose that decides a file's tokens."""
    file, _, name = (custom or "").rpartition(":")
    return digest([digest(Path(path)), cfg.max_len, file and digest(Path(file)), name])


def write_shard(folder: Path, path: str, encode: Encoder, tokenizer: Tokenizer, max_len: int) -> Counter:
    counts: Counter = Counter()
    with (
        open(folder / "tokens", "wb") as tokens,
        open(folder / "index", "wb") as index,
        open(folder / "rows", "wb") as rows,
    ):
        at = 0
        for examples, chunk_counts in encode_file(path, encode, tokenizer, max_len):
            counts += chunk_counts
            for group, row in examples:
                lengths = [len(sample.ids) for sample in group]
                spans = [at, at + lengths[0], at + sum(lengths), rows.tell(), rows.tell() + len(row)]
                index.write(np.array([*spans, packed_length(group)], np.int64).tobytes())
                tokens.writelines(np.stack([s.ids, s.labels], 1).astype(np.int32).tobytes() for s in group)
                rows.write(row)
                at += sum(lengths)
    return counts


def encode_file(path: str, encode: Encoder, tokenizer: Tokenizer, max_len: int) -> Iterator[tuple[list, Counter]]:
    """Chunks of examples in the file's order. Only a few are in flight, so memory does not grow with the file."""

    def encode_chunk(chunk: list[tuple[str, dict]]) -> tuple[list, Counter]:
        examples, counts = [], Counter[str]()
        for where, row in chunk:
            try:
                with blame(where, UnicodeError):
                    for group in encode(row, tokenizer, max_len):
                        is_prompt = (group[0].labels < 0).all()
                        examples.append((fit(group, max_len), json.dumps(row).encode() if is_prompt else b""))
                        counts["cut to --max-len"] += any(len(sample.ids) > max_len for sample in group)
            except Drop as reason:
                counts[f"dropped, since {reason}"] += 1
        return examples, counts

    threads = min(os.cpu_count() or 1, 8)
    bar = tqdm(desc=f"Encoding {Path(path).name}", total=os.path.getsize(path), unit="B", unit_scale=True, disable=None)
    pending: deque[tuple[Future, int]] = deque()
    with bar, ThreadPoolExecutor(threads) as pool:
        for chunk, size in chunks(path):
            # A tokenizer takes some 170 bytes a character, so the longest rows go through one at a time.
            while len(pending) > threads or pending and size + sum(n for _, n in pending) > MAX_ROW:
                yield pending.popleft()[0].result()
            pending.append((pool.submit(encode_chunk, chunk), size))
            bar.update(size)
        yield from (future.result() for future, _ in pending)
        bar.update(os.path.getsize(path) - bar.n)  # sizes are in characters, which may be fewer than the bytes


def chunks(path: str) -> Iterator[tuple[list[tuple[str, dict]], int]]:
    """Lists of rows with where they stand, and the size of each list."""
    chunk, total = [], 0
    for where, row, size in read_rows(path):
        chunk.append((where, row))
        if (total := total + size) >= CHUNK:
            yield chunk, total
            chunk, total = [], 0
    yield chunk, total
