"""Random features whose inner products approximate a kernel."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bayesian_layers._arguments import require_count
from bayesian_layers._config import register
from bayesian_layers.kernels import RBF
from bayesian_layers.kernels import base as kernels
from bayesian_layers.layers.base import Layer
from bayesian_layers.layers.maps import Shape
from bayesian_layers.posteriors.base import read


def starting_at(value: np.ndarray) -> dict[str, Any]:
    """The `add_weight` arguments of a variable that starts from `value`."""
    return {"shape": value.shape, "initializer": lambda shape, dtype: tf.constant(value, dtype)}


def numpy_generator(seed: int | None) -> np.random.Generator:
    """Without a seed, it follows `keras.utils.set_random_seed`."""
    return np.random.default_rng(np.random.randint(2**31) if seed is None else seed)


@register
class RandomFourierFeatures(Layer):
    """Random features that approximate a kernel, so that a linear layer on them acts as a kernel machine.

        φ(x) = amplitude · sqrt(2 / units) · cos(xW / length_scale + b)

    W and b are drawn once and never trained. φ(x)·φ(x') approaches the RBF kernel, amplitude² · exp(-‖x -
    x'‖² / (2 · length_scale²)) (Rahimi and Recht, 2007). Any other `kernel` uses its own features.

    Args:
        units: the number of features.
        length_scale: by default the square root of the input's width, which suits inputs of unit variance.
        amplitude: the kernel's standard deviation; by default 1. If neither this nor `length_scale` is given,
            both are learned, with a length scale for each input. Otherwise both are fixed.
        kernel: a name or an object from `bl.kernels`, in place of `length_scale` and `amplitude`. Its
            hyperparameters train with the network unless it is `fixed`.
        orthogonal: whether W's columns are orthogonal in blocks, which lowers the error (Yu et al., 2016).
        seed: seeds W and b.
    """

    def __init__(
        self,
        units: int = 1024,
        *,
        length_scale: float | None = None,
        amplitude: float | None = None,
        kernel: Any = None,
        orthogonal: bool = True,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        require_count(units=units)
        given = length_scale is not None or amplitude is not None
        if kernel is not None and given:
            raise ValueError(
                "Expected either `kernel`, or `length_scale` and `amplitude`. Received both. Give them to "
                "the kernel: `bl.kernels.Matern(length_scale=..., amplitude=...)`."
            )
        self.set_options(units=units, length_scale=length_scale, amplitude=amplitude)
        self.set_options(orthogonal=orthogonal, seed=seed)
        if kernel is None:
            self.covariance = RBF(
                length_scale=length_scale, amplitude=1.0 if amplitude is None else amplitude, fixed=given
            )
        else:
            self.covariance = kernels.get(kernel)
        self._kernel_given = kernel is not None
        self.input_spec = keras.InputSpec(min_ndim=2)
        self.supports_masking = True

    def build(self, input_shape: Shape) -> None:
        self.covariance.bind(input_shape[-1])
        self.input_spec = keras.InputSpec(min_ndim=2, axes={-1: input_shape[-1]})
        spectrum = self.covariance.spectrum(numpy_generator(self.seed), self.units, self.orthogonal)
        self._spectrum_names = tuple(spectrum)
        for name, value in spectrum.items():
            setattr(
                self, name, self.add_weight(name=name, trainable=False, autocast=False, **starting_at(value))
            )

    def features(self, inputs: tf.Tensor, **replaced: tf.Tensor) -> tf.Tensor:
        """φ(x) in float32: half precision cannot resolve the phases. Named weights may be replaced."""
        weights = {name: read(getattr(self, name)) for name in self._spectrum_names}
        return self.covariance.features(inputs, weights | replaced)

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        return tf.cast(self.features(inputs), self.compute_dtype)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (*input_shape[:-1], self.units)

    def get_config(self) -> dict[str, Any]:
        kernel = self.covariance if self._kernel_given else None
        return {**super().get_config(), "kernel": keras.saving.serialize_keras_object(kernel)}
