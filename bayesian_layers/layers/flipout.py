"""Flipout: layers that give each row its own random kernel, at the cost of a second matrix product."""

from typing import Any

import keras
import tensorflow as tf

from bayesian_layers._config import register
from bayesian_layers._draws.noise import Noise
from bayesian_layers.layers.reparameterization import Reparameterization
from bayesian_layers.posteriors import RandomWeight
from bayesian_layers.posteriors.mean_field import MeanField


def require_mean_field(family: RandomWeight) -> None:
    if not isinstance(family, MeanField):
        raise ValueError(
            f"Expected a mean-field posterior ('normal' or 'cauchy') for Flipout. Received: "
            f"{family}. Use a reparameterization layer for other families."
        )


def draw_flips(weight: Any, noise: Noise, inputs: tf.Tensor, widths: tuple[int, ...]) -> list[tf.Tensor]:
    """ΔW, and for each row of `inputs` the signs s and r, of the input's and the output's `widths`."""
    change = weight.scale() * weight.standard(noise, weight.shape)
    return [change, *(noise.signs([tf.shape(inputs)[0], width]) for width in widths)]


class Flipout(Reparameterization):
    """Layers for mean-field variational inference, with less gradient noise than `Reparameterization`.

    In training, each row of a batch gets its own perturbation of the kernel (Wen et al., 2018):

        y = map(x, loc) + map(x ∘ s, ΔW) ∘ r,    with random signs s and r for each row

    ```python
    layer = bl.Conv2DFlipout(32, 3, activation="relu", prior=bl.priors.Normal(scale=0.5))
    ```

    The arguments are those of `Reparameterization`. The posterior must be `"normal"` or `"cauchy"`, since
    flipping signs would change a correlated one.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        require_mean_field(self.family)

    def estimate(self, inputs: tf.Tensor, noise: Noise) -> tf.Tensor:
        widths = self.input_channels, self.map.output_channels(self.input_channels)
        change, before, after = map(self.cast, draw_flips(self.kernel_weight, noise, inputs, widths))
        moved = self.map.apply(self.map.scale_inputs(inputs, before), change)
        return self.map.apply(inputs, self.cast(self.kernel)) + self.map.by_channel(tf.multiply, moved, after)


@register
class DenseFlipout(Flipout):
    """`Dense` with a random kernel, trained by Flipout. See `Flipout` for the arguments."""

    replaces = keras.layers.Dense


@register
class Conv1DFlipout(Flipout):
    """`Conv1D` with a random kernel, trained by Flipout. See `Flipout` for the arguments."""

    replaces = keras.layers.Conv1D


@register
class Conv2DFlipout(Flipout):
    """`Conv2D` with a random kernel, trained by Flipout. See `Flipout` for the arguments."""

    replaces = keras.layers.Conv2D


@register
class Conv3DFlipout(Flipout):
    """`Conv3D` with a random kernel, trained by Flipout. See `Flipout` for the arguments."""

    replaces = keras.layers.Conv3D


@register
class DepthwiseConv1DFlipout(Flipout):
    """`DepthwiseConv1D` with a random kernel, trained by Flipout. See `Flipout` for the arguments."""

    replaces = keras.layers.DepthwiseConv1D


@register
class DepthwiseConv2DFlipout(Flipout):
    """`DepthwiseConv2D` with a random kernel, trained by Flipout. See `Flipout` for the arguments."""

    replaces = keras.layers.DepthwiseConv2D


@register
class Conv1DTransposeFlipout(Flipout):
    """`Conv1DTranspose` with a random kernel, trained by Flipout. See `Flipout` for the arguments."""

    replaces = keras.layers.Conv1DTranspose


@register
class Conv2DTransposeFlipout(Flipout):
    """`Conv2DTranspose` with a random kernel, trained by Flipout. See `Flipout` for the arguments."""

    replaces = keras.layers.Conv2DTranspose


@register
class Conv3DTransposeFlipout(Flipout):
    """`Conv3DTranspose` with a random kernel, trained by Flipout. See `Flipout` for the arguments."""

    replaces = keras.layers.Conv3DTranspose


@register
class EinsumDenseFlipout(Flipout):
    """`EinsumDense` with a random kernel, trained by Flipout. See `Flipout` for the arguments."""

    replaces = keras.layers.EinsumDense
