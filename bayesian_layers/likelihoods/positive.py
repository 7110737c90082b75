"""Counts, and amounts above zero. The network's first output for each target is a logarithm."""

from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp
from tensorflow_probability import distributions as tfd

from bayesian_layers._registry import LIKELIHOODS
from bayesian_layers.likelihoods import distributions
from bayesian_layers.likelihoods.base import Likelihood
from bayesian_layers.likelihoods.numeric import Numeric, positive
from bayesian_layers.likelihoods.support import COUNTS, POSITIVE

MAX_LOG = 30.0  # Its square's exponential still fits in float32.
MIN_SPREAD = 3e-3  # In the network's units. Without it, a spread could narrow for ever on a repeated value.
_NO_SPREAD = 1e-6  # A deviation this far below the mean is near float32's rounding.


class _Positive(Numeric):
    """The parameters are a size, target_scale · exp(output), and a relative spread, softplus(output)."""

    support, per_target = POSITIVE, 2

    def parameters(self, outputs: tf.Tensor, variance: tf.Tensor | None = None) -> tf.Tensor:
        log_size, *raw = tf.unstack(self.by_target(outputs), axis=-1)
        size = self.target_scale * tf.exp(
            tfp.math.clip_by_value_preserve_gradient(log_size, -MAX_LOG, MAX_LOG)
        )
        return tf.stack([size, *(positive(one, MIN_SPREAD) for one in raw)], -1)

    def with_moments(self, mean: tf.Tensor, variance: tf.Tensor) -> tf.Tensor:
        """The parameters that come closest to this mean and variance."""
        return tf.stack([mean, tf.maximum(tf.sqrt(variance) / mean, _NO_SPREAD)], -1)

    def widened(self, factor: float) -> tuple[Likelihood, Any]:
        """The draws' means are stretched on a log scale, where they stay above zero."""
        wider = self._wider_family()

        def widen(parameters: tf.Tensor, mean: tf.Tensor) -> tf.Tensor:
            shares = tf.nn.softmax(factor**0.5 * tf.math.log(self.mean(parameters)), 1)
            means = tf.maximum(shares * parameters.shape[1], 1e-6) * mean
            return wider.with_moments(means, factor * self.variance(parameters))

        return wider, widen

    def _wider_family(self) -> "_Positive":
        return self

    def observation_precision(self, outputs: tf.Tensor) -> tf.Tensor:
        parameters = self.parameters(outputs)
        return 1 / tf.reduce_mean(self.variance(parameters) / tf.square(self.mean(parameters)), -1)

    def scaling(self, y: np.ndarray) -> dict[str, Any]:
        return {"target_scale": np.where((mean := np.nanmean(y, 0)) > 0, mean, 1)}

    def standardised(self, y: np.ndarray) -> np.ndarray:
        return np.log((y + self.support.discrete / 2) / self.target_scale)


class _Counts(_Positive):
    support = COUNTS


@LIKELIHOODS.register("poisson")
class Poisson(_Counts):
    """For counts whose variance equals their mean. Its name is `"poisson"`.

    Most real counts vary more, and suit `NegativeBinomial`. The network outputs the logarithm of each rate.

    Args:
        target_scale: multiplies the rate. The targets' mean, which `scaled_to` sets, gives training a good
            start.
        ignore_nan: whether to treat a NaN target as missing, and leave it out. By default it is an error.
    """

    per_target = 1

    def distribution(self, parameters: tf.Tensor) -> tfd.Distribution:
        return distributions.Poisson(parameters[..., 0])

    def _wider_family(self) -> _Positive:
        with tf.init_scope():
            return NegativeBinomial(ignore_nan=self.ignore_nan)


@LIKELIHOODS.register("negative-binomial")
class NegativeBinomial(_Counts):
    """For counts, such as sales or visits. Its name is `"negative-binomial"`.

    The variance is mean + (spread · mean)². The network outputs the logarithms of the means, then the spreads
    before a softplus.

    Args:
        target_scale: multiplies the mean. The targets' mean, which `scaled_to` sets, gives training a good
            start.
        ignore_nan: whether to treat a NaN target as missing, and leave it out. By default it is an error.
    """

    def distribution(self, parameters: tf.Tensor) -> tfd.Distribution:
        return distributions.NegativeBinomial(*tf.unstack(parameters, axis=-1))

    def with_moments(self, mean: tf.Tensor, variance: tf.Tensor) -> tf.Tensor:
        return super().with_moments(mean, tf.maximum(variance - mean, 1e-20))


@LIKELIHOODS.register("gamma")
class Gamma(_Positive):
    """For amounts above zero, such as durations. Its name is `"gamma"`.

    The standard deviation is spread · mean. The network outputs the logarithms of the means, then the spreads
    before a softplus.

    Args:
        target_scale: multiplies the mean. The targets' mean, which `scaled_to` sets, gives training a good
            start.
        ignore_nan: whether to treat a NaN target as missing, and leave it out. By default it is an error.
    """

    def distribution(self, parameters: tf.Tensor) -> tfd.Distribution:
        return distributions.Gamma(*tf.unstack(parameters, axis=-1))


@LIKELIHOODS.register("log-normal")
class LogNormal(_Positive):
    """For amounts above zero with a long tail, such as prices. Its name is `"log-normal"`.

    The tail is heavier than `Gamma`'s. The network outputs the means of log y, then their standard deviations
    before a softplus.

    Args:
        target_scale: multiplies the median. The targets' median, which `scaled_to` sets, gives training a
            good start.
        ignore_nan: whether to treat a NaN target as missing, and leave it out. By default it is an error.
    """

    def distribution(self, parameters: tf.Tensor) -> tfd.Distribution:
        return distributions.LogNormal(*tf.unstack(parameters, axis=-1))

    def with_moments(self, mean: tf.Tensor, variance: tf.Tensor) -> tf.Tensor:
        square = tf.maximum(tf.math.log1p(variance / tf.square(mean)), _NO_SPREAD**2)
        return tf.stack([mean * tf.exp(-square / 2), tf.sqrt(square)], -1)

    def scaling(self, y: np.ndarray) -> dict[str, Any]:
        return super().scaling(np.nanmedian(y, 0, keepdims=True))
