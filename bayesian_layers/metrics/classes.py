"""Converts every accepted form of labels and class predictions to two `[rows, ..., classes]` tensors."""

from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from bayesian_layers.metrics.streaming import StreamingMetric, as_float, predictive_of

_SLACK = 0.02  # How far a sum of bfloat16 probabilities may stray from 1.


class Classes(NamedTuple):
    """Label distributions and predictions, each `[rows, ..., classes]`."""

    labels: tf.Tensor
    probabilities: tf.Tensor
    log_probabilities: tf.Tensor

    def top(self) -> tuple[tf.Tensor, tf.Tensor]:
        """The largest probability, and the labels' mass on that class: each `[rows, ...]`."""
        chosen = tf.one_hot(tf.argmax(self.probabilities, -1), self.labels.shape[-1], dtype=self.labels.dtype)
        return tf.reduce_sum(chosen * self.probabilities, -1), tf.reduce_sum(chosen * self.labels, -1)

    def doubt(self) -> tf.Tensor:
        """1 less the largest probability. Where that would round to 0, it is the sum of the others."""
        largest = tf.reduce_max(self.probabilities, -1)
        others = tf.reduce_sum(self.probabilities * tf.cast(self.probabilities < 0.5, largest.dtype), -1)
        return tf.where(largest > 1 - 1e-5, others, 1 - largest)


class ClassMetric(StreamingMetric):
    """The base of the metrics for classes, which all take these inputs and arguments.

    `y_pred` is a `Predictive`, or probabilities `[rows, ..., classes]`. One column, or a vector, is the
    positive class of two. Inside a `BayesianModel` it is the average over draws. `y_true` holds class numbers
    (`[rows, ...]` or `[rows, ..., 1]`), one-hot vectors or probabilities.

    A label out of range, or an invalid probability, raises an error.

    Args:
        from_logits: whether `y_pred` holds logits. It has no effect inside a `BayesianModel`.
        **kwargs: `name` and `dtype`, as for any Keras metric.
    """

    expects = (
        "probabilities, and labels among their classes. If the model returns logits, pass from_logits=True "
        "to the metric"
    )

    def __init__(self, *, from_logits: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.from_logits = from_logits

    def classes(self, y_true: Any, y_pred: Any) -> Classes:
        return read_classes(self, y_true, y_pred, from_logits=self.from_logits)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "from_logits": self.from_logits}


def read_classes(metric: StreamingMetric, y_true: Any, y_pred: Any, *, from_logits: bool = False) -> Classes:
    """The labels and predictions that were given to `metric`, in any form that `ClassMetric` describes."""
    predictive = predictive_of(y_pred)
    if predictive is None:
        scores = as_float(y_pred, metric.dtype)
        binary = scores.shape.rank == 1 or scores.shape[-1] == 1
        if binary:
            positive = scores[:, None] if scores.shape.rank == 1 else scores
            if from_logits:  # The larger logit is 0, since a softmax cannot take +inf.
                scores = tf.minimum(tf.stack([-positive, positive], -1), 0)
            else:
                scores = tf.stack([1 - positive, positive], -1)
    elif predictive.class_probabilities is None:
        raise ValueError(
            f"{type(metric).__name__} needs class probabilities, but the model is a regression. "
            "Use RegressionCalibrationError, ContinuousRankedProbabilityScore or NegativeLogLikelihood."
        )
    else:
        scores = as_float(predictive.class_probabilities, metric.dtype)
        binary = scores.shape.rank > predictive.mean.shape.rank
        likelihood, y_true = predictive.likelihood, as_float(y_true, tf.float32)
        if (observed := likelihood.observed(y_true, predictive.mean.shape)) is not None:
            y_true = _without_ignored(y_true, observed, likelihood.targets(y_true, predictive.mean.shape))
    labels = _label_distribution(as_float(y_true, metric.dtype), scores, binary)
    if from_logits and predictive is None:
        return Classes(labels, tf.nn.softmax(scores), tf.nn.log_softmax(scores))
    scores = checked_probabilities(
        scores, "logits need from_logits=True; independent labels need a last axis of 1"
    )
    tiny = np.finfo(np.float32).tiny
    return Classes(labels, scores, tf.math.log(tf.where(scores < tiny, tf.cast(tiny, metric.dtype), scores)))


def checked_probabilities(scores: tf.Tensor, advice: str) -> tf.Tensor:
    """`scores`, `[..., classes]`, if they are probabilities. In a graph, NaN where they are not."""
    valid = tf.reduce_all(scores >= -1e-6, -1) & (tf.reduce_sum(scores, -1) <= 1 + _SLACK)
    message = f"Expected class probabilities, between 0 and 1 and summing to 1 at most ({advice})"
    return _checked(scores, valid, message)


def _without_ignored(y: tf.Tensor, observed: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
    """Labels that pass the checks wherever they are ignored. `targets` is their one-hot form."""
    if y.shape.is_compatible_with(targets.shape) and targets.shape[-1] != 1:
        return targets
    return tf.where(tf.reshape(observed, tf.shape(y)), y, 0.0)


def _label_distribution(y: tf.Tensor, scores: tf.Tensor, binary: bool) -> tf.Tensor:
    count, outcomes = scores.shape[-1], scores.shape[:-1]
    if any(y.shape.is_compatible_with(shape) for shape in _one_for_each(outcomes, binary)):
        y = tf.reshape(y, tf.shape(scores)[:-1])[..., None]
        if binary:
            y = _checked(y, ((y >= 0) & (y <= 1))[..., 0], "Expected binary labels between 0 and 1")
            return tf.concat([1 - y, y], -1)
        valid = ((y >= 0) & (y < count) & (y == tf.round(y)))[..., 0]
        y = _checked(y, valid, f"Expected whole-number labels from 0 to {count - 1}")
        return tf.cast(y == tf.range(count, dtype=y.dtype), y.dtype) + 0 * y  # Keeps a NaN.
    if y.shape.is_compatible_with(scores.shape):
        valid = tf.reduce_all(y >= 0, -1) & (tf.abs(tf.reduce_sum(y, -1) - 1) <= _SLACK)
        message = "Expected one-hot or soft labels that sum to 1 (for votes use LabelCountCrossEntropy)"
        return _checked(tf.reshape(y, tf.shape(scores)), valid, message)
    raise ValueError(
        f"Expected labels of shape {outcomes} (sparse) or {scores.shape} (one-hot or soft); got {y.shape}."
    )


def _one_for_each(outcomes: tf.TensorShape, binary: bool) -> list[tf.TensorShape]:
    """The shapes that hold one number for each outcome."""
    shapes = [outcomes, outcomes.concatenate([1])]
    return [*shapes, outcomes[:-1]] if binary and outcomes[-1] == 1 else shapes


def _checked(values: tf.Tensor, valid: tf.Tensor, expectation: str) -> tf.Tensor:
    """Raises if a vector of `values` is not `valid`; in a graph, replaces it by NaN."""
    if tf.executing_eagerly() and not tf.reduce_all(valid):
        raise ValueError(f"{expectation}; got {np.squeeze(values.numpy()[~valid.numpy()][0])}.")
    return tf.where(valid[..., None], values, tf.constant(np.nan, values.dtype))
