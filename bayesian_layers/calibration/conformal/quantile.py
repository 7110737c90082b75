"""The one quantile behind every conformal bound."""

import math

import numpy as np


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


def false_alarm_threshold(scores: np.ndarray, rate: float) -> float:
    """The score that a new row, exchangeable with these, exceeds with probability `rate` at most."""
    if (threshold := conformal_quantile(scores, 1 - rate)) == math.inf:
        raise ValueError(
            f"A false-alarm rate of {rate:g} needs at least {rows_needed(1 - rate)} validation rows. "
            f"Received: {len(scores)}"
        )
    return threshold
