"""The first layer of every network for a table. It also deals with the inputs that training never saw."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bayesian_layers._config import register
from bayesian_layers._draws.noise import blur_rows, flag_rows
from bayesian_layers.layers.base import Layer

_MOST_GROWTH, _JUST_LATER = 20.0, 1e-6


def _known(values: tf.Tensor, otherwise: Any = 0.0) -> tf.Tensor:
    return tf.where(tf.math.is_nan(values), otherwise, values)


@register
class ColumnCodes(Layer):
    """A table's raw inputs as one float matrix. What follows it sees no strings, and so can use XLA.

    The output joins the numbers, NaN where missing; for each `(column, period)` of `cycles`, the sine and
    cosine of `2 pi x / period`; and each category's place in its vocabulary, or -1.

    Args:
        latest: `(column, value)` for each column of dates, or of numbers that rise with the time. A later
            one reads as that; its cycles go on.
        time: the column of the rows' own time.
        fills: `statistics.learn_fills`, for the numbers that training hardly ever saw blank.
        costs: `[cases, 2, targets]`: the shift and the variance that each case adds to the prediction. The
            cases are: each number, as a row's only blank; each, as one of several; each category, blank;
            each, unknown; and a later time.
        horizon: how much later a time is when its cost starts to grow in proportion. None if it never does.
        trend: `[2, targets]`: how fast the prediction changed with time in training, and the most that it is
            expected to change from now on. A later time costs at least the square of that change.
        prior: for classes, the logits on which a row falls back as its variance grows.
    """

    accepts_missing = True

    def __init__(
        self,
        *,
        cycles: Sequence[Sequence[float]] = (),
        vocabularies: Sequence[Sequence[str]] = (),
        latest: Sequence[Sequence[float]] = (),
        time: int | None = None,
        fills: Mapping[str, Any] | None = None,
        costs: Sequence[Any] = (),
        horizon: float | None = None,
        trend: Sequence[Any] = (),
        prior: Sequence[float] = (),
        **kwargs: Any,
    ) -> None:
        super().__init__(**{**kwargs, "dtype": "float32"})  # Raw values need more than half precision.
        self.set_options(cycles=list(map(list, cycles)), vocabularies=list(map(list, vocabularies)))
        self.set_options(latest=list(map(list, latest)), time=time, fills=fills)
        self.set_options(costs=list(costs), horizon=horizon, trend=list(trend), prior=list(prior))
        self.supports_jit = not vocabularies  # XLA has no strings.

    def compute_output_spec(self, inputs: Any) -> keras.KerasTensor:
        parts = keras.tree.flatten(inputs)
        return keras.KerasTensor((parts[0].shape[0], sum(p.shape[1] for p in parts) + 2 * len(self.cycles)))

    def call(self, inputs: Any) -> tf.Tensor:
        numbers = inputs.get("numbers") if isinstance(inputs, Mapping) else inputs
        parts: list[Any]
        cases: list[Any]
        parts, cases = [], []
        if numbers is not None:
            parts, cases = self._numbers(numbers)
        if self.vocabularies:
            places = tf.concat(
                [self._places(inputs["categories"], i) for i in range(len(self.vocabularies))], 1
            )
            parts.append(places)
            flag_rows("unseen_category", tf.reduce_any(places < 0, 1))
            if self.fills is not None:
                is_blank = tf.equal(inputs["categories"], "")
                cases += [(places < 0) & is_blank, (places < 0) & ~is_blank]
        if self.fills is not None:
            flag_rows(
                "missing_input", tf.reduce_any(tf.concat(cases[: -1 if self.vocabularies else None], 1), 1)
            )
        if self.costs:
            blur_rows(self._costs_of(numbers, tf.cast(tf.concat(cases, 1), tf.float32)))
        return tf.concat(parts, 1)

    def _costs_of(self, numbers: tf.Tensor, cases: tf.Tensor) -> tf.Tensor:
        """Each row's shifts, then its variances."""
        costs = np.array(self.costs, np.float32)
        shifts, variances = cases @ costs[:-1, 0], cases @ costs[:-1, 1]
        if self.time is not None:
            count, later = 2 * numbers.shape[1], self._cost_of_time(numbers, costs[-1, 1])
            # Within one period, a blank number and the drift each move all rows alike, and may do so one way.
            variances += later + 2 * tf.stop_gradient(tf.sqrt(later * (cases[:, :count] @ costs[:count, 1])))
        if self.prior:
            kept = tf.math.rsqrt(1 + variances)
            shifts = kept * shifts + (1 - kept) * np.array(list(self.prior), np.float32)
        return tf.concat([shifts, variances], 1)

    def _places(self, categories: tf.Tensor, column: int) -> tf.Tensor:
        vocabulary = list(self.vocabularies[column])
        matches = tf.equal(categories[:, column, None], tf.constant(vocabulary or [""], tf.string))
        numbered = np.arange(1, len(vocabulary) + 1, dtype=np.float32) if vocabulary else 0.0
        return tf.reduce_sum(tf.cast(matches, tf.float32) * numbered, 1, keepdims=True) - 1

    def _numbers(self, numbers: tf.Tensor) -> tuple[list[tf.Tensor], list[tf.Tensor]]:
        """The numbers and their cycles; and which are filled in, alone or among others."""
        waves = []
        for column, period in self.cycles:
            angle = numbers[:, int(column), None] % period * (2 * math.pi / period)
            waves += [tf.sin(angle), tf.cos(angle)]
        if self.latest:
            ends = np.full(numbers.shape[1], np.finfo(np.float32).max, np.float32)
            for column, value in self.latest:
                ends[int(column)] = value
            numbers = tf.where(numbers > ends, ends, numbers)
        if self.fills is None:
            return [numbers, *waves], []
        fills = {name: np.array(values, np.float32) for name, values in self.fills.items()}
        blank = tf.math.is_nan(numbers) & (fills["is_filled"] > 0)
        is_alone = tf.reduce_sum(tf.cast(blank, tf.float32), 1, keepdims=True) < 2
        guess = fills["median"]
        if fills["weights"].size:
            within = tf.clip_by_value(_known(numbers, guess), fills["low"], fills["high"]) - guess
            others = tf.concat([within, *map(_known, waves), tf.ones_like(within[:, :1])], 1)
            guess += tf.where(is_alone, others @ fills["weights"], 0.0)
            guess = tf.clip_by_value(guess, fills["low"], fills["high"])
        return [tf.where(blank, guess, numbers), *waves], [blank & is_alone, blank & ~is_alone]

    def _cost_of_time(self, numbers: tf.Tensor, cost: np.ndarray) -> tf.Tensor:
        """The variance that each row's time adds. A blank time may well be a later one."""
        ahead = _known(numbers[:, self.time, None] - dict(map(tuple, self.latest))[self.time], _JUST_LATER)
        growth = tf.clip_by_value(ahead / self.horizon, 1.0, _MOST_GROWTH) if self.horizon else 1.0
        later = tf.where(ahead > 0, growth, 0.0) * cost
        if not self.trend:
            return later
        slope, most = np.array(self.trend, np.float32)
        return tf.maximum(later, tf.square(tf.minimum(tf.maximum(ahead, 0.0) * slope, most)))
