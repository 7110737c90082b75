"""Layers that give each row its own kernel at the price of a second product."""

from typing import Any

import keras
import tensorflow as tf

from bayesian_layers._config import register
from bayesian_layers._draws.noise import Noise
from bayesian_layers.layers.reparameterization import Reparameterization
from bayesian_layers.posteriors.mean_field import MeanField


class Flipout(Reparameterization):
    """y = map(x, loc) + map(x ∘ s, ΔW) ∘ r, with random signs s and r for each row (Wen et al. 2018).

    The arguments are those of the reparameterization layers. The posterior must be mean-field, as the signs
    leave only such a distribution unchanged.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if not isinstance(self.family, MeanField):
            raise ValueError(
                f"Expected a mean-field posterior ('normal' or 'cauchy') for Flipout. Received: "
                f"{self.family}. Use a reparameterization layer for other families."
            )

    def estimate(self, inputs: tf.Tensor, noise: Noise) -> tf.Tensor:
        def flipped(values: tf.Tensor) -> tf.Tensor:
            signs = noise.signs([tf.shape(values)[0], values.shape[self.map.channel_axis]])
            return self.map.by_channel(tf.multiply, values, self.cast(signs))

        weight: Any = self.kernel_weight
        change = self.cast(weight.scale() * weight.standard(noise, weight.shape))
        mean = self.map.apply(inputs, self.cast(self.kernel))
        return mean + flipped(self.map.apply(flipped(inputs), change))


@register
class DenseFlipout(Flipout):
    """`Dense` with a random kernel, decorrelated over the rows of a batch."""

    replaces = keras.layers.Dense


@register
class Conv1DFlipout(Flipout):
    """`Conv1D` with a random kernel, decorrelated over the rows of a batch."""

    replaces = keras.layers.Conv1D


@register
class Conv2DFlipout(Flipout):
    """`Conv2D` with a random kernel, decorrelated over the rows of a batch."""

    replaces = keras.layers.Conv2D


@register
class Conv3DFlipout(Flipout):
    """`Conv3D` with a random kernel, decorrelated over the rows of a batch."""

    replaces = keras.layers.Conv3D


@register
class DepthwiseConv1DFlipout(Flipout):
    """`DepthwiseConv1D` with a random kernel, decorrelated over the rows of a batch."""

    replaces = keras.layers.DepthwiseConv1D


@register
class DepthwiseConv2DFlipout(Flipout):
    """`DepthwiseConv2D` with a random kernel, decorrelated over the rows of a batch."""

    replaces = keras.layers.DepthwiseConv2D
