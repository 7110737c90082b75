"""Infers a column's type from its text cells, and parses them. An ambiguous column raises an error."""

import functools

import numpy as np
import pandas as pd

from bayesian_layers.experiments.data.errors import DataError
from bayesian_layers.experiments.data.options import ReadOptions
from bayesian_layers.experiments.data.schema import Meaning
from bayesian_layers.experiments.data.table_file import Table

UNKNOWN = ("", "na", "n/a", "#n/a", "nan", "null", "?")
_NO_VALUE = (*UNKNOWN, "none", "nat", "-", "--", ".", "\N{EN DASH}", "\N{EM DASH}")


def _number(point: str, thousands: str) -> str:
    whole = rf"(?:\d+|[1-9]\d{{0,2}}(?:[{thousands} ']\d{{3}})+)"
    return rf"[-+]?(?:{whole}(?:[{point}]\d*)?|[{point}]\d+)(?:[eE][-+]?\d+)?"


_NUMBER = {"point": _number(".", ","), "comma": _number(",", ".")}
_TWO_READINGS = r"[-+]?[1-9]\d{0,2}[.,]\d{3}"
# A number with a currency, unit, percent sign, bound, bracket or trailing sign; or a time of day.
_DRESSED = r"(?:[-+(<>~=$£€¥₹' ]|[A-Z]{3} |[A-Z]{1,2}\$)*\d[\d.,:' ]*[^\d]{0,7}"
_ORDINAL = r"\d+(?:st|nd|rd|th)"

_TIME = r"(?:[T ,]+\d{1,2}:\d\d.*)?"
_YEAR_FIRST = r"(\d{4})[-/.](\d{1,2})[-/.](\d{1,2})"
_YEAR_LAST = r"(\d{1,2})[-/.](\d{1,2})[-/.](\d{4}|\d{2})"
_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[A-Za-z]*\.?"
_DAY_MONTH_YEAR = rf"\d{{1,2}}[- ]{_MONTH}[-, ]+(?:\d{{4}}|\d\d)"
_NAMED = rf"(?:[A-Za-z]+,? )?(?:{_DAY_MONTH_YEAR}|{_MONTH} (?:\d{{1,2}},? )?\d{{4}})"
_DATE = rf"(?:{_YEAR_FIRST}|{_YEAR_LAST}|{_NAMED}){_TIME}|\d{{4}}-(?:0[1-9]|1[0-2])"


def _matches(cells: pd.Series, pattern: str) -> pd.Series:
    return cells.str.fullmatch(f"(?:{pattern})").astype(bool)


class Columns:
    """Reads a table's columns. An ambiguous decimal mark or date order is taken from other columns."""

    def __init__(self, table: Table, options: ReadOptions) -> None:
        self.table, self.options = table, options
        self._filled: dict[str, pd.Series] = {}

    def filled(self, column: str) -> pd.Series:
        """The cells that hold a value, with full-width digits and typographic signs made plain."""
        if column not in self._filled:
            cells = self.table.cells[column]
            cells = cells[~cells.str.lower().isin(_NO_VALUE)]
            if not _matches(cells, r"[ -~]*").all():
                cells = cells.str.normalize("NFKC").str.replace("\N{MINUS SIGN}", "-")
                cells = cells.str.replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")
            self._filled[column] = cells
        return self._filled[column]

    def _error(self, column: str, bad: pd.Series, problem: str) -> DataError:
        line = bad.idxmax()
        return DataError(
            f"{self.table.where(line, column)}: {self.table.cells[column][line][:60]!r} {problem}"
        )

    def meaning(self, column: str) -> Meaning | None:
        """The column's type, or None if it is empty. One of mostly numbers is never read as categories."""
        cells = self.filled(column)
        if cells.empty:
            return None
        numbers = _matches(cells, "|".join(_NUMBER.values()))
        if numbers.all():
            return "number"
        if _matches(cells, _DATE).mean() >= 0.5:
            return "date"
        dressed = _matches(cells, _DRESSED) & ~_matches(cells, _ORDINAL)
        numeric = numbers | dressed
        if numeric.mean() >= 0.5 or cells[numbers].nunique() > cells.nunique() / 2:
            raise self._error(
                column,
                ~numbers,
                "is not a plain number, in a column of numbers. Correct or empty such cells, or pass "
                f"--categorical {column!r} or --ignore {column!r}.",
            )
        if numbers.any():
            self.options.note(
                f"Column {column!r} is mostly text, so its numbers, such as {cells[numbers].iloc[0]!r}, are "
                "read as categories too."
            )
        return "category"

    def _decimal_marks(self, column: str) -> list[str]:
        """The decimal marks (point, comma) that at least one cell of the column requires."""
        point, comma = (_matches(self.filled(column), pattern) for pattern in _NUMBER.values())
        if not (point | comma).all():
            return []
        return [mark for mark, only in (("point", point & ~comma), ("comma", comma & ~point)) if only.any()]

    @functools.cached_property
    def _file_decimal_marks(self) -> set[str]:
        return {mark for column in self.table.cells for mark in self._decimal_marks(column)}

    def _decimal_mark(self, column: str) -> str:
        cells = self.filled(column)
        if self.table.separator and self.options.decimal:
            return self.options.decimal
        point, comma = (_matches(cells, pattern).sum() for pattern in _NUMBER.values())
        if point != comma:
            return "point" if point > comma else "comma"
        unsure = _matches(cells, _TWO_READINGS)
        has_comma = cells[unsure].str.contains(",").any()
        if not unsure.any() or (not has_comma and self.table.separator is None):
            return "point"
        if len(self._file_decimal_marks) == 1:
            return next(iter(self._file_decimal_marks))
        if not has_comma and self.table.separator != ";" and not self._file_decimal_marks:
            return "point"
        if self.options.decimal:
            return self.options.decimal
        raise self._error(
            column,
            unsure,
            "may hold a decimal mark or a thousands mark. Pass --decimal point or --decimal comma.",
        )

    def numbers(self, column: str) -> np.ndarray:
        """float64 `[rows]`, NaN where missing."""
        cells, mark = self.filled(column), self._decimal_mark(column)
        if (bad := ~_matches(cells, _NUMBER[mark])).any():
            raise self._error(
                column, bad, f"is not a number with a decimal {mark}. Correct or empty the cell."
            )
        plain = cells.str.replace(rf"[^-+\deE{'.' if mark == 'point' else ','}]", "", regex=True)
        values = plain.str.replace(",", ".").astype("float64")
        if (bad := values.abs() > np.finfo(np.float32).max).any():
            raise self._error(column, bad, "is too large for 32-bit floats. Rescale the column.")
        return values.reindex(self.table.cells.index).to_numpy()

    def _orders(self, column: str) -> set[str]:
        cells = self.filled(column)
        parts = (
            cells[_matches(cells, _YEAR_LAST + _TIME)].drop_duplicates().str.extract(_YEAR_LAST).astype(int)
        )
        return {order for order, day in (("dmy", parts[0]), ("mdy", parts[1])) if (day > 12).any()}

    def _date_order(self, column: str, year_last: pd.Series) -> str:
        if self.options.date_order:
            return self.options.date_order
        orders = self._orders(column) or set().union(*map(self._orders, self.table.cells))
        if len(orders) != 1:
            raise self._error(
                column,
                year_last,
                "may have the day or the month first. Pass --date-order dmy or --date-order mdy.",
            )
        return orders.pop()

    def dates(self, column: str) -> np.ndarray:
        """float64 `[rows]`: days since 1970-01-01 UTC, NaN where missing. No zone means UTC."""
        cells = self.filled(column)
        text = cells.where(_matches(cells, _DATE), "")
        if (year_last := _matches(cells, _YEAR_LAST + _TIME)).any():
            to_iso = r"\3-\2-\1" if self._date_order(column, year_last) == "dmy" else r"\3-\1-\2"
            text = text.str.replace(rf"^{_YEAR_LAST}", to_iso, regex=True)
            for century, years in (("19", "[7-9]"), ("20", "[0-6]")):
                text = text.mask(year_last & _matches(text, rf"{years}\d-.*"), century + text)
        text = text.str.replace(rf"^{_YEAR_FIRST}", r"\1-\2-\3", regex=True)

        def days(strings: pd.Series, layout: str) -> pd.Series:
            times = pd.to_datetime(strings.astype(object), format=layout, errors="coerce", utc=True)
            return (times - pd.Timestamp(0, unit="s", tz="UTC").as_unit("s")) / pd.Timedelta(days=1).as_unit(
                "s"
            )

        values = days(text, "ISO8601")
        if (worded := values.isna() & _matches(text, rf"{_NAMED}{_TIME}|.*[AaPp][Mm]")).any():
            values[worded] = days(text[worded], "mixed")
        if values.isna().any():
            raise self._error(
                column, values.isna(), "is not a date. Write it as 2024-01-31, or empty the cell."
            )
        return values.reindex(self.table.cells.index).to_numpy(np.float64)
