"""The kernels of one infinitely wide layer of steps, ReLUs or squared ReLUs."""

import math
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from bayesian_layers._registry import KERNELS
from bayesian_layers.kernels.base import Kernel

_EDGE = 1 - 1e-14  # The arc cosine has no gradient at ±1.
_TINY = 1e-100


def arc_cosine(product: tf.Tensor, square1: tf.Tensor, square2: tf.Tensor, order: int) -> tf.Tensor:
    """The kernel, from float64 x·x', ‖x‖² and ‖x'‖²."""
    norms = tf.sqrt(square1 + _TINY) * tf.sqrt(square2 + _TINY)
    cosine = tf.clip_by_value(product / norms, -_EDGE, _EDGE)
    rest, sine = math.pi - tf.acos(cosine), tf.sqrt(1 - tf.square(cosine))
    if order == 0:
        return rest / math.pi
    if order == 1:
        return norms * (sine + rest * cosine) / math.pi
    return tf.square(norms) * (3 * sine * cosine + rest * (1 + 2 * tf.square(cosine))) / math.pi


@KERNELS.register("arc-cosine")
class ArcCosine(Kernel):
    """The kernel of one infinitely wide layer of a network (Cho and Saul, 2009).

    Its name is `"arc-cosine"`. With θ the angle between x and x', g the activation and w ~ N(0, I):

        k₁ = 2 E[g(w·x) g(w·x')] = ‖x‖ⁿ ‖x'‖ⁿ Jₙ(θ) / π

    Args:
        order: n = 0, 1 or 2, for g the step, the ReLU or its square. The step's random features pass no
            gradient to the length scales or to the layers below.
        **kwargs: those of `Kernel`.
    """

    def __init__(self, order: int = 1, **kwargs: Any) -> None:
        if order not in (0, 1, 2):
            raise ValueError(f"Expected `order` to be 0, 1 or 2. Received: {order!r}")
        super().__init__(**kwargs)
        self.order = order

    def unit_matrix(self, x1: tf.Tensor, x2: tf.Tensor) -> tf.Tensor:
        square1, square2 = (tf.reduce_sum(tf.square(x), -1) for x in (x1, x2))
        return arc_cosine(tf.matmul(x1, x2, transpose_b=True), square1[:, None], square2, self.order)

    def unit_diagonal(self, x: tf.Tensor) -> tf.Tensor:
        square = tf.reduce_sum(tf.square(x), -1)
        return arc_cosine(square, square, square, self.order)

    def unit_features(self, projected: tf.Tensor, weights: Mapping[str, tf.Tensor]) -> tf.Tensor:
        active = (1 + tf.sign(projected)) / 2 if self.order == 0 else tf.nn.relu(projected)
        return (2 / projected.shape[-1]) ** 0.5 * (tf.square(active) if self.order == 2 else active)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "order": self.order}
