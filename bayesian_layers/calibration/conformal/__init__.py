"""Conformal prediction, in three parts.

A nonconformity score says how badly a target fits a prediction. A pooling says which rows share a bound on
that score. The bound is a quantile of their scores.
"""

from bayesian_layers.calibration.conformal.drift import update_conformal
from bayesian_layers.calibration.conformal.regions import ConformalIntervals, ConformalSets
from bayesian_layers.calibration.conformal.risk import fit_miss_rate
from bayesian_layers.calibration.conformal.split import fit_conformal

__all__ = [
    "ConformalIntervals",
    "ConformalSets",
    "fit_conformal",
    "fit_miss_rate",
    "update_conformal",
]
