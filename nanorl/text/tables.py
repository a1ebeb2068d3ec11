"""Tables as rows: CSV and TSV, whose values are all text, and Parquet and other Arrow data, whose values have types."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator
from itertools import count, islice
from typing import Any, TextIO

import numpy as np

from nanorl.errors import UserError, require
from nanorl.io.terminal import blame, import_extra
from nanorl.text.columns import KEYS
from nanorl.text.values import MAX_ROW, TOO_LONG, Values, as_plain, parse, unique_keys, utf8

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
