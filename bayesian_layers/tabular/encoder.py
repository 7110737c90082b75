"""A table's inputs, and their plain encoding. It is saved and exported inside a model."""

import math
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from bayesian_layers._config import register
from bayesian_layers._draws.noise import flag_rows


def table_inputs(numbers: int, categories: int) -> Any:
    """The Keras inputs of a table with this many columns of each kind. Dates count as numbers."""
    if not categories:
        return keras.Input((numbers,), dtype="float32", name="x")
    inputs = {"categories": keras.Input((categories,), dtype="string", name="categories")}
    if numbers:
        inputs["numbers"] = keras.Input((numbers,), dtype="float32", name="numbers")
    return inputs


@register
class TableEncoder(keras.layers.Layer):
    """Turns a table's raw columns into one float vector. It has no weights and no lookup tables.

    The input is `numbers` (float `[rows, n]`, NaN where missing), or a dict of `"categories"` (strings
    `[rows, m]`) and, if `n > 0`, `"numbers"`. The output joins, in this order:

    - `(x - mean) / scale` for each number, 0 where it is missing;
    - for each `flagged` number, 1 where it is missing;
    - for each `(column, period)` of `cycles`, the sine and cosine of `2 pi x / period`, 0 where missing;
    - each category, one-hot over its vocabulary; a value outside it gives zeros.
    """

    accepts_missing = True

    def __init__(
        self,
        *,
        mean: Sequence[float] = (),
        scale: Sequence[float] = (),
        flagged: Sequence[int] = (),
        cycles: Sequence[Sequence[float]] = (),
        vocabularies: Sequence[Sequence[str]] = (),
        **kwargs: Any,
    ) -> None:
        if len(mean) != len(scale) or any(value <= 0 for value in scale):
            raise ValueError(f"Expected one positive scale for each of {len(mean)} means, got {list(scale)}.")
        super().__init__(**{"dtype": "float32", **kwargs})  # Raw values need more than half precision.
        self.mean, self.scale = [float(v) for v in mean], [float(v) for v in scale]
        self.flagged = [int(column) for column in flagged]
        self.cycles = [[int(column), float(period)] for column, period in cycles]
        self.vocabularies = [list(vocabulary) for vocabulary in vocabularies]
        self.supports_jit = not vocabularies  # XLA has no strings.

    def compute_output_spec(self, inputs: Any) -> keras.KerasTensor:
        width = len(self.mean) + len(self.flagged) + 2 * len(self.cycles) + sum(map(len, self.vocabularies))
        return keras.KerasTensor((keras.tree.flatten(inputs)[0].shape[0], width), self.compute_dtype)

    def call(self, inputs: Any) -> tf.Tensor:
        parts = []
        if self.mean:
            numbers = inputs["numbers"] if isinstance(inputs, dict) else inputs
            missing = tf.math.is_nan(numbers)
            absent, mean = tf.cast(missing, numbers.dtype), tf.constant(list(self.mean), numbers.dtype)
            numbers = tf.where(missing, mean, numbers)
            parts.append((numbers - mean) / tf.constant(list(self.scale), numbers.dtype))
            parts += [absent[:, column, None] for column in self.flagged]
            for column, period in self.cycles:
                i = int(column)
                angle = numbers[:, i, None] % period * (2 * math.pi / period)
                parts += [wave(angle) * (1 - absent[:, i, None]) for wave in (tf.sin, tf.cos)]
        for column, vocabulary in enumerate(self.vocabularies):
            matches = tf.equal(
                inputs["categories"][:, column, None], tf.constant(list(vocabulary), tf.string)
            )
            flag_rows("unseen_category", ~tf.reduce_any(matches, 1))
            parts.append(tf.cast(matches, self.compute_dtype))
        return tf.concat(parts, axis=1)

    def get_config(self) -> dict[str, Any]:
        arguments = ("mean", "scale", "flagged", "cycles", "vocabularies")
        return super().get_config() | {name: getattr(self, name) for name in arguments}
