"""Finds the header and the cells of a CSV, TSV or Parquet file. What cells mean is in `columns.py`."""

import collections
import csv
import itertools
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from bayesian_layers.experiments.data import limits
from bayesian_layers.tabular.errors import DataError, listed
from bayesian_layers.tabular.frames import from_arrow
from bayesian_layers.tabular.spelling import fold
from bayesian_layers.tabular.table import Table, tidy, tidy_titles

_SAMPLE_ROWS = 200
_TOTALS = {"total", "totals", "total:", "sum", "subtotal", "grand total"}
_Row = tuple[int, list[str]]


def from_stored(name: str, arrow: pa.Table) -> Table:
    """A table that was stored with types, as Parquet and TensorFlow Datasets store it."""
    # pandas stores row numbers under these names.
    arrow = arrow.drop_columns([title for title in arrow.column_names if title.startswith("__index_level_")])
    table = from_arrow(name, arrow)
    for title, column in table.cells.items():
        if pa.types.is_boolean(column.type):  # Categories, as in a CSV of the same table.
            table.cells[title] = table.text(title)
    return table


def read_parquet(path: Path) -> Table:
    try:
        with pq.ParquetFile(path) as file:
            limits.check_size(
                limits.CELLS, file.metadata.num_rows * file.metadata.num_columns, "cells", str(path)
            )
            return from_stored(str(path), file.read())
    except pa.ArrowException as error:
        raise DataError(f"{path} is not a readable Parquet file: {error}") from error


def _separator(lines: list[str]) -> str:
    """Detects the separator with DuckDB, after removing titles, quoted text and decimal commas."""
    unquoted = re.sub(r'(?<![^,;|\s])"(?:[^"]|"")*"', "text", "".join(lines)).replace('"', "")
    lines = unquoted.rstrip("\n").split("\n")
    lines = lines[min(20, len(lines) // 2) :]
    masked = [re.sub(r"(?<=\d),(?=\d)", ".", line) for line in lines]
    if sum("," not in line and (";" in line or "\t" in line) for line in masked) > len(lines) / 2:
        lines = masked
    with tempfile.TemporaryDirectory() as folder, duckdb.connect() as database:
        sample = Path(folder, "sample.csv")
        sample.write_text("\n".join(lines) + "\n", encoding="utf-8")
        query = "SELECT Delimiter FROM sniff_csv(?, ignore_errors = true, all_varchar = true, quote = '')"
        return database.execute(query, [str(sample)]).fetchall()[0][0]


def _rows(path: Path, lines: Iterator[str], separator: str) -> Iterator[_Row]:
    """Rows that hold something, each with the line where it starts."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    line = 1
    try:
        for row in reader:
            if len(text := "".join(row).strip()) > 0 and (len(row) == 1 or text.strip("- ")):
                yield line, row
            line = reader.line_num + 1
    except csv.Error as error:
        raise DataError(
            f"{path}, line {line}: {error}. Close each quoted cell, and write a quote inside one as two."
        ) from error


def _find_header(path: Path, sample: list[_Row]) -> int:
    """The header is the first row with a name for every used column. Titles above it have empty cells."""
    width = collections.Counter(len(row) for _, row in reversed(sample)).most_common(1)[0][0]
    body = [row for _, row in sample[len(sample) // 2 :] if len(row) == width]
    used = {i for row in body for i, cell in enumerate(row) if cell.strip()}
    for position, (_, row) in enumerate(sample):
        named = {i for i, cell in enumerate(row) if cell.strip()}
        if used <= named or (len(used) > 1 and used - named == {0}):  # Row numbers often have no name.
            return position
    raise DataError(f"{path} has no line that names every column. Add a header line.")


def _check_header(path: Path, sample: list[_Row]) -> None:
    """Refuses a header that is really the first row of data. Years or wavelengths may name columns."""
    line, header = sample[0][0], [cell.strip() for cell in sample[0][1]]
    numbers = [cell for cell in header if re.fullmatch(r"[-+]?[.,]?\d[-+\d.,:/eET ]*", cell)]
    if not numbers or (len(numbers) > 1 and numbers == [str(i) for i in range(len(numbers))]):
        return  # The latter are pandas' default names.
    values = pd.to_numeric(np.array(numbers, object), errors="coerce")
    like_names = all(map(str.isdigit, numbers)) or (len(numbers) > 2 and (np.diff(values) > 0).all())
    for i, cell in enumerate(header):
        below = [row[i].strip() for _, row in sample[1:] if i < len(row)]
        is_name = cell not in (*numbers, *below) and cell.lower() not in ("", "na", "nan", "?")
        if is_name and (like_names or any(re.match(r"[-+.]?\d", value) for value in below)):
            return
    raise DataError(
        f"{path}, line {line} looks like data ({listed(header, 4)}), and no line above it names every "
        "column. Add or complete the header line."
    )


def _cells(path: Path, titles: list[str], rows: Iterator[_Row], separator: str) -> Table:
    width = max(i for i, title in enumerate(titles) if title) + 1
    chunks, lines, count = [], [], 0
    while chunk := list(itertools.islice(rows, max(1, 1_000_000 // width))):
        for line, row in chunk:
            if len(row) < width or "".join(row[width:]).strip():
                raise DataError(
                    f"{path}, line {line} has {len(row)} cells ({listed(row, 4)}), and the header has "
                    f"{width}. Remove the line if it is not data; quote any cell that holds the separator."
                )
        count += len(chunk)
        limits.check_size(limits.CELLS, count * width, "cells or more", str(path))
        columns = zip(titles, zip(*(row[:width] for _, row in chunk), strict=True), strict=False)
        chunks.append(pa.table({title: pa.array(cells, pa.string()) for title, cells in columns if title}))
        lines += [line for line, _ in chunk]
    if not chunks:
        raise DataError(f"{path} has a header and no rows of data.")
    arrow = pa.concat_tables(chunks)
    cells = {title: tidy(arrow[title]) for title in arrow.column_names}
    return Table(str(path), cells, np.array(lines), np.arange(1, count + 1), separator)


def _refuse_totals(table: Table) -> None:
    for name, column in table.cells.items():
        last = column[-1]
        if (
            fold(last.as_py()) in _TOTALS
            and len(table.cells) > 1
            and pc.sum(pc.equal(column, last)).as_py() == 1
        ):
            raise table.error(-1, name, "marks a row of totals, which is not data. Remove the line.")


def read_delimited(path: Path) -> Table:
    """Reads UTF-8 text. Titles above the header, empty rows and unnamed row numbers are passed over."""
    limits.check_size(limits.TEXT_BYTES, path.stat().st_size, "bytes", str(path))
    try:
        with path.open(encoding="utf-8-sig") as file:
            head = list(itertools.islice((line for line in file if line.strip(" \t\n,;")), _SAMPLE_ROWS))
            if not head:
                raise DataError(f"{path} is empty.")
            separator = _separator(head)
            file.seek(0)
            rows = _rows(path, file, separator)
            if not (sample := list(itertools.islice(rows, _SAMPLE_ROWS))):
                raise DataError(f"{path} is empty.")
            sample = sample[_find_header(path, sample) :]
            _check_header(path, sample)
            titles = tidy_titles(str(path), sample[0][1])
            table = _cells(path, titles, itertools.chain(sample[1:], rows), separator)
    except UnicodeDecodeError as error:
        raise DataError(f"{path} is not UTF-8 text. Save it as CSV UTF-8.") from error
    except duckdb.Error as error:
        raise DataError(f"{path} does not read as a table: {str(error).splitlines()[0]}") from error
    _refuse_totals(table)
    return table
