"""Which figures, and which per-row values, an evaluation reports."""

from typing import Any

import numpy as np
import tensorflow as tf

from bayesian_layers import metrics
from bayesian_layers._inputs.batch import Batch
from bayesian_layers._inputs.weights import spread
from bayesian_layers.metrics.classes import Classes, ClassMetric
from bayesian_layers.metrics.regression import cdf_around
from bayesian_layers.metrics.streaming import StreamingMetric, Tally
from bayesian_layers.predictive import Predictive


class _Accuracy(ClassMetric):
    def tally(self, y_true: Any, y_pred: Any) -> Tally:
        return Tally.of(self.classes(y_true, y_pred).top()[1])


class _RootMeanSquaredError(metrics.Sharpness):
    def entries(self, y: tf.Tensor, predictive: Predictive) -> tf.Tensor:
        return tf.square(y - predictive.mean)


def headline_metrics(predictive: Predictive) -> dict[str, StreamingMetric]:
    nll = metrics.NegativeLogLikelihood()
    if predictive.likelihood.is_classification:
        return {"accuracy": _Accuracy(), "nll": nll, "ece": metrics.ExpectedCalibrationError()}
    return {"rmse": _RootMeanSquaredError(), "nll": nll, "coverage_90": metrics.IntervalCoverage(0.9)}


def probability_metrics(classes: int) -> dict[str, StreamingMetric]:
    """Those that need only the probabilities of the classes."""
    return {
        "accuracy": _Accuracy(),
        "ece": metrics.ExpectedCalibrationError(),
        "brier": metrics.BrierScore(),
        "mce": metrics.MaximumCalibrationError(),
        "adaptive_ece": metrics.AdaptiveCalibrationError(),
        "classwise_ece": metrics.ClasswiseCalibrationError(classes),
        "aurc": metrics.RiskCoverageArea(),
    }


def all_metrics(predictive: Predictive) -> dict[str, StreamingMetric]:
    found = headline_metrics(predictive)
    if predictive.class_probabilities is not None:
        found |= probability_metrics(predictive.class_probabilities.shape[-1])
        if predictive.draws.shape[1] > 1:
            found |= {
                "disagreement": metrics.Disagreement(),
                "normalized_disagreement": metrics.NormalizedDisagreement(),
                "pairwise_kl": metrics.PairwiseDivergence(),
            }
    else:
        found |= {
            "crps": metrics.ContinuousRankedProbabilityScore(),
            "sharpness": metrics.Sharpness(),
            "calibration_error": metrics.RegressionCalibrationError(),
            "aurc": metrics.RiskCoverageArea(),
        }
    return found


def row_values(batch: Batch, predictive: Predictive, random: np.random.Generator) -> dict[str, np.ndarray]:
    """What the plots need. Each is flat, with an entry for each target that counts."""
    targets = predictive.likelihood.targets(batch.y, predictive.mean.shape)
    if predictive.likelihood.is_classification:
        labels = predictive.likelihood.class_probabilities(targets)
        confidence, correct = Classes(labels, predictive.class_probabilities, None).top()
        found = {"confidence": confidence, "correct": correct, "label": tf.argmax(labels, -1, tf.int32)}
    else:
        below, at_most = cdf_around(targets, predictive)
        found = {
            "error": targets - predictive.mean,
            "variance": predictive.variance,
            "cdf": below + (at_most - below) * random.random(targets.shape, np.float32),
        }
    weight = batch.masked_weight(predictive.mask)
    return {
        name: values.numpy()[np.broadcast_to(spread(weight, len(values.shape)) > 0, values.shape)]
        for name, values in found.items()
    }
