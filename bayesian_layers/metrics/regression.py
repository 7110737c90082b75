"""Metrics of a predictive distribution over real targets. Each averages over a row's outputs."""

import math
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow_probability import distributions as tfd

from bayesian_layers._config import register, require_count
from bayesian_layers.metrics.streaming import StreamingMetric, Tally, as_float, predictive_of
from bayesian_layers.predictive import Predictive

_BLOCK = 32  # Components paired at a time, so that a long chain of samples needs no square array.


def normal_components(predictive: Predictive) -> tfd.Normal | None:
    """The mixture's parts, `[rows, components, ...]`, if they are Normal."""
    components = predictive.likelihood.distribution(predictive.parameters.components)
    return components if isinstance(components, tfd.Normal) else None


class RegressionMetric(StreamingMetric):
    """Needs a whole `Predictive`: compile it into a `BayesianModel`, or pass one as `y_pred`."""

    def entries(self, y: tf.Tensor, predictive: Predictive) -> tf.Tensor:
        """What is averaged, in the shape of the mean."""
        raise NotImplementedError

    def tally(self, y_true: Any, y_pred: Any) -> Tally:
        predictive = predictive_of(y_pred)
        if predictive is None or predictive.likelihood.is_classification:
            raise ValueError(
                f"{type(self).__name__} needs the predictive distribution of a regression; got "
                f"{'a plain tensor' if predictive is None else 'classes'}. Compile it into a "
                "BayesianModel with a Gaussian likelihood, or pass `model.predictive(x)` as y_pred."
            )
        y = predictive.likelihood.targets(as_float(y_true, tf.float32), predictive.mean.shape)
        entries = tf.cast(self.entries(y, predictive), self.dtype)
        return Tally.of(entries, cell=tf.range(self.cells))


@register
class ContinuousRankedProbabilityScore(RegressionMetric):
    """CRPS = E|Y - y| - E|Y - Y'| / 2, in the target's units (Gneiting and Raftery, 2007).

    It is exact for the mixture of Normals (Grimit et al., 2006), and the absolute error of a point forecast.
    """

    def entries(self, y: tf.Tensor, predictive: Predictive) -> tf.Tensor:
        if (normals := normal_components(predictive)) is None:
            raise ValueError(
                f"The CRPS needs a Normal likelihood; got {type(predictive.likelihood).__name__}."
            )
        loc, variance = normals.mean(), normals.variance()
        count, spread = loc.shape[1], 0.0
        for start in range(0, count, _BLOCK):
            block = (slice(None), slice(start, start + _BLOCK), None)
            pairs = _mean_absolute(loc[block] - loc[:, None], variance[block] + variance[:, None])
            spread += tf.reduce_sum(pairs, [1, 2])
        return tf.reduce_mean(_mean_absolute(y[:, None] - loc, variance), 1) - spread / (2 * count**2)


def _mean_absolute(mean: tf.Tensor, variance: tf.Tensor) -> tf.Tensor:
    """E|Z| for Z ~ N(mean, variance)."""
    width = tf.sqrt(2 * variance)
    return mean * tf.math.erf(mean / width) + width / math.sqrt(math.pi) * tf.exp(-tf.square(mean / width))


@register
class IntervalCoverage(RegressionMetric):
    """The share of targets inside the mixture's central interval at `level`. It should be near `level`."""

    def __init__(self, level: float = 0.9, **kwargs: Any) -> None:
        if not 0 < level < 1:
            raise ValueError(f"Expected `level` between 0 and 1, such as 0.9; got {level!r}.")
        super().__init__(**kwargs)
        self.level = level

    def entries(self, y: tf.Tensor, predictive: Predictive) -> tf.Tensor:
        return _at_most(tf.abs(2 * predictive.cdf(y) - 1), self.level)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "level": self.level}


@register
class Sharpness(RegressionMetric):
    """The root of the mean predictive variance, in the target's units. If calibrated, it is near the RMSE."""

    def entries(self, y: tf.Tensor, predictive: Predictive) -> tf.Tensor:
        return predictive.variance

    def summarise(self, mass: tf.Tensor, total: tf.Tensor) -> tf.Tensor:
        return tf.sqrt(super().summarise(mass, total))


@register
class RegressionCalibrationError(RegressionMetric):
    """mean_j |share of targets below the predicted p_j-quantile - p_j|, with p_j = j / (num_levels + 1).

    It is the error of Kuleshov et al. (2018) with absolute gaps for their squares, so it reads like the ECE.
    """

    def __init__(self, num_levels: int = 19, **kwargs: Any) -> None:
        require_count(num_levels=num_levels)
        self.cells = num_levels
        super().__init__(**kwargs)

    def entries(self, y: tf.Tensor, predictive: Predictive) -> tf.Tensor:
        levels = np.arange(1, self.cells + 1, dtype=np.float32) / (self.cells + 1)
        return _at_most(predictive.cdf(y)[..., None], levels) - levels

    def summarise(self, mass: tf.Tensor, total: tf.Tensor) -> tf.Tensor:
        return super().summarise(mass, tf.abs(total))

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "num_levels": self.cells}


def _at_most(values: tf.Tensor, limit: Any) -> tf.Tensor:
    """1 or 0, and NaN for NaN."""
    return tf.cast(values <= limit, values.dtype) + 0 * values
