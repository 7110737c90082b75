"""Quantile regression, which assumes no shape of the noise."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp
from scipy import special
from tensorflow_probability import distributions as tfd

from bayesian_layers._registry import LIKELIHOODS
from bayesian_layers.likelihoods.numeric import RealValued, positive

LEVELS = (0.025, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.975)


@LIKELIHOODS.register("quantiles")
class Quantiles(RealValued):
    """For quantile regression, which assumes no shape of the noise. Its name is `"quantiles"`.

    Training minimises the sum of the levels' pinball losses (Koenker and Bassett, 1978). The network outputs
    one number for every target at the lowest level, then at the next, and so on. The middle level's number is
    that quantile itself. The others give the gaps to their neighbours, so quantiles never cross.

    The distribution is interpolated between the levels, and has exponential tails beyond them. The mean, the
    variance and the NLL are those of this distribution.

    Args:
        levels: two or more increasing probabilities. By default 13, from 0.025 to 0.975.
        **kwargs: `target_mean`, `target_scale` and `ignore_nan`, as in `Gaussian`.
    """

    trains_on_density = False

    def __init__(self, levels: Sequence[float] = LEVELS, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.levels, self.per_target = tuple(map(float, levels)), len(levels)
        if len(levels) < 2 or not (np.diff([0, *self.levels, 1]) > 0).all():
            raise ValueError(f"Expected two or more rising `levels` between 0 and 1. Received: {levels!r}")

    def standard_parts(self, outputs: tf.Tensor) -> tuple[tf.Tensor, ...]:
        raw, middle = self.by_target(outputs), self.per_target // 2
        # Outputs of 0 give a bell of about the standardised targets' width.
        gaps = np.diff(special.ndtri(self.levels)).astype(np.float32)
        down = tf.cumsum(gaps[:middle] * positive(raw[..., :middle]), -1, reverse=True)
        up = tf.cumsum(gaps[middle:] * positive(raw[..., middle + 1 :]), -1)
        centre = raw[..., middle : middle + 1]
        return centre - down, centre, centre + up

    def part_sizes(self, count: int) -> tuple[int, int]:
        return count, 0

    def with_noise_scaled(self, parameters: tf.Tensor, factor: Any) -> tf.Tensor:
        centre = parameters[..., self.per_target // 2, None]
        return centre + tf.convert_to_tensor(factor)[..., None] * (parameters - centre)

    def distribution(self, parameters: tf.Tensor) -> tfd.Distribution:
        return ThroughQuantiles(parameters, tuple(self.levels))

    def training_log_probs(self, parameters: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        errors, levels = y[..., None] - parameters, np.array(self.levels, np.float32)
        return -tf.reduce_sum(tf.maximum(levels * errors, (levels - 1) * errors), -1) / self.target_scale

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "levels": list(self.levels)}


class ThroughQuantiles(tfd.Distribution):
    """g(Z) for a standard logistic Z, where g is piecewise linear through (logit(level), quantile).

    Args:
        quantiles: `[..., levels]`, rising.
    """

    def __init__(
        self,
        quantiles: tf.Tensor,
        levels: tuple[float, ...],
        validate_args: bool = False,
        name: str = "ThroughQuantiles",
    ) -> None:
        parameters = dict(locals())
        self.quantiles, self._levels = tf.convert_to_tensor(quantiles), levels
        super().__init__(
            self.quantiles.dtype, tfd.FULLY_REPARAMETERIZED, validate_args, True, parameters, name=name
        )

    @classmethod
    def _parameter_properties(cls, dtype: Any, num_classes: Any = None) -> dict[str, Any]:
        return {"quantiles": tfp.util.ParameterProperties(event_ndims=1)}

    def _event_shape(self) -> tf.TensorShape:
        return tf.TensorShape([])

    def _gaps(self) -> tf.Tensor:
        return tf.maximum(self.quantiles[..., 1:] - self.quantiles[..., :-1], 1e-20)

    def _logit_and_slope(self, y: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """The inverse of g, and its derivative."""
        knots, gaps = special.logit(np.array(self._levels, np.float32)), self._gaps()
        shares = (y[..., None] - self.quantiles[..., :-1]) / gaps
        logit = knots[0] + tf.reduce_sum(_clipped(shares) * np.diff(knots), -1)
        piece = tf.reduce_sum(tf.cast(y[..., None] >= self.quantiles[..., 1:-1], tf.int32), -1)
        return logit, tf.reduce_sum(tf.one_hot(piece, len(knots) - 1) * np.diff(knots) / gaps, -1)

    def _cdf(self, y: tf.Tensor) -> tf.Tensor:
        return tf.sigmoid(self._logit_and_slope(y)[0])

    def _log_prob(self, y: tf.Tensor) -> tf.Tensor:
        logit, slope = self._logit_and_slope(y)
        return tf.math.log_sigmoid(logit) + tf.math.log_sigmoid(-logit) + tf.math.log(slope)

    def _quantile(self, probability: tf.Tensor) -> tf.Tensor:
        return self.quantiles[..., 0] + tf.reduce_sum(_shares(probability, self._levels) * self._gaps(), -1)

    def _sample_n(self, n: Any, seed: Any = None) -> tf.Tensor:
        uniform = tfd.Uniform(tf.fill(self.batch_shape_tensor(), 1e-7), 1 - 1e-7)
        return self._quantile(uniform.sample(n, seed))

    def _mean(self) -> tf.Tensor:
        return self.quantiles[..., 0] + tf.reduce_sum(self._gaps() * _moments_of_shares(self._levels)[0], -1)

    def _variance(self) -> tf.Tensor:
        gaps = self._gaps()
        return tf.reduce_sum(tf.tensordot(gaps, _moments_of_shares(self._levels)[1], 1) * gaps, -1)


def _clipped(shares: tf.Tensor) -> tf.Tensor:
    """How much of each gap has been crossed: from 0 to 1, except that the outer two go on into the tails."""
    inner = shares.shape[-1] - 1
    return tf.minimum(tf.maximum(shares, [-1e30] + [0.0] * inner), [1.0] * inner + [1e30])


def _shares(probability: tf.Tensor, levels: tuple[float, ...]) -> tf.Tensor:
    knots, logit = special.logit(np.array(levels, np.float32)), tf.math.log(probability / (1 - probability))
    return _clipped((logit[..., None] - knots[:-1]) / np.diff(knots))


@functools.cache
def _moments_of_shares(levels: tuple[float, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Their mean and covariance under Z, by quadrature. g(Z) is linear in them."""
    knots, z = special.logit(levels), np.linspace(-30, 30, 30_001)
    with tf.init_scope():
        shares = _clipped(tf.constant((z[:, None] - knots[:-1]) / np.diff(knots), tf.float32)).numpy()
    density = special.expit(z) * special.expit(-z)
    covariance = np.atleast_2d(np.cov(shares.T, aweights=density, bias=True))
    return np.average(shares, 0, density).astype(np.float32), covariance.astype(np.float32)
