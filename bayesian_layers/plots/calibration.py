"""Plots of stated probabilities against observed frequencies."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from bayesian_layers._arguments import require_count
from bayesian_layers.plots._axes import CONTRAST, GUIDE, MODEL, legend, prepared, vectors

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def reliability_bins(confidence: Any, correct: Any, weights: Any = None, num_bins: int = 15) -> np.ndarray:
    """The index, mean confidence, accuracy and weight of the ECE's non-empty bins, `[4, bins]`."""
    require_count(num_bins=num_bins)
    confidence, correct, weights = vectors(confidence=confidence, correct=correct, weights=weights)
    if not ((confidence >= 0) & (confidence <= 1 + 1e-6)).all():
        raise ValueError(f"Expected confidences from 0 to 1; got {confidence.min()} to {confidence.max()}.")
    index = np.searchsorted(np.float32(np.arange(1, num_bins) / num_bins), np.float32(confidence))
    mass, *sums = (np.bincount(index, weights * values) for values in (1, confidence, correct))
    used = np.flatnonzero(mass)
    return np.stack([used, *(total[used] / mass[used] for total in sums), mass[used]])


def reliability_diagram(
    confidence: Any, correct: Any, *, weights: Any = None, num_bins: int = 15, ax: Axes | None = None
) -> Axes:
    """Plots a classifier's accuracy against its confidence. A calibrated model lies on the diagonal.

    Bars show the share of rows in each bin, and whiskers are 95% Wilson intervals.

    Args:
        confidence: the top probability of each row.
        correct: 1 where the top class was right, and 0 elsewhere.
        weights: how many rows each entry stands for.
        num_bins: the number of bins, as in the ECE.
        ax: the Matplotlib axes to draw on; by default a new figure's.
    """
    index, stated, observed, count = reliability_bins(confidence, correct, weights, num_bins)
    ax = _with_diagonal(prepared(ax, "Confidence", "Accuracy"))
    share = count / count.sum()
    ax.bar((index + 0.5) / num_bins, share, 0.92 / num_bins, color=CONTRAST, alpha=0.3, label="share of rows")
    pull = 1.96**2 / count
    middle = (observed + pull / 2) / (1 + pull)
    reach = np.sqrt(pull * observed * (1 - observed) + pull**2 / 4) / (1 + pull)
    ax.vlines(stated, middle - reach, middle + reach, color=MODEL, alpha=0.4, linewidth=1)
    ax.plot(stated, observed, "o-", color=MODEL, markersize=4, linewidth=1, label="accuracy")
    return legend(ax, loc="upper left")


def interval_calibration(cdf: Any, *, ax: Axes | None = None) -> Axes:
    """Plots the coverage of a regression's intervals against their level. It should lie on the diagonal.

    Args:
        cdf: the predicted CDF at each target, such as `evaluate(...).rows["cdf"]`.
        ax: the Matplotlib axes to draw on; by default a new figure's.
    """
    (cdf,) = vectors(cdf=cdf)
    levels = np.linspace(0, 1, 21)
    inside = np.searchsorted(np.sort(np.abs(2 * cdf - 1)), levels, side="right") / len(cdf)
    ax = _with_diagonal(prepared(ax, "Stated level of the interval", "Share of targets inside"))
    ax.plot(levels, inside, "o-", color=MODEL, markersize=3, linewidth=1, label="observed")
    return legend(ax, loc="upper left")


def _with_diagonal(ax: Axes) -> Axes:
    ax.plot([0, 1], [0, 1], "--", color=GUIDE, linewidth=1, label="calibrated")
    ax.set(xlim=(0, 1.02), ylim=(0, 1.03))
    return ax
