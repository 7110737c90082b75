"""What a first `fit` must find out about a network before it changes the units that the network works in."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bayesian_layers._compat.private import layers_of
from bayesian_layers.kernels import Kernel
from bayesian_layers.layers.adapting import returned_for

_BOUNDED = {
    *("Sigmoid", "Tanh", "Softmax", "Softsign", "Relu", "Relu6", "Softplus", "Exp", "Elu", "Selu"),
    *("Abs", "Square", "Maximum", "Minimum", "While", "StatelessWhile"),
}
_PASSING = ("InputLayer", "Concatenate", "Flatten", "Reshape", "Dropout", "Identity", "MCDropout")


def is_bounded(network: keras.Layer, x: Any, select: Callable[[Any], Any]) -> bool:
    """Whether every way from the weights to an output passes last through a sigmoid, a ReLU or the like."""
    traced = tf.function(lambda rows: select(returned_for(network, rows)), autograph=False)
    waiting, seen = list(traced.get_concrete_function(x).graph.outputs), set()
    while waiting:
        if (op := waiting.pop().op) in seen or op.type in _BOUNDED:
            continue
        if op.type in ("ReadVariableOp", "ResourceGather"):
            return False
        seen.add(op)
        waiting += [tensor for tensor in op.inputs if tensor.dtype.is_floating]
    return True


def _first_steps(network: keras.Layer) -> list[keras.Operation]:
    """The steps that get an input's values as they are, in a Sequential or functional network."""
    if isinstance(network, keras.Sequential):
        return [next(layer for layer in network.layers if type(layer).__name__ not in _PASSING)]
    raw, found = {id(tensor) for tensor in network.inputs}, []
    for step in network.operations:
        if type(step).__name__ != "InputLayer" and raw & set(map(id, tf.nest.flatten(step.input))):
            if type(step).__name__ in _PASSING:
                raw |= set(map(id, tf.nest.flatten(step.output)))
            else:
                found.append(step)
    return found


def can_take_shifted_inputs(network: keras.Layer) -> bool:
    """Whether nothing in the network expects the raw values, as a `Rescaling` or a layer's own code may."""
    if not getattr(network, "inputs", None):
        return False

    def learns_from_scratch(step: keras.Operation) -> bool:
        if isinstance(step, keras.layers.Normalization):
            return (
                len(network.inputs) == 1
                and bool(step.weights)
                and step.mean.shape[-1] == network.inputs[0].shape[-1]
            )
        if not all(kernel.can_be_centred for kernel in _kernels_in(step)):
            return False
        if hasattr(step, "takes_origins"):
            return step.takes_origins
        is_known = type(step).__module__.startswith(("keras.", "bayesian_layers.layers."))
        is_arithmetic = not isinstance(step, keras.Model) and "Embedding" not in type(step).__name__
        return is_known and is_arithmetic and bool(getattr(step, "trainable_weights", ()))

    return all(map(learns_from_scratch, _first_steps(network)))


def has_given_length_scale(network: keras.Layer) -> bool:
    """Whether the user has given a kernel a length scale in the inputs' own units, which must then stay."""
    kernels = [kernel for step in _first_steps(network) for kernel in _kernels_in(step)]
    return any(kernel.given_length_scale is not None for kernel in kernels)


def _kernels_in(step: keras.Operation) -> list[Kernel]:
    return layers_of(step, Kernel) if isinstance(step, keras.Layer) else []


def is_new_exact_gp(network: keras.Layer) -> bool:
    """Whether `fit_posterior` is all the training that the network gets, and it has had none."""
    last = (getattr(network, "layers", None) or [network])[-1]
    return not network.trainable_weights and getattr(last, "takes_origins", False)


def move_normalization(network: keras.Layer, columns: np.ndarray, variance: np.ndarray) -> None:
    """Tells an adapted `Normalization` at the input that these columns now have a mean of 0."""
    for layer in _first_steps(network):
        if isinstance(layer, keras.layers.Normalization):
            layer.adapt_mean.assign(np.where(columns, 0, layer.adapt_mean.numpy()))
            layer.adapt_variance.assign(np.where(columns, variance, layer.adapt_variance.numpy()))
            layer.finalize_state()
