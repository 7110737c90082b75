"""What the user has said about a table, and the words in which to answer."""

import dataclasses
from collections.abc import Callable, Sequence


@dataclasses.dataclass(frozen=True, kw_only=True)
class Advice:
    """How to mend a column, in the terms of the caller's interface. The defaults are for data frames."""

    categorical: str = "convert {column!r} to the dtype 'category'"
    ignore: str = "drop it"
    decimal: str = "Convert the column to numbers."
    date_order: str = "Convert the column to dates, as pandas.to_datetime does."


@dataclasses.dataclass(frozen=True, kw_only=True)
class Hints:
    """Settings that override what the cells suggest.

    Attributes:
        note: Takes each sentence for the user on how the table was read.
        categorical: Columns to read as categories, whatever they hold.
        decimal: "point" or "comma".
        date_order: "dmy" or "mdy".
    """

    note: Callable[[str], None]
    categorical: Sequence[str] = ()
    decimal: str | None = None
    date_order: str | None = None
    advice: Advice = Advice()
