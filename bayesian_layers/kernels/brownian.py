"""The kernel of Brownian motion."""

import math
from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from bayesian_layers._registry import KERNELS
from bayesian_layers.kernels.base import Kernel

_FAR, _NEAR = 20, 4  # A start's distance from the inputs' mean, in their standard deviations.


def _root(square: tf.Tensor) -> tf.Tensor:
    """The square root, with a value and a gradient of 0 where rounding leaves nothing above 0."""
    positive = square > 0
    return tf.sqrt(tf.where(positive, square, tf.ones_like(square))) * tf.cast(positive, square.dtype)


@KERNELS.register("brownian")
class Brownian(Kernel):
    """The kernel of Brownian motion, for random walks that start from 0 at the origin (Lévy, 1948).

    Its name is `"brownian"`. k₁ = (‖x‖ + ‖x'‖ - ‖x - x'‖) / 2. For one positive input, such as a time, this
    is min(x, x'). Functions are continuous and nowhere smooth, and their variance grows without limit away
    from the data. The random features are cos(xW + b) - cos(b), with frequencies weighted to the spectrum 1 /
    ω².

    The arguments are those of `Kernel`.
    """

    @property
    def can_be_centred(self) -> bool:
        return False

    def origin_for(self, x: np.ndarray) -> np.ndarray:
        """0, where the walk starts. It starts nearer if its steps would be lost beside the way from there."""
        mean, deviation = x.mean(0) * (not self.is_in_given_units), x.std(0)
        return np.where(abs(mean) > _FAR * deviation, mean - np.sign(mean) * _NEAR * deviation, 0)

    def unit_matrix(self, x1: tf.Tensor, x2: tf.Tensor) -> tf.Tensor:
        origin = tf.stop_gradient(x2[:1])  # Distances come from inner products, which an offset would swamp.
        first, second = x1 - origin, x2 - origin
        own1, own2 = (tf.reduce_sum(tf.square(x), -1) for x in (first, second))
        distance = _root(own1[:, None] + own2 - 2 * tf.matmul(first, second, transpose_b=True))
        return (self.unit_diagonal(x1)[:, None] + self.unit_diagonal(x2) - distance) / 2

    def unit_diagonal(self, x: tf.Tensor) -> tf.Tensor:
        return _root(tf.reduce_sum(tf.square(x), -1))

    def spectrum(self, generator: np.random.Generator, count: int, orthogonal: bool) -> dict[str, np.ndarray]:
        # Each frequency's size is half-Cauchy, drawn in strata. Its gain makes up the rest of the spectrum.
        angles = math.pi / 2 * (generator.permutation(count) + 1 - generator.random(count)) / count
        return {
            **super().spectrum(generator, count, orthogonal),
            "phases": generator.uniform(0, 2 * math.pi, count),
            "tails": np.tan(angles),
            "gains": (math.pi / 8) ** 0.25 / np.sin(angles),
        }

    def unit_features(self, projected: tf.Tensor, weights: Mapping[str, tf.Tensor]) -> tf.Tensor:
        half = projected * weights["tails"] / 2
        change = -2 * tf.sin(half + weights["phases"]) * tf.sin(half)  # A difference would lose slow waves.
        return (2 / projected.shape[-1]) ** 0.5 * weights["gains"] * change
