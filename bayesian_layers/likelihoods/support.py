"""The values that a numeric target can take."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from tensorflow_probability import distributions as tfd

SMALLEST, LARGEST = 1e-30, 1e30


class Support(NamedTuple):
    """An interval, or the whole numbers in one.

    Attributes:
        closed: whether the bounds themselves can occur.
        inside: a value that can occur, to stand in for targets that are masked.
        has_zero: whether 0 has a probability of its own, though the other values have a density.
        least, most: limits of the target that the distribution does not keep to. Quantiles are cut at them.
    """

    low: float = -math.inf
    high: float = math.inf
    discrete: bool = False
    closed: bool = False
    inside: float = 1.0
    has_zero: bool = False
    least: float = -math.inf
    most: float = math.inf

    def __str__(self) -> str:
        words = ("at least", "at most") if self.closed else ("above", "below")
        bounds = [f"{word} {b:g}" for word, b in zip(words, self[:2], strict=True) if math.isfinite(b)]
        return " and ".join(["whole numbers"] * self.discrete + bounds)

    @property
    def is_real_line(self) -> bool:
        return not self.discrete and self.low == -math.inf and self.high == math.inf

    def limited(self, values: tf.Tensor) -> tf.Tensor:
        """Between `least` and `most`. NaN stays NaN."""
        if math.isfinite(self.least):
            values = tf.where(values < self.least, self.least, values)
        return tf.where(values > self.most, self.most, values) if math.isfinite(self.most) else values

    def admitting(self, y: np.ndarray) -> "Support":
        """Without a limit that any of these targets passes."""
        return self._replace(
            least=-math.inf if (y < self.least).any() else self.least,
            most=math.inf if (y > self.most).any() else self.most,
        )

    def contains(self, y: tf.Tensor) -> tf.Tensor:
        within = (y >= self.low) & (y <= self.high) if self.closed else (y > self.low) & (y < self.high)
        return within & tf.equal(y, tf.floor(y)) if self.discrete else within

    def cdf(self, distribution: tfd.Distribution, y: tf.Tensor) -> tf.Tensor:
        """P(Y ≤ y) for any y. TFP's own interpolates between whole numbers, and may be NaN outside."""
        shape = tf.broadcast_static_shape(y.shape, distribution.batch_shape)  # Some of TFP's CDFs lose it.
        if self.is_real_line:
            return tf.ensure_shape(distribution.cdf(y), shape)
        y = tf.floor(y) if self.discrete else y
        below, above = y < self.low if self.discrete or self.has_zero else y <= self.low, y >= self.high
        found = distribution.cdf(tf.cast(tf.where(below | above, self.inside, y), distribution.dtype))
        found = tf.ensure_shape(tf.cast(found, tf.float32), shape)
        return tf.where(below, 0.0, tf.where(above, 1.0, found))


POSITIVE = Support(0.0)
AMOUNTS = Support(0.0, closed=True, has_zero=True)
COUNTS = Support(0.0, discrete=True, closed=True)


def support_of(examples: Sequence[tfd.Distribution]) -> Support:
    """What some scalar distributions, of one family with different parameters, have in common."""
    samples = np.stack([tf.cast(one.sample(64, seed=[0, 0]), tf.float32) for one in examples])
    inside = float(np.sort(samples[0], None)[samples[0].size // 2])

    if (samples == np.round(samples)).all():
        return Support(0.0 if samples.min() >= 0 else -math.inf, discrete=True, closed=True, inside=inside)

    def bound(far: float) -> float:
        """Where TFP's map from the real line onto the support ends, if no parameter moves that."""
        maps = (one.experimental_default_event_space_bijector() for one in examples)
        ends = np.unique([(np.ravel(to.forward(far)) if to else [far])[0] for to in maps])
        return float(ends[0]) if len(ends) == 1 and abs(ends[0]) < 1e10 else math.copysign(math.inf, far)

    try:
        low, high = bound(-LARGEST), bound(LARGEST)
    except NotImplementedError:  # The distribution declares no such map.
        return Support(inside=inside)
    ends = [end for end in (low, high) if math.isfinite(end)]
    closed = all(np.isfinite(one.log_prob(end)).all() for one in examples for end in ends)
    return Support(low, high, closed=closed, inside=inside)
