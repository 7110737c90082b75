"""A column's least value, median or bin edge is some row's own cell. A model keeps a round number."""

import numpy as np

from bayesian_layers.data.columns.description import FEWEST_ROWS

_STEPS = 30  # A mark moves by at most one of so many parts of the way to the nearest other.


def rounded_marks(marks: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Rounds the rising `marks`, the two ends outwards. One that several of the `values` share stays."""
    marks = np.asarray(marks, np.float64)
    gaps = np.pad(np.diff(marks), 1, constant_values=np.inf)
    gaps = np.minimum(gaps[:-1], gaps[1:])
    rounded = marks.copy()
    for place in np.flatnonzero((gaps > 0) & (gaps < np.inf)):
        if np.count_nonzero(values == marks[place]) < FEWEST_ROWS:
            whole = np.floor if place == 0 else np.ceil if place == len(marks) - 1 else np.round
            digits = np.ceil(np.log10(_STEPS / gaps[place]))
            up, down = 10 ** max(digits, 0), 10 ** max(-digits, 0)  # Whole numbers, unlike 0.1.
            rounded[place] = whole(marks[place] * up / down) * down / up
    return rounded


def rounded_median(values: np.ndarray) -> float:
    return float(rounded_marks(np.nanquantile(values, [0.25, 0.5, 0.75]), values)[1])


def rounded_ranges(table: np.ndarray) -> np.ndarray:
    """`[2, columns]`: a little below each column's values, and a little above. NaN if it has none."""
    ranges = [rounded_marks(np.array([np.fmin.reduce(one), np.fmax.reduce(one)]), one) for one in table.T]
    return np.reshape(ranges, (-1, 2)).T
