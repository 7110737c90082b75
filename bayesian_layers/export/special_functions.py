"""Special functions that LiteRT or ONNX lack, in terms of arithmetic, `exp` and `log`.

Each takes the arguments of the operation's function in `tf.raw_ops`, and is as accurate as float32 needs.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import scipy.special
import tensorflow as tf

_STIRLING_FROM = 5
_GAMMA_TERMS, _LARGEST_SHAPE, _FARTHEST = 112, 25.0, 65.0  # Up to that shape, P(shape, 65) rounds to 1.
_FRACTION_DEPTH = 16  # In pairs of terms. It needs about the square root of the smaller shape.
_NEAR_ZERO = 0.1  # Within it, seven terms of a series are exact in float32.


def _polynomial(coefficients: Sequence[float], x: tf.Tensor) -> tf.Tensor:
    """The constant term comes first."""
    total: Any = float(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + float(coefficient)
    return total


def log1p(x: tf.Tensor) -> tf.Tensor:
    series = x * _polynomial([(-1) ** k / (k + 1) for k in range(7)], x)
    return tf.where(tf.abs(x) < _NEAR_ZERO, series, tf.math.log(1 + x))


def expm1(x: tf.Tensor) -> tf.Tensor:
    series = x * _polynomial([1 / math.factorial(k + 1) for k in range(5)], x)
    return tf.where(tf.abs(x) < _NEAR_ZERO, series, tf.exp(x) - 1)


def softplus(features: tf.Tensor) -> tf.Tensor:
    """LiteRT's own log(1 + exp(x)) overflows above 88, and is 0 below -17."""
    return tf.maximum(features, 0) + log1p(tf.exp(-tf.abs(features)))


def _interpolated(function: Callable[..., Any], degree: int, x: tf.Tensor) -> tf.Tensor:
    """A smooth function on [0, 1], by the polynomial that meets it at Chebyshev's points."""
    series = np.polynomial.Chebyshev.interpolate(function, degree, (0, 1))
    return _polynomial(np.polynomial.chebyshev.cheb2poly(series.coef).tolist(), 2 * x - 1)


def erfc(x: tf.Tensor) -> tf.Tensor:
    """erfc(z) = t · exp(p(t) - z²) for z ≥ 0, where t = 2 / (2 + z) and p is smooth."""
    t = 2 / (2 + tf.abs(x))
    tail = t * tf.exp(_interpolated(lambda t: np.log(scipy.special.erfcx(2 / t - 2) / t), 10, t) - x * x)
    return tf.where(x < 0, 2 - tail, tail)


def acos(x: tf.Tensor) -> tf.Tensor:
    """acos(z) = sqrt(1 - z) · p(z) for z ≥ 0, where p is smooth."""
    size = tf.abs(x)
    angle = tf.sqrt(1 - size) * _interpolated(lambda z: np.arccos(z) / np.sqrt(1 - z), 16, size)
    return tf.where(x < 0, math.pi - angle, angle)


def lgamma(x: tf.Tensor) -> tf.Tensor:
    """For x above 0: Stirling's series, after Γ(x + 1) = x Γ(x) has moved a small x up."""
    is_small = x < _STIRLING_FROM
    small = tf.minimum(x, _STIRLING_FROM)
    product = _polynomial(np.polynomial.polynomial.polyfromroots(-np.arange(_STIRLING_FROM)).tolist(), small)
    z = tf.where(is_small, x + _STIRLING_FROM, x)
    series = _polynomial([1 / 12, -1 / 360, 1 / 1260], 1 / (z * z)) / z
    stirling = (z - 0.5) * tf.math.log(z) - z + math.log(2 * math.pi) / 2 + series
    return tf.where(is_small, stirling - tf.math.log(product), stirling)


def igamma(a: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    """P(a, x) = Σₖ xᵃ⁺ᵏ e⁻ˣ / Γ(a + k + 1); for a large shape, Wilson and Hilferty's (1931) cube root."""
    shape, near = tf.minimum(a, _LARGEST_SHAPE), tf.minimum(tf.maximum(x, 1e-37), _FARTHEST)
    first = shape * tf.math.log(near) - near - lgamma(shape + 1)
    steps = np.arange(1, _GAMMA_TERMS, dtype=a.dtype.as_numpy_dtype)
    ratios = tf.math.log(tf.expand_dims(near, -1) / (tf.expand_dims(shape, -1) + steps))
    later = tf.exp(tf.expand_dims(first, -1) + tf.cumsum(ratios, len(ratios.shape) - 1))
    series = tf.minimum(tf.exp(first) + tf.reduce_sum(later, -1), 1)
    score = 3 * tf.sqrt(a) * (tf.exp(tf.math.log(x / a) / 3) - 1 + 1 / (9 * a))
    return tf.where(a > _LARGEST_SHAPE, erfc(-score / math.sqrt(2)) / 2, series)


def betainc(a: tf.Tensor, b: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    """By the continued fraction of DLMF 8.17.22, from the end at which that converges quickly."""
    is_low = x < (a + 1) / (a + b + 2)
    a, b, x = tf.where(is_low, a, b), tf.where(is_low, b, a), tf.where(is_low, x, 1 - x)
    front = tf.exp(a * tf.math.log(x) + b * log1p(-x) + lgamma(a + b) - lgamma(a + 1) - lgamma(b))
    m = np.arange(_FRACTION_DEPTH, dtype=x.dtype.as_numpy_dtype)
    p, q, z = (tf.expand_dims(part, -1) for part in (a, b, x))
    odd = -(p + m) * (p + q + m) * z / ((p + 2 * m) * (p + 2 * m + 1))
    even = (m + 1) * (q - m - 1) * z / ((p + 2 * m + 1) * (p + 2 * m + 2))
    fraction: Any = 1.0
    for upper, lower in zip(*(tf.unstack(terms, axis=-1)[::-1] for terms in (odd, even)), strict=True):
        fraction = 1 + upper / (1 + lower / fraction)
    return tf.where(is_low, front / fraction, 1 - front / fraction)
