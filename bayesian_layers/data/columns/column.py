"""One column: what its own cells show it to be."""

import functools

import numpy as np
import pandas as pd
import pyarrow as pa

from bayesian_layers.data.columns.column_text import Cells
from bayesian_layers.data.columns.date_text import DateText, days, iso_dates, seconds
from bayesian_layers.data.columns.number_text import NumberText, plain_numbers
from bayesian_layers.data.columns.table import Table

_NUMERIC_TYPES = (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_decimal)


class Column:
    """Each reading is made on first use and kept. The `cast_` ones are quick, and None where they fail."""

    def __init__(self, table: Table, name: str) -> None:
        self.table, self.name, self.raw = table, name, table.cells[name]

    @functools.cached_property
    def cells(self) -> Cells:
        return Cells(self.table, self.name)

    @functools.cached_property
    def as_numbers(self) -> NumberText:
        return NumberText(self.cells)

    @functools.cached_property
    def as_dates(self) -> DateText:
        return DateText(self.cells)

    @functools.cached_property
    def cast_numbers(self) -> tuple[np.ndarray, str | None] | None:
        """The values, and the decimal mark that they were written with."""
        kind = self.raw.type
        if pa.types.is_duration(kind):
            return seconds(self.raw), None
        if pa.types.is_time(kind):
            return pd.to_timedelta(self.table.strings(self.name)).total_seconds().to_numpy(), None
        if any(is_type(kind) for is_type in _NUMERIC_TYPES):
            return self.raw.cast(pa.float64(), safe=False).to_numpy(), None
        return plain_numbers(self.raw) if self.table.is_text(self.name) else None

    @functools.cached_property
    def cast_dates(self) -> np.ndarray | None:
        if pa.types.is_timestamp(self.raw.type) or pa.types.is_date(self.raw.type):
            return days(self.raw)
        return iso_dates(self.raw) if self.table.is_text(self.name) else None

    @functools.cached_property
    def evident_marks(self) -> set[str]:
        """The decimal marks that at least one cell requires, in a column of numbers."""
        if self.cast_numbers:
            mark = self.cast_numbers[1]
            return {mark} if mark else set()
        if self.cast_dates is not None or not self.as_numbers.are_numbers.all():
            return set()
        point, comma = self.as_numbers.fits.values()
        return {mark for mark, only in (("point", point & ~comma), ("comma", comma & ~point)) if only.any()}

    @functools.cached_property
    def evident_orders(self) -> set[str]:
        """The orders of day and month that at least one cell requires."""
        if self.cast_numbers or self.cast_dates is not None:
            return set()
        return self.as_dates.evident_orders()
