"""The factor by which a layer's KL enters the loss."""

import keras
import tensorflow as tf


class KLScale:
    """annealing / N. It is no Keras object, so the annealing weight is not saved with the layer.

    Attributes:
        num_examples: N, or 0 while it is not known.
        is_given: whether the user has set N, which then overrides any count.
    """

    def __init__(self, num_examples: keras.Variable) -> None:
        self.num_examples, self.is_given = num_examples, False
        self.annealing = keras.Variable(1.0, dtype="float32", trainable=False)

    def learn(self, num_examples: float) -> None:
        """Takes N from the data, unless the user has given it. It never falls: earlier rows still count."""
        if not self.is_given and num_examples > self.num_examples.numpy():
            self.num_examples.assign(float(num_examples))

    def forget(self) -> None:
        """Lets the next `fit` set N afresh, once the prior holds what the earlier rows taught."""
        if not self.is_given:
            self.num_examples.assign(0.0)

    def apply(self, kl: tf.Tensor, weight: float, rows_seen: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """KL / N, and weight · annealing · KL / N. `rows_seen` stands in for an N that is not known."""
        known = tf.convert_to_tensor(self.num_examples)
        term = kl / tf.where(known > 0, known, tf.maximum(rows_seen, 1.0))
        return term, term * (weight * tf.convert_to_tensor(self.annealing))
