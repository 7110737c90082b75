"""Plots of uncertainty. Each takes a Matplotlib axis as `ax` (by default a new figure's) and returns it."""

from bayesian_layers.plots.calibration import interval_calibration, reliability_diagram
from bayesian_layers.plots.functions import regression_band, uncertainty_surface
from bayesian_layers.plots.robustness import ood_histogram, risk_coverage_curve, severity_curve

__all__ = [
    "interval_calibration",
    "ood_histogram",
    "regression_band",
    "reliability_diagram",
    "risk_coverage_curve",
    "severity_curve",
    "uncertainty_surface",
]
