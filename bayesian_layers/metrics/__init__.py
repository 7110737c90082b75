"""Keras metrics for uncertainty. They use constant memory, and work under XLA and `tf.distribute`.

```python
model.compile("adam", metrics=["accuracy", bl.metrics.ExpectedCalibrationError()])

brier = bl.metrics.BrierScore()  # Or by itself.
brier.update_state(y_test, model.predictive(x_test))
value = float(brier.result())
```
"""

from bayesian_layers.metrics.calibration_error import (
    AdaptiveCalibrationError,
    ClasswiseCalibrationError,
    ExpectedCalibrationError,
    MaximumCalibrationError,
)
from bayesian_layers.metrics.detection import ood_detection
from bayesian_layers.metrics.disagreement import Disagreement, NormalizedDisagreement, PairwiseDivergence
from bayesian_layers.metrics.regression import (
    ContinuousRankedProbabilityScore,
    IntervalCoverage,
    RegressionCalibrationError,
    Sharpness,
)
from bayesian_layers.metrics.scores import BrierScore, LabelCountCrossEntropy, NegativeLogLikelihood
from bayesian_layers.metrics.selective import RiskCoverageArea

__all__ = [
    "AdaptiveCalibrationError",
    "BrierScore",
    "ClasswiseCalibrationError",
    "ContinuousRankedProbabilityScore",
    "Disagreement",
    "ExpectedCalibrationError",
    "IntervalCoverage",
    "LabelCountCrossEntropy",
    "MaximumCalibrationError",
    "NegativeLogLikelihood",
    "NormalizedDisagreement",
    "PairwiseDivergence",
    "RegressionCalibrationError",
    "RiskCoverageArea",
    "Sharpness",
    "ood_detection",
]
