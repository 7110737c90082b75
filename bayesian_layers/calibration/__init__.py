"""Recalibration after training. Each `fit_...` attaches a stage that is saved and exported with the model."""

from bayesian_layers.calibration.conformal import (
    ConformalIntervals,
    ConformalSets,
    fit_conformal,
    fit_miss_rate,
    update_conformal,
)
from bayesian_layers.calibration.scaling import (
    Temperature,
    VarianceScale,
    fit_temperature,
    fit_variance_scale,
)

__all__ = [
    "ConformalIntervals",
    "ConformalSets",
    "Temperature",
    "VarianceScale",
    "fit_conformal",
    "fit_miss_rate",
    "fit_temperature",
    "fit_variance_scale",
    "update_conformal",
]
