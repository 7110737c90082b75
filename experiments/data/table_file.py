"""Finds the header and the cells of a CSV, TSV or Parquet file. What cells mean is in `columns.py`."""

import collections
import csv
import dataclasses
import itertools
import re
import tempfile
import unicodedata
from collections.abc import Iterator
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from bayesian_layers.experiments.data import limits
from bayesian_layers.experiments.data.errors import DataError, listed
from bayesian_layers.experiments.data.spelling import fold, match_spelling

_SAMPLE_ROWS = 200
_TOTALS = {"total", "totals", "total:", "sum", "subtotal", "grand total"}
_Row = tuple[int, list[str]]


@dataclasses.dataclass
class Table:
    """Trimmed text cells, "" where empty, indexed by their line in the file.

    Attributes:
        separator: None for typed formats, whose numbers were written here, with a decimal point.
    """

    name: str
    cells: pd.DataFrame
    separator: str | None = None

    def where(self, line: int, column: str) -> str:
        """The start of a message about one cell."""
        return f"{self.name}, {'line' if self.separator else 'row'} {line}, column {column!r}"

    def find(self, name: str, purpose: str) -> str:
        """The column called `name`, in whatever letter case."""
        name = unicodedata.normalize("NFC", name)
        found = match_spelling([name], self.cells.columns)
        if not found:
            raise DataError(
                f"{self.name} has no column {name!r} ({purpose}). It has {listed(self.cells.columns, 30)}."
            )
        return found[name]


def _tidy(column: pa.Array | pa.ChunkedArray) -> pd.Series:
    trimmed = pc.utf8_trim_whitespace(pc.replace_substring(pc.fill_null(column, ""), "\0", ""))
    cells = pd.Series(trimmed, dtype="string[pyarrow]")
    return cells if pc.all(pc.string_is_ascii(trimmed)).as_py() else cells.str.normalize("NFC")


def from_arrow(name: str, table: pa.Table) -> Table:
    """A typed table as text, so that every format gets its meaning from the same rules."""
    if table.num_rows == 0:
        raise DataError(f"{name} has no rows of data.")
    columns = {}
    for title, column in zip(_titles(name, table.column_names), table.columns, strict=True):
        if title.startswith("__index_level_"):  # Where pandas stores row numbers.
            continue
        try:
            columns[title] = _tidy(column.cast(pa.string()))
        except pa.ArrowException as error:
            raise DataError(
                f"{name}, column {title!r} holds {column.type}; a cell must be one number, date or text. "
                "Flatten or remove the column."
            ) from error
    return Table(name, pd.DataFrame(columns).set_axis(np.arange(1, table.num_rows + 1)))


def read_parquet(path: Path) -> Table:
    try:
        with pq.ParquetFile(path) as file:
            limits.check_size(
                limits.CELLS, file.metadata.num_rows * file.metadata.num_columns, "cells", str(path)
            )
            return from_arrow(str(path), file.read())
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


def _titles(name: str, header: list[str]) -> list[str]:
    titles = [unicodedata.normalize("NFC", " ".join(cell.split())) for cell in header]
    if repeated := [title for title, count in collections.Counter(titles).items() if title and count > 1]:
        raise DataError(f"{name} has more than one column called {listed(repeated)}. Rename or remove one.")
    return titles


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


def _cells(path: Path, titles: list[str], rows: Iterator[_Row]) -> pd.DataFrame:
    width = max(i for i, title in enumerate(titles) if title) + 1
    chunks, count = [], 0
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
        frame = pd.DataFrame(
            {title: _tidy(pa.array(cells, pa.string())) for title, cells in columns if title}
        )
        chunks.append(frame.set_axis([line for line, _ in chunk]))
    if not chunks:
        raise DataError(f"{path} has a header and no rows of data.")
    return pd.concat(chunks)


def _refuse_totals(table: Table) -> None:
    for column, cell in table.cells.iloc[-1].items():
        if (
            fold(cell) in _TOTALS
            and len(table.cells.columns) > 1
            and (table.cells[column] == cell).sum() == 1
        ):
            where = table.where(table.cells.index[-1], str(column))
            raise DataError(f"{where}: {cell!r} marks a row of totals, which is not data. Remove the line.")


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
            titles = _titles(str(path), sample[0][1])
            table = Table(str(path), _cells(path, titles, itertools.chain(sample[1:], rows)), separator)
    except UnicodeDecodeError as error:
        raise DataError(f"{path} is not UTF-8 text. Save it as CSV UTF-8.") from error
    except duckdb.Error as error:
        raise DataError(f"{path} does not read as a table: {str(error).splitlines()[0]}") from error
    _refuse_totals(table)
    return table
