"""How much an ensemble's members, or a posterior's draws, differ (Fort et al., 2019)."""

from typing import Any

import numpy as np
import tensorflow as tf

from bayesian_layers._config import register
from bayesian_layers.metrics.classes import checked_probabilities, read_classes
from bayesian_layers.metrics.streaming import StreamingMetric, Tally, as_float, predictive_of


class _PairwiseMetric(StreamingMetric):
    """A mean over pairs of different members, in time linear in their number; 0 for a single member.

    `y_pred` is a `Predictive`, whose draws are the members, or probabilities `[rows, members, classes]`.
    """

    expects = "each member's probabilities. If the model returns logits, apply a softmax"

    def over_pairs(self, probabilities: tf.Tensor) -> tf.Tensor:
        """The sum over ordered pairs: `[rows, members, ..., classes]` to `[rows, ...]`."""
        raise NotImplementedError

    def tally(self, y_true: Any, y_pred: Any) -> Tally:
        if (predictive := predictive_of(y_pred)) is not None:
            if not predictive.likelihood.is_classification:
                raise ValueError(
                    f"{type(self).__name__} is for classes. For regression see `epistemic_variance`."
                )
            y_pred = predictive.likelihood.class_probabilities(predictive.draws)
        probabilities = as_float(y_pred, self.dtype)
        if probabilities.shape.rank < 3:
            raise ValueError(
                f"Expected each member's probabilities, [rows, members, classes]; got {probabilities.shape}. "
                "Compile the metric into a BayesianModel, or pass `model.predictive(x)` as y_pred."
            )
        if predictive is None:
            probabilities = checked_probabilities(probabilities, "logits need a softmax")
        members, keeps_nan = probabilities.shape[1], 0 * tf.reduce_sum(probabilities, [1, -1])
        return Tally.of(self.over_pairs(probabilities) / max(members * (members - 1), 1) + keeps_nan)


@register
class Disagreement(_PairwiseMetric):
    """An ensemble's diversity: the chance that two members give a row different top labels.

    `y_pred` is a `Predictive`, whose draws are the members, or probabilities `[rows, members, classes]`. A
    single member gives 0 (Fort et al., 2019).

    Args:
        name: the metric's name in the logs.
        dtype: the type of its sums.
    """

    def over_pairs(self, probabilities: tf.Tensor) -> tf.Tensor:
        top = tf.one_hot(tf.argmax(probabilities, -1), probabilities.shape[-1], dtype=probabilities.dtype)
        return probabilities.shape[1] ** 2 - tf.reduce_sum(tf.square(tf.reduce_sum(top, 1)), -1)


@register
class NormalizedDisagreement(Disagreement):
    """An ensemble's diversity relative to its error: `Disagreement` divided by the average's error rate.

    Members that are often wrong disagree for that reason alone, and the ratio allows for it. It is NaN until
    the average has made a mistake. The inputs and arguments are those of `Disagreement`.
    """

    def tally(self, y_true: Any, y_pred: Any) -> Tally:
        disagreement = super().tally(y_true, y_pred)
        if predictive_of(y_pred) is None:
            y_pred = tf.reduce_mean(as_float(y_pred, self.dtype), 1)
        _, correct = read_classes(self, y_true, y_pred).top()
        return disagreement._replace(mass=Tally.of(1 - correct).value)

    def summarise(self, mass: tf.Tensor, total: tf.Tensor) -> tf.Tensor:
        errors = tf.reduce_sum(mass, -1)
        return tf.where(errors > 0, super().summarise(mass, total), tf.constant(np.nan, errors.dtype))


@register
class PairwiseDivergence(_PairwiseMetric):
    """An ensemble's diversity: the mean KL(p_i ‖ p_j) over all ordered pairs of members, in nats.

    A probability of 0 counts as float32's smallest. The inputs are those of `Disagreement`.

    Args:
        name: the metric's name in the logs.
        dtype: the type of its sums.
    """

    def over_pairs(self, probabilities: tf.Tensor) -> tf.Tensor:
        logs = tf.math.log(tf.maximum(probabilities, np.finfo(np.float32).tiny))
        p, log_p = (values - tf.reduce_mean(values, 1, keepdims=True) for values in (probabilities, logs))
        return probabilities.shape[1] * tf.reduce_sum(p * log_p, [1, -1])
