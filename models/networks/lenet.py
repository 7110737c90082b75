"""LeNet-5 (LeCun et al., 1998), with ReLU and max pooling."""

from typing import Any

import keras

from bayesian_layers._arguments import require_count
from bayesian_layers.models.factory import LayerFactory, layer_factory
from bayesian_layers.models.networks.input_and_head import Source, finish, start_with_images


def lenet(
    input_shape: Source,
    num_classes: int,
    *,
    width: int = 1,
    dropout: float = 0.0,
    method: str | LayerFactory = "deterministic",
    **options: Any,
) -> keras.Model:
    """Builds LeNet-5, a classifier of small images: `[batch, height, width, channels] -> [batch, classes]`.

    It has two 5x5 convolutions and two dense layers. On 28x28x1 images and ten classes the plain network has
    61,706 parameters at width 1.

    Args:
        input_shape: `(height, width, channels)`, or a Keras tensor to build on.
        num_classes: the number of logits.
        width: multiplies the number of filters and units in every hidden layer.
        dropout: the rate of training-only dropout after each hidden layer.
        method: a method's name or a `LayerFactory`.
        **options: the method's options, such as `ensemble_size`.
    """
    require_count(width=width)
    layers = layer_factory(method, **options)
    x = start_with_images(input_shape, "LeNet")
    # Without padding, the second convolution would leave little or nothing of a small image.
    second_padding = "valid" if min(x.shape[1:3]) >= 28 else "same"
    for filters, padding in (6, "same"), (16, second_padding):
        x = layers.conv2d(filters * width, 5, padding=padding, activation="relu")(x)
        x = keras.layers.MaxPooling2D(padding="same")(x)
        x = layers.dropout(dropout)(x)
    x = keras.layers.Flatten()(x)
    for units in 120, 84:
        x = layers.dense(units * width, activation="relu")(x)
        x = layers.dropout(dropout)(x)
    return finish(x, num_classes, layers, "lenet")
