"""The scales by which columns are divided before a kernel measures distances between rows."""

import numpy as np

_WIDEST_RANGE = 5  # Of a scaled column. A value that is seldom there would otherwise lie far from all others.
_ONE_UNIT = 32  # Columns whose ranges are within this factor are taken to have the same unit.


def column_scales(x: np.ndarray) -> np.ndarray:
    """Each column's own scale, in its units. That of a constant column is 1."""
    extent = np.ptp(x, 0)
    return np.where(extent > 0, np.maximum(x.std(0), extent / _WIDEST_RANGE), 1.0)


def has_one_unit(x: np.ndarray) -> bool:
    """Whether the columns span like ranges, as pixels do."""
    extents = np.ptp(x, 0)
    return extents.max() <= _ONE_UNIT * extents[extents > 0].min(initial=np.inf)
