"""Batch normalisation of images by TensorFlow's fused kernel, which Keras 3 does not use."""

from typing import Any

import keras
import tensorflow as tf

from bayesian_layers._config import register


@register
class FusedBatchNormalization(keras.layers.BatchNormalization):
    """Has the arguments, weights and results of Keras's layer, and trains faster on images.

    It falls back on Keras's layer in inference and wherever the kernel does not apply. In particular,
    the kernel cannot pool the rows of several replicas.
    """

    def call(self, inputs: tf.Tensor, training: bool | None = None, mask: Any = None) -> tf.Tensor:
        if not (training and mask is None and self._can_fuse(inputs)):
            return super().call(inputs, training, mask)
        outputs, mean, unbiased = tf.compat.v1.nn.fused_batch_norm(
            tf.cast(inputs, tf.float32), self.gamma.value, self.beta.value, epsilon=self.epsilon
        )
        count = tf.cast(tf.reduce_prod(tf.shape(inputs)[:-1]), tf.float32)
        variance = unbiased * (1 - 1 / count)  # Keras averages the biased estimate.
        for moving, value in (self.moving_mean, mean), (self.moving_variance, variance):
            moving.assign(self.momentum * moving + (1 - self.momentum) * value)
        return outputs

    def _can_fuse(self, inputs: tf.Tensor) -> bool:
        is_plain = self.trainable and self.center and self.scale and not getattr(self, "renorm", False)
        is_image = len(inputs.shape) == 4 and self.axis == -1 and self.compute_dtype == "float32"
        return is_plain and is_image and tf.distribute.get_strategy().num_replicas_in_sync == 1
