"""A few typical values of each training column, which `explain` compares a row with. They form no row."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

MOST_COLUMNS = 256  # A wider input to a user's own network is taken to be pixels, or features.
LEVELS = (np.arange(16) + 0.5) / 16
_FEWEST_REPEATS = 3  # A rarer text could name a person.

Typical = dict[int, list[list[Any]]]  # By the input's place: for each column, a value at each of `LEVELS`.


def typical_values(parts: Sequence[Any]) -> Typical:
    """Of each of a model's inputs that is `[rows, columns]`; pass None for one that is to have none."""
    tables = {place: np.asarray(part) for place, part in enumerate(parts) if np.ndim(part) == 2}
    return {
        place: list(map(_of_texts if table.dtype.kind in "OSU" else _of_numbers, table.T))
        for place, table in tables.items()
    }


def _of_numbers(column: np.ndarray) -> list[float]:
    """Quantiles, rounded to a tenth of their spread or less."""
    values = pd.Series(column, dtype=np.float64).replace([np.inf, -np.inf], np.nan).dropna()
    quantiles = np.quantile(values if len(values) else [0.0], LEVELS, method="nearest")
    spread = (quantiles[11] - quantiles[4]) or np.ptp(quantiles) or abs(quantiles[0]) * 1e-5 or 1.0
    digits = int(np.ceil(1 - np.log10(spread)))
    hours = (quantiles % 1).round(2) if digits <= 0 else 0  # A date, in days, keeps its time of day.
    return (quantiles.round(digits) + hours).tolist()


def _of_texts(column: np.ndarray) -> list[str]:
    """The common values, each about as often as its share."""
    counts = pd.Series(column[column != ""]).value_counts().sort_index()
    counts = counts[counts >= _FEWEST_REPEATS]
    if counts.empty:
        return [""] * len(LEVELS)
    return list(map(str, counts.index[np.searchsorted(counts.cumsum(), LEVELS * counts.sum())]))
