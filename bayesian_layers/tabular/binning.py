"""The constants of `PiecewiseEncoder`, from the training rows alone."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from bayesian_layers.data.rounding import rounded_marks, rounded_median

SOFT_LIMIT = 4.0  # Robustly scaled values approach this, and never pass it.
_NORMAL_QUARTILES = 1.349
_ROUNDING = 4 * float(np.finfo(np.float32).eps)
_RAMP_HEIGHT = 2.5  # Gives a column's ramps together about the variance of its scaled value.


def bin_edges(values: np.ndarray, bins: int) -> np.ndarray:
    """At most `bins + 1` rising edges, from the least value to the greatest.

    They are quantiles in which a value counts as the root of its repeats. Otherwise a column that is nearly
    always 0 would spend all its bins there.
    """
    distinct, counts = np.unique(values, return_counts=True)
    # Values that differ only by rounding are one. A bin between them would turn rounding into a feature.
    starts = np.flatnonzero(np.diff(distinct, prepend=-np.inf) > _ROUNDING * np.abs(distinct))
    distinct, counts = distinct[starts], np.add.reduceat(counts, starts)
    if len(distinct) <= bins + 1:
        return distinct
    mass = np.cumsum(np.sqrt(counts))
    inner = distinct[np.searchsorted(mass, np.linspace(0, mass[-1], bins + 1)[1:-1])]
    return np.unique([distinct[0], *inner, distinct[-1]])


def describe_number(column: np.ndarray, bins: int) -> dict[str, Any]:
    """One entry of `PiecewiseEncoder`'s `numbers`."""
    missing = np.isnan(column)
    values = np.asarray(column[~missing] if not missing.all() else [0.0], np.float64)
    (low, high), median = np.quantile(values, [0.25, 0.75]), rounded_median(values)
    scale = float((high - low) / _NORMAL_QUARTILES or values.std() or 1.0)
    scaled = (values - median) / scale
    clipped = scaled / np.sqrt(1 + (scaled / SOFT_LIMIT) ** 2)
    edges = rounded_marks(bin_edges(values, bins), values)
    ramps = list(zip(edges[:-1], np.diff(edges), strict=True)) if len(edges) > 2 else []
    return {
        "median": median,
        "scale": scale,
        "clipped_mean": float(clipped.mean()),
        "clipped_scale": float(clipped.std() or 1.0),
        "edges": edges.tolist(),
        "ramp_means": [float(np.clip((values - left) / width, 0, 1).mean()) for left, width in ramps],
        "ramp_height": _RAMP_HEIGHT / max(len(ramps), 1) ** 0.5,
        "flagged": bool(missing.any()),
    }


def describe_categories(codes: np.ndarray, sizes: Sequence[int]) -> list[list[float]]:
    """For each column of codes, the share of the rows that each value has."""
    return [
        (np.bincount(column[column >= 0].astype(int), minlength=size) / len(column)).tolist()
        for column, size in zip(codes.T, sizes, strict=True)
    ]
