"""A table's inputs, and their plain encoding. It is saved and exported inside a model."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bayesian_layers._config import register
from bayesian_layers.tabular.codes import ColumnCodes


def table_inputs(numbers: int, categories: int) -> Any:
    """The Keras inputs of a table with this many columns of each kind. Dates count as numbers."""
    if not categories:
        return keras.Input((numbers,), dtype="float32", name="x")
    inputs = {"categories": keras.Input((categories,), dtype="string", name="categories")}
    if numbers:
        inputs["numbers"] = keras.Input((numbers,), dtype="float32", name="numbers")
    return inputs


@register
class TableEncoder(ColumnCodes):
    """Turns a table's raw columns into one float vector. It has no weights and no lookup tables.

    The input is `numbers` (float `[rows, n]`, NaN where missing), or a dict of `"categories"` (strings
    `[rows, m]`) and, if `n > 0`, `"numbers"`. The output joins, in this order:

    - `(x - mean) / scale` for each number, 0 where it is missing or `ignored`;
    - for each `flagged` number, 1 where it is missing;
    - for each `(column, period)` of `cycles`, the sine and cosine of `2 pi x / period`, 0 where missing;
    - each category, one-hot over its vocabulary; a value outside it gives zeros.

    The other arguments are those of `ColumnCodes`.
    """

    def __init__(
        self,
        *,
        mean: Sequence[float] = (),
        scale: Sequence[float] = (),
        flagged: Sequence[int] = (),
        ignored: Sequence[int] = (),
        **kwargs: Any,
    ) -> None:
        if len(mean) != len(scale) or any(value <= 0 for value in scale):
            raise ValueError(f"Expected one positive scale for each of {len(mean)} means, got {list(scale)}.")
        super().__init__(**kwargs)
        self.set_options(ignored=list(ignored))
        self.set_options(
            mean=list(map(float, mean)), scale=list(map(float, scale)), flagged=list(map(int, flagged))
        )

    def compute_output_spec(self, inputs: Any) -> keras.KerasTensor:
        width = len(self.mean) + len(self.flagged) + 2 * len(self.cycles) + sum(map(len, self.vocabularies))
        return keras.KerasTensor((keras.tree.flatten(inputs)[0].shape[0], width), self.compute_dtype)

    def call(self, inputs: Any) -> tf.Tensor:
        codes, count, parts = super().call(inputs), len(self.mean), []
        width = count + 2 * len(self.cycles)
        if count:
            mean, scale = (np.array(list(values), np.float32) for values in (self.mean, self.scale))
            scale[list(self.ignored)] = 1e30
            missing = tf.math.is_nan(codes)
            parts.append((tf.where(missing[:, :count], mean, codes[:, :count]) - mean) / scale)
            parts += [tf.cast(missing[:, column, None], tf.float32) for column in self.flagged]
            parts += [tf.where(missing, 0.0, codes)[:, count:width]] * bool(self.cycles)
        for column, vocabulary in enumerate(self.vocabularies, width):
            places = np.arange(len(vocabulary), dtype=np.float32)
            parts += [tf.cast(tf.equal(codes[:, column, None], places), tf.float32)] * bool(vocabulary)
        return tf.concat(parts, axis=1)
