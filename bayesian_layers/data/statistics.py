"""The constants of preprocessing, from the training rows alone."""

import math
from typing import Any

import numpy as np

from bayesian_layers.data.rows import Features, Rows
from bayesian_layers.data.schema import Schema

_PIXELS = 10_000_000  # Plenty for a mean and a standard deviation.
_PERIODS = (365.2425, 7.0, 1.0)
_FEATURE_LENGTH = 5.0  # Of a typical row. Under a prior of N(0, 1), logits are then of about this size.


def learn_statistics(schema: Schema, train: Rows, *, are_features: bool = False) -> dict[str, Any]:
    """The arguments of `TableEncoder` for a table, and of `keras.layers.Rescaling` for other numbers."""
    if are_features:
        return _of_features(np.asarray(train.arrays()[0], np.float64))
    if schema.kind == "text":
        return {}
    if schema.kind == "table":
        return _of_table(schema, train.arrays()[0])
    pixels = schema.kind == "image" or schema.pixel_max is not None
    x = np.asarray(train.arrays(max(1, _PIXELS // math.prod(schema.shape)) if pixels else None)[0])
    # Pixels share a scale: one that is almost always dark would otherwise be blown up when it is not.
    mean, scale = _mean_and_scale(x.reshape(-1, 1 if pixels and schema.kind != "image" else schema.shape[-1]))
    return {"scale": (1 / scale).tolist(), "offset": (-mean / scale).tolist()}


def _mean_and_scale(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Mean and standard deviation over the first axis, passing over NaN; 1 for a constant's deviation."""
    masked = np.ma.masked_invalid(x.astype(np.float64), copy=False)
    mean, scale = np.ma.filled(masked.mean(axis=0), 0), np.ma.filled(masked.std(axis=0), 0)
    return mean, np.where(scale > 1e-12 * np.abs(mean), scale, 1.0)


def _of_features(features: np.ndarray) -> dict[str, Any]:
    """Centres a backbone's features and scales them all alike, which keeps the distances between rows."""
    scale = _FEATURE_LENGTH / (math.sqrt(features.var(0).sum()) or 1.0)
    return {"scale": scale, "offset": (-scale * features.mean(0)).tolist()}


def _of_table(schema: Schema, x: Features) -> dict[str, Any]:
    arguments: dict[str, Any] = {"vocabularies": list(schema.categories.values())}
    if not (names := schema.named("number", "date")):
        return arguments
    numbers = x["numbers"] if isinstance(x, dict) else x
    mean, scale = np.transpose([_mean_and_scale(column) for column in numbers.T])
    cycles = []
    for i in (i for i, name in enumerate(names) if schema.columns[name] == "date"):
        days = np.unique(numbers[:, i][~np.isnan(numbers[:, i])])
        # A cycle can be learned only from dates that cover it and fall at several points of it.
        cycles += [[i, p] for p in _PERIODS if len(days) > 1 and np.diff(days).min() < p <= np.ptp(days)]
    missing = np.flatnonzero(np.isnan(numbers).any(axis=0)).tolist()
    return arguments | {"mean": mean.tolist(), "scale": scale.tolist(), "flagged": missing, "cycles": cycles}
