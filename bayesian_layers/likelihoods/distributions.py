"""TFP's distributions, with densities, gradients and CDFs that hold in float32 at any size."""

import math
from typing import Any

import tensorflow as tf
import tensorflow_probability as tfp
from tensorflow_probability import distributions as tfd

from bayesian_layers._compat.private import is_recording
from bayesian_layers.likelihoods.special import (
    HALF_LOG_TWO_PI,
    Ratio,
    incomplete_beta,
    incomplete_gamma,
    stirling_error,
    student_t_cdf,
)


def _log_peak(count: tf.Tensor) -> tf.Tensor:
    """The log probability of a count above zero, under the Poisson distribution that has it as its rate."""
    return -stirling_error(count) - tf.math.log(count) / 2 - HALF_LOG_TWO_PI


def _above_zero(y: tf.Tensor) -> tf.Tensor:
    """y, with 1 wherever a formula for positive values is not used."""
    return tf.where(y <= 0, 1.0, y)


def _for_counts(y: tf.Tensor, at_zero: tf.Tensor, above_zero: tf.Tensor) -> tf.Tensor:
    return tf.where(y < 0, -math.inf, tf.where(tf.equal(y, 0), at_zero, above_zero))


class Poisson(tfd.Poisson):
    def _log_prob(self, y: tf.Tensor) -> tf.Tensor:
        count = _above_zero(y)
        return _for_counts(y, -self.rate, _log_peak(count) - count * Ratio.of(self.rate, count).deviance())

    def _cdf(self, y: tf.Tensor) -> tf.Tensor:
        count = tf.floor(tf.maximum(y, 0.0))
        ratio = Ratio.of(self.rate, count + 1, self.rate - count - 1)
        return tf.where(y < 0, 0.0, incomplete_gamma(count + 1, self.rate, ratio, upper=True))


class StudentT(tfd.StudentT):
    def _log_prob(self, y: tf.Tensor) -> tf.Tensor:
        df, half = self.df, self.df / 2
        peak = stirling_error(half + 0.5) - stirling_error(half) + half * tf.math.log1p(1 / df) - 0.5
        fall = (half + 0.5) * tfp.math.log1psquare((y - self.loc) / self.scale * tf.math.rsqrt(df))
        return peak - fall - tf.math.log(self.scale) - HALF_LOG_TWO_PI

    def _cdf(self, y: tf.Tensor) -> tf.Tensor:
        if is_recording():  # TFP's is far slower, but has a gradient everywhere.
            return super()._cdf(y)
        return student_t_cdf((y - self.loc) / self.scale, self.df)


class _BySizeAndSpread:
    """Keeps the likelihood's own two parameters, which those of TFP's class would round."""

    def __init__(
        self, size: tf.Tensor, spread: tf.Tensor, validate_args: bool = False, name: str = ""
    ) -> None:
        self.size, self.spread = tf.convert_to_tensor(size), tf.convert_to_tensor(spread)
        super().__init__(**self._tfp_arguments(), name=name or type(self).__name__)  # type: ignore[call-arg]
        self._parameters = {"size": size, "spread": spread, "validate_args": validate_args, "name": name}

    def _tfp_arguments(self) -> dict[str, Any]:
        raise NotImplementedError

    @classmethod
    def _parameter_properties(cls, dtype: Any, num_classes: Any = None) -> dict[str, Any]:
        return {"size": tfp.util.ParameterProperties(), "spread": tfp.util.ParameterProperties()}


class NegativeBinomial(_BySizeAndSpread, tfd.NegativeBinomial):
    """The mean is `size`, and the variance is size + (spread · size)²."""

    def _tfp_arguments(self) -> dict[str, Any]:
        return {
            "total_count": 1 / tf.square(self.spread),
            "logits": tf.math.log(self.size) + 2 * tf.math.log(self.spread),
            "require_integer_total_count": False,
        }

    def _mean(self, logits: Any = None) -> tf.Tensor:
        return self.size + tf.zeros_like(self.spread)

    def _variance(self) -> tf.Tensor:
        return self.size + tf.square(self.spread * self.size)

    def _ratios(self, count: tf.Tensor, surplus: tf.Tensor) -> tuple[Ratio, Ratio]:
        """The expected successes and failures over those seen, for `count` = size + `surplus` failures."""
        shape, mean = self.total_count, self.size
        successes = Ratio.of(shape + count, shape + mean, surplus)
        log_failures = tf.math.log1p(shape / count) - tf.math.log1p(shape / mean)
        return successes, Ratio(-successes.excess * (shape / count), log_failures)

    def _log_prob(self, y: tf.Tensor) -> tf.Tensor:
        shape, count = self.total_count, _above_zero(y)
        successes, failures = self._ratios(count, count - self.size)
        peak = _log_peak(count) - tf.math.log1p(count / shape) / 2
        peak += stirling_error(shape + count) - stirling_error(shape)
        deviance = shape * successes.deviance() + count * failures.deviance()
        return _for_counts(y, -shape * tf.math.log1p(self.size / shape), peak - deviance)

    def _cdf(self, y: tf.Tensor) -> tf.Tensor:
        shape, count = self.total_count, tf.floor(tf.maximum(y, 0.0))
        ratios = self._ratios(count + 1, count - self.size + 1)
        return tf.where(y < 0, 0.0, incomplete_beta(shape, count + 1, shape / self.size, ratios))


class Gamma(_BySizeAndSpread, tfd.Gamma):
    """The mean is `size`, and the standard deviation is spread · size."""

    def _tfp_arguments(self) -> dict[str, Any]:
        shape = 1 / tf.square(self.spread)
        return {"concentration": shape, "rate": shape / self.size}

    def _mean(self) -> tf.Tensor:
        return self.size + tf.zeros_like(self.spread)

    def _variance(self) -> tf.Tensor:
        return tf.square(self.spread * self.size)

    def _log_prob(self, y: tf.Tensor) -> tf.Tensor:
        shape, amount = self.concentration, _above_zero(y)
        peak = _log_peak(shape) + tf.math.log(shape) - tf.math.log(amount)
        return tf.where(y <= 0, -math.inf, peak - shape * Ratio.of(amount, self.size).deviance())

    def _cdf(self, y: tf.Tensor) -> tf.Tensor:
        shape, amount = self.concentration, _above_zero(y)
        ratio, x = Ratio.of(amount, self.size), amount * self.rate
        # A skewed gamma has much of its mass where x underflows. The first term of the series is exact there.
        log_x = tf.minimum(ratio.rough_log + tf.math.log(shape), 0.0)
        first_term = tf.exp(shape * log_x - tf.math.lgamma(shape + 1))
        found = tf.where(x < 1e-10, first_term, incomplete_gamma(shape, x, ratio))
        return tf.where(y <= 0, 0.0, found)


class LogNormal(_BySizeAndSpread, tfd.LogNormal):
    """The median is `size`, and the standard deviation of log y is `spread`."""

    def _tfp_arguments(self) -> dict[str, Any]:
        return {"loc": tf.math.log(self.size), "scale": self.spread}

    def _mean(self) -> tf.Tensor:
        return self.size * tf.exp(tf.square(self.spread) / 2)

    def _variance(self) -> tf.Tensor:
        return tf.square(self._mean()) * tf.math.expm1(tf.square(self.spread))

    def _score(self, y: tf.Tensor) -> tf.Tensor:
        return Ratio.of(_above_zero(y), self.size).log() / self.spread

    def _log_prob(self, y: tf.Tensor) -> tf.Tensor:
        log_width = tf.math.log(self.spread) + tf.math.log(_above_zero(y)) + HALF_LOG_TWO_PI
        return tf.where(y <= 0, -math.inf, -tf.square(self._score(y)) / 2 - log_width)

    def _cdf(self, y: tf.Tensor) -> tf.Tensor:
        return tf.where(y <= 0, 0.0, tf.math.erfc(-self._score(y) / math.sqrt(2)) / 2)


def log_normal_by_mean(mean: tf.Tensor, spread: tf.Tensor) -> LogNormal:
    """The one whose standard deviation is spread · mean."""
    square = tf.square(spread)
    return LogNormal(mean * tf.math.rsqrt(1 + square), tf.sqrt(tf.math.log1p(square)))
