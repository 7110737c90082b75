"""Copies a trained kernel and bias into the layer that replaces the trained one."""

import math

import keras
import numpy as np

from bayesian_layers._compat.private import layers_of
from bayesian_layers.layers import SpectralNormalization
from bayesian_layers.layers.lora import LoRAEnsemble
from bayesian_layers.layers.rank1 import Factored, PointFactored


def unwrapped(layer: keras.Layer) -> keras.Layer:
    """The linear layer itself, without any spectral normalisation around it."""
    return layer.layer if isinstance(layer, SpectralNormalization) else layer


def own_weights(layer: keras.Layer) -> list[keras.Variable]:
    """The weights of `layer` that belong to no layer in it."""
    inner = {id(weight) for part in layers_of(layer, keras.Layer)[1:] for weight in part.weights}
    return [weight for weight in layer.weights if id(weight) not in inner]


def train_only_updates(network: keras.Model) -> None:
    """Freezes every weight in `network` that is not a LoRA layer's."""
    for layer in layers_of(network, keras.Layer):  # Holders come first, and pass their setting down.
        trains = isinstance(layer, LoRAEnsemble) or not own_weights(layer)
        if layer.weights and layer.trainable != trains:
            layer.trainable = trains


def copy_trained_weights(
    layer: keras.Layer, kernel: np.ndarray, bias: np.ndarray | None, *, factor_spread: float
) -> None:
    """Sets a built layer's weights so that each member, or the posterior mean, matches the trained layer.

    Factors start at N(1, factor_spread^2). BatchEnsemble members that were also equal in their parameters
    would get equal gradients for ever, so member k's input factor is multiplied by a c_k between 1/2 and
    2 and its output factor divided by it, which changes the gradients and not the function. A LoRA
    member's update starts at `factor_spread` times the size of the kernel.
    """
    if not factor_spread >= 0:
        raise ValueError(f"Expected factor_spread to be zero or more; got {factor_spread!r}.")
    layer = unwrapped(layer)
    layer.kernel.assign(kernel)
    if bias is not None:
        layer.bias.assign(np.broadcast_to(bias, layer.bias.shape))
    if isinstance(layer, Factored):
        _start_factors(layer, layer.factors, layer.input_channels, factor_spread)
    elif isinstance(layer, LoRAEnsemble):
        layer.start_updates(factor_spread * float(np.sqrt(np.mean(np.square(kernel, dtype=np.float32)))))


def _start_factors(layer: Factored, factors: keras.Variable, inputs: int, spread: float) -> None:
    values = 1 + spread * np.random.standard_normal(factors.shape)
    if isinstance(layer, PointFactored) and not spread:
        gauge = np.random.permutation(np.geomspace(0.5, 2, len(values)))[:, None]
        values[:, :inputs] *= gauge
        values[:, inputs:] /= gauge
    factors.assign(values)


def adopt_weights(old: keras.Layer, new: keras.Layer, *, factor_spread: float) -> None:
    """`copy_trained_weights` for each kernel of the Keras layer `old`, which `new` replaces."""

    def copy(part: keras.Layer, kernel: keras.Variable, bias: keras.Variable | None) -> None:
        values = None if bias is None else np.asarray(bias)
        copy_trained_weights(part, np.asarray(kernel), values, factor_spread=factor_spread)

    if isinstance(old, keras.layers.Bidirectional):
        adopt_weights(old.forward_layer, new.forward_layer, factor_spread=factor_spread)
        adopt_weights(old.backward_layer, new.backward_layer, factor_spread=factor_spread)
    elif isinstance(old, keras.layers.RNN):
        copy(new.cell, old.cell.kernel, old.cell.bias)
        new.cell.recurrent_kernel.assign(old.cell.recurrent_kernel)
        if isinstance(new.cell, Factored):
            _start_factors(new.cell, new.cell.recurrent_factors, new.cell.units, factor_spread)
    elif isinstance(old, keras.layers.MultiHeadAttention):
        parts = {part.name: part for part in new.parts()}
        for projection in layers_of(old, keras.layers.EinsumDense):
            copy(parts[projection.name], projection.kernel, projection.bias)
    elif isinstance(old, keras.layers.SeparableConv1D | keras.layers.SeparableConv2D):
        copy(new.depthwise, old.depthwise_kernel, None)
        copy(new.pointwise, old.pointwise_kernel, old.bias)
    else:
        copy(new, old.kernel, old.bias)


def norm_upper_bound(kernel: np.ndarray) -> float:
    """An upper bound on a dense or convolutional kernel's operator norm: sqrt(taps) * ||W as a matrix||."""
    matrix = kernel.reshape(-1, kernel.shape[-1]).astype(np.float32)
    return math.sqrt(math.prod(kernel.shape[:-2])) * float(np.linalg.norm(matrix, 2))
