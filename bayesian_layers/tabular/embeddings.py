"""Layers that turn a table's columns into features on which a network rivals gradient boosting."""

from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bayesian_layers._config import register
from bayesian_layers.layers.base import Layer
from bayesian_layers.layers.member_layers import MemberLayer
from bayesian_layers.tabular.binning import SOFT_LIMIT

_LARGEST = 1e4  # Of a scaled value, so that its square is finite.
_NARROWEST = 1e-30


def _floats(values: Any) -> np.ndarray:
    return np.array(list(values), np.float32)


@register
class PiecewiseEncoder(Layer):
    """Features from `ColumnCodes`, each with a mean of about 0. It has no weights. In this order:

    - each number less its median, over its interquartile range, smoothly clipped (Holzmüller et al., 2024);
    - for each bin of each number, a ramp from 0 at its left edge to 1 at its right (Gorishniy et al., 2022);
    - for each number that had gaps in training, 1 where it is missing. A gap otherwise reads as the median;
    - each category, one-hot.

    Args:
        numbers: `binning.describe_number` of each numeric column.
        shares: for each column of categories, its values' shares of the rows; empty to leave it out.
    """

    accepts_missing = True

    def __init__(
        self,
        *,
        numbers: Sequence[Mapping[str, Any]] = (),
        shares: Sequence[Sequence[float]] = (),
        **kwargs: Any,
    ) -> None:
        super().__init__(**{**kwargs, "dtype": "float32"})
        self.set_options(numbers=list(numbers), shares=list(shares))

    def sources(self) -> tuple[list[int], list[int], list[int], list[int]]:
        """For each of the four kinds of feature, the column that each one comes from."""
        count = len(self.numbers)
        return (
            list(range(count)),
            [i for i, number in enumerate(self.numbers) for _ in number["ramp_means"]],
            [i for i, number in enumerate(self.numbers) if number["flagged"]],
            [count + i for i, shares in enumerate(self.shares) for _ in shares],
        )

    def compute_output_shape(self, input_shape: Any) -> tuple[Any, int]:
        return input_shape[0], sum(map(len, self.sources()))

    def _of_numbers(self, name: str) -> np.ndarray:
        return _floats(number[name] for number in self.numbers)

    def call(self, codes: tf.Tensor) -> tf.Tensor:
        _, ramped, flagged, coded = self.sources()
        raw, median = codes[:, : len(self.numbers)], self._of_numbers("median")
        numbers = tf.where(tf.math.is_nan(raw), median, raw)
        scaled = tf.clip_by_value((numbers - median) / self._of_numbers("scale"), -_LARGEST, _LARGEST)
        clipped = scaled * tf.math.rsqrt(1 + tf.square(scaled / SOFT_LIMIT))
        parts = [(clipped - self._of_numbers("clipped_mean")) / self._of_numbers("clipped_scale")]
        if ramped:
            edges = [_floats(number["edges"]) for number in self.numbers if number["ramp_means"]]
            left, width = np.concatenate([e[:-1] for e in edges]), np.concatenate([np.diff(e) for e in edges])
            ramps = (tf.gather(numbers, ramped, axis=1) - left) / np.maximum(width, _NARROWEST)
            means = _floats(mean for number in self.numbers for mean in number["ramp_means"])
            parts.append((tf.clip_by_value(ramps, 0, 1) - means) * self._of_numbers("ramp_height")[ramped])
        if flagged:
            parts.append(tf.cast(tf.math.is_nan(tf.gather(raw, flagged, axis=1)), tf.float32))
        if coded:
            values = _floats(value for shares in self.shares for value in range(len(shares)))
            matches = tf.cast(tf.equal(tf.gather(codes, coded, axis=1), values), tf.float32)
            parts.append(matches - _floats(share for shares in self.shares for share in shares))
        return tf.concat(parts, 1)


@register
class CategoryEmbeddings(MemberLayer):
    """Each member's own vector for each value of some columns of `ColumnCodes`. An unseen value gets zeros.

    Args:
        columns, sizes: the columns, and how many values each has.
    """

    def __init__(
        self, *, columns: Sequence[int], sizes: Sequence[int], width: int = 8, **kwargs: Any
    ) -> None:
        super().__init__(**{**kwargs, "dtype": "float32"})
        self.set_options(columns=list(columns), sizes=list(sizes), width=width)

    def build(self, input_shape: Any) -> None:
        shape = (self.ensemble_size, sum(self.sizes), self.width)
        self.table = self.add_weight(shape, keras.initializers.RandomNormal(stddev=0.1), name="table")

    def compute_output_shape(self, input_shape: Any) -> tuple[Any, int]:
        return input_shape[0], len(self.columns) * self.width

    def call(self, codes: tf.Tensor) -> tf.Tensor:
        starts = np.cumsum([0, *self.sizes[:-1]], dtype=np.int32)

        def look_up(blocks: tf.Tensor) -> tf.Tensor:
            places = tf.maximum(tf.cast(blocks, tf.int32), 0) + starts
            vectors = tf.gather(self.own(self.table), places, batch_dims=1) / self.width**0.5
            return tf.concat(tf.unstack(vectors * tf.cast(blocks >= 0, tf.float32)[..., None], axis=2), -1)

        return self.in_blocks(look_up, tf.gather(codes, list(self.columns), axis=1))

    def weights_by_role(self) -> dict[str, list[keras.Variable]]:
        return {"kernel": [self.table]}
