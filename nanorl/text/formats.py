"""Reading the rows of a source: a file, a folder of files, or a data set that the `datasets` library finds."""

import csv
import glob
import gzip
import io
import json
import os
import re
import sys
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain, count, islice
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from nanorl.errors import UserError, blame, require
from nanorl.io.files import digest
from nanorl.io.terminal import import_extra
from nanorl.text.messages import is_message
from nanorl.text.rows import KEYS, MAX_ROW, TOO_LONG, Values, as_plain, parse, unique_keys, utf8

DOCUMENT = 2**21  # characters of a text file that make one row
ENDINGS = {".json", ".jsonl", ".ndjson", ".parquet", ".csv", ".tsv", ".txt"}
HUB_NAME = r"[\w.-]+/[\w.-]+"
DATASET = r"(?P<name>[^:@]+)(@(?P<revision>[^:]+))?(:(?P<config>[^:[]*))??(:(?P<split>([^:[]|\[[^]]*])+))?"
HELD_OUT = r"(?i)(?<![a-z])(test|testing|eval|evaluation|val|valid|validation|dev)(?![a-z])"


def read_rows(path: str) -> Iterator[tuple[str, dict, int]]:
    for where, row, size in read_values(path):
        row = {"messages": row} if isinstance(row, list) and any(map(is_message, row)) else row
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
    """An object or a chat on each line, one array, or objects that are indented over many lines."""
    spread = re.match(r"\s*(\[|\{ *\n)", start := file.read(4096))
    with suppress(UserError):
        if spread and any(map(is_message, parse((start + file.readline(MAX_ROW)).lstrip().partition("\n")[0]))):
            spread = None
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
        builder: Any = None if is_saved(options["path"]) else datasets.load_dataset_builder(**options)
        if not builder or builder.name not in ("json", "csv"):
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


# ── CSV and TSV, whose values are all text ──

ARROW_ROWS = 128  # the most rows of Parquet that are read at a time
ARROW_BYTES = 2**28  # and about the most memory that they may take
TWO_READINGS = (
    "a quote opens a value that a later line closes, yet each line has all its tabs, so these may be one row or "
    "several. Save the file as CSV or JSONL"
)


def find_header(start: str, usual: str) -> tuple[str, int, list[str]]:
    """A table's separator, the number of lines above its header, and the header, from the `start` of its text.

    The header is the first row with several values, unless the table has one column. Of the readings that most rows
    fit, the one with the most known keys wins, then the one that more rows fit, and then the `usual` separator.
    """
    declared = re.match(r'"?sep=(.)', start)  # as Excel reads it
    readings = []
    for separator in declared[1] if declared else usual + ",;\t|":
        reader = csv.reader(io.StringIO(start), delimiter=separator)
        parsed = [(cells, reader.line_num) for cells in islice(reader, 50)][bool(declared) :]
        rows = [(cells, end) for cells, end in parsed if "".join(cells).strip()]
        several = [(cells, end) for cells, end in rows[:6] if "".join(cells[1:]).strip()]
        for header, end in several[:1] + rows[: separator == usual]:
            known = len(KEYS & {cell.strip().lower() for cell in header})
            fitting = [len(cells) == len(header) for cells, _ in rows]
            plausible = np.mean(fitting[rows.index((header, end)) :]) > 0.7
            merit = plausible, known, np.mean(fitting), (header, end) in several
            readings.append((merit, (separator, end - 1 - "".join(header).count("\n"), header)))
    return max(readings, key=lambda reading: reading[0])[1] if readings else (usual, 0, [])


def records(path: str, file: TextIO, skip: int, **dialect: Any) -> Iterator[tuple[str, list[str], int]]:
    """The place, the values and the number of lines of each row after line `skip`. Blank rows are left out."""
    size = 0  # of the row so far

    def lines() -> Iterator[str]:
        nonlocal size
        while line := file.readline(MAX_ROW + 1):
            require((size := size + len(line)) <= MAX_ROW, TOO_LONG)
            yield utf8(line)

    file.seek(0)
    reader = csv.reader(islice(lines(), skip, None), strict=True, **dialect)
    while True:
        size, before = 0, reader.line_num
        with blame(where := f"{path}, line {skip + before + 1}", csv.Error):
            if (cells := next(reader, None)) is None:
                return
        if "".join(cells).strip():
            yield where, cells, reader.line_num - before


def table_rows(path: str, file: TextIO) -> Values:
    csv.field_size_limit(MAX_ROW)
    separator, skip, header = find_header(file.read(2**16), "\t" if ".tsv" in path[-7:].lower() else ",")
    spaced = all(cell.startswith(" ") for cell in header[1:] if cell) and any(header[1:])  # typed as `a, b`
    dialect: dict = dict(delimiter=separator, skipinitialspace=spaced)
    if separator == "\t" and len(header) > 1 and quotes_are_text(path, file, skip, len(header)):
        dialect["quoting"] = csv.QUOTE_NONE
    names: list[str] = []
    for where, cells, _ in records(path, file, skip, **dialect):
        if not names:
            names = [cell.strip() or f"column {number}" for number, cell in enumerate(cells, 1)]
            continue
        with blame(where):
            require(len(cells) == len(names), f"the row has {len(cells)} values, but the header is {names}")
            row = unique_keys(list(zip(names, cells)))
        yield where, row, sum(map(len, cells))


def quotes_are_text(path: str, file: TextIO, skip: int, width: int) -> bool:
    """Some programs quote a TSV's values as in CSV, and others never do. Only one of the two readings may fit."""
    if any(len(cells) != width for _, cells, _ in records(path, file, skip, delimiter="\t", quoting=csv.QUOTE_NONE)):
        return False
    try:
        joined = [where for where, _, lines in records(path, file, skip, delimiter="\t") if lines > 1]
    except UserError:
        return True
    require(not joined, f"{''.join(joined[:1])}: {TWO_READINGS}")
    return False


# ── Arrow ──


def parquet_rows(path: str) -> Values:
    """A value that is repeated is stored once, so any row may be as large as all the data of its row group."""
    parquet = import_extra("pyarrow.parquet", "parquet")
    with blame(path, OSError, ValueError):
        file = parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True)

    def batches() -> Iterator:
        for number in range(file.num_row_groups):
            group = file.metadata.row_group(number)
            require(group.total_byte_size <= max(ARROW_BYTES, group.num_rows * MAX_ROW), TOO_LONG)
            rows = np.clip(ARROW_BYTES // (group.total_byte_size + 1), 1, ARROW_ROWS)
            yield from file.iter_batches(rows, [number], use_threads=False)

    with file:
        yield from arrow_rows(path, batches())


def arrow_rows(path: str, batches: Iterable) -> Values:
    rows = (zip(batch.schema.names, row) for batch in batches for row in zip(*batch.columns))
    for number in count(1):
        with blame(where := f"{path}, row {number}", OSError, ValueError, OverflowError, RuntimeError, MemoryError):
            if (row := next(rows, None)) is None:
                return
            cells = [(name, from_arrow(cell.as_py(), cell.type)) for name, cell in row]
            text = json.dumps(unique_keys(cells), ensure_ascii=False, default=as_plain)
            require(len(text) <= MAX_ROW, TOO_LONG)
            value = parse(text)
        yield where, value, len(text)


def from_arrow(value: Any, kind: Any) -> Any:
    """What pyarrow gave for a value of type `kind`, with its JSON decoded, its maps as dicts, and float32 as such."""
    if value is None:
        return None
    if getattr(kind, "extension_name", None) == "arrow.json":
        return parse(value)
    if hasattr(kind, "item_type"):
        return unique_keys([(key, from_arrow(item, kind.item_type)) for key, item in value])
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [from_arrow(item, kind.value_type) for item in value]
    if isinstance(value, dict) and kind.num_fields:
        return {field.name: from_arrow(value[field.name], field.type) for field in kind}
    return np.float32(value) if isinstance(value, float) and kind.bit_width == 32 else value


def rows_in_memory(name: str, table: Any) -> list | None:
    """The rows of a table of pandas, Polars or pyarrow, or None if it is not one. In pandas, NaN is a missing value."""
    if hasattr(table, "columns") and hasattr(table, "iloc"):
        columns = [[v if there else None for v, there in zip(c.array, c.notna())] for _, c in table.items()]
        return [unique_keys(list(zip(table.columns, row))) for row in zip(*columns)]
    if hasattr(table, "schema") and hasattr(table, "__arrow_c_stream__"):
        batches = import_extra("pyarrow", "parquet").RecordBatchReader.from_stream(table)
        return [row for _, row, _ in arrow_rows(name, batches)]
    return None
