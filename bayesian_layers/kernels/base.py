"""What every kernel has: an amplitude, length scales, an exact matrix and random features."""

from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bayesian_layers._arguments import require_positive
from bayesian_layers._config import resolve
from bayesian_layers._registry import KERNELS


def get(identifier: Any) -> "Kernel":
    """A kernel from its name, its config or itself."""
    return resolve(identifier, Kernel, KERNELS, "kernel")


def standard_normal(generator: np.random.Generator, rows: int, columns: int, orthogonal: bool) -> np.ndarray:
    """Columns that are each N(0, I); if asked, orthogonal within each block of `rows` (Yu et al. 2016)."""
    if not orthogonal:
        return generator.normal(size=(rows, columns))
    blocks = []
    for start in range(0, columns, rows):
        q, r = np.linalg.qr(generator.normal(size=(rows, min(rows, columns - start))))
        blocks.append(q * np.sign(np.diag(r)))
    return np.hstack(blocks) * np.sqrt(generator.chisquare(rows, columns))


class Kernel(keras.layers.Layer):
    """The base class of kernels, whose arguments they all take.

    ```python
    kernel = bl.kernels.Matern(1.5, length_scale=2.0, fixed=True)
    gram = kernel.matrix(x)
    ```

    A subclass defines k₁ and its random features, and this class scales them:

        k(x, x') = amplitude² · k₁(x / length_scale, x' / length_scale)

    Layers that are given the same kernel object share its hyperparameters.

    Args:
        length_scale: how far apart inputs must be for the function to differ: one number, or one for each
            input. By default the square root of the input's width, which suits inputs of unit variance.
        amplitude: the size of the function's values. For a stationary kernel it is the prior's standard
            deviation.
        per_input: whether each input learns a length scale of its own (automatic relevance determination).
        fixed: whether the hyperparameters stay as given. By default they are learned.
    """

    def __init__(
        self,
        *,
        length_scale: float | Sequence[float] | None = None,
        amplitude: float = 1.0,
        per_input: bool = True,
        fixed: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**{**kwargs, "dtype": "float32", "autocast": False})
        require_positive(amplitude=amplitude)
        if length_scale is not None:
            length_scale = np.asarray(length_scale, np.float64).tolist()
            for value in np.ravel(length_scale):
                require_positive(length_scale=float(value))
        self.given_length_scale, self.given_amplitude = length_scale, float(amplitude)
        self.per_input, self.fixed = per_input, fixed

    def build(self, input_shape: Sequence[int | None]) -> None:
        if input_shape[-1] is None:
            raise ValueError(f"Expected inputs with a known last axis. Received: {input_shape}")
        self.width = input_shape[-1]
        if np.shape(self.given_length_scale or 0) not in ((), (self.width,)):
            raise ValueError(
                f"Expected one `length_scale`, or one for each of {self.width} inputs. "
                f"Received: {self.given_length_scale}"
            )
        if not self.fixed:
            # Logarithms of the ratio to the given values, which so stay exact until they are learned.
            shape = (self.width,) if self.per_input else ()
            self.raw_length_scale = self.add_weight(shape, "zeros", name="raw_length_scale", autocast=False)
            self.raw_amplitude = self.add_weight((), "zeros", name="raw_amplitude", autocast=False)

    def bind(self, width: int | None) -> None:
        """Builds the kernel for inputs of this width, or checks that it has been."""
        if not self.built:
            self.build((None, width))
        if width != self.width:
            raise ValueError(
                f"Expected inputs of width {self.width}, for which kernel '{self.name}' was built. "
                f"Received: {width}. Give each width a kernel of its own."
            )

    def _learned(self, given: Any, raw: str, dtype: tf.DType) -> tf.Tensor:
        value = tf.constant(np.asarray(given), dtype)
        if self.fixed or not self.built:
            return value
        return value * tf.exp(tf.cast(keras.ops.convert_to_tensor(getattr(self, raw)), dtype))

    def _length_scale(self, dtype: tf.DType) -> tf.Tensor:
        return self._learned(self.given_length_scale or self.width**0.5, "raw_length_scale", dtype)

    def _amplitude(self, dtype: tf.DType) -> tf.Tensor:
        return self._learned(self.given_amplitude, "raw_amplitude", dtype)

    @property
    def length_scale(self) -> tf.Tensor:
        """The current length scale: one number, or one for each input."""
        return self._length_scale(tf.float32)

    @property
    def amplitude(self) -> tf.Tensor:
        """The current amplitude."""
        return self._amplitude(tf.float32)

    def rescale(self, length_scale: np.ndarray, amplitude: float) -> None:
        """Multiplies the learned length scales, `[width]`, and the amplitude by these factors."""
        change = np.log(length_scale)
        self.raw_length_scale.assign_add(np.float32(change if self.per_input else change.mean()))
        self.raw_amplitude.assign_add(np.float32(np.log(amplitude)))

    @property
    def is_in_given_units(self) -> bool:
        """Whether the user has chosen the length scales, and so the units of the inputs."""
        return self.fixed or not self.trainable or self.given_length_scale is not None

    @property
    def can_be_centred(self) -> bool:
        """Whether the inputs' mean may be subtracted before the kernel sees them."""
        return not self.is_in_given_units

    def origin_for(self, x: np.ndarray) -> np.ndarray:
        """What a GP subtracts from inputs like `x`, `[rows, width]`, before the kernel sees them."""
        return x.mean(0) if self.can_be_centred else np.zeros(x.shape[1])

    def _scaled(self, x: Any, dtype: tf.DType) -> tf.Tensor:
        x = tf.cast(keras.ops.convert_to_tensor(x) if keras.ops.is_tensor(x) else np.asarray(x), dtype)
        if len(x.shape) < 2:
            raise ValueError(f"Expected inputs of shape (rows, width). Received: {x.shape}. Use x[:, None].")
        self.bind(x.shape[-1])
        return x / self._length_scale(dtype)

    def matrix(self, x1: Any, x2: Any = None) -> tf.Tensor:
        """Returns the kernel between all pairs of rows, as float64 `[n, m]`.

        Args:
            x1: `[n, width]`.
            x2: `[m, width]`; by default `x1`.
        """
        first = self._scaled(x1, tf.float64)
        second = first if x2 is None else self._scaled(x2, tf.float64)
        return self._amplitude(tf.float64) ** 2 * self.unit_matrix(first, second)

    def call(self, x1: tf.Tensor, x2: tf.Tensor | None = None) -> tf.Tensor:
        return self.matrix(x1, x2)

    def diagonal(self, x: Any) -> tf.Tensor:
        """Returns k(x, x) for each row, as float64 `[n]`.

        Args:
            x: `[n, width]`.
        """
        return self.unit_diagonal(self._scaled(x, tf.float64)) * self._amplitude(tf.float64) ** 2

    def features(self, x: Any, weights: Mapping[str, tf.Tensor]) -> tf.Tensor:
        """Float32 φ(x), `[..., count]`, with E[φ(x)·φ(x')] = k(x, x') over `weights` from `spectrum`."""
        projected = keras.ops.matmul(self._scaled(x, tf.float32), weights["frequencies"])
        return self._amplitude(tf.float32) * self.unit_features(projected, weights)

    def spectrum(self, generator: np.random.Generator, count: int, orthogonal: bool) -> dict[str, np.ndarray]:
        """The random weights of `count` features: N(0, I) `frequencies`, `[width, count]`, and any others."""
        return {"frequencies": standard_normal(generator, self.width, count, orthogonal)}

    def unit_matrix(self, x1: tf.Tensor, x2: tf.Tensor) -> tf.Tensor:
        raise NotImplementedError

    def unit_diagonal(self, x: tf.Tensor) -> tf.Tensor:
        raise NotImplementedError

    def unit_features(self, projected: tf.Tensor, weights: Mapping[str, tf.Tensor]) -> tf.Tensor:
        """The features of k₁, from the inputs' products with the frequencies."""
        raise NotImplementedError

    def weights_by_role(self) -> dict[str, list[keras.Variable]]:
        return {"scale": self.trainable_weights}

    def get_config(self) -> dict[str, Any]:
        given = {"length_scale": self.given_length_scale, "amplitude": self.given_amplitude}
        options = {**given, "per_input": self.per_input, "fixed": self.fixed}
        return {**super().get_config(), **keras.saving.serialize_keras_object(options)}
