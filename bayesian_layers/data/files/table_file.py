"""What table files share: finding the header and assembling the cells."""

import collections
import re
from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from bayesian_layers.data.columns.frames import from_arrow
from bayesian_layers.data.columns.spelling import fold
from bayesian_layers.data.columns.table import Table, tidy, tidy_titles
from bayesian_layers.data.errors import DataError, listed
from bayesian_layers.data.files import limits

SAMPLE_ROWS = 200
_TOTALS = {"total", "totals", "total:", "sum", "subtotal", "grand total"}

Row = tuple[int, list[str]]  # The line where it starts, and its cells.


def from_stored(name: str, arrow: pa.Table) -> Table:
    """A table that was stored with types, as Parquet and TensorFlow Datasets store it."""
    # pandas stores row numbers under these names.
    arrow = arrow.drop_columns([title for title in arrow.column_names if title.startswith("__index_level_")])
    table = from_arrow(name, arrow)
    for title, column in table.cells.items():
        if pa.types.is_boolean(column.type):  # Categories, as in a CSV of the same table.
            table.cells[title] = table.text(title)
    return table


def is_blank(row: list[str]) -> bool:
    """Whether a row is empty, or a rule of dashes."""
    text = "".join(row).strip()
    return not text or (len(row) > 1 and not text.strip("- "))


def find_header(name: str, sample: list[Row], note: Callable[[str], None]) -> int:
    """The header's position among the first rows that are not blank."""
    if not sample:
        raise DataError(f"{name} is empty.")
    position = _first_full_row(name, sample)
    _check_header(name, sample[position:])
    if position:
        line, header = sample[position]
        note(
            f"{name}: line {line} ({listed(filter(None, header), 3)}) is the header. Those above are skipped."
        )
    return position


def _first_full_row(name: str, sample: list[Row]) -> int:
    """The first row with a name for every used column. Titles above it have empty cells."""
    width = collections.Counter(len(row) for _, row in reversed(sample)).most_common(1)[0][0]
    body = [row for _, row in sample[len(sample) // 2 :] if len(row) == width]
    filled = collections.Counter(i for row in body for i, cell in enumerate(row) if cell.strip())
    usual = {i for i, count in filled.items() if count > len(body) / 2}
    # If no early row names them all, the rarely used columns are remarks beside the table.
    for used, rows in (set(filled), sample[: len(sample) // 2 + 1]), (usual, sample):
        for position, (_, row) in enumerate(rows):
            named = {i for i, cell in enumerate(row) if cell.strip()}
            if used <= named or (len(used) > 1 and used - named == {0}):  # Row numbers often have no name.
                return position
    raise DataError(f"{name} has no line that names every column. Add a header line.")


def _check_header(name: str, sample: list[Row]) -> None:
    """Refuses a header that is really the first row of data. Years or wavelengths may name columns."""
    line, header = sample[0][0], [cell.strip() for cell in sample[0][1]]
    numbers = [cell for cell in header if re.fullmatch(r"[-+]?[.,]?\d[-+\d.,:/eET ]*", cell)]
    if not numbers or (len(numbers) > 1 and numbers == [str(i) for i in range(len(numbers))]):
        return  # The latter are pandas' default names.
    below = [[row[i].strip() for _, row in sample[1:] if i < len(row)] for i in range(len(header))]
    values = pd.to_numeric(np.array(numbers, object), errors="coerce")
    like_names = all(map(str.isdigit, numbers)) or (len(numbers) > 2 and (np.diff(values) > 0).all())
    if len(numbers) == 1 and numbers[0] in below[header.index(numbers[0])]:
        like_names = False  # A label, which other rows have too.
    numeric = set(numbers)
    for cell, column in zip(header, below, strict=True):
        is_name = cell not in numeric and cell not in column and cell.lower() not in ("", "na", "nan", "?")
        if is_name and (like_names or any(re.match(r"[-+.]?\d", value) for value in column)):
            return
    raise DataError(
        f"{name}, line {line} looks like data ({listed(header, 4)}), and no line above it names every "
        "column. Add or complete the header line."
    )


class TableBuilder:
    """Collects the rows below a header, a block at a time. Blank rows are counted and not kept."""

    def __init__(self, name: str, header: list[str]) -> None:
        self.name, self.titles = name, tidy_titles(name, header)
        self.width = max(i for i, title in enumerate(self.titles) if title) + 1
        self._chunks: dict[str, list[pa.Array]] = {title: [] for title in self.titles if title}
        self._lines: list[np.ndarray] = []
        self._row_numbers: list[np.ndarray] = []
        self._seen = self._kept = 0

    def add_rows(self, rows: Sequence[Row]) -> None:
        """Adds rows of any length, and raises for one that does not fit the header."""
        # A blank line is not widened to the header: a file may have millions.
        places = [i for i, (_, cells) in enumerate(rows) if len(cells) == self.width or not is_blank(cells)]
        kept = [rows[i] for i in places]
        fitted = [cells if len(cells) == self.width else self._fitted(line, cells) for line, cells in kept]
        if fitted:
            columns = [pa.chunked_array([cells], pa.string()) for cells in zip(*fitted, strict=True)]
            self._add_columns(
                columns, np.array([line for line, _ in kept]), self._seen + 1 + np.array(places)
            )
        self._seen += len(rows)

    def _fitted(self, line: int, cells: list[str]) -> list[str]:
        if len(cells) < self.width or "".join(cells[self.width :]).strip():
            raise DataError(
                f"{self.name}, line {line} has {len(cells)} cells ({listed(cells, 4)}), and the header has "
                f"{self.width}. Remove the line if it is not data; quote any cell that holds the separator."
            )
        return cells[: self.width]

    def _add_columns(
        self, columns: Sequence[pa.ChunkedArray], lines: np.ndarray, numbers: np.ndarray
    ) -> None:
        columns = [tidy(column) for column in columns]
        filled = np.zeros(len(lines), bool)
        for column in columns:
            if not filled.all():
                filled |= pc.match_substring_regex(column, "[^- ]" if len(columns) > 1 else ".").to_numpy()
        for title, column in zip(self.titles, columns, strict=False):
            if title:
                self._chunks[title] += (column if filled.all() else column.filter(filled)).chunks
        self._lines.append(lines[filled])
        self._row_numbers.append(numbers[filled])
        self._kept += int(filled.sum())
        limits.check_size(limits.CELLS, self._kept * self.width, "cells or more", self.name)

    def build(self, separator: str | None) -> Table:
        if not self._kept:
            raise DataError(f"{self.name} has a header and no rows of data.")
        cells = {title: pa.chunked_array(chunks, pa.string()) for title, chunks in self._chunks.items()}
        lines, row_numbers = np.concatenate(self._lines), np.concatenate(self._row_numbers)
        table = Table(self.name, cells, lines, row_numbers, separator)
        _refuse_totals(table)
        return table


def _refuse_totals(table: Table) -> None:
    for name, column in table.cells.items():
        last = column[-1]
        if (
            fold(last.as_py()) in _TOTALS
            and len(table.cells) > 1
            and pc.equal(column, last).to_numpy().sum() == 1
        ):
            raise table.error(-1, name, "marks a row of totals, which is not data. Remove the line.")
