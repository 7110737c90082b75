"""Recalibration and conformal prediction, for a trained model.

Each `fit_...` function takes rows that the model was not trained on, and attaches a stage to the model. The
stage then applies to every prediction, and is saved and exported with the model.
"""

from bayesian_layers.calibration.conformal import (
    ConformalIntervals,
    ConformalSets,
    fit_conformal,
    fit_miss_rate,
    update_conformal,
)
from bayesian_layers.calibration.distance_fitting import fit_distance_scaling
from bayesian_layers.calibration.distance_scaling import DistanceScaling
from bayesian_layers.calibration.label_shift import LabelShift, fit_label_shift
from bayesian_layers.calibration.scaling import (
    Temperature,
    VarianceScale,
    fit_temperature,
    fit_variance_scale,
)

__all__ = [
    "ConformalIntervals",
    "ConformalSets",
    "DistanceScaling",
    "LabelShift",
    "Temperature",
    "VarianceScale",
    "fit_conformal",
    "fit_distance_scaling",
    "fit_label_shift",
    "fit_miss_rate",
    "fit_temperature",
    "fit_variance_scale",
    "update_conformal",
]
