"""A dense layer that draws its outputs instead of its kernel."""

from typing import Any

import keras
import tensorflow as tf

from bayesian_layers import posteriors
from bayesian_layers._config import register
from bayesian_layers._draws.noise import Noise
from bayesian_layers.layers.flipout import Flipout
from bayesian_layers.layers.reparameterization import Reparameterization
from bayesian_layers.posteriors.location_scale import MIN_SCALE


@register
class DenseLocalReparameterization(Flipout):
    """`Dense` for mean-field variational inference, which draws its outputs instead of its kernel.

    In training, y ~ N(x · loc, x² · scale²) for each row (Kingma et al., 2015). That equals an independent
    kernel for each row, and gives the least gradient noise. Inputs of more than two axes use Flipout instead,
    since the positions of one row must share a kernel.

    The arguments are those of `Reparameterization`. The posterior must be `"normal"`.
    """

    replaces = keras.layers.Dense

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        Reparameterization.__init__(self, *args, **kwargs)
        if not isinstance(self.family, posteriors.Normal):
            raise ValueError(
                f"Expected posterior='normal' for local reparameterization. Received: {self.family}. "
                "Use DenseReparameterization for other families."
            )

    def estimate(self, inputs: tf.Tensor, noise: Noise) -> tf.Tensor:
        if len(inputs.shape) > 2:
            return super().estimate(inputs, noise)
        weight: Any = self.kernel_weight
        # In float32: squared scales underflow in half precision.
        variance = tf.square(tf.cast(inputs, tf.float32)) @ tf.square(weight.scale())
        change = tf.sqrt(variance + MIN_SCALE**2) * noise.normal(tf.shape(variance))
        return self.map.apply(inputs, self.cast(self.kernel)) + self.cast(change)
