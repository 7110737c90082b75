"""The generalised Gauss-Newton matrix Σ Jᵀ Λ J of a network, one block for each linear layer.

Λ is the likelihood's Fisher information about a row's outputs. A layer's weights are one matrix
`[fan-in (+ 1 for the bias), fan-out]`, applied at each position of its input.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from bayesian_layers._compat.private import layers_of
from bayesian_layers._data import unpack
from bayesian_layers._sampling import checked_outputs
from bayesian_layers.likelihoods import Likelihood

_CONVOLUTIONS = (keras.layers.Conv1D, keras.layers.Conv2D, keras.layers.Conv3D)


class Block(NamedTuple):
    """A layer's curvature has `eigenvalues[i, j]` along `outer(bases[0][:, i], bases[1][:, j])`.

    Without bases it is diagonal in the weights themselves.
    """

    eigenvalues: np.ndarray
    bases: tuple[np.ndarray, ...] = ()


class Call(NamedTuple):
    layer: keras.Layer
    inputs: tf.Tensor
    preactivations: tf.Tensor


def linear_layers(network: keras.Layer, x: Any) -> list[keras.Layer]:
    """The trainable layers whose curvature can be found, in the order in which they run."""

    def is_supported(layer: keras.Layer) -> bool:
        if isinstance(layer, _CONVOLUTIONS):
            return layer.groups == 1 and layer.padding != "causal" and layer.data_format == "channels_last"
        return isinstance(layer, keras.layers.Dense)

    layers = [layer for layer in layers_of(network, keras.Layer) if is_supported(layer) and layer.trainable]
    with _recording([layer for layer in layers if layer.built]) as calls:
        network(x, training=False)
    return list(dict.fromkeys(call.layer for call in calls if isinstance(call.layer.kernel, keras.Variable)))


def curvature(
    network: keras.Layer,
    likelihood: Likelihood,
    layers: Sequence[keras.Layer],
    batches: tf.data.Dataset,
    *,
    kronecker: bool,
) -> list[Block]:
    """Each layer's exact diagonal, or E[a aᵀ] ⊗ Σ g gᵀ (Martens and Grosse 2015; Grosse and Martens 2016).

    a is the layer's input at one position, and g the gradient there along a square root of Λ.
    """

    @tf.function(reduce_retracing=True, autograph=False)
    def sums(batch: Any) -> list[list[tf.Tensor]]:
        x, _, weight, _ = unpack(batch)
        tape = tf.GradientTape(persistent=True, watch_accessed_variables=False)
        with tape, _recording(layers, tape) as calls:
            outputs = checked_outputs(network(x, training=False), likelihood)
        weight = tf.ones(tf.shape(outputs)[:1]) if weight is None else weight
        ends = [call.preactivations for call in calls]
        gradients = [
            tape.gradient(outputs, ends, root, unconnected_gradients="zero")
            for root in _fisher_roots(likelihood, outputs)
        ]
        found = []
        for layer in layers:  # A shared layer's calls count as further positions.
            own = [index for index, call in enumerate(calls) if call.layer is layer]
            a = tf.concat([_patches(calls[index]) for index in own], 1)
            gs = [tf.concat([_by_position(column[index]) for index in own], 1) for column in gradients]
            root = tf.sqrt(weight)[:, None, None]
            if kronecker:
                positions = tf.reduce_sum(weight) * tf.cast(tf.shape(a)[1], tf.float32)
                found.append([_gram(root * a), tf.add_n([_gram(root * g) for g in gs]), positions])
            else:
                found.append([_squared_gradients(root * a, gs)])
        return tf.nest.map_structure(lambda part: tf.cast(part, tf.float64), found)

    totals = None
    for batch in batches:
        totals = sums(batch) if totals is None else tf.nest.map_structure(tf.add, totals, sums(batch))
    return [_kronecker_block(*total) if kronecker else Block(total[0].numpy()) for total in totals or ()]


def _kronecker_block(inputs: tf.Tensor, gradients: tf.Tensor, positions: tf.Tensor) -> Block:
    (left, left_basis), (right, right_basis) = np.linalg.eigh(inputs / positions), np.linalg.eigh(gradients)
    return Block(np.outer(left.clip(0), right.clip(0)), (left_basis, right_basis))


def _fisher_roots(likelihood: Likelihood, outputs: tf.Tensor) -> list[tf.Tensor]:
    """Tensors r in the shape of `outputs`, with Σ r rᵀ = Λ for each row: the Hessian of a KL at its zero."""
    width = math.prod(outputs.shape[1:])
    flat = tf.reshape(outputs, [-1, width])
    here = likelihood.distribution(likelihood.parameters(outputs))
    with tf.GradientTape() as outer:
        outer.watch(flat)
        with tf.GradientTape() as inner:
            inner.watch(flat)
            moved = likelihood.distribution(likelihood.parameters(tf.reshape(flat, [-1, *outputs.shape[1:]])))
            divergence = here.kl_divergence(moved)
        slope = inner.gradient(divergence, flat)
    values, vectors = tf.linalg.eigh(tf.cast(outer.batch_jacobian(slope, flat), tf.float64))
    roots = tf.cast(vectors * tf.sqrt(tf.maximum(values, 0))[:, None], tf.float32)
    return [tf.reshape(root, tf.shape(outputs)) for root in tf.unstack(roots, width, axis=2)]


def _by_position(values: tf.Tensor) -> tf.Tensor:
    middle = values.shape[1:-1].num_elements() or -1
    return tf.reshape(tf.cast(values, tf.float32), [tf.shape(values)[0], middle, values.shape[-1]])


def _patches(call: Call) -> tf.Tensor:
    """`[rows, positions, fan-in (+ 1)]`. A convolution with the identity as its kernel gives its patches."""
    layer, inputs = call.layer, tf.cast(call.inputs, tf.float32)
    if isinstance(layer, _CONVOLUTIONS):
        shape = layer.kernel.shape[:-1]
        inputs = layer.convolution_op(inputs, tf.reshape(tf.eye(math.prod(shape)), [*shape, -1]))
    inputs = _by_position(inputs)
    return tf.concat([inputs, tf.ones_like(inputs[..., :1])], -1) if layer.use_bias else inputs


def _gram(values: tf.Tensor) -> tf.Tensor:
    return tf.einsum("rpi,rpj->ij", values, values)


def _squared_gradients(a: tf.Tensor, gs: list[tf.Tensor]) -> tf.Tensor:
    if a.shape[1] == 1:  # The square of an outer product needs no matrix for each row.
        return tf.einsum("rpi,rpj->ij", a**2, tf.add_n([g**2 for g in gs]))
    return tf.add_n([tf.reduce_sum(tf.einsum("rpi,rpj->rij", a, g) ** 2, 0) for g in gs])


@contextlib.contextmanager
def _recording(layers: Sequence[keras.Layer], tape: tf.GradientTape | None = None) -> Iterator[list[Call]]:
    """Lists the calls of `layers`, in any style of model, by standing in for their `call` for a while."""
    calls: list[Call] = []

    def stand_in(layer: keras.Layer) -> Any:
        def call(inputs: tf.Tensor, *args: Any, **kwargs: Any) -> tf.Tensor:
            activation, layer.activation = layer.activation, keras.activations.linear
            try:
                preactivations = type(layer).call(layer, inputs, *args, **kwargs)
            finally:
                layer.activation = activation
            if tape is not None:
                tape.watch(preactivations)
            calls.append(Call(layer, inputs, preactivations))
            return activation(preactivations)

        return call

    for layer in layers:
        vars(layer)["call"] = stand_in(layer)
    try:
        yield calls
    finally:
        for layer in layers:
            del vars(layer)["call"]
