"""Logits that are distances."""

from typing import Any

import keras
import tensorflow as tf

from bayesian_layers._arguments import require_count
from bayesian_layers._config import register
from bayesian_layers.layers.base import Layer
from bayesian_layers.layers.maps import Shape
from bayesian_layers.posteriors.base import read


def safe_norm(squares: tf.Tensor) -> tf.Tensor:
    """The root of a sum of squares, with a finite gradient at zero."""
    return tf.sqrt(squares + 1e-12)


class ClassHead(Layer):
    """A last layer with one output for each of `units` classes."""

    def __init__(self, units: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        require_count(units=units)
        self.set_options(units=units)
        self.input_spec = keras.InputSpec(min_ndim=2)
        self.supports_masking = True

    def build(self, input_shape: Shape) -> None:
        if input_shape[-1] is None:
            raise ValueError(f"Expected inputs with a known last axis. Received: {input_shape}")
        self.input_spec = keras.InputSpec(min_ndim=2, axes={-1: input_shape[-1]})

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (*input_shape[:-1], self.units)


@register
class DistanceLogits(ClassHead):
    """An output layer whose logits are minus the distances to a learned centre for each class.

    It replaces the last `Dense` layer: zₖ = -‖x - wₖ‖. With the `"categorical"` likelihood this is
    distinction maximisation (DM). With `"one-vs-all-distance"` it is one-vs-all DM (Padhy et al., 2020).

    Args:
        units: the number of classes.
    """

    def build(self, input_shape: Shape) -> None:
        super().build(input_shape)
        self.centres = self.add_weight(
            (self.units, input_shape[-1]), "glorot_uniform", name="centres", autocast=False
        )

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        # Differences, not inner products: the score is steepest where the distance is near zero.
        differences = tf.cast(inputs, tf.float32)[..., None, :] - read(self.centres)
        return tf.cast(-safe_norm(tf.reduce_sum(tf.square(differences), -1)), self.compute_dtype)

    def weights_by_role(self) -> dict[str, list[keras.Variable]]:
        return {"bias": [self.centres]}
