"""Special functions that keep their accuracy in float32 when their arguments are in the millions.

The textbook formulas subtract terms such as y·log(rate) and log(y!), which are then millions of times larger
than their difference. These are written in terms of that difference (Loader, 2000; Temme, 1979).
"""

import math
from typing import NamedTuple

import tensorflow as tf
import tensorflow_probability as tfp

from bayesian_layers._compat.private import is_recording

HALF_LOG_TWO_PI = math.log(2 * math.pi) / 2
_NEAR_ONE = 0.25  # A ratio this close to 1 goes by a series.
_SERIES = [(-1) ** (power + 1) * 2 / (power + 3) for power in reversed(range(11))]
_STIRLING_FROM = 6.0
_LARGE, _HUGE = 20.0, 100.0  # The shapes from which the asymptotic forms of a CDF are the more accurate.


class Ratio(NamedTuple):
    """A ratio r above zero, as r - 1 and log r. The first is precise near 1, and the second elsewhere."""

    excess: tf.Tensor
    rough_log: tf.Tensor

    @classmethod
    def of(cls, top: tf.Tensor, bottom: tf.Tensor, difference: tf.Tensor | None = None) -> "Ratio":
        """top / bottom. Give their `difference` if it is known more precisely than they are."""
        difference = top - bottom if difference is None else difference
        return cls(difference / bottom, tf.math.log(top) - tf.math.log(bottom))

    def _near_one(self) -> tuple[tf.Tensor, tf.Tensor]:
        """Where the series holds, and the excess there. It is 0 elsewhere, to keep gradients finite."""
        is_near = tf.abs(self.excess) < _NEAR_ONE
        return is_near, tf.where(is_near, self.excess, 0.0)

    def log(self) -> tf.Tensor:
        is_near, excess = self._near_one()
        return tf.where(is_near, tf.math.log1p(excess), self.rough_log)

    def deviance(self) -> tf.Tensor:
        """r - 1 - log r."""
        is_near, excess = self._near_one()
        series = tf.square(excess) / 2 * (1 + excess * tf.math.polyval(_SERIES, excess))
        return tf.where(is_near, series, self.excess - self.rough_log)

    def cubic_term(self) -> tf.Tensor:
        """The c for which the deviance is (r - 1)² / 2 · (1 + c · (r - 1)). It is -2/3 at r = 1."""
        is_near, near = self._near_one()
        far = tf.where(is_near, 1.0, self.excess)
        return tf.where(is_near, tf.math.polyval(_SERIES, near), (2 * self.deviance() / far / far - 1) / far)


def stirling_error(n: tf.Tensor) -> tf.Tensor:
    """log(n!) less Stirling's approximation of it, for n above zero."""
    is_small = n < _STIRLING_FROM
    small, inverse = tf.where(is_small, n, 1.0), 1 / tf.where(is_small, 1.0, n)
    direct = tf.math.lgamma(small + 1) - (small + 0.5) * tf.math.log(small) + small - HALF_LOG_TWO_PI
    series = inverse * tf.math.polyval([1 / 1260, -1 / 360, 1 / 12], tf.square(inverse))
    return tf.where(is_small, direct, series)


def incomplete_gamma(shape: tf.Tensor, x: tf.Tensor, ratio: Ratio, *, upper: bool = False) -> tf.Tensor:
    """The regularised incomplete gamma function P(shape, x), or 1 - P. `ratio` is x / shape."""
    is_large = shape >= _LARGE
    direct = (tf.math.igammac if upper else tf.math.igamma)(tf.where(is_large, 1.0, shape), x)
    root = tf.sqrt(shape)
    asymptotic = _nearly_normal(
        root * ratio.excess, shape * ratio.deviance(), ratio.cubic_term() / root, upper
    )
    return tf.where(is_large, asymptotic, direct)


def incomplete_beta(a: tf.Tensor, b: tf.Tensor, odds: tf.Tensor, ratios: tuple[Ratio, Ratio]) -> tf.Tensor:
    """The regularised incomplete beta function I_x(a, b), at the x whose `odds` are x / (1 - x).

    Args:
        ratios: x and 1 - x, each over its mean under Beta(a, b).
    """
    least, most = tf.minimum(a, b), tf.maximum(a, b)
    both_large, one_huge = least >= _LARGE, most >= _HUGE

    # Float32 cannot hold an x near 1, so the function is read from the nearer end.
    first, second = (tf.where(both_large | one_huge, 1.0, shape) for shape in (a, b))
    is_low = odds < 1
    from_end = _betainc(
        tf.where(is_low, first, second), tf.where(is_low, second, first), tf.minimum(odds, 1) / (1 + odds)
    )
    direct = tf.where(is_low, from_end, 1 - from_end)

    # A gamma's limit, with the first correction of DiDonato and Morris (1992, section 4).
    small, rate = tf.minimum(least, _LARGE), most + (least - 1) / 2
    x = tf.minimum(rate * tf.math.log1p(tf.where(a < b, odds, 1 / odds)), 1e4)
    x = tf.where(one_huge, x, 1e-6)  # Where it is not used, its series then end at once.
    poisson_term = tf.exp(tf.math.xlogy(small, x) - x - tf.math.lgamma(small))
    correction = (small - 1) * (small + 1 + x) * poisson_term / (24 * tf.square(rate))
    lopsided = tf.where(a < b, tf.math.igamma(small, x) - correction, tf.math.igammac(small, x) + correction)

    share, rest = a / (a + b), b / (a + b)
    root = tf.sqrt(a / rest)
    cubic = rest * ratios[0].cubic_term() - share * share / rest * ratios[1].cubic_term()
    deviance = a * ratios[0].deviance() + b * ratios[1].deviance()
    asymptotic = _nearly_normal(root * ratios[0].excess, deviance, cubic / root, upper=False)
    return tf.where(both_large, asymptotic, tf.where(one_huge, lopsided, direct))


def student_t_cdf(score: tf.Tensor, df: tf.Tensor) -> tf.Tensor:
    """By the incomplete beta function; for many degrees of freedom, by the series of Hill (1970)."""
    ratio, is_large = tf.minimum(tf.square(score) / df, 1e37), df >= _LARGE
    half, is_near = tf.minimum(df, _LARGE) / 2, ratio < 1  # As above, it is read from the nearer end.
    from_end = _betainc(
        tf.where(is_near, 0.5, half), tf.where(is_near, half, 0.5), tf.minimum(ratio, 1) / (1 + ratio)
    )
    y, b = tf.minimum((df - 0.5) * tf.math.log1p(ratio), 200.0), 48 * tf.square(tf.minimum(df, 1e9) - 0.5)
    stretch = 1 + (y + 3 - tf.math.polyval([0.4, 3.3, 24.0, 85.5], y) / (b + 0.8 * y * y + 100)) / b
    tails = tf.where(
        is_large, tf.math.erfc(tf.sqrt(y / 2) * stretch), tf.where(is_near, 1 - from_end, from_end)
    )
    return tf.where(score < 0, tails / 2, 1 - tails / 2)


def _betainc(a: tf.Tensor, b: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    """TensorFlow's own is one operation, where TFP's is hundreds. But only TFP's has gradients in a and b."""
    if is_recording():
        return tfp.math.betainc(a, b, x)
    zeros = tf.zeros_like(a + b + x)
    return tf.math.betainc(a + zeros, b + zeros, x + zeros)


def _nearly_normal(score: tf.Tensor, deviance: tf.Tensor, cubic: tf.Tensor, upper: bool) -> tf.Tensor:
    """Φ(w) + φ(w) (1 / w - 1 / score), or 1 less that (Lugannani and Rice, 1980).

    Here w² / 2 is the `deviance`, which is score² / 2 · (1 + cubic · score).
    """
    stretch = tf.sqrt(tf.maximum(1 + cubic * score, 1e-6))
    w = tf.where(tf.abs(score) < 1, score * stretch, tf.sign(score) * tf.sqrt(2 * deviance + 1e-30))
    correction = -tf.exp(-deviance - HALF_LOG_TWO_PI) * cubic / (stretch * (1 + stretch))
    sign = -1.0 if upper else 1.0
    found = tf.math.erfc(-sign * w / math.sqrt(2)) / 2 + sign * correction
    return tf.where(deviance > 80, tf.cast(sign * score > 0, found.dtype), found)
