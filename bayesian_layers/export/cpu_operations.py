"""Operations that TensorFlow runs only on a GPU or under XLA, in terms of those that every CPU runs.

Keras chooses such operations by the machine that it is on, and an export must not depend on that. Each
function takes the arguments of the operation's function in `tf.raw_ops`.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from bayesian_layers._compat.private import layers_of

Operation = Callable[..., tf.Tensor]


@contextlib.contextmanager
def without_cudnn(network: keras.Layer) -> Iterator[None]:
    """Has Keras's LSTM and GRU layers use ordinary operations, as they do where there is no GPU."""
    layers = [layer for layer in layers_of(network, keras.layers.RNN) if getattr(layer, "use_cudnn", False)]
    choices = [layer.use_cudnn for layer in layers]
    try:
        for layer in layers:
            layer.use_cudnn = False
        yield
    finally:
        for layer, choice in zip(layers, choices, strict=True):
            layer.use_cudnn = choice


def channels_last(operation: Operation, *, data_format: bytes, **arguments: Any) -> tf.Tensor:
    """A convolution or its transpose, with the channels moved to the last axis and back if they are first."""
    if not data_format.startswith(b"NC"):
        return operation(data_format=data_format, **arguments)
    rank, images = len(data_format), "input" if "input" in arguments else "out_backprop"
    order = [0, *range(2, rank), 1]
    arguments[images] = tf.transpose(arguments[images], order)
    for name in "strides", "dilations":
        if name in arguments:
            arguments[name] = [arguments[name][axis] for axis in order]
    if paddings := arguments.get("explicit_paddings"):
        arguments["explicit_paddings"] = [paddings[2 * axis + side] for axis in order for side in (0, 1)]
    if "input_sizes" in arguments:
        arguments["input_sizes"] = tf.stack([arguments["input_sizes"][axis] for axis in order])
    outputs = operation(data_format=b"N" + data_format[2:] + b"C", **arguments)
    return tf.transpose(outputs, [0, rank - 1, *range(1, rank - 1)])


def groups_of(images: tf.TensorShape, kernel: tf.TensorShape) -> int:
    """Of a convolution whose channels are last; 1 if the shapes do not tell."""
    return images[-1] // kernel[-2] if images[-1] and kernel[-2] else 1


def ungrouped(operation: Operation, *, input: tf.Tensor, filter: tf.Tensor, **options: Any) -> tf.Tensor:
    """A grouped convolution as plain ones. A CPU has none in 3-D, and none that is fused with its bias."""
    groups = groups_of(input.shape, filter.shape)
    if groups == 1:
        return operation(input=input, filter=filter, **options)
    is_square = len(filter.shape) == 4 and options["strides"][1] == options["strides"][2]
    if filter.shape[-2] == 1 and is_square and max(options.get("dilations", [1])) == 1:
        options.pop("use_cudnn_on_gpu", None)
        kernel = tf.reshape(filter, [*filter.shape[:2], groups, -1])
        return tf.raw_ops.DepthwiseConv2dNative(input=input, filter=kernel, **options)
    pairs = zip(tf.split(input, groups, -1), tf.split(filter, groups, -1), strict=True)
    return tf.concat([operation(input=part, filter=kernel, **options) for part, kernel in pairs], -1)


def mean(input: tf.Tensor, axis: tf.Tensor, keep_dims: bool = False) -> tf.Tensor:
    """A CPU would add float16 values up in float16, which overflows."""
    summable = tf.cast(input, tf.float32) if input.dtype == tf.float16 else input
    return tf.cast(tf.raw_ops.Mean(input=summable, axis=axis, keep_dims=keep_dims), input.dtype)


REWRITES: dict[str, Operation] = {
    "Conv2D": functools.partial(channels_last, functools.partial(ungrouped, tf.raw_ops.Conv2D)),
    "Conv3D": functools.partial(channels_last, functools.partial(ungrouped, tf.raw_ops.Conv3D)),
    "DepthwiseConv2dNative": functools.partial(channels_last, tf.raw_ops.DepthwiseConv2dNative),
    "Conv2DBackpropInput": functools.partial(channels_last, tf.raw_ops.Conv2DBackpropInput),
    "Conv3DBackpropInputV2": functools.partial(channels_last, tf.raw_ops.Conv3DBackpropInputV2),
    "Mean": mean,
}
