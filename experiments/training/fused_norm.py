"""Batch normalisation of images by TensorFlow's fused kernel, which Keras 3 does not use.

It is lent to stock layers while they train, so that what is saved is stock Keras.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, TypeAlias

import keras
import tensorflow as tf

from bayesian_layers._compat.private import layers_of

_Norm: TypeAlias = keras.layers.BatchNormalization


@contextlib.contextmanager
def fused_batch_norm(model: keras.Model) -> Iterator[None]:
    """Speeds up the training steps traced within. The kernel cannot pool the rows of several replicas."""
    alone = model.distribute_strategy.num_replicas_in_sync == 1
    layers = [layer for layer in layers_of(model, _Norm) if alone and _suits(layer)]
    for layer in layers:
        layer.call = functools.partial(_call, layer)
    try:
        yield
    finally:
        for layer in layers:
            del layer.call


def _suits(layer: _Norm) -> bool:
    is_plain = type(layer) is _Norm and layer.center and layer.scale and not getattr(layer, "renorm", False)
    return is_plain and layer.trainable and layer.axis == -1 and layer.compute_dtype == "float32"


def _call(layer: _Norm, inputs: tf.Tensor, training: bool | None = None, mask: Any = None) -> tf.Tensor:
    if not training or mask is not None or inputs.shape.rank != 4:
        return _Norm.call(layer, inputs, training, mask)
    outputs, mean, unbiased = tf.compat.v1.nn.fused_batch_norm(
        tf.cast(inputs, tf.float32), layer.gamma.value, layer.beta.value, epsilon=layer.epsilon
    )
    count = tf.cast(tf.reduce_prod(tf.shape(inputs)[:-1]), tf.float32)
    for moving, value in (layer.moving_mean, mean), (layer.moving_variance, unbiased * (1 - 1 / count)):
        moving.assign(layer.momentum * moving + (1 - layer.momentum) * value)
    return outputs
