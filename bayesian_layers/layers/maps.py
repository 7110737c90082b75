"""Linear maps: the deterministic half of a layer.

A map holds a stock Keras layer that is never built. That layer parses and checks the arguments, so this
package's layers take exactly the same ones. The map applies its operation to whichever kernel it is given.
"""

import math
import re
import string
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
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
    has_units_last = True  # Whether the kernel's last axis runs over the output channels.

    def build(self, input_shape: Shape) -> keras.InputSpec:
        """Checks the shape of the first inputs, and returns what later ones must match."""
        self.output_shape(input_shape)  # Rejects sizes that leave no output.
        axes = {self.channel_axis: self.input_channels(input_shape)}
        return keras.InputSpec(min_ndim=self.stock.input_spec.min_ndim, axes=axes)

    def output_shape(self, input_shape: Shape) -> Shape:
        return self.stock.compute_output_shape(input_shape)

    def kernel_shape(self, channels: int) -> tuple[int, ...]:
        raise NotImplementedError

    def output_channels(self, channels: int) -> int:
        return self.kernel_shape(channels)[-1]

    def bias_shape(self, channels: int) -> tuple[int, ...] | None:
        return (self.output_channels(channels),) if self.stock.use_bias else None

    def fan_in(self, channels: int) -> int:
        return math.prod(self.kernel_shape(channels)) // self.output_channels(channels)

    def groups(self, channels: int) -> int:
        """The number of equal blocks of channels that the map keeps apart."""
        return channels // self.kernel_shape(channels)[-2]

    def apply(self, inputs: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        raise NotImplementedError

    def matrix_shape(self, channels: int) -> tuple[int, int]:
        """The kernel's shape as a matrix, whose rank `apply_product` limits."""
        *leading, last = self.kernel_shape(channels)
        return math.prod(leading), last

    def apply_product(self, inputs: tf.Tensor, left: tf.Tensor, right: tf.Tensor, channels: int) -> tf.Tensor:
        """The map under the kernel whose matrix is `left @ right`. A map may spare itself that product."""
        return self.apply(inputs, tf.reshape(left @ right, self.kernel_shape(channels)))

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
        """`operation(tensor, values)` on the map's outputs; `values` is `[rows or 1, channels]`."""
        sizes = tensor.shape
        if self.channel_axis != -1 or len(sizes) < 4 or None in sizes[1:] or sizes[-1] % _VECTOR == 0:
            return operation(tensor, self.along_channels(values, len(sizes)))
        lines = tf.reshape(tensor, [-1, math.prod(sizes[1:-2]), sizes[-2] * sizes[-1]])
        return tf.reshape(operation(lines, tf.tile(values, [1, sizes[-2]])[:, None]), [-1, *sizes[1:]])

    def scale_inputs(self, inputs: tf.Tensor, factors: tf.Tensor) -> tf.Tensor:
        """The map's inputs times `factors` of shape `[rows or 1, channels]`."""
        return self.by_channel(tf.multiply, inputs, factors)

    def add_bias(self, outputs: tf.Tensor, bias: tf.Tensor) -> tf.Tensor:
        """`bias` is `[rows or 1, *bias_shape]`."""
        return self.by_channel(tf.add, outputs, bias)


class DenseMap(LinearMap):
    def kernel_shape(self, channels: int) -> tuple[int, ...]:
        return (channels, self.stock.units)

    def apply(self, inputs: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        return keras.ops.matmul(inputs, kernel)

    def apply_product(self, inputs: tf.Tensor, left: tf.Tensor, right: tf.Tensor, channels: int) -> tf.Tensor:
        return inputs @ left @ right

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

    def apply_product(self, inputs: tf.Tensor, left: tf.Tensor, right: tf.Tensor, channels: int) -> tf.Tensor:
        if self.groups(channels) > 1 or type(self) is not ConvMap or self.channel_axis != -1:
            return super().apply_product(inputs, left, right, channels)
        return self.apply(inputs, tf.reshape(left, [*self.stock.kernel_size, channels, -1])) @ right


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


class TransposedMap(ConvMap):
    """Transposed convolution, whose kernel has its output channels before its input channels."""

    has_units_last = False

    def kernel_shape(self, channels: int) -> tuple[int, ...]:
        return (*self.stock.kernel_size, self.stock.filters, channels)

    def output_channels(self, channels: int) -> int:
        return self.stock.filters

    def groups(self, channels: int) -> int:
        return 1

    def apply(self, inputs: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        names = ("strides", "padding", "output_padding", "data_format", "dilation_rate")
        options = {name: getattr(self.stock, name) for name in names}
        return on_any_rows(lambda rows: keras.ops.conv_transpose(rows, kernel, **options), inputs)


class EinsumMap(LinearMap):
    """`EinsumDense`. The channels of its inputs or outputs are all the axes that the kernel also has."""

    has_units_last = False

    def build(self, input_shape: Shape) -> keras.InputSpec:
        equation, bias_axes = self.stock.equation, self.stock.bias_axes or ""
        self._inputs, self._kernel, self._outputs = _spelled_out(equation, input_shape)
        if not set(bias_axes) <= set(self._outputs[1:]):
            raise ValueError(f"Expected `bias_axes` of the outputs in {equation!r}. Received: {bias_axes!r}")
        self._sizes = self._sizes_for(input_shape)
        if any(self._sizes.get(axis) is None for axis in self._kernel + bias_axes):
            raise ValueError(
                f"Expected a known size on each axis of the kernel and the bias in {equation!r}. Received "
                f"inputs of shape {input_shape} and output_shape={self.stock.partial_output_shape}"
            )
        fixed = {place: self._sizes[axis] for place, axis in enumerate(self._inputs) if axis in self._kernel}
        return keras.InputSpec(ndim=len(input_shape), axes=fixed)

    def _sizes_for(self, input_shape: Shape) -> dict[str, Any]:
        """Each axis's size, by its letter. Keras 3.13's own layer knows them only once it has weights."""
        equation, given = self.stock.equation, self.stock.partial_output_shape
        inputs, _, outputs = _spelled_out(equation, input_shape)
        sizes = dict(zip(inputs, input_shape, strict=True))
        named = [axis for axis in outputs[1:] if axis in equation]
        pairs = list(zip(named, given, strict=False))
        differ = any(size is not None and sizes.get(axis) not in (None, size) for axis, size in pairs)
        if differ or len(named) != len(given):
            raise ValueError(
                f"Expected `output_shape` to give the axes {named} of {equation!r}, and to agree with "
                f"inputs of shape {input_shape}. Received: {given}"
            )
        return sizes | {axis: size for axis, size in pairs if sizes.get(axis) is None}

    def output_shape(self, input_shape: Shape) -> Shape:
        sizes = self._sizes_for(input_shape)
        return tuple(sizes[axis] for axis in _spelled_out(self.stock.equation, input_shape)[2])

    def _kept(self, axes: str, kept: str) -> list[int]:
        """The sizes of `axes`, with 1 for each that is not among `kept`."""
        return [self._sizes[axis] if axis in kept else 1 for axis in axes]

    def input_channels(self, input_shape: Shape) -> int:
        return math.prod(self._kept(self._inputs, self._kernel))

    def output_channels(self, channels: int) -> int:
        return math.prod(self._kept(self._outputs, self._kernel))

    def kernel_shape(self, channels: int) -> tuple[int, ...]:
        return tuple(self._sizes[axis] for axis in self._kernel)

    def bias_shape(self, channels: int) -> tuple[int, ...] | None:
        if not (axes := self.stock.bias_axes):
            return None
        return tuple(self._kept(self._outputs[min(map(self._outputs.index, axes)) :], axes))

    def weight_options(self, prefix: str) -> dict[str, Any]:
        options = super().weight_options(prefix)
        initializer = options["initializer"]
        scales_by_fans = isinstance(initializer, keras.initializers.VarianceScaling)
        if prefix != "kernel" or not scales_by_fans or getattr(initializer, "input_axes", None):
            return options

        def as_a_matrix(shape: Any, dtype: Any = None) -> tf.Tensor:
            """Given the kernel's own shape, the initializer would take its fans for a convolution's."""
            order = np.argsort([axis in self._outputs for axis in self._kernel], kind="stable")
            columns = math.prod(self._kept(self._outputs, self._kernel))
            matrix = initializer((math.prod(shape) // columns, columns), dtype)
            return tf.transpose(tf.reshape(matrix, np.take(shape, order)), np.argsort(order))

        return options | {"initializer": as_a_matrix}

    def apply(self, inputs: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        return tf.einsum(self.stock.equation, inputs, kernel)

    def matrix_shape(self, channels: int) -> tuple[int, int]:
        columns = self.output_channels(channels)
        return math.prod(self.kernel_shape(channels)) // columns, columns

    def apply_product(self, inputs: tf.Tensor, left: tf.Tensor, right: tf.Tensor, channels: int) -> tf.Tensor:
        summed = "".join(axis for axis in self._kernel if axis not in self._outputs)
        made = "".join(axis for axis in self._kernel if axis in self._outputs)
        rank = next(letter for letter in string.ascii_letters if letter not in self._inputs + self._kernel)
        between = "".join(axis for axis in self._outputs if axis in self._inputs) + rank
        left = tf.reshape(left, [*self._kept(summed, summed), -1])
        right = tf.reshape(right, [-1, *self._kept(made, made)])
        narrow = tf.einsum(f"{self._inputs},{summed}{rank}->{between}", inputs, left)
        return tf.einsum(f"{between},{rank}{made}->{self._outputs}", narrow, right)

    def by_channel(
        self, operation: Callable[..., tf.Tensor], tensor: tf.Tensor, values: tf.Tensor
    ) -> tf.Tensor:
        return operation(tensor, tf.reshape(values, [-1, *self._kept(self._outputs[1:], self._kernel)]))

    def scale_inputs(self, inputs: tf.Tensor, factors: tf.Tensor) -> tf.Tensor:
        return inputs * tf.reshape(factors, [-1, *self._kept(self._inputs[1:], self._kernel)])

    def add_bias(self, outputs: tf.Tensor, bias: tf.Tensor) -> tf.Tensor:
        return outputs + tf.reshape(bias, [-1, *self._kept(self._outputs[1:], self.stock.bias_axes)])


def _spelled_out(equation: str, input_shape: Shape) -> list[str]:
    """The letters of the inputs, the kernel and the outputs, with new ones in place of an ellipsis."""
    named = len(equation.partition(",")[0].replace("...", ""))
    spare = "".join(letter for letter in string.ascii_letters if letter not in equation)
    full = equation.replace("...", spare[: max(len(input_shape) - named, 0)])
    parts = re.fullmatch(r"(([a-zA-Z])[a-zA-Z]*),([a-zA-Z]+)->(\2[a-zA-Z]*)", full)
    if not parts or len(parts[1]) != len(input_shape) or parts[2] in parts[3]:
        raise ValueError(
            "Expected an equation such as 'abc,cd->abd' with a letter for each axis of the inputs, which "
            f"keeps the rows first and out of the kernel. Received: {equation!r} for the shape {input_shape}"
        )
    return [parts[1], parts[3], parts[4]]


MAPS: dict[type, type[LinearMap]] = {
    keras.layers.Dense: DenseMap,
    keras.layers.Conv1D: ConvMap,
    keras.layers.Conv2D: ConvMap,
    keras.layers.Conv3D: ConvMap,
    keras.layers.DepthwiseConv1D: DepthwiseMap,
    keras.layers.DepthwiseConv2D: DepthwiseMap,
    keras.layers.Conv1DTranspose: TransposedMap,
    keras.layers.Conv2DTranspose: TransposedMap,
    keras.layers.Conv3DTranspose: TransposedMap,
    keras.layers.EinsumDense: EinsumMap,
}
