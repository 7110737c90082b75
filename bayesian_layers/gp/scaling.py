"""How a GP layer brings its inputs to where its kernel suits them."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bayesian_layers._compat.private import output_source
from bayesian_layers.posteriors.base import read

_FARTHEST_MEAN, _NARROWEST = 3.0, 0.125  # Of columns that count as standardised already.


class NeutralAtZero(keras.layers.Layer):
    """Variables that change nothing while they are zero. A file that lacks them loads as zeros."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(dtype="float32", **kwargs)

    def add_zeros(self, name: str, *shape: int | None, dtype: str = "float32") -> keras.Variable:
        return self.add_weight(shape, "zeros", dtype, trainable=False, autocast=False, name=name)

    def clear(self) -> None:
        for variable in self.weights:
            variable.assign(tf.zeros(variable.shape, variable.dtype))

    def load_own_variables(self, store: Any) -> None:
        if len(store.keys()):
            super().load_own_variables(store)
        else:
            self.clear()


class InputScaling(NeutralAtZero):
    """x → (x - origin) / scale, as float32. A float64 input is rounded only after the subtraction."""

    def build(self, input_shape: Any) -> None:
        # The origin is the sum of two float32 rows, since a TPU can hold no float64 variable.
        self.origin_parts = self.add_zeros("input_origin", 2, input_shape[-1])
        self.log_scale = self.add_zeros("input_log_scale", input_shape[-1])

    def assign(self, origin: np.ndarray, scale: np.ndarray) -> None:
        rounded = origin.astype(np.float32)
        self.origin_parts.assign(np.stack([rounded, origin - rounded]))
        self.log_scale.assign(np.log(scale))

    def apply(self, x: Any) -> tf.Tensor:
        x = tf.convert_to_tensor(x)
        x = x if x.dtype == tf.float64 else tf.cast(x, tf.float32)
        origin = tf.cast(read(self.origin_parts), x.dtype)
        return tf.cast(x - origin[0] - origin[1], tf.float32) * tf.exp(-read(self.log_scale))


def is_standard(x: np.ndarray, scale: np.ndarray) -> bool:
    """Whether columns of these scales lie near 0 and are not narrow, as one-hot and standardised ones."""
    return bool(np.all((abs(x.mean(0)) <= _FARTHEST_MEAN) & (scale >= _NARROWEST)))


def learned_columns(layer: keras.Layer, width: int) -> np.ndarray:
    """Which of a layer's input columns come from trainable weights, as far as a Keras graph shows."""
    inputs = getattr(layer, "input", None)
    if not isinstance(inputs, keras.KerasTensor):
        return np.zeros(width, bool)
    source, _ = output_source(inputs)
    is_joined = isinstance(source, keras.layers.Concatenate) and source.axis in (-1, len(inputs.shape) - 1)
    parts = source.input if is_joined else [inputs]
    return np.concatenate([np.full(part.shape[-1], _is_learned(part)) for part in parts])


def _is_learned(tensor: keras.KerasTensor) -> bool:
    waiting, seen = [tensor], set()
    while waiting:
        source, _ = output_source(waiting.pop())
        if getattr(source, "trainable_weights", None):
            return True
        if id(source) not in seen:
            seen.add(id(source))
            waiting += keras.tree.flatten(source.input)
    return False
