"""Calibration errors of class predictions: how far confidence is from accuracy."""

from typing import Any

import numpy as np
import tensorflow as tf

from bayesian_layers._arguments import require_count
from bayesian_layers._config import register
from bayesian_layers.metrics.classes import Classes, ClassMetric
from bayesian_layers.metrics.ranking import RANK_CELLS, rank_cell
from bayesian_layers.metrics.streaming import Tally


def bin_of(probability: tf.Tensor, num_bins: int) -> tf.Tensor:
    """The index of the equal-width bin (lo, hi] that holds each probability; 0 is in the first."""
    edges = tf.constant(np.arange(num_bins + 1) / num_bins, probability.dtype)
    nearest = tf.clip_by_value(tf.cast(probability * num_bins + 0.5, tf.int32), 0, num_bins)
    is_below = probability <= tf.gather(edges, nearest)
    return tf.clip_by_value(nearest - tf.cast(is_below, tf.int32), 0, num_bins - 1)


class BinnedError(ClassMetric):
    """Sums, in each bin, the count of rows and accuracy minus confidence."""

    def __init__(self, num_bins: int = 15, **kwargs: Any) -> None:
        require_count(num_bins=num_bins)
        self.num_bins = num_bins
        self.cells = self._cells()
        super().__init__(**kwargs)

    def _cells(self) -> int:
        return self.num_bins

    def _cell(self, classes: Classes) -> tf.Tensor:
        return bin_of(tf.reduce_max(classes.probabilities, -1), self.num_bins)

    def tally(self, y_true: Any, y_pred: Any) -> Tally:
        classes = self.classes(y_true, y_pred)
        confidence, correct = classes.top()
        return Tally.of(correct - confidence, cell=self._cell(classes))

    def summarise(self, mass: tf.Tensor, total: tf.Tensor) -> tf.Tensor:
        return super().summarise(mass, tf.abs(total))

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "num_bins": self.num_bins}


@register
class ExpectedCalibrationError(BinnedError):
    """The expected calibration error (ECE): the mean gap between confidence and accuracy. Lower is better.

    Rows are put into bins b by confidence (Naeini et al., 2015; Guo et al., 2017):

        ECE = Σ_b (n_b / n) |accuracy_b - confidence_b|

    Confidence is that of the top label, also for two classes: p(positive) = 0.1 is a confidence of 0.9 in the
    negative class. Bins have equal width and are closed on the right, with 0 in the first.

    Args:
        num_bins: the number of bins.
        **kwargs: those of `ClassMetric`, such as `from_logits`.
    """


@register
class MaximumCalibrationError(BinnedError):
    """The largest gap between confidence and accuracy in any non-empty bin of the ECE (Naeini et al., 2015).

    Args:
        num_bins: the number of bins.
        **kwargs: those of `ClassMetric`, such as `from_logits`.
    """

    def summarise(self, mass: tf.Tensor, total: tf.Tensor) -> tf.Tensor:
        keeps_nan = 0 * tf.reduce_sum(total, -1)
        return tf.reduce_max(tf.math.divide_no_nan(tf.abs(total), mass), -1) + keeps_nan


@register
class AdaptiveCalibrationError(BinnedError):
    """The ECE with the same number of rows in each bin (Nguyen and O'Connor, 2015).

    Use it when most confidences are near 1, and equal-width bins would put them all together. To keep memory
    constant, rows are ranked on a fine grid: two whose 1 - confidence is within 0.27% may tie. Tied rows are
    shared in proportion between the bins they straddle, so the order of the rows does not matter.

    Args:
        num_bins: the number of bins.
        **kwargs: those of `ClassMetric`, such as `from_logits`.
    """

    def _cells(self) -> int:
        return RANK_CELLS

    def _cell(self, classes: Classes) -> tf.Tensor:
        return rank_cell(classes.doubt())

    def summarise(self, mass: tf.Tensor, total: tf.Tensor) -> tf.Tensor:
        before, rows = tf.cumsum(mass, -1, exclusive=True), tf.reduce_sum(mass, -1, keepdims=True)
        below_edges = [
            tf.reduce_sum(
                total * tf.clip_by_value(tf.math.divide_no_nan(rows * edge - before, mass), 0, 1), -1
            )
            for edge in np.linspace(0, 1, self.num_bins + 1).tolist()
        ]
        running = tf.stack(below_edges, -1)
        return super().summarise(mass, running[..., 1:] - running[..., :-1])


@register
class ClasswiseCalibrationError(BinnedError):
    """The calibration error of every class's probability, not only the top one's (Kull et al., 2019).

        (1 / K) Σ_k Σ_b (n_kb / n) |frequency_kb - probability_kb|

    With two classes this is the ECE of the positive class, except for probabilities exactly on a bin's edge.

    Args:
        num_classes: K, the number of classes.
        num_bins: the number of bins for each class.
        **kwargs: those of `ClassMetric`, such as `from_logits`.
    """

    def __init__(self, num_classes: int, *, num_bins: int = 15, **kwargs: Any) -> None:
        require_count(num_classes=num_classes)
        self.num_classes = num_classes
        super().__init__(num_bins, **kwargs)

    def _cells(self) -> int:
        return self.num_classes * self.num_bins

    def tally(self, y_true: Any, y_pred: Any) -> Tally:
        labels, probabilities, _ = self.classes(y_true, y_pred)
        if labels.shape[-1] != self.num_classes:
            raise ValueError(f"Expected num_classes={self.num_classes} classes; got {labels.shape[-1]}.")
        cell = tf.range(self.num_classes) * self.num_bins + bin_of(probabilities, self.num_bins)
        return Tally.of(labels - probabilities, cell=cell)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "num_classes": self.num_classes}
