"""The kernel of an infinitely wide, fully connected network."""

import math
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bayesian_layers._arguments import require_count, require_positive
from bayesian_layers._registry import KERNELS
from bayesian_layers.kernels.arc_cosine import arc_cosine
from bayesian_layers.kernels.base import Kernel, standard_normal

_ACTIVATIONS = {"relu": tf.nn.relu, "erf": tf.math.erf}


@KERNELS.register("nngp")
class NNGP(Kernel):
    """The kernel of an infinitely wide, fully connected Bayesian network (Lee et al., 2018).

    Its name is `"nngp"`. With g the activation and (u, u') ~ N(0, Kˡ⁻¹):

        K⁰ = bias_variance + weight_variance · x·x' / width
        Kˡ = bias_variance + weight_variance · E[g(u) g(u')]

    The division by the width comes from the default length scale. The random features are the last hidden
    layer of a network of finite width.

    Args:
        depth: the number of hidden layers.
        activation: `"relu"` (Cho and Saul, 2009) or `"erf"` (Williams, 1997).
        weight_variance: the prior variance of a weight, times its layer's fan-in.
        bias_variance: the prior variance of a bias.
        per_input: as in `Kernel`, but off by default, since a network treats all inputs alike.
        **kwargs: those of `Kernel`.
    """

    def __init__(
        self,
        depth: int = 3,
        *,
        activation: str = "relu",
        weight_variance: float = 2.0,
        bias_variance: float = 0.1,
        per_input: bool = False,
        **kwargs: Any,
    ) -> None:
        require_count(depth=depth)
        require_positive(weight_variance=weight_variance)
        if activation not in _ACTIVATIONS:
            raise ValueError(f"Expected `activation` to be 'relu' or 'erf'. Received: {activation!r}")
        if not 0 <= bias_variance < math.inf:
            raise ValueError(f"Expected `bias_variance` to be zero or more. Received: {bias_variance!r}")
        super().__init__(per_input=per_input, **kwargs)
        self.depth, self.activation = depth, activation
        self.weight_variance, self.bias_variance = float(weight_variance), float(bias_variance)

    def _expectation(self, cross: tf.Tensor, own1: tf.Tensor, own2: tf.Tensor) -> tf.Tensor:
        if self.activation == "relu":
            return arc_cosine(cross, own1, own2, 1) / 2
        return 2 / math.pi * tf.asin(2 * cross * tf.math.rsqrt(1 + 2 * own1) * tf.math.rsqrt(1 + 2 * own2))

    def _covariances(self, cross: tf.Tensor, own1: tf.Tensor, own2: tf.Tensor) -> list[list[tf.Tensor]]:
        """For each layer up to the output: K(x, x'), K(x, x) and K(x', x')."""

        def affine(*moments: tf.Tensor) -> list[tf.Tensor]:
            return [self.bias_variance + self.weight_variance * value for value in moments]

        layers = [affine(cross, own1, own2)]
        for _ in range(self.depth):
            own = (self._expectation(k, k, k) for k in layers[-1][1:])
            layers.append(affine(self._expectation(*layers[-1]), *own))
        return layers

    def _propagate(self, cross: tf.Tensor, own1: tf.Tensor, own2: tf.Tensor) -> tf.Tensor:
        return self._covariances(cross, own1, own2)[-1][0]

    def unit_matrix(self, x1: tf.Tensor, x2: tf.Tensor) -> tf.Tensor:
        own1, own2 = (tf.reduce_sum(tf.square(x), -1) for x in (x1, x2))
        return self._propagate(tf.matmul(x1, x2, transpose_b=True), own1[:, None], own2)

    def unit_diagonal(self, x: tf.Tensor) -> tf.Tensor:
        own = tf.reduce_sum(tf.square(x), -1)
        return self._propagate(own, own, own)

    def spectrum(self, generator: np.random.Generator, count: int, orthogonal: bool) -> dict[str, np.ndarray]:
        if count < 2:
            raise ValueError("Expected two or more features for the NNGP kernel: one carries the last bias.")
        hidden = {
            f"hidden_{i}": standard_normal(generator, count, count, orthogonal) for i in range(1, self.depth)
        }
        biases = generator.normal(size=(self.depth, count))
        return {**super().spectrum(generator, count, orthogonal), **hidden, "biases": biases}

    def _preactivations(self, projected: tf.Tensor, weights: Mapping[str, tf.Tensor]) -> list[tf.Tensor]:
        """Of each hidden layer of the finite network."""
        count, gain, offset = projected.shape[-1], self.weight_variance**0.5, self.bias_variance**0.5
        layers = [gain * projected + offset * weights["biases"][0]]
        for layer in range(1, self.depth):
            hidden = _ACTIVATIONS[self.activation](layers[-1])
            projected = keras.ops.matmul(hidden, weights[f"hidden_{layer}"]) / count**0.5
            layers.append(gain * projected + offset * weights["biases"][layer])
        return layers

    def _last_features(self, preactivations: tf.Tensor) -> tf.Tensor:
        hidden = _ACTIVATIONS[self.activation](preactivations)
        last_bias = self.bias_variance**0.5 * tf.ones_like(hidden[..., :1])
        gain = self.weight_variance**0.5 / (hidden.shape[-1] - 1) ** 0.5
        return tf.concat([last_bias, gain * hidden[..., 1:]], -1)

    def unit_features(self, projected: tf.Tensor, weights: Mapping[str, tf.Tensor]) -> tf.Tensor:
        return self._last_features(self._preactivations(projected, weights)[-1])

    def get_config(self) -> dict[str, Any]:
        names = ("depth", "activation", "weight_variance", "bias_variance")
        return {**super().get_config(), **{name: getattr(self, name) for name in names}}
