"""The one quantile behind every conformal bound."""

import math

import numpy as np


def require_level(**values: float) -> None:
    for name, value in values.items():
        if not 0 < value < 1:
            raise ValueError(f"Expected `{name}` between 0 and 1; got {value!r}.")


def rows_needed(level: float) -> int:
    """With fewer, the bound is infinite."""
    return math.ceil(round(level / (1 - level), 6))


def conformal_quantile(scores: np.ndarray, level: float, weights: np.ndarray | None = None) -> float:
    """The `level` quantile of the scores and of one more at infinity, of weight 1, that stands for a new row.

    Without weights it is the ceil((n + 1) level)-th smallest score, and infinite if there are too few.
    """
    order = np.argsort(scores)
    counts = np.cumsum(np.ones(len(scores)) if weights is None else np.asarray(weights, np.float64)[order])
    rank = np.searchsorted(counts, (counts[-1:].sum() + 1) * level - 1e-7)
    return float(scores[order[rank]]) if rank < len(scores) else math.inf
