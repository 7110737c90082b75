"""Metrics of a predictive distribution over numbers. Each averages over a row's outputs."""

from typing import Any

import numpy as np
import tensorflow as tf

from bayesian_layers._arguments import require_count
from bayesian_layers._config import register
from bayesian_layers.metrics.crps import crps
from bayesian_layers.metrics.streaming import StreamingMetric, Tally, as_float, predictive_of
from bayesian_layers.predictive import Predictive


def cdf_around(y: tf.Tensor, predictive: Predictive) -> tuple[tf.Tensor, tf.Tensor]:
    """P(Y < y) and P(Y ≤ y), which differ for counts, and at a hurdle's zero."""
    at_most = predictive.cdf(y)
    if predictive.likelihood.support.has_zero:
        return tf.where(y <= 0, 0 * at_most, at_most), at_most
    return predictive.cdf(y - 1) if predictive.likelihood.support.discrete else at_most, at_most


class RegressionMetric(StreamingMetric):
    """The base of the metrics for regression, which need the whole predictive distribution.

    Compile one into a `BayesianModel`, or pass a `Predictive` as `y_pred`. Each averages over a row's
    targets.

    Args:
        name: the metric's name in the logs.
        dtype: the type of its sums.
    """

    def entries(self, y: tf.Tensor, predictive: Predictive) -> tf.Tensor:
        """What is averaged, in the shape of the mean."""
        raise NotImplementedError

    def tally(self, y_true: Any, y_pred: Any) -> Tally:
        predictive = predictive_of(y_pred)
        if predictive is None or predictive.likelihood.is_classification:
            raise ValueError(
                f"{type(self).__name__} needs the predictive distribution of a regression; got "
                f"{'a plain tensor' if predictive is None else 'classes'}. Compile it into a "
                "BayesianModel with a likelihood for numbers, or pass `model.predictive(x)` as y_pred."
            )
        y = predictive.likelihood.targets(as_float(y_true, tf.float32), predictive.mean.shape)
        entries = tf.cast(self.entries(y, predictive), self.dtype)
        return Tally.of(entries, cell=tf.range(self.cells))


@register
class ContinuousRankedProbabilityScore(RegressionMetric):
    """The CRPS, which extends the absolute error to a predicted distribution. Lower is better.

    CRPS = E|Y - y| - E|Y - Y'| / 2, in the target's units (Gneiting and Raftery, 2007). It is exact for
    Normal likelihoods and their mixtures. For others it is integrated numerically to about 0.1%, which costs
    a few hundred evaluations of the CDF. The inputs and arguments are those of `RegressionMetric`.
    """

    def entries(self, y: tf.Tensor, predictive: Predictive) -> tf.Tensor:
        return crps(y, predictive)


@register
class IntervalCoverage(RegressionMetric):
    """The share of targets inside their prediction intervals. It should be near `level`.

    For counts it should be somewhat above, as the intervals are rounded outwards to whole numbers.

    Args:
        level: the level of the intervals, as in `Predictive.interval`.
        **kwargs: those of `RegressionMetric`.
    """

    def __init__(self, level: float = 0.9, **kwargs: Any) -> None:
        if not 0 < level < 1:
            raise ValueError(f"Expected `level` between 0 and 1, such as 0.9; got {level!r}.")
        super().__init__(**kwargs)
        self.level = level

    def entries(self, y: tf.Tensor, predictive: Predictive) -> tf.Tensor:
        below, at_most = cdf_around(y, predictive)
        return (1 - _under(at_most, (1 - self.level) / 2)) * _under(below, (1 + self.level) / 2)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "level": self.level}


@register
class Sharpness(RegressionMetric):
    """The typical size of the error bars: the root of the mean predicted variance, in the target's units.

    For a calibrated model it is near the RMSE. The inputs and arguments are those of `RegressionMetric`.
    """

    def entries(self, y: tf.Tensor, predictive: Predictive) -> tf.Tensor:
        return predictive.variance

    def summarise(self, mass: tf.Tensor, total: tf.Tensor) -> tf.Tensor:
        return tf.sqrt(super().summarise(mass, total))


@register
class RegressionCalibrationError(RegressionMetric):
    """The calibration error of a regression: how far its quantiles are from covering what they claim.

        mean_j |share of targets below the predicted p_j-quantile - p_j|,    p_j = j / (num_levels + 1)

    It is the error of Kuleshov et al. (2018) with absolute gaps in place of squares, so it reads like the
    ECE. For counts it takes the expectation of the randomised PIT (Czado et al., 2009), and so needs no seed.

    Args:
        num_levels: the number of quantiles to check.
        **kwargs: those of `RegressionMetric`.
    """

    def __init__(self, num_levels: int = 19, **kwargs: Any) -> None:
        require_count(num_levels=num_levels)
        self.cells = num_levels
        super().__init__(**kwargs)

    def entries(self, y: tf.Tensor, predictive: Predictive) -> tf.Tensor:
        levels = np.arange(1, self.cells + 1, dtype=np.float32) / (self.cells + 1)
        below, at_most = (part[..., None] for part in cdf_around(y, predictive))
        share = tf.clip_by_value((levels - below) / tf.maximum(at_most - below, 1e-12), 0, 1)
        return share + 0 * at_most - levels

    def summarise(self, mass: tf.Tensor, total: tf.Tensor) -> tf.Tensor:
        return super().summarise(mass, tf.abs(total))

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "num_levels": self.cells}


def _under(values: tf.Tensor, limit: Any) -> tf.Tensor:
    """1 or 0, and NaN for NaN."""
    return tf.cast(values < limit, values.dtype) + 0 * values
