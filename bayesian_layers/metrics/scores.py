"""Proper scoring rules: the true distribution minimises each of them."""

from typing import Any

import tensorflow as tf

from bayesian_layers._config import register
from bayesian_layers._inputs.weights import row_weight
from bayesian_layers.metrics.classes import ClassMetric
from bayesian_layers.metrics.streaming import Tally, as_float, masked_weight, predictive_of, without_origin


@register
class BrierScore(ClassMetric):
    """The Brier score: the squared error of the class probabilities (Brier, 1950). Lower is better.

    Args:
        over_classes: `"mean"` averages (p_k - y_k)² over the K classes, which gives at most 2 / K, and with
            two classes the usual binary score. `"sum"` adds them, which gives at most 2.
        **kwargs: those of `ClassMetric`, such as `from_logits`.
    """

    def __init__(self, *, over_classes: str = "mean", **kwargs: Any) -> None:
        if over_classes not in ("mean", "sum"):
            raise ValueError(f'Expected over_classes to be "mean" or "sum"; got {over_classes!r}.')
        super().__init__(**kwargs)
        self.over_classes = over_classes

    def tally(self, y_true: Any, y_pred: Any) -> Tally:
        labels, probabilities, _ = self.classes(y_true, y_pred)
        reduce = tf.reduce_mean if self.over_classes == "mean" else tf.reduce_sum
        return Tally.of(reduce(tf.square(probabilities - labels), -1))

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "over_classes": self.over_classes}


@register
class NegativeLogLikelihood(ClassMetric):
    """The NLL, or log loss: -log p(y | x) in nats, summed over a row's outputs and averaged over rows.

    Soft labels give the cross-entropy. Given a `Predictive`, or inside a `BayesianModel`, p is the mixture
    over draws, and regression works too. A probability of 0 counts as float32's smallest (87.3 nats). The
    inputs and arguments are those of `ClassMetric`.
    """

    def tally(self, y_true: Any, y_pred: Any) -> Tally:
        if (predictive := predictive_of(y_pred)) is not None:
            return Tally.of(-tf.cast(predictive.log_prob(as_float(y_true, tf.float32)), self.dtype))
        labels, _, log_probabilities = self.classes(y_true, y_pred)
        each = Tally.of(-tf.reduce_sum(tf.math.multiply_no_nan(log_probabilities, labels), -1))
        return each._replace(mass=each.mass / tf.cast(tf.shape(each.mass)[1], self.dtype))

    def weighted_tally(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Tally:
        """A row's NLL is a sum over its weighted positions, and the row counts as its largest weight does."""
        y_true, y_pred = without_origin(y_true, y_pred)
        weight, predictive = masked_weight(y_true, y_pred, sample_weight), predictive_of(y_pred)
        if predictive is None or weight is None or len(weight.shape) < 2:
            return super().weighted_tally(y_true, y_pred, sample_weight)
        nll = -predictive.log_prob(as_float(y_true, tf.float32), sample_weight=weight)
        return Tally.of(tf.cast(nll, self.dtype), mass=row_weight(weight))


@register
class LabelCountCrossEntropy(NegativeLogLikelihood):
    """The cross-entropy against several annotators' votes, as in CIFAR-10H (Peterson et al., 2019).

    `y_true` holds counts, `[rows, classes]`. Each row is divided by its sum, so rows weigh the same however
    many people saw them. `y_pred` and the arguments are those of `ClassMetric`.
    """

    def tally(self, y_true: Any, y_pred: Any) -> Tally:
        counts = as_float(y_true, self.dtype)
        if counts.shape.rank < 2 or counts.shape[-1] == 1:
            raise ValueError(f"Expected counts of shape [rows, classes]; got {counts.shape}.")
        return super().tally(counts / tf.reduce_sum(counts, -1, keepdims=True), y_pred)
