"""Origins, for columns that vary too little for float32, such as Unix times a few seconds apart.

The model subtracts a column's origin in float64 as the data comes in, and adds a target's back to its
answers. All that lies between is float32.
"""

from typing import Any

import numpy as np
import tensorflow as tf

_STEPS = 1000  # Rounding is harmless if a standard deviation spans this many steps of float32.
_CONSTANT = 1e-14  # A relative spread that is only float64's own rounding.


def origin_for(mean: Any, deviation: Any) -> np.ndarray:
    """For each column, its mean if float32 would blur it, and otherwise 0."""
    mean, deviation = np.asarray(mean, np.float64), np.asarray(deviation, np.float64)
    step = np.spacing(np.abs(mean).astype(np.float32))
    return np.where((deviation < _STEPS * step) & (deviation > _CONSTANT * np.abs(mean)), mean, 0.0)


def less_origin(values: Any, origin: np.ndarray, scale: Any = 1.0) -> tf.Tensor:
    """(values - origin) / scale, as float32.

    Checked batches are handed on within the package, so this must leave its own result alone. That is a
    float32 tensor whose values lie nearer to 0 than to the origin, which is thousands of deviations away.
    """
    origin = origin if np.size(origin) > 1 else np.reshape(origin, ())  # One target may lack its axis.
    given = tf.convert_to_tensor(values if tf.is_tensor(values) else np.asarray(values, np.float64))
    shifted = tf.cast((tf.cast(given, tf.float64) - origin) / np.asarray(scale, np.float64), tf.float32)
    if given.dtype != tf.float32:
        return shifted
    return tf.where(tf.abs(given) < np.asarray(np.abs(origin) / 2, np.float32), given, shifted)


def require_float32_is_enough(columns: np.ndarray, what: str, fix: str) -> None:
    """Refuses `[rows, columns]` if rounding moves some value by a twentieth of its column's deviation."""
    columns = np.ma.masked_invalid(np.asarray(columns, np.float64))
    error = np.ma.filled(abs(columns - columns.astype(np.float32)).max(0), 0.0)
    size, deviation = np.ma.filled(abs(columns).max(0), 0.0), np.ma.filled(columns.std(0), 0.0)
    if (blurred := (error > deviation / 20) & (deviation > _CONSTANT * size)).any():
        raise ValueError(
            f"Expected {what} that float32 can tell apart. Received values near {size[blurred][0]:.3g} with "
            f"a deviation of {deviation[blurred][0]:.3g}. {fix}"
        )
