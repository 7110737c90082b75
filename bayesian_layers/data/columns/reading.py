"""Reads a table's columns as numbers and dates. An ambiguous column raises an error."""

import functools

import numpy as np

from bayesian_layers.data.columns import serial_dates
from bayesian_layers.data.columns.column import Column
from bayesian_layers.data.columns.hints import Hints
from bayesian_layers.data.columns.notation import Notation
from bayesian_layers.data.columns.number_text import is_same_unit
from bayesian_layers.data.columns.spelling import match_spelling
from bayesian_layers.data.columns.table import Table

_TRUTHS = {"false": 0.0, "true": 1.0}
_WITH_POINT = ("$", "US$", "USD", "£", "GBP", "¥", "JPY", "円", "₹", "INR", "₩")  # So `$2,142` is thousands.


def _only(choices: set[str]) -> str | None:
    return next(iter(choices)) if len(choices) == 1 else None


class TableReader:
    """Settles a column's decimal mark or date order by the first of these that decides it.

    1. The hints.
    2. The column's own cells.
    3. The notation of the training data (`known`), unless other columns show that this table has another.
    4. The other columns.
    """

    def __init__(self, table: Table, hints: Hints) -> None:
        self.table, self.hints = table, hints
        self.columns = {name: Column(table, name) for name in table.cells}
        self._categorical = set(match_spelling(hints.categorical, self.columns).values())

    def is_declared_categorical(self, name: str) -> bool:
        return name in self._categorical

    @functools.cached_property
    def _evident_marks(self) -> dict[str, set[str]]:
        return {name: column.evident_marks for name, column in self.columns.items()}

    def _for_columns(self, stored: dict[str, str]) -> dict[str, str]:
        """`stored`, by this table's spelling of the column names."""
        if stored.keys() <= self.columns.keys():
            return stored
        return {found: stored[name] for name, found in match_spelling(stored, self.columns).items()}

    def _settle(self, name: str, stored: dict[str, str], evidence: dict[str, set[str]]) -> str | None:
        """Steps 3 and 4. `evidence` is what each column's cells require."""
        stored = self._for_columns(stored)
        contradicted = any(evidence[other] - {choice} for other, choice in stored.items())
        if name in stored and not contradicted:
            return stored[name]
        return _only(set().union(*evidence.values()))

    def decimal_mark(self, name: str, known: Notation) -> str | None:
        """The column's decimal mark. None if nothing shows it, and no cell depends on it."""
        column, separator = self.columns[name], self.table.separator
        if column.cast_numbers and not self.table.is_text(name):
            return None
        if separator and self.hints.decimal:
            return self.hints.decimal
        if own := column.cast_numbers[1] if column.cast_numbers else column.as_numbers.evident_mark():
            return own
        stored = known.decimal_marks
        if separator == ";" != known.separator:  # Semicolons suggest decimal commas.
            stored = {other: mark for other, mark in stored.items() if mark == "comma"}
        mark = self._settle(name, stored, self._evident_marks) or self.hints.decimal
        if column.cast_numbers or not (in_doubt := column.as_numbers.in_doubt).any():
            return mark
        has_comma = column.as_numbers.bare[in_doubt].str.contains(",").any()
        by_program = not separator and not self.table.from_workbook
        if not has_comma and by_program and name not in self._for_columns(stored):
            return "point"
        if mark:
            return mark
        if has_comma and column.as_numbers.unit() in _WITH_POINT:
            return "point"
        if not has_comma and separator != ";" and not any(self._evident_marks.values()):
            return "point"
        raise column.cells.error(
            in_doubt, f"may hold a decimal mark or a thousands mark. {self.hints.advice.decimal}"
        )

    def numbers(self, name: str, known: Notation) -> np.ndarray:
        """float64 `[rows]`, NaN where missing."""
        column = self.columns[name]
        values, written = column.cast_numbers or (None, None)
        overruled = written and self.table.separator and self.hints.decimal not in (None, written)
        if values is None and (truths := column.cells.values.str.lower().map(_TRUTHS)).notna().all():
            return column.cells.by_row(truths)  # As a file has the booleans of a frame.
        if values is None or overruled:
            mark = self.decimal_mark(name, known)
            values = column.as_numbers.parse(mark or "point")
            if column.as_numbers.in_doubt.any():
                self._note_change(name, "decimal mark", mark, known.decimal_marks)
        if (bad := np.abs(values) > np.finfo(np.float32).max).any():
            row = int(bad.argmax())
            if np.isinf(values[row]):
                raise self.table.error(row, name, "is infinite. Correct or empty the cell.")
            raise self.table.error(row, name, "is too large for 32-bit floats. Rescale the column.")
        return self._in_known_unit(name, values, known)

    def _note_change(self, name: str, what: str, choice: str | None, stored: dict[str, str]) -> None:
        if (before := self._for_columns(stored).get(name, choice)) != choice:
            self.hints.note(
                f"{self.table.name}, column {name!r} is read with the {what} {choice!r}, though the training "
                f"data had {before!r}."
            )

    def unit(self, name: str) -> str:
        """The currency or percent sign of a column of numbers, or ""."""
        column = self.columns[name]
        return "" if column.cast_numbers else column.as_numbers.unit()

    def _in_known_unit(self, name: str, values: np.ndarray, known: Notation) -> np.ndarray:
        unit, before = self.unit(name), self._for_columns(known.units).get(name, "")
        place = f"{self.table.name}, column {name!r}"
        if unit and before not in ("", "fraction") and not is_same_unit(unit, before):
            problem = f"is in {unit}, and the training data in {before}. Convert the column to {before}."
            raise self.table.error(int(np.argmax(~np.isnan(values))), name, problem)
        if unit == "%" and before == "fraction":
            self.hints.note(f"{place}: 13% is read as 0.13, since the training data had fractions.")
            return values / 100
        if unit == "%" != before:
            self.hints.note(f"{place}: 13% is read as 13.")
        elif before == "%" != unit and (sizes := np.nan_to_num(np.abs(values))).any():
            if sizes.max() <= 1:
                problem = "may be a fraction or a percentage. Add % signs, as in the training data."
                raise self.table.error(int(sizes.argmax()), name, problem)
            self.hints.note(f"{place} had percent signs in the training data, so 13 is read as 13%.")
        return values

    def date_order(self, name: str, known: Notation) -> str | None:
        """The order of day and month in the column, or None if nothing shows it."""
        if self.hints.date_order:
            return self.hints.date_order
        if own := self.columns[name].evident_orders:
            return _only(own)
        evidence = {other: column.evident_orders for other, column in self.columns.items()}
        return self._settle(name, known.date_orders, evidence)

    def _serial_dates(self, name: str, values: np.ndarray) -> np.ndarray:
        if (bad := (values < serial_dates.earliest(name)) | (values >= serial_dates.END)).any():
            problem = "is not a date. Write it as 2024-01-31, or empty the cell."
            raise self.table.error(int(bad.argmax()), name, problem)
        return values - serial_dates.UNIX_EPOCH

    def dates(self, name: str, known: Notation) -> np.ndarray:
        """float64 `[rows]`: days since 1970-01-01 UTC, NaN where missing."""
        column = self.columns[name]
        if column.cast_dates is not None:
            return column.cast_dates
        if column.cast_numbers:
            return self._serial_dates(name, column.cast_numbers[0])
        text, order = column.as_dates, None
        if text.year_last.any() and not (order := self.date_order(name, known)):
            raise column.cells.error(
                text.year_last, f"may have the day or the month first. {self.hints.advice.date_order}"
            )
        values = text.parse(order)
        if order:
            self._note_change(name, "date order", order, known.date_orders)
        if (short := text.short_year).any():
            first, last = np.array([np.nanmin(values), np.nanmax(values)], "int64").astype("datetime64[D]")
            self.hints.note(
                f"{self.table.name}, column {name!r} has two-digit years, such as "
                f"{column.cells.values[short].iloc[0]!r}. Its dates are read as from {first} to {last}. If "
                "the century is wrong, write four digits."
            )
        return values
