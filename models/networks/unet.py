"""The U-Net (Ronneberger et al., 2015), with padded convolutions and batch normalisation."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from bayesian_layers._arguments import require_count
from bayesian_layers._config import register
from bayesian_layers.models.factory import LayerFactory, layer_factory
from bayesian_layers.models.networks.input_and_head import Source, finish, start_with_images


def unet(
    input_shape: Source,
    num_outputs: int,
    *,
    filters: Sequence[int] = (16, 32, 64),
    dropout: float = 0.0,
    method: str | LayerFactory = "deterministic",
    **options: Any,
) -> keras.Model:
    """Builds a U-Net, for segmentation and other predictions for each pixel.

    It maps `[batch, height, width, channels]` to `[batch, height, width, num_outputs]`.

    Each level has two 3x3 convolutions on the way down and two on the way up. Max pooling halves the image
    between levels, and a transposed convolution doubles it again. Any height and width will do, odd ones too.

    Args:
        input_shape: `(height, width, channels)`, or a Keras tensor to build on. With `(None, None, channels)`
            one network takes images of every size.
        num_outputs: the number of logits or likelihood parameters for each pixel.
        filters: the channels at each level, from the finest to the coarsest.
        dropout: the rate of training-only dropout after each pair of convolutions. Dropout of either kind
            drops whole channels.
        method: a method's name or a `LayerFactory`.
        **options: the method's options, such as `ensemble_size`.
    """
    if not isinstance(filters, Sequence) or not filters:
        raise ValueError(
            f"Expected `filters` to list the channels of each level, as in (16, 32); got {filters!r}."
        )
    require_count(num_outputs=num_outputs, **{f"filters[{n}]": width for n, width in enumerate(filters)})
    layers = layer_factory(method, **options)

    def block(x: keras.KerasTensor, width: int) -> keras.KerasTensor:
        for _ in range(2):
            x = layers.conv2d(width, 3, padding="same", use_bias=False, kernel_initializer="he_normal")(x)
            x = keras.layers.BatchNormalization(momentum=0.9, epsilon=1e-5, synchronized=True)(x)
            x = keras.layers.ReLU()(x)
        return layers.dropout(dropout, by_channel=True)(x)

    x, skips = start_with_images(input_shape, "the U-Net"), []
    for width in filters[:-1]:
        skips.append(block(x, width))
        x = keras.layers.MaxPooling2D(padding="same")(skips[-1])
    x = block(x, filters[-1])
    for skip in reversed(skips):
        width = skip.shape[-1]
        x = layers.layer(keras.layers.Conv2DTranspose, width, 2, strides=2)(x)
        x = block(SkipConnection()([skip, x]), width)
    return finish(x, num_outputs, layers, "unet")


@register
class SkipConnection(keras.Layer):
    """Joins the channels of `[skip, upsampled]`. `upsampled` is cropped where `skip` has an odd size."""

    def call(self, inputs: list[tf.Tensor]) -> tf.Tensor:
        skip, upsampled = inputs
        _, height, width, _ = keras.ops.shape(skip)
        return tf.concat([skip, upsampled[:, :height, :width]], -1)

    def compute_output_shape(self, input_shape: Any) -> Any:
        skip, upsampled = input_shape
        return (*skip[:-1], skip[-1] + upsampled[-1])
