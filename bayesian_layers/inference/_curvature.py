"""The generalised Gauss-Newton matrix Σ Jᵀ Λ J of a network, one block for each linear layer.

Λ is the likelihood's Fisher information about a row's outputs. A layer's weights are one matrix
`[fan-in (+ 1 for the bias), fan-out]`, applied at each position of its input.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from bayesian_layers._inputs.weights import row_weight, spread
from bayesian_layers.inference._fisher import fisher_roots
from bayesian_layers.inference._linear_calls import CONVOLUTIONS, LinearCall, run_and_find
from bayesian_layers.likelihoods import Likelihood
from bayesian_layers.model import BayesianModel
from bayesian_layers.model.access import network_values, reader_of
from bayesian_layers.model.outputs import output_mask


class Block(NamedTuple):
    """A layer's curvature has `eigenvalues[i, j]` along `outer(bases[0][:, i], bases[1][:, j])`.

    Without bases it is diagonal in the weights themselves.
    """

    eigenvalues: np.ndarray
    bases: tuple[np.ndarray, ...] = ()


def curvature(
    model: BayesianModel,
    likelihood: Likelihood,
    layers: Sequence[keras.Layer],
    batches: tf.data.Dataset,
    *,
    kronecker: bool,
) -> list[Block]:
    """Each layer's diagonal, or E[a aᵀ] ⊗ Σ g gᵀ (Martens and Grosse 2015; Grosse and Martens 2016).

    a is the layer's input at one position, and g the gradient there along a square root of Λ.
    """

    @tf.function(reduce_retracing=True, autograph=False)
    def sums(element: Any, number: tf.Tensor) -> list[list[tf.Tensor]]:
        batch = reader_of(model).batch(element)
        returned, calls = run_and_find(model.network, layers, batch.x)
        outputs, by_position = (
            network_values(model, returned),
            batch.masked_weight(output_mask(returned)),
        )
        weight = row_weight(by_position)
        shares = tf.math.divide_no_nan(by_position, spread(weight, len(by_position.shape)))
        ends = [call.product for call in calls]
        gradients = [
            tf.gradients(outputs, ends, root, unconnected_gradients="zero")
            for root in fisher_roots(likelihood, outputs, shares, tf.stack([number, 0]))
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
    for number, batch in enumerate(batches):
        found = sums(batch, tf.constant(number))
        totals = found if totals is None else tf.nest.map_structure(tf.add, totals, found)
    return [_kronecker_block(*total) if kronecker else Block(total[0].numpy()) for total in totals or ()]


def _kronecker_block(inputs: tf.Tensor, gradients: tf.Tensor, positions: tf.Tensor) -> Block:
    (left, left_basis), (right, right_basis) = np.linalg.eigh(inputs / positions), np.linalg.eigh(gradients)
    return Block(np.outer(left.clip(0), right.clip(0)), (left_basis, right_basis))


def _by_position(values: tf.Tensor) -> tf.Tensor:
    middle = values.shape[1:-1].num_elements() or -1
    return tf.reshape(tf.cast(values, tf.float32), [tf.shape(values)[0], middle, values.shape[-1]])


def _patches(call: LinearCall) -> tf.Tensor:
    """`[rows, positions, fan-in (+ 1)]`. A convolution with the identity as its kernel gives its patches."""
    layer, inputs = call.layer, tf.cast(call.inputs, tf.float32)
    if isinstance(layer, CONVOLUTIONS):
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
