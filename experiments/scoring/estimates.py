"""Figures and their confidence intervals, as `results.json` stores them."""

from typing import Any

import numpy as np

from bayesian_layers.evaluation import Estimate


def as_json(figures: dict[str, Estimate]) -> dict[str, Any]:
    """Each figure's value under its name, and every `[low, high]` under `intervals`.

    JSON has no infinity, so a figure such as the mean size of unbounded intervals is left out.
    """
    figures = {name: e for name, e in figures.items() if np.isfinite([e.value, e.low, e.high]).all()}
    intervals = {name: [estimate.low, estimate.high] for name, estimate in figures.items()}
    return {**{name: estimate.value for name, estimate in figures.items()}, "intervals": intervals}


def for_pairing(figures: np.ndarray, units: float) -> dict[str, Any]:
    """How far each resample moves a figure. A run's methods all get the same resamples of the same rows."""
    errors = [float(f"{error:.6g}") if np.isfinite(error) else None for error in figures[1:] - figures[0]]
    return {"units": round(units, 3), "errors": errors}
