"""Reads an Excel workbook's largest sheet. Formulas give the values that were saved with them."""

import dataclasses
from collections.abc import Callable, Iterator
from pathlib import Path
from xml.parsers import expat

import numpy as np
from openpyxl.utils import get_column_letter

from bayesian_layers.data.columns.table import Table
from bayesian_layers.data.errors import DataError, listed
from bayesian_layers.data.files import limits
from bayesian_layers.data.files.archives import UNREADABLE, open_archive
from bayesian_layers.data.files.sheet_xml import UNSAVED, Book, Sheet
from bayesian_layers.data.files.table_file import SAMPLE_ROWS, Row, TableBuilder, find_header, is_blank

_BLOCK_CELLS = 200_000


def read_workbook(path: Path, note: Callable[[str], None], *, fills_merged: bool = True) -> Table:
    """Cells become text, so that they get their meaning from the same rules as a CSV's."""
    try:
        sheet = _largest_sheet(path, note)
        if sheet.merged and not fills_merged:
            note(f"{path}: this run began by reading merged cells as missing. A new --out fills them in.")
            sheet.merged.clear()
        grid = _Grid(str(path), sheet)
    except DataError:
        raise
    except (*UNREADABLE, expat.ExpatError, LookupError, TypeError) as error:
        raise DataError(
            f"{path} is not a readable workbook ({str(error)[:200]}). Save it again as .xlsx, without a "
            "password."
        ) from error
    sample = [row for row in grid.first_rows() if not is_blank(row[1])][:SAMPLE_ROWS]
    line, header = sample[find_header(str(path), sample, note)]
    builder = TableBuilder(str(path), header)
    if filled := grid.fill_merged(below=line):
        note(f"{path}: each cell of a merged range is given its value. Ranges: {filled:,}.")
    grid.refuse_unsaved(line, [place for place, title in enumerate(builder.titles) if title])
    # A sheet's cells cannot slip into another column, so those without a name are only remarks.
    for block in grid.blocks(below=line, width=builder.width):
        builder.add_rows(block)
    table = builder.build(None)
    return dataclasses.replace(table, row_numbers=table.lines - line, from_workbook=True)


def _largest_sheet(path: Path, note: Callable[[str], None]) -> Sheet:
    largest, titles = Sheet(), []
    with open_archive(path) as archive:
        for sheet in Book(path, archive).visible_sheets():
            titles += [sheet.title] * bool(sheet.texts)
            largest = max(largest, sheet, key=lambda one: len(one.texts))
    if not titles:
        raise DataError(f"{path} is empty.")
    if others := [title for title in titles if title != largest.title]:
        note(
            f"{path}: the largest sheet, {largest.title!r}, is read. To read {listed(others)}, save it on "
            "its own."
        )
    return largest


class _Grid:
    """The rows and columns of a sheet that hold anything. Each cell is an index into `_texts`."""

    def __init__(self, name: str, sheet: Sheet) -> None:
        self._name, self._texts = name, np.array(["", *sheet.texts], object)
        self._lines, rows = np.unique(np.array(sheet.rows, np.int64), return_inverse=True)
        self._columns, columns = np.unique(np.array(sheet.columns, np.int64), return_inverse=True)
        limits.check_size(limits.CELLS, len(self._lines) * len(self._columns), "cells", name)
        area = sum((right - left + 1) * (bottom - top + 1) for left, top, right, bottom in sheet.merged)
        limits.check_size(limits.CELLS, area, "cells in merged ranges", name, "Unmerge them.")
        self._cells = np.zeros((len(self._lines), len(self._columns)), np.int32)
        self._cells[rows, columns] = np.arange(1, len(self._texts))
        self._merged = list(self._filled_ranges(sheet))
        size = sum(map(len, sheet.texts)) + sum(
            len(self._texts[self._cells[rows.start, columns.start]]) * self._cells[rows, columns].size
            for rows, columns in self._merged
        )
        limits.check_size(limits.TEXT_BYTES, size, "bytes of text or more", name)

    def _filled_ranges(self, sheet: Sheet) -> Iterator[tuple[slice, slice]]:
        for left, top, right, bottom in sheet.merged:
            rows = slice(*self._lines.searchsorted([top, bottom + 1]))
            columns = slice(*self._columns.searchsorted([left, right + 1]))
            if top in self._lines[rows][:1] and left in self._columns[columns][:1]:
                yield from [(rows, columns)] * bool(self._cells[rows.start, columns.start])

    def _rows(self, cells: np.ndarray, start: int) -> list[Row]:
        return list(zip(self._lines[start:][: len(cells)].tolist(), self._texts[cells].tolist(), strict=True))

    def first_rows(self) -> list[Row]:
        """To find the header in. Ranges are filled down and not across, so that a title names no columns."""
        cells = self._cells[: 2 * SAMPLE_ROWS].copy()
        for rows, columns in self._merged:
            cells[rows, columns.start] = self._cells[rows.start, columns.start]
        return self._rows(cells, 0)

    def fill_merged(self, *, below: int) -> int:
        """Fills the ranges below the header, and counts them. One that is alone in its row is a remark."""
        shares_its_row = np.count_nonzero(self._cells, axis=1) > 1
        ranges = [
            (rows, columns)
            for rows, columns in self._merged
            if self._lines[rows.start] > below
            and (shares_its_row[rows.start] or columns.stop - columns.start == 1)
        ]
        for rows, columns in ranges:
            self._cells[rows, columns] = self._cells[rows.start, columns.start]
        return len(ranges)

    def refuse_unsaved(self, line: int, columns: list[int]) -> None:
        """Raises for a formula with no value in these columns, from this line down."""
        start = self._lines.searchsorted(line)
        unsaved = np.array([text is UNSAVED for text in self._texts])[self._cells[start:]][:, columns]
        if unsaved.any():
            row, place = divmod(int(unsaved.argmax()), len(columns))
            cell = f"{get_column_letter(int(self._columns[columns[place]]))}{self._lines[start + row]}"
            raise DataError(
                f"{self._name}, cell {cell} holds a formula with no saved value, since the program that "
                "wrote it computes none. Open the file in Excel or LibreOffice, recalculate, and save it."
            )

    def blocks(self, *, below: int, width: int) -> Iterator[list[Row]]:
        step = max(_BLOCK_CELLS // width, 1000)
        for start in range(self._lines.searchsorted(below + 1), len(self._lines), step):
            yield self._rows(self._cells[start : start + step, :width], start)
