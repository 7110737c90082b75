"""Numbers as people write them: with thousands marks, decimal commas, currencies and percent signs."""

import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from bayesian_layers.data.columns.column_text import Cells, matches, with_nulls


def _number(point: str, thousands: str) -> str:
    groups = rf"[1-9]\d{{0,2}}(?:[{thousands} ']\d{{3}})+"
    lakhs = r"|[1-9]\d?(?:,\d\d)+,\d{3}" if point == "." else ""
    return rf"[-+]?(?:(?:\d+|{groups}{lakhs})(?:[{point}]\d*)?|[{point}]\d+)(?:[eE][-+]?\d+)?"


_NUMBER = {"point": _number(".", ","), "comma": _number(",", ".")}
_TWO_READINGS = r"[-+]?[1-9]\d{0,2}[.,]\d{3}"
_CODES = "USD|EUR|GBP|JPY|CHF|CAD|AUD|NZD|CNY|INR|BRL|MXN|SEK|NOK|DKK|PLN|CZK|ZAR|KRW|SGD|HKD"
_UNIT = rf"%|[A-Z]{{0,2}}\$|[£€¥₹₩₽₺₪₫₱฿円元]|{_CODES}|kr\.?|zł|Kč"
_DIGITS = r"[.,]?\d(?:[\d.,' ]*\d)?"
_AMOUNT = rf"(?:{_UNIT}) ?[-+]?{_DIGITS}|{_DIGITS} ?(?:{_UNIT})"
_IN_BRACKETS = rf"\((?:{_AMOUNT}|{_DIGITS})\)|(?:{_UNIT}) ?\({_DIGITS}\)|\({_DIGITS}\) ?(?:{_UNIT})"
_ACCOUNTING_ZERO = rf"(?:{_UNIT}) *-|- *(?:{_UNIT})"
_SAMPLE_ROWS = 2000
_SPELLINGS = (
    "$ US$ USD", "€ EUR", "£ GBP", "¥ 円 JPY", "元 CNY", "₹ INR", "₩ KRW", "R$ BRL", "A$ AU$ AUD",
    "C$ CA$ CAD", "NZ$ NZD", "HK$ HKD", "S$ SGD", "MX$ MXN", "zł PLN", "Kč CZK", "kr kr.",
)  # fmt: skip


def is_same_unit(one: str, other: str) -> bool:
    """Whether two signs stand for one currency, as `€` and `EUR` do."""
    return one == other or any({one, other} <= set(signs.split()) for signs in _SPELLINGS)


def plain_numbers(text: pa.ChunkedArray) -> tuple[np.ndarray, str | None] | None:
    """Casts a column of bare numbers in one step, which is many times faster than `NumberText`.

    Returns:
        The values and their decimal mark, which is None for whole numbers. None if the column holds anything
        else, or if its first rows leave the mark in doubt.
    """
    sample = pd.Series(with_nulls(text[:_SAMPLE_ROWS]).drop_null(), dtype="string[pyarrow]")
    if not matches(sample, r"[-+]?\d*[.,]?\d+(?:[eE][-+]?\d+)?").all():
        return None
    signs = [sign for sign in ".," if pc.any(pc.match_substring(text, sign)).as_py()]
    certain = sample.str.contains("[.,]").astype(bool) & ~matches(sample, _TWO_READINGS)
    if len(signs) > 1 or (signs and not certain.any()):
        return None
    text = with_nulls(text)
    try:
        values = (pc.replace_substring(text, ",", ".") if signs == [","] else text).cast(pa.float64())
    except pa.ArrowInvalid:
        return None
    if not pc.all(pc.is_finite(values)).as_py():
        return None
    return values.to_numpy(), {".": "point", ",": "comma"}[signs[0]] if signs else None


class NumberText:
    """A column's values read as numbers. The attributes are series over `cells.values`.

    Attributes:
        units: Each value's currency or percent sign, or "".
        bare: The value without it. An accountant's brackets become a minus sign.
        fits: For each decimal mark, whether the value is a number with that mark.
    """

    def __init__(self, cells: Cells) -> None:
        self.cells, values = cells, cells.values
        self.units, self.bare = values.str.slice(0, 0), values
        amounts = matches(values, rf"[-+]?(?:{_AMOUNT})|{_IN_BRACKETS}|{_ACCOUNTING_ZERO}")
        if amounts.any():
            units = values.str.replace(rf"^.*?({_UNIT}).*$", r"\1", regex=True)
            self.units = units.where(amounts & matches(units, _UNIT), "")
            bare = values.str.replace(rf" *(?:{_UNIT}) *", "", regex=True)
            bare = bare.str.replace(r"^\((.*)\)$", r"-\1", regex=True).str.replace("^-$", "0", regex=True)
            self.bare = bare.where(amounts, values)
        self.fits = {mark: matches(self.bare, pattern) for mark, pattern in _NUMBER.items()}

    @property
    def are_numbers(self) -> pd.Series:
        return self.fits["point"] | self.fits["comma"]

    @property
    def in_doubt(self) -> pd.Series:
        """Values such as `1,234`, which are numbers with either mark, and different ones."""
        return matches(self.bare, _TWO_READINGS)

    def evident_mark(self) -> str | None:
        """The decimal mark that more of the rows fit, if there is one."""
        point, comma = (self.cells.counts[fits].sum() for fits in self.fits.values())
        return None if point == comma else "point" if point > comma else "comma"

    def unit(self) -> str:
        """The column's currency or percent sign, or "". Raises if its values are not in one unit."""
        written = self.units[self.units != ""]
        if written.empty:
            return ""
        unit = written.iloc[0]
        # A bare amount among dollars is in dollars. A bare 0.5 among percentages may be 0.5% or 50%.
        bare_is_clear = matches(self.bare, "[0.,]+") | (unit != "%")
        other = (self.units != unit).astype(bool) & ~((self.units == "").astype(bool) & bare_is_clear)
        if other.any():
            raise self.cells.error(other, f"is not in {unit}, as other cells are. Use one unit in a column.")
        return unit

    def parse(self, mark: str) -> np.ndarray:
        """float64 `[rows]`, NaN where missing."""
        if (bad := ~self.fits[mark]).any():
            raise self.cells.error(bad, f"is not a number with a decimal {mark}. Correct or empty the cell.")
        sign = re.escape("." if mark == "point" else ",")
        plain = self.bare.str.replace(rf"[^-+\deE{sign}]", "", regex=True).str.replace(",", ".")
        return self.cells.by_row(plain.astype("float64"))
