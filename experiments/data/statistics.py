"""The constants of preprocessing, from the training rows alone."""

from typing import Any

import numpy as np

from bayesian_layers.experiments.data.options import ReadOptions
from bayesian_layers.experiments.data.schema import Schema
from bayesian_layers.experiments.data.splits import Split

_PIXELS = 10_000_000  # Plenty for a mean and a standard deviation.


def _moments(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Mean and standard deviation over the first axis, passing over NaN; 1 for a constant's deviation."""
    masked = np.ma.masked_invalid(x.astype(np.float64), copy=False)
    mean, scale = np.ma.filled(masked.mean(axis=0), 0), np.ma.filled(masked.std(axis=0), 0)
    return mean, np.where(scale > 1e-12 * np.abs(mean), scale, 1.0)


def _table_statistics(schema: Schema, train: Split, options: ReadOptions) -> dict[str, Any]:
    statistics: dict[str, Any] = {"vocabularies": list(schema.categories.values())}
    if not (names := schema.named("number", "date")):
        return statistics
    x = train.arrays()[0]
    numbers = x["numbers"] if isinstance(x, dict) else x
    mean, scale = _moments(numbers)
    for i in np.flatnonzero((np.abs(mean) > 1e6 * scale) & (scale != 1)).tolist():
        options.note(f"Column {names[i]!r} varies too little for 32-bit floats. Subtract a reference value.")
    cycles = []
    for i in (i for i, name in enumerate(names) if schema.columns[name] == "date"):
        days = np.unique(numbers[:, i][~np.isnan(numbers[:, i])])
        # A cycle can be learned only from dates that cover it and fall at several points of it.
        periods = [
            p for p in (365.2425, 7.0, 1.0) if len(days) > 1 and np.diff(days).min() < p <= np.ptp(days)
        ]
        cycles += [[i, period] for period in periods]
    missing = np.flatnonzero(np.isnan(numbers).any(axis=0)).tolist()
    return statistics | {"mean": mean.tolist(), "scale": scale.tolist(), "flagged": missing, "cycles": cycles}


def learn_statistics(schema: Schema, train: Split, options: ReadOptions) -> dict[str, Any]:
    """Arguments of `TableEncoder` for a table, and of `keras.layers.Rescaling` for arrays and images."""
    if schema.kind == "text":
        return {}
    if schema.kind == "table":
        return _table_statistics(schema, train, options)
    pixels = schema.kind == "image" or schema.pixel_max is not None
    x = np.asarray(train.arrays(max(1, _PIXELS // int(np.prod(schema.shape))) if pixels else None)[0])
    # Pixels share a scale: one that is almost always dark would otherwise be blown up when it is not.
    mean, scale = _moments(x.reshape(-1, 1 if pixels and schema.kind != "image" else schema.shape[-1]))
    return {"scale": (1 / scale).tolist(), "offset": (-mean / scale).tolist()}
