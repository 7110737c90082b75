"""Finds where a network's Dense and convolution layers run, in any style of model, without changing it.

Each layer is passed its kernel as a new tensor. The product that reads that tensor in the traced graph is the
layer's own, and has the layer's inputs as its other operand.
"""

import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from bayesian_layers._compat.private import layers_of

CONVOLUTIONS = (keras.layers.Conv1D, keras.layers.Conv2D, keras.layers.Conv3D)
_PRODUCTS = ("MatMul", "BatchMatMulV2", "BatchMatMulV3", "Conv2D", "Conv3D")


class LinearCall(NamedTuple):
    """One call of a layer. `product` is its output before the bias and the activation."""

    layer: keras.Layer
    inputs: tf.Tensor
    product: tf.Tensor


def linear_layers(network: keras.Layer, x: Any) -> list[keras.Layer]:
    """The trainable layers whose curvature can be found, in the order in which they run."""

    def is_supported(layer: keras.Layer) -> bool:
        if isinstance(layer, CONVOLUTIONS):
            return layer.groups == 1 and layer.padding != "causal" and layer.data_format == "channels_last"
        return isinstance(layer, keras.layers.Dense)

    layers = [one for one in layers_of(network, keras.Layer) if is_supported(one) and one.trainable]
    layers = [one for one in layers if one.built and isinstance(one.kernel, keras.Variable)]
    calls: list[LinearCall] = []
    trace = tf.function(lambda: calls.extend(run_and_find(network, layers, x)[1]), autograph=False)
    trace.get_concrete_function()
    return list(dict.fromkeys(call.layer for call in calls))


def last_linear_layer(network: keras.Layer, layers: Sequence[keras.Layer], x: Any) -> keras.Layer:
    """The one of `layers` that runs last. It raises if another trainable kernel is used after that."""
    known = {id(layer.kernel) for layer in layers}
    others = [w for w in network.trainable_weights if id(w) not in known and _is_kernel(w)]
    found: list[Any] = []

    def trace() -> None:
        values = [tf.identity(weight.value) for weight in others]
        last = run_and_find(network, layers, x, list(zip(others, values, strict=True)))[1][-1]
        operations = tf.compat.v1.get_default_graph().get_operations()
        later = set(operations[operations.index(last.product.op) :])
        found[:] = (
            last.layer,
            [w.path for w, v in zip(others, values, strict=True) if later & {*v.consumers()}],
        )

    tf.function(trace, autograph=False).get_concrete_function()
    layer, unrecognised = found
    if unrecognised:
        raise ValueError(
            f"Expected the last trainable layer to be a stock Dense or convolution layer. Received a network "
            f"that uses {unrecognised} after '{layer.name}', in a way whose curvature cannot be found. End "
            "it in a Dense layer; or pass layers='all', which leaves such weights fixed."
        )
    return layer


def _is_kernel(weight: keras.Variable) -> bool:
    is_elementwise = weight.name in ("bias", "gamma", "beta", "alpha")
    return "kernel" in weight.name or (len(weight.shape) > 1 and not is_elementwise)


def run_and_find(
    network: keras.Layer, layers: Sequence[keras.Layer], x: Any, values: Sequence[Any] = ()
) -> tuple[Any, list[LinearCall]]:
    """Inside a `tf.function`: what the network returns, and the calls of `layers` in their order.

    Args:
        values: pairs of a further weight and the tensor that stands for it.
    """
    kernels = [tf.identity(layer.kernel.value) for layer in layers]
    with keras.StatelessScope([*zip((layer.kernel for layer in layers), kernels, strict=True), *values]):
        returned = network(x, training=False)
    owners = {op: layer for layer, kernel in zip(layers, kernels, strict=True) for op in _products(kernel)}
    operations = tf.compat.v1.get_default_graph().get_operations()
    return returned, [_call_around(op, owners[op]) for op in operations if op in owners]


def _products(kernel: tf.Tensor) -> Iterator[tf.Operation]:
    for op in kernel.consumers():
        if op.type in ("Identity", "Cast", "ExpandDims"):
            yield from _products(op.outputs[0])
        elif op.type in _PRODUCTS and op.inputs[1] is kernel:
            yield op


def _call_around(op: tf.Operation, layer: keras.Layer) -> LinearCall:
    """TensorFlow runs a 1-D convolution as a 2-D one, and a dilated one on rearranged blocks of the input.

    Keras 3.16 runs a Dense layer on a sequence as a `tensordot`, which merges the rows and the positions.
    """
    inputs, product = op.inputs[0], op.outputs[0]
    if re.search(r"Tensordot(_\d+)?/Reshape$", inputs.op.name):
        inputs, product = inputs.op.inputs[0], product.consumers()[0].outputs[0]
        inputs = inputs.op.inputs[0] if re.search(r"Tensordot(_\d+)?/transpose$", inputs.op.name) else inputs
    if isinstance(layer, keras.layers.Conv1D):
        inputs, product = inputs.op.inputs[0], product.consumers()[0].outputs[0]
    if inputs.op.type == "SpaceToBatchND":
        inputs, product = inputs.op.inputs[0], product.consumers()[0].outputs[0]
    return LinearCall(layer, inputs, product)
