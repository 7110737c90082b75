"""Separable convolutions: a depthwise layer, and then a pointwise one of the same family."""

from typing import Any, ClassVar

import keras
import tensorflow as tf

from bayesian_layers._config import register
from bayesian_layers.layers import flipout, rank1, reparameterization
from bayesian_layers.layers.composite import Composite
from bayesian_layers.layers.linear import LinearLayer
from bayesian_layers.layers.maps import Shape


class Separable(Composite):
    """Separable convolutions, made of two layers of one family: `depthwise` and then `pointwise`.

    They take the arguments of the Keras layer, and those of their family, such as `ensemble_size` or `prior`.
    Each part has its own `posterior` and KL. `pointwise` has the bias and the activation.

    ```python
    layer = bl.SeparableConv2DRank1(32, 3, activation="relu", ensemble_size=4)
    ```
    """

    kinds: ClassVar[tuple[type[LinearLayer], type[LinearLayer]]]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        shared = {"data_format": self.data_format, "dtype": self.dtype_policy}
        self.depthwise = self.make_part(
            self.kinds[0],
            self.kernel_size,
            strides=self.strides,
            padding=self.padding,
            dilation_rate=self.dilation_rate,
            depth_multiplier=self.depth_multiplier,
            use_bias=False,
            name="depthwise",
            **self._weight_options("depthwise", "depthwise"),
            **shared,
        )
        self.pointwise = self.make_part(
            self.kinds[1],
            self.filters,
            1,
            activation=self.activation,
            use_bias=self.use_bias,
            name="pointwise",
            **self._weight_options("pointwise", "kernel"),
            **self._weight_options("bias", "bias"),
            **shared,
        )

    def _weight_options(self, own: str, of_part: str) -> dict[str, Any]:
        options = ("initializer", "regularizer", "constraint")
        return {f"{of_part}_{option}": getattr(self, f"{own}_{option}") for option in options}

    def build(self, input_shape: Shape) -> None:
        self.depthwise.build(input_shape)
        self.pointwise.build(self.depthwise.compute_output_shape(input_shape))

    def call(self, inputs: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        return self.pointwise(self.depthwise(inputs, training=training), training=training)

    @property
    def depthwise_kernel(self) -> keras.Variable:
        return self.depthwise.kernel

    @property
    def pointwise_kernel(self) -> keras.Variable:
        return self.pointwise.kernel

    @property
    def bias(self) -> keras.Variable | None:
        return self.pointwise.bias


@register
class SeparableConv1DReparameterization(Separable, keras.layers.SeparableConv1D):
    """`SeparableConv1D` with random kernels. See `Separable` and `Reparameterization`."""

    replaces = keras.layers.SeparableConv1D
    kinds = (
        reparameterization.DepthwiseConv1DReparameterization,
        reparameterization.Conv1DReparameterization,
    )


@register
class SeparableConv2DReparameterization(Separable, keras.layers.SeparableConv2D):
    """`SeparableConv2D` with random kernels. See `Separable` and `Reparameterization`."""

    replaces = keras.layers.SeparableConv2D
    kinds = (
        reparameterization.DepthwiseConv2DReparameterization,
        reparameterization.Conv2DReparameterization,
    )


@register
class SeparableConv1DFlipout(Separable, keras.layers.SeparableConv1D):
    """`SeparableConv1D` with random kernels, trained by Flipout. See `Separable` and `Flipout`."""

    replaces = keras.layers.SeparableConv1D
    kinds = (flipout.DepthwiseConv1DFlipout, flipout.Conv1DFlipout)


@register
class SeparableConv2DFlipout(Separable, keras.layers.SeparableConv2D):
    """`SeparableConv2D` with random kernels, trained by Flipout. See `Separable` and `Flipout`."""

    replaces = keras.layers.SeparableConv2D
    kinds = (flipout.DepthwiseConv2DFlipout, flipout.Conv2DFlipout)


@register
class SeparableConv1DRank1(Separable, keras.layers.SeparableConv1D):
    """`SeparableConv1D` as a Bayesian ensemble with rank-1 factors. See `Separable` and `Rank1`."""

    replaces = keras.layers.SeparableConv1D
    kinds = (rank1.DepthwiseConv1DRank1, rank1.Conv1DRank1)


@register
class SeparableConv2DRank1(Separable, keras.layers.SeparableConv2D):
    """`SeparableConv2D` as a Bayesian ensemble with rank-1 factors. See `Separable` and `Rank1`."""

    replaces = keras.layers.SeparableConv2D
    kinds = (rank1.DepthwiseConv2DRank1, rank1.Conv2DRank1)


@register
class SeparableConv1DBatchEnsemble(Separable, keras.layers.SeparableConv1D):
    """`SeparableConv1D` as an ensemble that shares its kernels. See `Separable` and `BatchEnsemble`."""

    replaces = keras.layers.SeparableConv1D
    kinds = (rank1.DepthwiseConv1DBatchEnsemble, rank1.Conv1DBatchEnsemble)


@register
class SeparableConv2DBatchEnsemble(Separable, keras.layers.SeparableConv2D):
    """`SeparableConv2D` as an ensemble that shares its kernels. See `Separable` and `BatchEnsemble`."""

    replaces = keras.layers.SeparableConv2D
    kinds = (rank1.DepthwiseConv2DBatchEnsemble, rank1.Conv2DBatchEnsemble)
