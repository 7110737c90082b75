"""Counts, and amounts above zero. The network's first output for each target is a logarithm."""

from typing import Any, ClassVar

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp
from tensorflow_probability import distributions as tfd

from bayesian_layers._config import register
from bayesian_layers._inputs.origins import origin_for
from bayesian_layers._registry import LIKELIHOODS
from bayesian_layers.likelihoods import distributions
from bayesian_layers.likelihoods.base import Likelihood
from bayesian_layers.likelihoods.numeric import Numeric, positive
from bayesian_layers.likelihoods.support import COUNTS, POSITIVE

MAX_LOG = 30.0  # Its square's exponential still fits in float32.
MIN_SPREAD = 3e-3  # In the network's units. Without it, a spread could narrow for ever on a repeated value.
_NO_SPREAD = 1e-6  # A deviation this far below the mean is near float32's rounding.
_WIDE_ENOUGH = 0.25  # Targets whose deviation is this share of their mean need no `target_spread`.
# Amounts that float32 would blur are measured from this many deviations below their mean. That far from its
# end, each family is as nearly Normal as it is at the true distance.
_ORIGIN_DEVIATIONS = 1000
LOG_OF_ZERO = -1e6  # Added to an output, it makes the mean exactly 0.
_NOTHING = 1e-18  # Stands for that 0 among the parameters, whose logarithms must be finite.


def exponential(logs: tf.Tensor, scale: np.ndarray) -> tf.Tensor:
    """scale · exp(logs), within what float32 can square."""
    values = tf.exp(tfp.math.clip_by_value_preserve_gradient(logs, -MAX_LOG, MAX_LOG)) * scale
    return tf.where(logs < LOG_OF_ZERO / 2, _NOTHING, values)


class LogLinked(Numeric):
    """The parameters are a size, target_scale · exp(output), and a relative spread, softplus(output).

    For targets that vary little for their size, such as 90 ± 1, the scaling's `target_spread` is below 1. It
    multiplies the first output and the spread, so that the network still works near 1.
    """

    support, per_target, learns_noise = POSITIVE, 2, True
    no_scaling: ClassVar[dict[str, float]] = Numeric.no_scaling | {"target_spread": 1.0}
    target_spread: np.ndarray
    _exposed = 0  # Which of a target's parameters an exposure multiplies.

    def parameters(self, outputs: tf.Tensor, variance: tf.Tensor | None = None) -> tf.Tensor:
        log_size, *raw = tf.unstack(self.by_target(outputs), axis=-1)
        spreads = (positive(one, MIN_SPREAD) * (self.target_spread * self.noise_factor) for one in raw)
        return tf.stack([exponential(log_size * self.target_spread, self.target_scale), *spreads], -1)

    def mean(self, parameters: tf.Tensor) -> tf.Tensor:
        return tf.where(parameters[..., self._exposed] < 100 * _NOTHING, 0.0, super().mean(parameters))

    def offsets(self, targets: int) -> np.ndarray:
        """What to add to each of the network's outputs, to raise the logarithm of every mean by 1."""
        found = np.zeros((self.per_target, targets))
        found[self._exposed] = 1 / self.target_spread
        return found.ravel()

    def with_noise_scaled(self, parameters: tf.Tensor, factor: Any) -> tf.Tensor:
        size, spread, *others = tf.unstack(parameters, axis=-1)
        return tf.stack([size, spread * factor, *others], -1)

    def with_moments(self, mean: tf.Tensor, variance: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
        """The parameters that come closest to this mean and variance. Any others are as in `like`."""
        return tf.stack([mean, tf.maximum(tf.sqrt(variance) / mean, _NO_SPREAD)], -1)

    def widened(self, factor: Any) -> tuple[Likelihood, Any]:
        """The draws' means are stretched on a log scale, where they stay above zero."""
        wider = self._wider_family()

        def widen(parameters: tf.Tensor, mean: tf.Tensor) -> tf.Tensor:
            own = self.distribution(parameters).mean()
            mean = tf.where(mean > 0, mean, own)
            shares = tf.nn.softmax(factor**0.5 * tf.math.log(own / mean), 1)
            means = tf.maximum(shares * parameters.shape[1], 1e-6) * mean
            return wider.with_moments(means, factor * self.variance(parameters), parameters)

        return wider, widen

    def blurred(self, parameters: tf.Tensor, shift: Any, variance: Any) -> tuple[Likelihood, tf.Tensor]:
        """The mean is multiplied by exp(shift), and by a log-normal noise whose mean is 1."""
        size, *others = tf.unstack(parameters, axis=-1)
        square = tf.square(others[0] if others else _NO_SPREAD * tf.ones_like(size))
        spread = tf.sqrt(square + (1 + square) * (tf.exp(variance) - 1))
        size = tf.where(size < 100 * _NOTHING, size, size * tf.exp(shift))
        return self._wider_family(), tf.stack([size, spread, *others[1:]], -1)

    def _wider_family(self) -> "LogLinked":
        return self

    def observation_precision(self, outputs: tf.Tensor) -> tf.Tensor:
        parameters = self.parameters(outputs)
        units = self.mean(parameters) * self.target_spread
        return 1 / tf.reduce_mean(self.variance(parameters) / tf.square(units), -1)

    def scaling(self, y: np.ndarray) -> dict[str, Any]:
        origin: Any
        mean, deviation, origin = np.nanmean(y, 0), np.nanstd(y, 0), 0.0
        if self.support.discrete:
            deviation = np.maximum(deviation, np.sqrt(np.abs(mean)))  # No count is predicted more finely.
        else:
            origin = np.where(origin_for(mean, deviation) > 0, mean - _ORIGIN_DEVIATIONS * deviation, 0)
        scale = self._typical(y - origin)
        scale = np.where(scale > 0, scale, 1)
        spread = deviation / scale / _WIDE_ENOUGH
        is_narrow = (spread > _NO_SPREAD) & (spread < 1)
        return {"origin": origin, "target_scale": scale, "target_spread": np.where(is_narrow, spread, 1)}

    def _typical(self, y: np.ndarray) -> np.ndarray:
        """The size that suits all the targets."""
        return np.nanmean(y, 0)

    def standardised(self, y: np.ndarray) -> np.ndarray:
        return np.log((y + self.support.discrete / 2) / self.target_scale) / self.target_spread


class _Counts(LogLinked):
    support = COUNTS


@LIKELIHOODS.register("poisson")
class Poisson(_Counts):
    """For counts whose variance equals their mean. Its name is `"poisson"`.

    Most real counts vary more, and suit `NegativeBinomial`. The network outputs the logarithm of each rate.

    Args:
        target_scale: multiplies the rate. By default a new network's first `fit` sets it to the targets'
            mean.
        ignore_nan: whether to treat a NaN target as missing, and leave it out. By default it is an error.
    """

    per_target, learns_noise = 1, False

    def distribution(self, parameters: tf.Tensor) -> tfd.Distribution:
        return distributions.Poisson(parameters[..., 0])

    def _wider_family(self) -> LogLinked:
        with tf.init_scope():
            return NegativeBinomial(ignore_nan=self.ignore_nan)


@LIKELIHOODS.register("negative-binomial")
class NegativeBinomial(_Counts):
    """For counts, such as sales or visits. Its name is `"negative-binomial"`.

    The variance is mean + (spread · mean)². The network outputs the logarithms of the means, then the spreads
    before a softplus.

    Args:
        target_scale: multiplies the mean. By default a new network's first `fit` sets it to the targets'
            mean.
        ignore_nan: whether to treat a NaN target as missing, and leave it out. By default it is an error.
    """

    def distribution(self, parameters: tf.Tensor) -> tfd.Distribution:
        return distributions.NegativeBinomial(*tf.unstack(parameters, axis=-1))

    def with_moments(self, mean: tf.Tensor, variance: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
        return super().with_moments(mean, tf.maximum(variance - mean, 1e-20), like)


@LIKELIHOODS.register("gamma")
class Gamma(LogLinked):
    """For amounts above zero, such as durations. Its name is `"gamma"`.

    The standard deviation is spread · mean. The network outputs the logarithms of the means, then the spreads
    before a softplus.

    Args:
        target_scale: multiplies the mean. By default a new network's first `fit` sets it to the targets'
            mean.
        ignore_nan: whether to treat a NaN target as missing, and leave it out. By default it is an error.
    """

    def distribution(self, parameters: tf.Tensor) -> tfd.Distribution:
        return distributions.Gamma(*tf.unstack(parameters, axis=-1))


@register
class LogNormalByMean(LogLinked):
    """A log-normal with the parameters of `Gamma`. That one's NLL fits the mean; this has a longer tail."""

    def distribution(self, parameters: tf.Tensor) -> tfd.Distribution:
        return distributions.log_normal_by_mean(*tf.unstack(parameters, axis=-1))


@LIKELIHOODS.register("log-normal")
class LogNormal(LogLinked):
    """For amounts above zero with a long tail, such as prices. Its name is `"log-normal"`.

    The tail is heavier than `Gamma`'s. The network outputs the means of log y, then their standard deviations
    before a softplus.

    Args:
        target_scale: multiplies the median. By default a new network's first `fit` sets it to the
            targets' median.
        ignore_nan: whether to treat a NaN target as missing, and leave it out. By default it is an error.
    """

    def distribution(self, parameters: tf.Tensor) -> tfd.Distribution:
        return distributions.LogNormal(*tf.unstack(parameters, axis=-1))

    def blurred(self, parameters: tf.Tensor, shift: Any, variance: Any) -> tuple[Likelihood, tf.Tensor]:
        size, spread = tf.unstack(parameters, axis=-1)
        size = tf.where(size < 100 * _NOTHING, size, size * tf.exp(shift - variance / 2))
        return self, tf.stack([size, tf.sqrt(tf.square(spread) + variance)], -1)

    def with_moments(self, mean: tf.Tensor, variance: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
        square = tf.maximum(tf.math.log1p(variance / tf.square(mean)), _NO_SPREAD**2)
        return tf.stack([mean * tf.exp(-square / 2), tf.sqrt(square)], -1)

    def _typical(self, y: np.ndarray) -> np.ndarray:
        return np.nanmedian(y, 0)
