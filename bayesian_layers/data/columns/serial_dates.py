"""Excel stores a date as the days since 1899-12-30, and writes that number if the cell's format is lost."""

import re

import numpy as np

from bayesian_layers.data.columns.spelling import words

UNIX_EPOCH = 25_569
END = 73_051  # 2100-01-01.

# These are matched against the words of a column's name.
_DATE = r"(.* )?((?!\w*(upd|candid|mand|valid|consolid|accommod)ate\b)\w*date|\w*datum|fecha|datetime)( .*)?"
_BIRTH = r"(.* )?(dob|birthday|birth ?date|date of birth|geburtsdatum)|born( on)?"
_EVENT = r"day|when|timestamp|sold|created|updated|start|end|since|due|.*ed (at|on)|sold (at|on)"
_AMOUNT = r"(.* )?((to|since|from|until) (.* )?date|days|count|id|key)( .*)?"


def earliest(name: str) -> int:
    """The least number that is a date in this column. Below 1970's, it may count days from 1970 instead."""
    return 1 if re.fullmatch(_BIRTH, words(name)) else UNIX_EPOCH


def are_recent_days(values: np.ndarray) -> bool:
    """Whether these are whole days from 2000 to 2039."""
    return bool(36_526 <= np.nanmin(values) < np.nanmax(values) < 51_136 and not np.nansum(values % 1))


def are_serial_dates(name: str, values: np.ndarray) -> bool:
    """Whether a column's name and its numbers both say so. A vague name needs recent, whole days."""
    title, low, high = words(name), np.nanmin(values), np.nanmax(values)
    if re.fullmatch(_AMOUNT, title):
        return False
    if re.fullmatch(f"{_DATE}|{_BIRTH}", title):
        return bool(earliest(name) <= low and 10_000 < high < END)  # Years and days of a month are smaller.
    return bool(re.fullmatch(_EVENT, title)) and are_recent_days(values)
