import keras
import numpy as np
import pytest
import tensorflow as tf

from bayesian_layers.models.networks.fused_norm import FusedBatchNormalization

X = np.random.default_rng(0).normal(1, 2, size=(3, 4, 4, 2)).astype("float32")


def a_step(kind, x, **options):
    """A layer's outputs, gradients and new statistics, and whether the fused kernel ran."""
    layer, x = kind(momentum=0.9, **options), tf.constant(x)
    layer.build(x.shape)
    layer.set_weights([np.linspace(0.5, 2, w.shape[0]) + index for index, w in enumerate(layer.weights)])

    @tf.function(autograph=False)
    def step():
        with tf.GradientTape() as tape:
            tape.watch(x)
            outputs = layer(x, training=True)
            loss = tf.reduce_sum(tf.sin(outputs))
        return [outputs, *tape.gradient(loss, [x, *layer.trainable_variables])]

    kinds = {operation.type for operation in step.get_concrete_function().graph.get_operations()}
    return [*step(), *layer.get_weights(), layer(x)], "FusedBatchNormV3" in kinds


@pytest.mark.parametrize(
    ("x", "options", "fuses"),
    [
        (X, {}, True),
        (X, {"trainable": False}, False),
        (X, {"center": False}, False),
        (X, {"axis": 1}, False),
        (X[:, 0], {}, False),
    ],
)
def test_the_fused_layer_trains_as_the_stock_one_does(x, options, fuses):
    found, was_fused = a_step(FusedBatchNormalization, x, **options)
    expected, _ = a_step(keras.layers.BatchNormalization, x, **options)
    assert was_fused == fuses
    for ours, stock in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, stock, rtol=1e-3, atol=1e-4)
