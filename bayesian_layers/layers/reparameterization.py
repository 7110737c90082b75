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
    """W = loc + scale · ε, drawn once a call (Kingma and Welling 2014; Blundell et al. 2015).

    The stock layer's initializers, regularizers and constraints apply to the locations, `kernel` and `bias`.

    Args:
        posterior, prior: of the kernel. The default prior is N(0, 1).
        bias_posterior, bias_prior: of the bias, which by default is not random.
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
        """map(x, W) where rows need not share W. Subclasses lower the gradient's variance here."""
        return self.map.apply(inputs, self.cast(self.kernel_weight.sample(noise)))


@register
class DenseReparameterization(Reparameterization):
    """`Dense` with a random kernel."""

    replaces = keras.layers.Dense


@register
class Conv1DReparameterization(Reparameterization):
    """`Conv1D` with a random kernel."""

    replaces = keras.layers.Conv1D


@register
class Conv2DReparameterization(Reparameterization):
    """`Conv2D` with a random kernel."""

    replaces = keras.layers.Conv2D


@register
class Conv3DReparameterization(Reparameterization):
    """`Conv3D` with a random kernel."""

    replaces = keras.layers.Conv3D


@register
class DepthwiseConv1DReparameterization(Reparameterization):
    """`DepthwiseConv1D` with a random kernel."""

    replaces = keras.layers.DepthwiseConv1D


@register
class DepthwiseConv2DReparameterization(Reparameterization):
    """`DepthwiseConv2D` with a random kernel."""

    replaces = keras.layers.DepthwiseConv2D


@register
class Conv1DTransposeReparameterization(Reparameterization):
    """`Conv1DTranspose` with a random kernel."""

    replaces = keras.layers.Conv1DTranspose


@register
class Conv2DTransposeReparameterization(Reparameterization):
    """`Conv2DTranspose` with a random kernel."""

    replaces = keras.layers.Conv2DTranspose


@register
class Conv3DTransposeReparameterization(Reparameterization):
    """`Conv3DTranspose` with a random kernel."""

    replaces = keras.layers.Conv3DTranspose


@register
class EinsumDenseReparameterization(Reparameterization):
    """`EinsumDense` with a random kernel."""

    replaces = keras.layers.EinsumDense
