"""The token cache: each file is encoded once, into arrays that are then mapped from the disk."""

import json
import os
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from tqdm import tqdm

from nanorl.config import Config
from nanorl.errors import require
from nanorl.io.files import build_once, digest, load_function, read_json, write_json
from nanorl.io.processes import map_on_cores
from nanorl.io.terminal import blame, say, staying_here
from nanorl.packing import Group, Sample, packed_length
from nanorl.text.closures import describe, state_of
from nanorl.text.encoders import Encoder, checked_groups, encode_with, is_prompt, truncate
from nanorl.text.formats import contents_digest, format_of, read_rows
from nanorl.text.rows import (
    MAX_ROW,
    UNUSED_KEY,
    Drop,
    Row,
    collecting_remarks,
    has_any,
    respelled,
    unused,
    with_columns,
)
from nanorl.text.tokenizer import Tokenizer, for_row

CHUNK = 2**17  # characters that a worker encodes at a time


@dataclass(frozen=True)
class EncodedFile:
    """One data file in the cache."""

    tokens: np.ndarray  # [tokens, 2] ids and labels
    index: np.ndarray  # [examples, 6] its tokens' start, second sample and end; its notes' span; its packed length
    rows: np.ndarray  # bytes: each example's notes, as `notes_of` writes them
    info: dict  # what identifies the data, and the "counts" and "codes" of the remarks on its rows
    path: str = ""  # of the data file


def keeps_rows(cfg: Config) -> bool:
    """Whether rewards may need the row of any example, and not only of a prompt, because it may be held out."""
    return bool(cfg.eval_share and (cfg.reward or cfg.env))


def notes_of(group: Group, row: dict, keep: bool = False) -> bytes:
    """Up to two lines of JSON: the row, if rewards will see it, and each sample's length and `extra`."""
    notes = json.dumps(row) if keep or is_prompt(group) else ""
    if len(group) > 2 or group[0].extra:
        notes += "\n" + json.dumps([(len(sample.ids), sample.extra) for sample in group], default=np.ndarray.tolist)
    return notes.encode()


def read_example(file: EncodedFile, number: int) -> tuple[Group, dict]:
    start, middle, end, notes_start, notes_end, _ = file.index[number]
    row, _, samples = file.rows[notes_start:notes_end].tobytes().partition(b"\n")
    plain: list = [(length, {}) for length in (middle - start, end - middle) if length]
    group = []
    for length, extra in json.loads(samples) if samples else plain:
        ids, labels = file.tokens[start : start + length].astype(np.int64).T
        group.append(Sample(ids, labels, {name: np.array(values) for name, values in extra.items()}))
        start += length
    return group, json.loads(row or "{}")


def open_encoded(path: str, encode: Encoder, tokenizer: Tokenizer, cfg: Config, custom: str | None) -> EncodedFile:
    """Encode `path`, by the user's function `custom` if there is one, unless the cache has it already."""
    identity = None if cfg.cache_tag else identify(path, cfg, custom)
    if cfg.cache_tag:
        named = getattr(encode, "func", encode)  # a partial has no name
        key: list = [cfg.cache_tag, os.path.abspath(path), getattr(named, "__name__", type(named).__name__)]
        key += reading_flags(cfg)
    else:
        code = [describe([encode, Sample]), *map(digest, sorted(Path(__file__).parent.glob("*.py")))]
        words = [tokenizer.backend.to_str(), tokenizer.template, tokenizer.named, tokenizer.stops, tokenizer.pad]
        key = [identity, format_of(path), digest([code, words, tokenizer.late, tokenizer.other_templates])]
    folder = Path(cfg.cache_dir).expanduser() / digest(key + ["rows"] * (keeps_rows(cfg) and not cfg.cache_tag))[:32]
    if cfg.cache_tag and folder.exists():
        say(f"{path}: using the cache pinned by --cache-tag {cfg.cache_tag}, whatever has changed since.")

    def build(new: Path) -> None:
        if not os.path.isfile(path) or os.path.getsize(path) > 1e7:
            say(f"Encoding {path} into {folder} ...")
        function = partial(encode_with, load_function(custom)) if custom else encode
        before = identity or identify(path, cfg, custom)
        optional = cfg.columns if cfg.data and cfg.data != (path,) else None  # if there are other sources
        plain = bool(optional and not any(has_any(row, optional) for _, row, _ in read_rows(path)))
        reading = replace(cfg, columns=None) if plain else cfg
        counts = write_encoded(new, encode_file(path, function, tokenizer, reading))
        contents = contents_digest(path)
        after = identify(path, cfg, custom, contents)
        require(after == before, f"{path} or its encoder changed while it was being encoded")
        write_json(
            new / "info.json", {"identity": before, "contents": contents, "without_columns": plain, "counts": counts}
        )

    build_once(folder, build, ["tokens", "index", "rows", "info.json"])

    def mapped(name: str, dtype: type) -> np.ndarray:
        """numpy's map keeps its file open, and a run may have hundreds. torch's does not, but must fit in memory."""
        if (size := (folder / name).stat().st_size) > 2**28:
            return np.memmap(folder / name, dtype, "r")
        return np.frombuffer(torch.from_file(str(folder / name), size=size, dtype=torch.uint8).numpy(), dtype)

    damaged = f"the cache {folder} is damaged; remove it, and {path} is encoded again"
    with blame(damaged, ValueError):
        tokens, index = mapped("tokens", np.int32).reshape(-1, 2), mapped("index", np.int64).reshape(-1, 6)
    require(len(tokens) == index[-1:, 2].sum(), damaged)  # all that can be checked of a cache with no checksums
    return EncodedFile(tokens, index, mapped("rows", np.uint8), read_json(folder / "info.json"), path)


def identify(path: str, cfg: Config, custom: str | None, contents: str | None = None) -> str:
    """A digest of the file and of the user's choices that decide its tokens. `contents` is the file's, if known."""
    contents = contents or contents_digest(path)
    script, _, name = (custom or "").rpartition(":")
    return digest([contents, cfg.max_len, script and digest(Path(script)), name, *reading_flags(cfg)])


def reading_flags(cfg: Config) -> list:
    """The flags that affect tokenization and differ from their defaults."""
    names = "columns system template_args special_tokens".split()
    return [[name, repr(value)] for name in names if (value := getattr(cfg, name))]


def write_encoded(folder: Path, parts: Iterator[EncodedFile]) -> Counter:
    """Write the parts that `encode_file` gives end to end, and count their remarks."""
    counts: Counter = Counter()
    create: Callable = partial(open, mode="wb")
    with create(folder / "tokens") as tokens, create(folder / "index") as index, create(folder / "rows") as rows:
        at = 0
        for part in parts:
            index.write((part.index + [at, at, at, rows.tell(), rows.tell(), 0]).tobytes())
            tokens.write(part.tokens.tobytes())
            rows.write(part.rows.tobytes())
            counts, at = counts + part.info["counts"], at + len(part.tokens)
    return counts


def encode_row(raw: dict, encode: Encoder, tokenizer: Tokenizer, cfg: Config) -> tuple[list, set[str]]:
    """The row's examples, each a group and its notes, and remarks on whatever does not train as it is written."""
    row = Row(plain := with_columns(raw, cfg.columns, cfg.system))
    try:
        with collecting_remarks() as remarks:
            groups = checked_groups(encode(row, for_row(tokenizer, row), cfg.max_len), tokenizer.size)
        cut = [truncate(group, cfg.max_len) for group in groups]
    except Drop as reason:
        return [], {f"dropped, since {reason}"}
    if any(len(sample.ids) > cfg.max_len for group in groups for sample in group):
        remarks.add("cut to --max-len")
    spellings = respelled(raw, cfg.columns) | (cfg.columns or {})
    used = {str(spellings.get(key, key)) for key in row.read}
    fate = "which only rewards see" if any(map(is_prompt, groups)) else "which is not used"
    remarks |= {f'{UNUSED_KEY} "{path}", {fate}' for path in unused(raw, used)}
    return [(group, notes_of(group, plain, keeps_rows(cfg))) for group in cut], remarks


def encode_chunk(encode: Encoder, tokenizer: Tokenizer, cfg: Config, chunk: list[tuple[str, dict]]) -> EncodedFile:
    """Rows as a small cache. Its info has their remarks, and the first row with each set of names in `extra`."""
    tokens, index, rows, at = [np.zeros((0, 2), np.int32)], [], bytearray(), 0
    info: dict = {"remarks": [], "extra": {}}
    for where, row in chunk:
        with blame(where, UnicodeError, KeyError), staying_here():
            examples, remarks = encode_row(row, encode, tokenizer, cfg)
        info["remarks"] += [(text, where) for text in sorted(remarks)]
        for group, notes in examples:
            middle, end = at + len(group[0].ids), at + sum(len(sample.ids) for sample in group)
            index.append([at, middle, end, len(rows), len(rows) + len(notes), packed_length(group)])
            rows += notes
            at = end
            for sample in group:
                tokens.append(np.array([sample.ids, sample.labels], np.int32).T)
                info["extra"].setdefault(str(sorted(sample.extra)), where)
    return EncodedFile(np.concatenate(tokens), np.array(index, np.int64).reshape(-1, 6), np.asarray(rows), info)


def encode_file(path: str, encode: Encoder, tokenizer: Tokenizer, cfg: Config) -> Iterator[EncodedFile]:
    """The file in parts, each with the "counts" of every (remark, code). Few are in memory at a time."""
    first_row: dict[str, str] = {}  # of each remark
    usual = ""  # the names in the first sample's `extra`
    state = partial(state_of, encode)
    # A tokenizer takes some 170 bytes a character, so the longest rows go through one at a time.
    for part in map_on_cores(partial(encode_chunk, encode, tokenizer, cfg), chunks(path), MAX_ROW, state):
        for names, where in part.info["extra"].items():
            require(names == (usual := usual or names), f"{where}: a sample's extra has {names}, but one has {usual}")
        remarks = [(text, first_row.setdefault(text, where)) for text, where in part.info["remarks"]]
        counts = Counter(f"{text} (first: {where.removeprefix(f'{path}, ')})" for text, where in remarks)
        yield replace(part, info={"counts": counts})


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
