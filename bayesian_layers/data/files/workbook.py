"""Reads an Excel workbook's largest sheet. Formulas give the values that were saved with them."""

import contextlib
import dataclasses
import datetime
import re
import warnings
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import openpyxl

from bayesian_layers.data.columns.table import Table
from bayesian_layers.data.errors import DataError, listed
from bayesian_layers.data.files import limits
from bayesian_layers.data.files.table_file import SAMPLE_ROWS, Row, TableBuilder, find_header, is_blank

# What a broken archive or its XML raises. XML's errors are SyntaxErrors.
_UNREADABLE = (zipfile.BadZipFile, zlib.error, EOFError, LookupError, SyntaxError, TypeError, ValueError)


def read_workbook(path: Path, note: Callable[[str], None]) -> Table:
    """Cells become text, so that they get their meaning from the same rules as a CSV's."""
    sheets = {title: rows for title, rows in _sheets(path).items() if _filled_cells(rows)}
    if not sheets:
        raise DataError(f"{path} is empty.")
    title = max(sheets, key=lambda title: _filled_cells(sheets[title]))
    if others := [other for other in sheets if other != title]:
        note(f"{path}: the largest sheet, {title!r}, is read. To read {listed(others)}, save it on its own.")
    width = max(len(cells) for _, cells in sheets[title])
    limits.check_size(limits.CELLS, width * len(sheets[title]), "cells", str(path))
    rows = [(line, cells + [""] * (width - len(cells))) for line, cells in sheets[title]]
    sample = [row for row in rows if not is_blank(row[1])][:SAMPLE_ROWS]
    line, header = sample[find_header(str(path), sample, note)]
    builder = TableBuilder(str(path), header)
    # A sheet's cells cannot slip into another column, so those without a name are only remarks.
    builder.add_rows([(number, cells[: builder.width]) for number, cells in rows[line:]])
    return dataclasses.replace(builder.build(None), from_workbook=True)


def _filled_cells(rows: list[Row]) -> int:
    return sum(len(cells) - cells.count("") for _, cells in rows)


def _sheets(path: Path) -> dict[str, list[Row]]:
    """Every row of each visible sheet."""
    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
        limits.check_size(limits.TEXT_BYTES, size, "bytes when unpacked", str(path), "Save it as CSV.")
        with (
            warnings.catch_warnings(action="ignore"),  # About styles and extensions, which are not read.
            contextlib.closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as book,
        ):
            return {sheet.title: _rows(sheet) for sheet in book.worksheets if sheet.sheet_state == "visible"}
    except DataError:
        raise
    except _UNREADABLE as error:
        raise DataError(
            f"{path} is not a readable workbook ({error}). Save it again as .xlsx, without a password."
        ) from error


def _rows(sheet: Any) -> list[Row]:
    sheet.reset_dimensions()  # Some programs store a wrong size, which would cut the table short.
    rows = []
    for line, row in enumerate(sheet.iter_rows(), 1):
        cells = [_text(cell) for cell in row]
        while cells and not cells[-1]:  # Formatted and empty.
            cells.pop()
        rows.append((line, cells))
    return rows


def _text(cell: Any) -> str:
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.datetime):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    if isinstance(value, datetime.time):
        return _number(value.hour * 3600 + value.minute * 60 + value.second + value.microsecond / 1e6)
    if isinstance(value, datetime.timedelta):
        return _number(value.total_seconds())
    if not isinstance(value, int | float):
        return str(value)
    if "%" in re.sub(r'"[^"]*"|\\.', "", cell.number_format or ""):
        return _number(float(f"{value * 100:.15g}")) + "%"
    return _number(value)


def _number(value: float) -> str:
    text = str(value) if isinstance(value, int) else np.format_float_positional(value, trim="-")
    return text + "0" * bool(re.search(r"\.\d{3}$", text))  # `1.2340` cannot be taken for thousands.
