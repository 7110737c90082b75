"""The constants of a table's encoding, from the training rows alone."""

from collections.abc import Callable
from typing import Any

import numpy as np

from bayesian_layers.tabular.description import Description, Features

_PERIODS = (365.2425, 7.0, 1.0)


def moments(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Mean and standard deviation over the first axis, passing over NaN; 1 for a constant's deviation."""
    masked = np.ma.masked_invalid(x.astype(np.float64), copy=False)
    mean, scale = np.ma.filled(masked.mean(axis=0), 0), np.ma.filled(masked.std(axis=0), 0)
    return mean, np.where(scale > 1e-12 * np.abs(mean), scale, 1.0)


def encoder_arguments(description: Description, x: Features, note: Callable[[str], None]) -> dict[str, Any]:
    """The arguments of `TableEncoder`."""
    arguments: dict[str, Any] = {"vocabularies": list(description.categories.values())}
    if not (names := description.named("number", "date")):
        return arguments
    numbers = x["numbers"] if isinstance(x, dict) else x
    mean, scale = np.transpose([moments(column) for column in numbers.T])
    for i in np.flatnonzero((np.abs(mean) > 1e6 * scale) & (scale != 1)).tolist():
        note(f"Column {names[i]!r} varies too little for 32-bit floats. Subtract a reference value.")
    cycles = []
    for i in (i for i, name in enumerate(names) if description.columns[name] == "date"):
        days = np.unique(numbers[:, i][~np.isnan(numbers[:, i])])
        # A cycle can be learned only from dates that cover it and fall at several points of it.
        cycles += [[i, p] for p in _PERIODS if len(days) > 1 and np.diff(days).min() < p <= np.ptp(days)]
    missing = np.flatnonzero(np.isnan(numbers).any(axis=0)).tolist()
    return arguments | {"mean": mean.tolist(), "scale": scale.tolist(), "flagged": missing, "cycles": cycles}
