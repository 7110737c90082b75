"""Batch-normalisation statistics for each sample of the weights."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bayesian_layers._checks import as_value_errors
from bayesian_layers._compat.private import layers_of
from bayesian_layers.inference._posterior import Samples, training_data
from bayesian_layers.model import BayesianModel


def with_own_statistics(model: BayesianModel, samples: Samples, x: Any) -> Samples:
    """`samples`, each with the batch-normalisation statistics that its own weights give on the rows `x`."""
    norms = batch_norms(model.network)
    if not norms:
        return samples
    batches = training_data(model, x, None, labelled=False).dataset(256, shuffle=True).cache()
    statistics = [variable for norm in norms for variable in (norm.moving_mean, norm.moving_variance)]
    weights = [w for w in model.network.weights if id(w) in samples and id(w) not in map(id, statistics)]

    @tf.function(reduce_retracing=True, autograph=False)
    def moment_sums(inputs: Any, values: list[tf.Tensor]) -> tuple[tf.Tensor, list[tf.Tensor]]:
        # From zero, a moving average holds (1 - momentum) times the batch's statistic after one update.
        start = [*zip(weights, values, strict=True), *((v, tf.zeros(v.shape)) for v in statistics)]
        with keras.StatelessScope(start) as scope:
            model.network(inputs, training=True)
        rows, sums = tf.cast(tf.shape(tf.nest.flatten(inputs)[0])[0], tf.float64), []
        for norm in norms:
            mean, variance = (
                tf.cast(scope.get_current_value(variable), tf.float64) / (1 - norm.momentum)
                for variable in (norm.moving_mean, norm.moving_variance)
            )
            sums.append(rows * tf.stack([mean, variance + mean**2]))
        return rows, sums

    found = []
    for index in range(len(samples[id(weights[0])])):
        values = [tf.constant(samples[id(weight)][index]) for weight in weights]
        with as_value_errors():
            rows, sums = zip(*(moment_sums(batch[0], values) for batch in batches), strict=True)
        moments = [np.sum(layer, 0) / np.sum(rows) for layer in zip(*sums, strict=True)]
        found.append([part for mean, square in moments for part in (mean, np.maximum(square - mean**2, 0))])
    return samples | dict(zip(map(id, statistics), map(np.stack, zip(*found, strict=True)), strict=True))


def batch_norms(network: keras.Layer) -> list[keras.layers.BatchNormalization]:
    """The layers whose statistics follow the weights; a frozen one's do not."""
    return [n for n in layers_of(network, keras.layers.BatchNormalization) if n.trainable and n.momentum < 1]
