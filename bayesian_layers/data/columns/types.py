"""Decides whether a column holds numbers, dates or categories, and whether it is fit to be an input."""

import re
from typing import Literal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from bayesian_layers.data.columns.column import Column
from bayesian_layers.data.columns.column_text import matches
from bayesian_layers.data.columns.reading import TableReader
from bayesian_layers.data.columns.serial_dates import are_recent_days, are_serial_dates
from bayesian_layers.data.columns.spelling import words
from bayesian_layers.data.errors import listed

ColumnType = Literal["number", "date", "category", "text"]

FEW_VALUES = 20
# A number with a unit, bound, bracket or trailing sign; or a time of day.
_WITH_UNIT = r"(?:[-+(<>~=$£€¥₹' ]|[A-Z]{3} |[A-Z]{1,2}\$)*\d[\d.,:' ]*[^\d]{0,7}"
_ORDINAL = r"\d+(?:st|nd|rd|th)"

# These are matched against the words of a column's name.
_ID_NAME = r"id( .*)?|(.* )?(id|uid|identifier)|unnamed \d+"
_COUNTER_NAME = r"index|idx|row|serial|record|seq|sequence|(.* )?(no|nr|num|number|key|ref)"
_TIME_NAME = r"(.* )?(t|time|timestamp|date|year|yr|quarter|month|week|day|hour|minute|second|age)s?( .*)?"
_DATE_NAME = r".*(date|datum|fecha|birth).*|(.* )?(dob|born|day|sold|created|updated|start|end|since|at|on)"


def column_type(reader: TableReader, name: str) -> ColumnType | None:
    """The column's type, or None if it is empty. Numbers with a few bad cells raise an error."""
    column = reader.columns[name]
    if reader.is_declared_categorical(name):
        return "category"
    if column.cast_numbers:
        if np.isnan(values := column.cast_numbers[0]).all():
            return None
        return "date" if are_serial_dates(name, values) else "number"
    if column.cast_dates is not None:
        return None if np.isnan(column.cast_dates).all() else "date"
    if column.cells.values.empty:
        return None
    if column.as_numbers.are_numbers.all():
        return "number"
    if column.cells.share(column.as_dates.are_dates) >= 0.5:
        return "date"
    _check_categories(reader, column)
    return "category"


def _check_categories(reader: TableReader, column: Column) -> None:
    cells, numbers, hints = column.cells, column.as_numbers.are_numbers, reader.hints
    with_unit = matches(cells.values, _WITH_UNIT) & ~matches(cells.values, _ORDINAL) & ~numbers
    if cells.share(numbers | with_unit) < 0.5 and numbers.mean() <= 0.5:
        if numbers.any():
            hints.note(
                f"Column {column.name!r} is mostly text, so its numbers, such as "
                f"{cells.values[numbers].iloc[0]!r}, are read as categories too."
            )
    elif _are_labels(column, with_unit):
        hints.note(f"Column {column.name!r} ({listed(cells.values, 4)}) is read as categories, not numbers.")
    else:
        fixes = f"{hints.advice.categorical} or {hints.advice.ignore}".format(column=column.name)
        raise cells.error(
            ~numbers,
            f"is not a plain number, in a column of numbers. Correct or empty such cells, or {fixes}.",
        )


def _are_labels(column: Column, with_unit: pd.Series) -> bool:
    """Whether values with digits are names (`3G`, `>50K`, `3+`, the seat `14C`) and not measurements."""
    cells, numbers = column.cells, column.as_numbers.are_numbers
    few = len(cells.values) <= min(FEW_VALUES, cells.counts.sum() / 2)
    if numbers.any():  # A word or a lone oddity among numbers is a slip.
        return few and bool((with_unit & (cells.counts > 1))[~numbers].all())
    codes = cells.values[matches(cells.values, r"\d+[A-Z]{1,2}")]
    return few or codes.str.lstrip("0123456789").nunique() > 3


def _numbers_the_rows(column: Column) -> bool:
    """Whether a column of numbers is an ID. In a sorted table, an ID gives the label away."""
    if not column.cast_numbers:
        return False
    values, mark = column.cast_numbers
    values = values[~np.isnan(values)]
    if len(values) < FEW_VALUES or (values != values.round()).any():
        return False
    title = words(column.name)
    if re.fullmatch(_ID_NAME, title):
        return pc.count_distinct(column.raw).as_py() > max(FEW_VALUES, len(values) / 2)
    if mark or pa.types.is_floating(column.raw.type) or re.fullmatch(f"{_TIME_NAME}|{_DATE_NAME}", title):
        return False
    is_dense = len(values) - 1 <= np.ptp(values) < 2 * len(values)
    is_even = np.ptp(np.diff(values)) == 0 and not are_recent_days(values)
    return bool(is_dense or is_even or re.fullmatch(_COUNTER_NAME, title)) and len(pd.unique(values)) == len(
        values
    )


def _note_sorted(reader: TableReader, column: Column) -> None:
    """An ID with gaps cannot be told from a measurement by which the table is sorted, so it is kept."""
    if not column.cast_numbers or re.fullmatch(_TIME_NAME, words(column.name)):
        return
    steps = np.diff(column.cast_numbers[0])
    if len(steps) >= FEW_VALUES and ((steps > 0).all() or (steps < 0).all()) and not (steps % 1).any():
        advice = reader.hints.advice.ignore.format(column=column.name)
        reader.hints.note(
            f"Column {column.name!r} follows the order of the rows. If it is an ID, it may give the target "
            f"away: {advice}."
        )


def _note_serial_dates(reader: TableReader, column: Column) -> None:
    """For numbers that look like dates, under a name that does not say so."""
    if column.cast_numbers and are_recent_days(values := column.cast_numbers[0]):
        low = np.nanmin(values)
        reader.hints.note(
            f"Column {column.name!r} is read as numbers, but may hold Excel's serial dates ({low:.0f} would "
            f"be {np.datetime64('1899-12-30') + int(low)}). If so, put 'date' in its name, so that weekdays "
            "and seasons are learned."
        )


def input_types(reader: TableReader, names: list[str], *, named: bool = True) -> dict[str, ColumnType]:
    """The meaning of each column that is fit to be an input. The others get a note.

    Args:
        named: False for an array, whose numbers are all taken as they come.
    """
    hints = reader.hints
    types: dict[str, ColumnType] = {}
    for name in names:
        found, column = column_type(reader, name), reader.columns[name]
        if found is None and not named and not reader.table.is_text(name):
            types[name] = "number"
        elif found is None:
            hints.note(f"Column {name!r} is left out: it is empty.")
        elif found == "category" and not reader.is_declared_categorical(name) and _mostly_differs(column):
            hints.note(
                f"Column {name!r} is left out: most of its values differ, like names or free text. "
                f"To keep it, {hints.advice.categorical.format(column=name)}."
            )
        else:
            types[name] = found
            if found == "date" and column.cast_numbers:
                hints.note(f"Column {name!r} is read as Excel's serial dates, in which 45292 is 2024-01-01.")
    numbers = [name for name, found in types.items() if found == "number" and named]
    ids = [name for name in numbers if _numbers_the_rows(reader.columns[name])]
    for name in numbers:
        if name in ids and len(ids) < len(types):
            hints.note(
                f"Column {name!r} is left out: it looks like an ID or a row number, which can give the "
                "target away. To keep it, write it with decimals (1.0), under a name without 'id'."
            )
        elif name in ids:
            hints.note(f"Column {name!r} looks like a row number. It is kept, as there is no other input.")
        else:
            _note_sorted(reader, reader.columns[name])
            _note_serial_dates(reader, reader.columns[name])
    return {name: found for name, found in types.items() if name not in ids} or types


def _mostly_differs(column: Column) -> bool:
    return len(column.cells.values) > max(FEW_VALUES, column.cells.counts.sum() / 2)
