"""Reading the rows of a source: a file, a folder of files, or a data set that the `datasets` library finds."""

import glob
import gzip
import json
import os
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain, count, islice
from pathlib import Path
from typing import Any, TextIO

from nanorl.errors import UserError, require
from nanorl.io.files import digest
from nanorl.io.terminal import blame, import_extra
from nanorl.text.tables import ARROW_ROWS, arrow_rows, parquet_rows, table_rows
from nanorl.text.values import MAX_ROW, TOO_LONG, Values, parse, utf8

DOCUMENT = 2**21  # characters of a text file that make one row
ENDINGS = {".json", ".jsonl", ".ndjson", ".parquet", ".csv", ".tsv", ".txt"}
HUB_NAME = r"[\w.-]+/[\w.-]+"
DATASET = r"(?P<name>[^:@]+)(@(?P<revision>[^:]+))?(:(?P<config>[^:[]*))??(:(?P<split>([^:[]|\[[^]]*])+))?"
HELD_OUT = r"(?i)(?<![a-z])(test|testing|eval|evaluation|val|valid|validation|dev)(?![a-z])"


def read_rows(path: str) -> Iterator[tuple[str, dict, int]]:
    for where, row, size in read_values(path):
        require(isinstance(row, dict), f"{where}: a row must be a JSON object, not {type(row).__name__}")
        require(size <= MAX_ROW, f"{where}: {TOO_LONG}")
        by_column = row and all(map(is_column, row.values())) and ending_of(path) == ".json"
        require(not by_column, f'{where}: this is a table by columns. In pandas, save it with orient="records"')
        yield where, row, size


def is_column(value: Any) -> bool:
    return isinstance(value, dict) and "".join(value).isdigit()


def read_values(path: str) -> Values:
    """The name's ending says which format a file has. An unknown ending means JSON."""
    kind = format_of(path)
    try:
        if kind == "dataset":
            yield from dataset_rows(path)
        elif kind == "folder":
            yield from chain.from_iterable(map(read_values, files_in(path)))
        elif kind == ".parquet":
            yield from parquet_rows(path)
        else:
            opener: Any = gzip.open if path.lower().endswith(".gz") else open
            with opener(path, "rt", encoding="utf-8-sig", errors="surrogateescape") as file:  # `utf8` names a bad line
                reader = {".csv": table_rows, ".tsv": table_rows, ".txt": text_rows}.get(kind, json_rows)
                yield from reader(path, file)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserError(f"{path} is damaged: {error}") from error


def ending_of(path: str) -> str:
    return Path(path.lower().removesuffix(".gz")).suffix


def format_of(path: str) -> str:
    """A file's ending without .gz, "folder", or "dataset": OWNER/NAME or a folder, if it could not be a file."""
    if os.path.isdir(path):
        return "dataset" if has_splits(path) else "folder"
    spec = None if ending_of(path) in ENDINGS or os.path.isfile(path) else re.fullmatch(DATASET, path)
    named = spec and (re.fullmatch(HUB_NAME, spec["name"]) or os.path.isdir(spec["name"]))
    return "dataset" if named else ending_of(path)


def contents_digest(path: str) -> str:
    kind = format_of(path)
    if kind == "folder":
        return digest([[ending_of(file), digest(Path(file))] for file in files_in(path)])
    if kind != "dataset":
        return digest(Path(path))
    if parts := text_parts(path):
        return digest([[[digest(Path(file)) for file in files], *rows] for files, *rows in parts])
    return arrow_digest(path)


def arrow_digest(spec: str) -> str:
    dataset = hub_dataset(spec)
    return digest([str(dataset.split), *(digest(Path(file["filename"])) for file in dataset.cache_files)])


# ── JSON and plain text ──


def json_rows(path: str, file: TextIO) -> Values:
    """An object on each line, one array, or objects that are indented over many lines."""
    spread = re.match(r"\s*(\[|\{ *\n)", file.read(4096))
    file.seek(0)
    if spread:
        yield from json_items(path, file, array=spread[1] == "[")
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW + 1), ""), 1):
        with blame(f"{path}, line {number}"):
            require(len(line) <= MAX_ROW, TOO_LONG)
            row = parse(line.strip()) if line.strip() else None
        if line.strip():
            yield f"{path}, line {number}", row, len(line)


def json_items(path: str, file: TextIO, array: bool) -> Values:
    """One item at a time, since the whole file may not fit in memory."""
    text, end, decoder = "", 0, json.JSONDecoder()
    for number in count(1):
        if len(text) - end <= MAX_ROW and (more := file.read(MAX_ROW + 2**20)):
            text, end = text[end:] + more, 0
        before = (r"\s*,\s*|\s*]\s*\Z" if number > 1 else r"\s*\[\s*(]\s*\Z)?") if array else r"\s*"
        with blame(where := f"{path}, item {number}"):
            if not (gap := re.compile(before).match(text, end)):
                raise UserError("the file starts as one JSON array, but a comma or the last ] is missing here")
            if gap.end() == len(text) and ("]" in gap[0] or not array):
                return
            start, end = gap.end(), len(text)
            with suppress(ValueError, RecursionError):  # `parse` then says what is wrong
                end = decoder.raw_decode(text, start)[1]
            require(end - start <= MAX_ROW, f"{TOO_LONG}, or it is not valid JSON")
            item = parse(text[start:end])
        yield where, item, end - start


def text_rows(path: str, file: TextIO) -> Values:
    """One document, or for a long file several, which end where lines do. A .txt may also hold JSON."""
    is_json = re.match(r'\s*(\[\s*)?\{\s*"', file.read(4096))
    file.seek(0)
    if is_json:
        yield from json_rows(path, file)
    line = 1
    while text := file.read(DOCUMENT) + file.readline(DOCUMENT):
        with blame(where := f"{path}, from line {line}"):
            utf8(text)
        yield where, {"text": text}, len(text)
        line += text.count("\n")


# ── Folders and data sets ──


def names_in(folder: str) -> list[str]:
    """The files at any depth, with part-2 before part-10. Hidden files, a README and the like are left out."""
    names = [name for name in glob.glob("**", root_dir=folder, recursive=True) if Path(folder, name).is_file()]
    data = [name for name in names if not re.search(r"(?i)(^|/)(_[^/]*|__[^/]*/.*|(readme|licen[cs]e)(\.\w+)?)$", name)]
    return sorted(data, key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(20), name))


def files_in(folder: str) -> list[str]:
    names = names_in(folder)
    endings = sorted(set(map(ending_of, names)))
    plain = len(endings) == 1 and endings[0] in ENDINGS
    require(plain, f"{folder} must hold data files of one format, but has {endings}. Name the files, as in DIR/*.jsonl")
    return [os.path.join(folder, name) for name in names]


def has_splits(folder: str) -> bool:
    """Whether it has a data set's card or description, or held-out files beside others, which must not train."""
    card, held_out = Path(folder, "README.md"), {bool(re.search(HELD_OUT, name)) for name in names_in(folder)}
    return is_saved(folder) or card.is_file() and card.read_bytes().startswith(b"---") or len(held_out) > 1


@contextmanager
def dataset_library(spec: str) -> Iterator[tuple[Any, dict]]:
    """Gives `datasets`, and its arguments for NAME@REVISION:CONFIG:SPLIT. A lone part is a config if it can be."""
    parts = None if os.path.isdir(spec) else re.fullmatch(DATASET, spec)
    name, revision, config, split = parts.groupdict().values() if parts else (spec, None, None, None)
    with blame(f"{spec} is not a file, and could not be read as a data set", Exception):
        datasets = import_extra("datasets", "datasets")
        lone = split and config is None and not is_saved(name)
        if lone and split in datasets.get_dataset_config_names(name, revision=revision):
            config, split = split, None
        yield datasets, dict(path=name, name=config or None, split=split or "train", revision=revision)


def is_saved(folder: str) -> bool:
    """Whether `save_to_disk` wrote it."""
    return any(Path(folder, name).exists() for name in ("state.json", "dataset_dict.json"))


def hub_dataset(spec: str) -> Any:
    with dataset_library(spec) as (datasets, options):
        if is_saved(options["path"]):
            saved = datasets.load_from_disk(options["path"])
            return (saved if isinstance(saved, dict) else {"train": saved})[options["split"]]
        dataset = datasets.load_dataset(**options)
        if dataset.info.builder_name == "csv":  # whose reader takes 007 for a number, and NA for nothing
            as_written = datasets.Features({column: datasets.Value("string") for column in dataset.column_names})
            dataset = datasets.load_dataset(**options, features=as_written, na_filter=False)
    return dataset


def text_parts(spec: str) -> list[tuple[list[str], int, int]]:
    """If the data set is plain JSON or CSV, its files and the range of their rows, for each part of the split.

    `datasets` gives a column one type, and so would turn 4 into 4.0, and a date into a time. Its files do not.
    """
    with dataset_library(spec) as (datasets, options):
        split, parts = options.pop("split"), []
        if is_saved(options["path"]) or (builder := datasets.load_dataset_builder(**options)).name not in (
            "json",
            "csv",
        ):
            return []
        unusual = any(getattr(builder.config, name, None) for name in ("field", "names", "column_names", "skiprows"))
        for part in split.split("+"):
            name = part.partition("[")[0].strip()
            if unusual or not (files := builder.config.data_files.get(name)) or set(map(ending_of, files)) - ENDINGS:
                return []
            files = datasets.DownloadManager().download(list(files))
            rows = sum(1 for file in files for _ in read_values(file)) if "[" in part else sys.maxsize
            (chosen,) = datasets.ReadInstruction.from_spec(part).to_absolute({name: rows})
            parts.append((files, chosen.from_, chosen.to))
    return parts


def dataset_rows(spec: str) -> Values:
    for files, start, stop in (parts := text_parts(spec)):
        yield from islice(chain.from_iterable(map(read_values, files)), start, stop)
    if not parts:
        yield from arrow_rows(spec, hub_dataset(spec).with_format("arrow").iter(ARROW_ROWS))
