"""The Wide Residual Network (Zagoruyko and Komodakis, 2016)."""

from typing import Any

import keras

from bayesian_layers.models.factory import LayerFactory, layer_factory
from bayesian_layers.models.networks.fused_norm import FusedBatchNormalization
from bayesian_layers.models.networks.input_and_head import Source, finish, start_with_images


def wide_resnet(
    input_shape: Source,
    num_classes: int,
    *,
    depth: int = 28,
    width: int = 10,
    dropout: float = 0.0,
    dropout_by_channel: bool = False,
    method: str | LayerFactory = "deterministic",
    **options: Any,
) -> keras.Model:
    """Builds a Wide-ResNet, a classifier of images: `[batch, height, width, channels] -> [batch, classes]`.

    It has three groups of `(depth - 4) / 6` blocks, with 16, 32 and 64 times `width` channels. A block is
    `x + conv(relu(norm(dropout(conv(relu(norm(x)))))))`. Members of an ensemble share batch normalisation,
    whose statistics cover the rows of all replicas.

    Args:
        input_shape: `(height, width, channels)`, or a Keras tensor to build on.
        num_classes: the number of logits.
        depth: 10, 16, 22, 28, ...
        width: the widening factor.
        dropout: the rate of training-only dropout in each block.
        dropout_by_channel: whether dropout, of either kind, drops whole channels.
        method: a method's name or a `LayerFactory`.
        **options: the method's options, such as `ensemble_size`.
    """
    return build_wide_resnet(
        input_shape,
        num_classes,
        depth=depth,
        width=width,
        dropout=dropout,
        dropout_by_channel=dropout_by_channel,
        method=layer_factory(method, **options),
        normalization=keras.layers.BatchNormalization,
    )


def build_wide_resnet(
    input_shape: Source,
    num_classes: int,
    *,
    depth: int,
    width: int,
    dropout: float = 0.0,
    dropout_by_channel: bool = False,
    method: LayerFactory,
    normalization: type[keras.layers.BatchNormalization] = FusedBatchNormalization,
) -> keras.Model:
    """`wide_resnet` with a choice of normalisation layer. The command trains with the fused one."""
    if depth < 10 or (depth - 4) % 6 or width < 1:
        raise ValueError(
            f"Expected a depth of 6n + 4 (10, 16, 22, 28, ...) and a width of at least 1; got depth {depth} "
            f"and width {width}."
        )

    def conv(x: keras.KerasTensor, filters: int, size: int = 3, strides: int = 1) -> keras.KerasTensor:
        return method.normalized_conv2d(
            filters, size, strides=strides, padding="same", use_bias=False, kernel_initializer="he_normal"
        )(x)

    def activate(x: keras.KerasTensor) -> keras.KerasTensor:
        return keras.layers.ReLU()(normalization(momentum=0.9, epsilon=1e-5, synchronized=True)(x))

    def block(x: keras.KerasTensor, filters: int, strides: int) -> keras.KerasTensor:
        y = conv(activate(x), filters, strides=strides)
        y = method.dropout(dropout, by_channel=dropout_by_channel)(y)
        y = conv(activate(y), filters)
        if strides != 1 or x.shape[-1] != filters:
            x = conv(x, filters, 1, strides)
        return keras.layers.Add()([x, y])

    x = conv(start_with_images(input_shape, "Wide-ResNet"), 16)
    for filters, strides in (16, 1), (32, 2), (64, 2):
        for index in range((depth - 4) // 6):
            x = block(x, filters * width, strides if index == 0 else 1)
    x = keras.layers.GlobalAveragePooling2D()(activate(x))
    return finish(x, num_classes, method, f"wrn-{depth}-{width}")
