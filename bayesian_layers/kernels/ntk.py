"""The neural tangent kernel of an infinitely wide, fully connected network."""

import math
from collections.abc import Mapping

import tensorflow as tf

from bayesian_layers._registry import KERNELS
from bayesian_layers.kernels.arc_cosine import arc_cosine
from bayesian_layers.kernels.nngp import NNGP

_SLOPES = {
    "relu": lambda u: tf.cast(u > 0, u.dtype),
    "erf": lambda u: 2 / math.pi**0.5 * tf.exp(-tf.square(u)),
}


@KERNELS.register("ntk")
class NTK(NNGP):
    """The neural tangent kernel, which describes a wide network trained by gradient descent.

    Its name is `"ntk"`. It is the inner product of the network's gradients at two inputs (Jacot et al.,
    2018). With K, g and u as in `NNGP`:

        Θ⁰ = K⁰,    Θˡ = Kˡ + weight_variance · E[g'(u) g'(u')] · Θˡ⁻¹

    A GP with this kernel and no noise has the mean that gradient descent on squared error reaches in such a
    network. The random features are those of `NNGP`, plus each unit's change along a random direction in the
    weights.

    The arguments are those of `NNGP`.
    """

    def _slope_expectation(self, cross: tf.Tensor, own1: tf.Tensor, own2: tf.Tensor) -> tf.Tensor:
        if self.activation == "relu":
            return arc_cosine(cross, own1, own2, 0) / 2
        return 4 / math.pi * tf.math.rsqrt((1 + 2 * own1) * (1 + 2 * own2) - 4 * tf.square(cross))

    def _propagate(self, cross: tf.Tensor, own1: tf.Tensor, own2: tf.Tensor) -> tf.Tensor:
        *hidden, last = self._covariances(cross, own1, own2)
        carried = 0.0
        for moments in hidden:
            carried = self.weight_variance * self._slope_expectation(*moments) * (moments[0] + carried)
        return last[0] + carried

    def unit_features(self, projected: tf.Tensor, weights: Mapping[str, tf.Tensor]) -> tf.Tensor:
        count, layers, carried = projected.shape[-1], self._preactivations(projected, weights), 0.0
        for values in layers:
            # A layer's own change is distributed as its values are, so each unit borrows a distant unit's.
            change = tf.concat([values[..., count // 2 :], values[..., : count // 2]], -1)
            carried = self.weight_variance**0.5 * _SLOPES[self.activation](values) * (change + carried)
        return self._last_features(layers[-1]) + carried / count**0.5
