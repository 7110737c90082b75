"""What the Gaussian-process layers share."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bayesian_layers._arguments import require_count
from bayesian_layers._draws.noise import Noise
from bayesian_layers.gp.scaling import InputScaling
from bayesian_layers.kernels import Kernel
from bayesian_layers.layers.base import Layer
from bayesian_layers.layers.maps import Shape
from bayesian_layers.layers.random_features import RandomFourierFeatures

Moments = tuple[tf.Tensor, tf.Tensor, tf.Tensor]

SMALLEST_VARIANCE = 1e-20  # Keeps the gradient of a standard deviation finite.


def read64(variable: keras.Variable) -> tf.Tensor:
    return tf.cast(keras.ops.convert_to_tensor(variable), tf.float64)


def squares(values: tf.Tensor) -> tf.Tensor:
    """The squared norm of each row, `[rows, 1]`."""
    return tf.reduce_sum(tf.square(values), -1, keepdims=True)


def with_variance(deviation: tf.Tensor, has: tf.Tensor, wanted: tf.Tensor) -> tf.Tensor:
    """Rescales a draw's deviation from the mean, so that random features do not distort its variance."""
    return deviation * tf.sqrt((tf.cast(wanted, has.dtype) + SMALLEST_VARIANCE) / (has + SMALLEST_VARIANCE))


class GaussianProcessLayer(Layer):
    """`units` functions of the last axis, with one kernel and its random features."""

    def __init__(
        self, units: int, *, kernel: Any, num_features: int, feature_seed: int | None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        require_count(units=units, num_features=num_features)
        self.set_options(units=units, num_features=num_features)
        self.random_features = RandomFourierFeatures(
            num_features, kernel=kernel or "rbf", seed=feature_seed, dtype="float32"
        )
        self.input_scaling = InputScaling()
        self.autocast = False  # A float64 input must reach the scaling unrounded.
        self.input_spec = keras.InputSpec(min_ndim=2)
        self.supports_masking = True

    @property
    def covariance(self) -> Kernel:
        """The layer's kernel, with its current `length_scale` and `amplitude`."""
        return self.random_features.covariance

    def build(self, input_shape: Shape) -> None:
        self.random_features.build(input_shape)
        self.input_scaling.build(input_shape)
        self.input_spec = self.random_features.input_spec

    def scaled(self, x: np.ndarray) -> np.ndarray:
        """Inputs as the kernel sees them, in float64."""
        return self.input_scaling.apply(x).numpy().astype(np.float64)

    def draw(self, rows: tf.Tensor, noise: Noise, joint: bool) -> Moments:
        """For inputs `[rows, width]`: the mean, the variance and a sample's deviation from the mean.

        If `joint`, the sample is one function for all rows.
        """
        raise NotImplementedError

    def moments_for(self, inputs: tf.Tensor, noise: Noise, joint: bool) -> Moments:
        """`draw` for inputs of any rank, as float32 `[..., units]`."""
        leading = keras.ops.shape(inputs)[:-1]
        parts = self.draw(tf.reshape(inputs, [-1, inputs.shape[-1]]), noise, joint)
        mean, variance, deviation = (
            tf.reshape(tf.cast(part, tf.float32) * tf.ones(self.units), [*leading, self.units])
            for part in parts
        )
        return mean, variance, deviation

    def outputs_from(self, mean: tf.Tensor, variance: tf.Tensor, deviation: tf.Tensor) -> tf.Tensor:
        """The sample, recorded with its mean and variance."""
        return self.record_output(tf.cast(mean + deviation, self.compute_dtype), (mean, variance))

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (*input_shape[:-1], self.units)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "kernel": keras.saving.serialize_keras_object(self.covariance)}
