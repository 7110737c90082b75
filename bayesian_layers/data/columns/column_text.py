"""The text of one column. Patterns are matched once for each distinct value, not for each row."""

import functools

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from bayesian_layers.data.columns.table import Table
from bayesian_layers.data.errors import DataError

UNKNOWN = ("", "na", "n/a", "#n/a", "nan", "null", "?")
NO_VALUE = (*UNKNOWN, "none", "nat", "<na>", "-", "--", ".", "\N{EN DASH}", "\N{EM DASH}")


def matches(texts: pd.Series, pattern: str) -> pd.Series:
    """Whether the whole of each text fits the pattern."""
    return texts.str.fullmatch(f"(?:{pattern})").astype(bool)


def with_nulls(text: pa.ChunkedArray) -> pa.ChunkedArray:
    """The column with null for each spelling of a missing value."""
    return pc.if_else(pc.is_in(pc.ascii_lower(text), pa.array(NO_VALUE)), None, text)


class Cells:
    """A column's distinct values. A "mask" below is a boolean series over `values`."""

    def __init__(self, table: Table, column: str) -> None:
        self.table, self.column = table, column
        self._codes, self._texts = table.distinct(column)

    @functools.cached_property
    def values(self) -> pd.Series:
        """Those that are not missing, with full-width digits and typographic signs made plain."""
        values = self._texts[~self._texts.str.lower().isin(NO_VALUE)]
        if matches(values, r"[ -~]*").all():
            return values
        values = values.str.normalize("NFKC").str.replace("\N{MINUS SIGN}", "-")
        return values.str.replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")

    @functools.cached_property
    def counts(self) -> pd.Series:
        """The number of rows that hold each of `values`."""
        return pd.Series(np.bincount(self._codes))[self.values.index]

    def share(self, mask: pd.Series) -> float:
        """The fraction of the filled rows that hold the masked values."""
        return float(self.counts[mask].sum() / self.counts.sum())

    def by_row(self, parsed: pd.Series) -> np.ndarray:
        """Spreads a number for each of `values` over the rows: float64, NaN where missing."""
        return parsed.reindex(self._texts.index).to_numpy(np.float64)[self._codes]

    def error(self, mask: pd.Series, problem: str) -> DataError:
        """An error about the first row that holds a masked value."""
        return self.table.error(int(np.argmax(self._codes == mask.idxmax())), self.column, problem)
