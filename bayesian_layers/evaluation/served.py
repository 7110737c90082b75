"""Scores the sets or intervals that a guarantee makes `predict` and the exports return."""

from typing import Any

import tensorflow as tf

from bayesian_layers._inputs.batch import Batch
from bayesian_layers._inputs.weights import spread
from bayesian_layers.calibration.conformal.regions import Conformal
from bayesian_layers.evaluation.bootstrap import Bootstrap
from bayesian_layers.metrics.streaming import StreamingMetric, Tally
from bayesian_layers.predictive import Predictive


class _Mean(StreamingMetric):
    """Of the values at one key of `y_pred`."""

    def tally(self, y_true: Any, y_pred: Any) -> Tally:
        return Tally.of(y_pred[self.name])


class ServedRegions:
    """`conformal_coverage`, and `conformal_size`: the classes in a set, or an interval's width."""

    def __init__(self, stage: Conformal, *, resamples: int, seed: int) -> None:
        self._stage = stage
        metrics = {name: _Mean(name=name) for name in ("conformal_coverage", "conformal_size")}
        self.bootstrap = Bootstrap(metrics, resamples=resamples, seed=seed)

    def update(self, batch: Batch, predictive: Predictive) -> None:
        region, likelihood = self._stage.outputs_for(predictive, batch.x), predictive.likelihood
        targets, weight = (
            likelihood.targets(batch.y, predictive.mean.shape),
            batch.masked_weight(predictive.mask),
        )
        if likelihood.is_classification:
            sets = tf.cast(region["prediction_set"], tf.float32)
            covered = tf.reduce_sum(sets * likelihood.class_probabilities(targets), -1)
            size = tf.reduce_sum(sets, -1)
        else:
            covered = tf.cast((region["lower"] <= targets) & (targets <= region["upper"]), tf.float32)
            size = region["upper"] - region["lower"]
        if self._stage.covers_whole_rows:
            counted = tf.where(spread(weight, len(covered.shape)) > 0, covered, 1.0)
            whole = tf.reduce_min(counted, list(range(1, len(covered.shape))), keepdims=True)
            covered = whole * tf.ones_like(covered)
        self.bootstrap.update(batch.y, {"conformal_coverage": covered, "conformal_size": size}, weight)
