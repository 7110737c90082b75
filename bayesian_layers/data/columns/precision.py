"""Keeps apart values that 32-bit floats would merge, such as Unix times a few seconds apart."""

import numpy as np

_STEPS = 256  # Rounding is harmless if a standard deviation spans this many 32-bit steps.


def origin(values: np.ndarray) -> float:
    """A round number below the float64 `values`, to subtract before they become float32. Usually 0."""
    values = values[np.isfinite(values)]
    if not len(values) or np.ptp(values) <= 1e-14 * np.abs(values).max():  # Constant, but for rounding.
        return 0.0
    step = np.spacing(np.float32(np.abs(values).max()))
    if values.std() >= _STEPS * float(step) or (values.astype(np.float32) == values).all():
        return 0.0
    unit = 10.0 ** np.ceil(np.log10(np.ptp(values)))
    return float((np.ceil(values.min() / unit) - 1) * unit)
