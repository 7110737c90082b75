"""Figures and their confidence intervals, as `results.json` stores them."""

from typing import Any

from bayesian_layers.evaluation import Estimate


def as_json(figures: dict[str, Estimate]) -> dict[str, Any]:
    """Each figure's value under its name, and every `[low, high]` under `intervals`."""
    intervals = {name: [estimate.low, estimate.high] for name, estimate in figures.items()}
    return {**{name: estimate.value for name, estimate in figures.items()}, "intervals": intervals}
