"""Keras metrics of uncertainty. Each streams in flat memory, compiles with XLA and merges over replicas."""

from bayesian_layers.metrics.calibration_error import (
    AdaptiveCalibrationError,
    ClasswiseCalibrationError,
    ExpectedCalibrationError,
    MaximumCalibrationError,
)
from bayesian_layers.metrics.scores import BrierScore, LabelCountCrossEntropy, NegativeLogLikelihood

__all__ = [
    "AdaptiveCalibrationError",
    "BrierScore",
    "ClasswiseCalibrationError",
    "ExpectedCalibrationError",
    "LabelCountCrossEntropy",
    "MaximumCalibrationError",
    "NegativeLogLikelihood",
]
