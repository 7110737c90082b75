"""Layers that draw one kernel for the whole batch."""

from typing import Any

import keras
import tensorflow as tf

from bayesian_layers._config import register
from bayesian_layers._draws.noise import Noise
from bayesian_layers.layers.linear import LinearLayer
from bayesian_layers.posteriors import RandomWeight
from bayesian_layers.posteriors import base as posteriors
from bayesian_layers.priors import base as priors


class Reparameterization(LinearLayer):
    """Layers that learn a distribution over their kernel by variational inference (Bayes by Backprop).

    Each call draws one kernel, W = loc + scale · ε, for the whole batch (Kingma and Welling, 2014; Blundell
    et al., 2015). This family works with every posterior in `bl.posteriors`. With the default posterior,
    `Flipout` layers train with less gradient noise.

    ```python
    layer = bl.DenseReparameterization(64, activation="relu", posterior="low-rank")
    ```

    The initializers, regularizers and constraints of the Keras layer apply to the means, `kernel` and `bias`.

    Args:
        *args: the arguments of the Keras layer that it replaces, by position or by name.
        posterior: the family of the kernel's posterior: a name or an object from `bl.posteriors`.
        prior: the kernel's prior: a name or an object from `bl.priors`, or a TFP distribution. The default is
            N(0, 1).
        bias_posterior: the family of the bias's posterior. By default the bias is not random.
        bias_prior: the prior of a random bias.
        **kwargs: those of `VariationalLayer`, such as `kl_weight`.
    """

    def __init__(
        self,
        *args: Any,
        posterior: Any = "normal",
        prior: Any = "normal",
        bias_posterior: Any = "point",
        bias_prior: Any = "normal",
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, posterior=posterior, prior=prior, **kwargs)
        self.set_options(bias_posterior=posteriors.get(bias_posterior), bias_prior=priors.get(bias_prior))

    def build_weights(self, channels: int) -> None:
        spread = 0.1 / self.map.fan_in(channels) ** 0.5
        self.kernel_weight = self.family.bind(
            self,
            "kernel",
            self.map.kernel_shape(channels),
            prior=self.given_prior,
            spread=spread,
            **self.map.weight_options(self.map.kernel_prefix),
        )
        self.kernel, self.bias, self.bias_weight = self.kernel_weight.loc, None, None
        if bias_shape := self.map.bias_shape(channels):
            self.bias_weight = self.bias_posterior.bind(
                self,
                "bias",
                bias_shape,
                prior=self.bias_prior,
                spread=spread,
                **self.map.weight_options("bias"),
            )
            self.bias = self.bias_weight.loc

    def random_weights(self) -> list[RandomWeight]:
        return [self.kernel_weight, *([self.bias_weight] if self.bias_weight else [])]

    def affine(self, inputs: tf.Tensor, noise: Noise) -> tf.Tensor:
        if self.map.has_units_last:  # I-BLM, which reads the record, fits a kernel column by column.
            self.record_inputs(inputs)
        if noise.shared_by_rows:
            outputs = self.map.apply(inputs, self.cast(self.kernel_weight.sample(noise)))
        else:
            outputs = self.estimate(inputs, noise)
        if self.bias_weight:
            bias = self.cast(self.bias_weight.sample(noise))
            outputs = self.map.add_bias(outputs, bias[None])
        return outputs

    def estimate(self, inputs: tf.Tensor, noise: Noise) -> tf.Tensor:
        """Computes map(x, W) in training, where each row may have its own W. Subclasses override it."""
        return self.map.apply(inputs, self.cast(self.kernel_weight.sample(noise)))


@register
class DenseReparameterization(Reparameterization):
    """`Dense` with a random kernel. See `Reparameterization` for the arguments."""

    replaces = keras.layers.Dense


@register
class Conv1DReparameterization(Reparameterization):
    """`Conv1D` with a random kernel. See `Reparameterization` for the arguments."""

    replaces = keras.layers.Conv1D


@register
class Conv2DReparameterization(Reparameterization):
    """`Conv2D` with a random kernel. See `Reparameterization` for the arguments."""

    replaces = keras.layers.Conv2D


@register
class Conv3DReparameterization(Reparameterization):
    """`Conv3D` with a random kernel. See `Reparameterization` for the arguments."""

    replaces = keras.layers.Conv3D


@register
class DepthwiseConv1DReparameterization(Reparameterization):
    """`DepthwiseConv1D` with a random kernel. See `Reparameterization` for the arguments."""

    replaces = keras.layers.DepthwiseConv1D


@register
class DepthwiseConv2DReparameterization(Reparameterization):
    """`DepthwiseConv2D` with a random kernel. See `Reparameterization` for the arguments."""

    replaces = keras.layers.DepthwiseConv2D


@register
class Conv1DTransposeReparameterization(Reparameterization):
    """`Conv1DTranspose` with a random kernel. See `Reparameterization` for the arguments."""

    replaces = keras.layers.Conv1DTranspose


@register
class Conv2DTransposeReparameterization(Reparameterization):
    """`Conv2DTranspose` with a random kernel. See `Reparameterization` for the arguments."""

    replaces = keras.layers.Conv2DTranspose


@register
class Conv3DTransposeReparameterization(Reparameterization):
    """`Conv3DTranspose` with a random kernel. See `Reparameterization` for the arguments."""

    replaces = keras.layers.Conv3DTranspose


@register
class EinsumDenseReparameterization(Reparameterization):
    """`EinsumDense` with a random kernel. See `Reparameterization` for the arguments."""

    replaces = keras.layers.EinsumDense
