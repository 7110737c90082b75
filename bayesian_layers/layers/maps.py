"""Linear maps: the deterministic half of a layer.

A map holds a stock Keras layer that is never built. That layer parses and checks the arguments, so ours
take exactly the same ones, and the map applies its operation to whichever kernel it is handed.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from bayesian_layers._inputs.empty import on_any_rows

Shape = Sequence[int | None]
# A CPU broadcasts slowly over a last axis that does not fill its vectors, so whole lines are taken instead.
_VECTOR = 8


class LinearMap:
    """x, W → xW for one kind of stock layer."""

    def __init__(self, stock: keras.Layer) -> None:
        self.stock = stock

    channel_axis = -1
    kernel_prefix = "kernel"  # Of the stock arguments `*_initializer`, `*_regularizer`, `*_constraint`.

    def kernel_shape(self, channels: int) -> tuple[int, ...]:
        raise NotImplementedError

    def output_channels(self, channels: int) -> int:
        return self.kernel_shape(channels)[-1]

    def fan_in(self, channels: int) -> int:
        return math.prod(self.kernel_shape(channels)) // self.output_channels(channels)

    def groups(self, channels: int) -> int:
        """The number of equal blocks of channels that the map keeps apart."""
        return channels // self.kernel_shape(channels)[-2]

    def apply(self, inputs: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        raise NotImplementedError

    def probe_shape(self, input_shape: Shape) -> tuple[int, ...]:
        """The shape of an input on which the map has its full operator norm; a free size counts as 32.

        It has two rows because oneDNN convolves one row a hundred times more slowly.
        """
        return (2, *(size or 32 for size in input_shape[1:]))

    def input_channels(self, input_shape: Shape) -> int:
        channels = input_shape[self.channel_axis]
        if channels is None:
            raise ValueError(f"Expected inputs with a known number of channels. Received: {input_shape}")
        return channels

    def weight_options(self, prefix: str) -> dict[str, Any]:
        """The user's initializer, regularizer and constraint for one weight."""
        return {k: getattr(self.stock, f"{prefix}_{k}") for k in ("initializer", "regularizer", "constraint")}

    def along_channels(self, values: tf.Tensor, rank: int) -> tf.Tensor:
        """Shapes `[rows or 1, channels]` to broadcast against a tensor of `rank` axes."""
        shape = [-1] + [1] * (rank - 1)
        shape[self.channel_axis] = values.shape[-1]
        return tf.reshape(values, shape)

    def by_channel(
        self, operation: Callable[..., tf.Tensor], tensor: tf.Tensor, values: tf.Tensor
    ) -> tf.Tensor:
        """`operation(tensor, values)`, with `values` of shape `[rows or 1, channels]`."""
        sizes = tensor.shape
        if self.channel_axis != -1 or len(sizes) < 4 or None in sizes[1:] or sizes[-1] % _VECTOR == 0:
            return operation(tensor, self.along_channels(values, len(sizes)))
        lines = tf.reshape(tensor, [-1, math.prod(sizes[1:-2]), sizes[-2] * sizes[-1]])
        return tf.reshape(operation(lines, tf.tile(values, [1, sizes[-2]])[:, None]), [-1, *sizes[1:]])


class DenseMap(LinearMap):
    def kernel_shape(self, channels: int) -> tuple[int, ...]:
        return (channels, self.stock.units)

    def apply(self, inputs: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        return keras.ops.matmul(inputs, kernel)

    def probe_shape(self, input_shape: Shape) -> tuple[int, ...]:
        return (1, self.input_channels(input_shape))


class ConvMap(LinearMap):
    """Convolution in one, two or three dimensions."""

    def __init__(self, stock: keras.Layer) -> None:
        super().__init__(stock)
        self.channel_axis = -1 if stock.data_format == "channels_last" else 1

    def kernel_shape(self, channels: int) -> tuple[int, ...]:
        if channels % self.stock.groups:
            raise ValueError(
                f"Expected input channels divisible by groups={self.stock.groups}. Received: {channels}"
            )
        return (*self.stock.kernel_size, channels // self.stock.groups, self.stock.filters)

    def apply(self, inputs: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        stock, padding = self.stock, self.stock.padding
        if padding == "causal":
            widths = [[0, 0], [0, 0], [0, 0]]
            widths[1 if self.channel_axis == -1 else 2][0] = stock.dilation_rate[0] * (kernel.shape[0] - 1)
            inputs, padding = tf.pad(inputs, widths), "valid"
        options = (stock.strides, padding, stock.data_format, stock.dilation_rate)
        return on_any_rows(lambda rows: self._convolve(rows, kernel, *options), inputs)

    _convolve = staticmethod(keras.ops.conv)


class DepthwiseMap(ConvMap):
    """Convolution of each channel by itself."""

    kernel_prefix = "depthwise"
    _convolve = staticmethod(keras.ops.depthwise_conv)

    def kernel_shape(self, channels: int) -> tuple[int, ...]:
        return (*self.stock.kernel_size, channels, self.stock.depth_multiplier)

    def output_channels(self, channels: int) -> int:
        return channels * self.stock.depth_multiplier

    def groups(self, channels: int) -> int:
        return channels


MAPS: dict[type, type[LinearMap]] = {
    keras.layers.Dense: DenseMap,
    keras.layers.Conv1D: ConvMap,
    keras.layers.Conv2D: ConvMap,
    keras.layers.Conv3D: ConvMap,
    keras.layers.DepthwiseConv1D: DepthwiseMap,
    keras.layers.DepthwiseConv2D: DepthwiseMap,
}
