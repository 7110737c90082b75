"""Random features whose inner products approximate a kernel."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bayesian_layers._config import register, require_count, require_positive
from bayesian_layers.layers.base import Layer
from bayesian_layers.layers.maps import Shape
from bayesian_layers.posteriors.base import read


def orthogonal_normal(generator: np.random.Generator, rows: int, columns: int) -> np.ndarray:
    """Columns that are each N(0, I), and orthogonal within each block of `rows` (Yu et al. 2016)."""
    blocks = []
    for start in range(0, columns, rows):
        q, r = np.linalg.qr(generator.normal(size=(rows, min(rows, columns - start))))
        blocks.append(q * np.sign(np.diag(r)))
    return np.hstack(blocks) * np.sqrt(generator.chisquare(rows, columns))


@register
class RandomFourierFeatures(Layer):
    """φ(x) = amplitude · sqrt(2 / units) · cos(xW / length_scale + b) (Rahimi and Recht 2007).

    W and b are drawn once and never trained. φ(x)·φ(x') approaches the RBF kernel,
    amplitude² · exp(-‖x - x'‖² / (2 · length_scale²)).

    Args:
        units: the number of features.
        length_scale: by default the square root of the input's width, which suits inputs of unit variance.
        amplitude: the kernel's standard deviation.
        seed: seeds W and b.
    """

    def __init__(
        self,
        units: int = 1024,
        *,
        length_scale: float | None = None,
        amplitude: float = 1.0,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        require_count(units=units)
        require_positive(length_scale=length_scale, amplitude=amplitude)
        self.set_options(units=units, length_scale=length_scale, amplitude=amplitude, seed=seed)
        self.input_spec = keras.InputSpec(min_ndim=2)
        self.supports_masking = True

    def build(self, input_shape: Shape) -> None:
        width = input_shape[-1]
        if width is None:
            raise ValueError(f"Expected inputs with a known last axis. Received: {input_shape}")
        self.input_spec = keras.InputSpec(min_ndim=2, axes={-1: width})
        generator = np.random.default_rng(np.random.randint(2**31) if self.seed is None else self.seed)

        def constant(name: str, value: np.ndarray) -> keras.Variable:
            return self.add_weight(
                name=name,
                shape=value.shape,
                initializer=lambda shape, dtype: tf.constant(value, dtype),
                trainable=False,
                autocast=False,
            )

        self.frequencies = constant("frequencies", orthogonal_normal(generator, width, self.units))
        self.phases = constant("phases", generator.uniform(0, 2 * np.pi, self.units))

    def features(self, inputs: tf.Tensor) -> tf.Tensor:
        """φ(x) in float32: half precision cannot resolve the phases."""
        scaled = tf.cast(inputs, tf.float32) / (self.length_scale or inputs.shape[-1] ** 0.5)
        angles = keras.ops.matmul(scaled, read(self.frequencies)) + read(self.phases)
        return self.amplitude * (2 / self.units) ** 0.5 * tf.cos(angles)

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        return tf.cast(self.features(inputs), self.compute_dtype)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (*input_shape[:-1], self.units)
