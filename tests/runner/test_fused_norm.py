import keras
import numpy as np
import pytest
import tensorflow as tf

from bayesian_layers.experiments.training.fused_norm import fused_batch_norm
from bayesian_layers.models import wide_resnet

X = np.random.default_rng(0).normal(size=(3, 8, 8, 3)).astype("float32")


def a_step(network):
    """Its outputs, gradients and new statistics, and whether the fused kernel ran."""

    @tf.function
    def step():
        with tf.GradientTape() as tape:
            outputs = network(X, training=True)
            loss = tf.reduce_sum(tf.sin(outputs))
        return [outputs, *tape.gradient(loss, network.trainable_variables)]

    kinds = {operation.type for operation in step.get_concrete_function().graph.get_operations()}
    return [*step(), *network.get_weights(), network(X)], "FusedBatchNormV3" in kinds


@pytest.mark.parametrize("frozen", [False, True])
def test_the_fused_kernel_trains_as_keras_does_and_is_given_back(frozen):
    keras.utils.set_random_seed(0)
    network = wide_resnet((8, 8, 3), 4, depth=10, width=1)
    for layer in network.layers:
        layer.trainable = not (frozen and isinstance(layer, keras.layers.BatchNormalization))
    start = network.get_weights()
    with fused_batch_norm(network):
        found, was_fused = a_step(network)
    network.set_weights(start)
    expected, is_still_fused = a_step(network)
    assert (was_fused, is_still_fused) == (not frozen, False)
    for ours, stock in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, stock, rtol=1e-3, atol=1e-4)
