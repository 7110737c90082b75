"""Dates as people write them, read as days since 1970-01-01 UTC. A time without a zone is taken as UTC."""

import contextlib

import numpy as np
import pandas as pd
import pyarrow as pa

from bayesian_layers.data.columns.column_text import Cells, matches, with_nulls

_TIME = r"(?:[T ,]+\d{1,2}:\d\d.*)?"
_YEAR_FIRST = r"(\d{4})[-/.](\d{1,2})[-/.](\d{1,2})"
_YEAR_LAST = r"(\d{1,2})[-/.](\d{1,2})[-/.](\d{4}|\d{2})"
_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[A-Za-z]*\.?"
_DAY_MONTH_YEAR = rf"\d{{1,2}}[- ]{_MONTH}[-, ]+(?:\d{{4}}|\d\d)"
_NAMED = rf"(?:[A-Za-z]+,? )?(?:{_DAY_MONTH_YEAR}|{_MONTH} (?:\d{{1,2}},? )?\d{{4}})"
_DATE = rf"(?:{_YEAR_FIRST}|{_YEAR_LAST}|{_NAMED}){_TIME}|\d{{4}}-(?:0[1-9]|1[0-2])"
_SHORT_YEAR = rf"(?:\d{{1,2}}[-/.]\d{{1,2}}[-/.]|.*{_MONTH}[-, ]+)\d\d{_TIME}"
_TICKS_A_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}


def seconds(times: pa.ChunkedArray) -> np.ndarray:
    """Arrow's timestamps or durations as float64 seconds, NaN where missing."""
    ticks = times.cast(pa.int64()).cast(pa.float64(), safe=False).to_numpy()
    return ticks / _TICKS_A_SECOND[times.type.unit]


def days(times: pa.ChunkedArray) -> np.ndarray:
    """Arrow's dates or timestamps as float64 days."""
    return seconds(times.cast(pa.timestamp("ms")) if pa.types.is_date(times.type) else times) / 86400


def iso_dates(text: pa.ChunkedArray) -> np.ndarray | None:
    """Casts a column of ISO 8601 dates in one step. None if it holds anything else."""
    for zone in (None, "UTC"):
        with contextlib.suppress(pa.ArrowInvalid):
            with_nulls(text[:100]).cast(pa.timestamp("us", zone))  # Most other columns fail here, cheaply.
            return days(with_nulls(text).cast(pa.timestamp("us", zone)))
    return None


def _parsed(text: pd.Series, layout: str) -> pd.Series:
    times = pd.to_datetime(text.astype(object), format=layout, errors="coerce", utc=True)
    return (times - pd.Timestamp(0, unit="s", tz="UTC").as_unit("s")) / pd.Timedelta(days=1).as_unit("s")


class DateText:
    """A column's values read as dates. The attributes are masks over `cells.values`.

    Attributes:
        year_last: Values such as `01/02/2024`, which need the order of day and month.
    """

    def __init__(self, cells: Cells) -> None:
        self.cells = cells
        self.are_dates = matches(cells.values, _DATE)
        self.year_last = matches(cells.values, _YEAR_LAST + _TIME)

    @property
    def short_year(self) -> pd.Series:
        return self.are_dates & matches(self.cells.values, _SHORT_YEAR)

    def evident_orders(self) -> set[str]:
        """The orders (dmy, mdy) that at least one value requires."""
        dates = self.cells.values[self.year_last].str.replace(r"[T ,].*", "", regex=True).drop_duplicates()
        parts = dates.str.extract(_YEAR_LAST).astype(int)
        return {order for order, day in (("dmy", parts[0]), ("mdy", parts[1])) if (day > 12).any()}

    def parse(self, order: str | None) -> np.ndarray:
        """float64 `[rows]`, NaN where missing."""
        text = self.cells.values.where(self.are_dates, "")
        if self.year_last.any():
            text = text.str.replace(
                f"^{_YEAR_LAST}", r"\3-\2-\1" if order == "dmy" else r"\3-\1-\2", regex=True
            )
            for century, years in (("19", "[7-9]"), ("20", "[0-6]")):
                text = text.mask(self.year_last & matches(text, rf"{years}\d-.*"), century + text)
        text = text.str.replace(rf"^{_YEAR_FIRST}", r"\1-\2-\3", regex=True)
        values = _parsed(text, "ISO8601")
        if (worded := values.isna() & matches(text, rf"{_NAMED}{_TIME}|.*[AaPp][Mm]")).any():
            values[worded] = _parsed(text[worded], "mixed")
        if values.isna().any():
            raise self.cells.error(values.isna(), "is not a date. Write it as 2024-01-31, or empty the cell.")
        return self.cells.by_row(values)
