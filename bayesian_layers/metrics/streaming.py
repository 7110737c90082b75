"""The base of every metric here: a table of sums, and a function of that table."""

import re
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from bayesian_layers._compat.private import is_under_xla
from bayesian_layers._inputs.weights import as_weight, product
from bayesian_layers.metrics.sums import add_compensated, sums_by_cell
from bayesian_layers.predictive import Predictive


class Tally(NamedTuple):
    """What a batch adds to a table: entry (i, j) adds `mass` and `value` to the table's row `cell`.

    All three have shape `[rows, entries]`; a row has one entry for each thing it predicts.
    """

    cell: tf.Tensor
    mass: tf.Tensor
    value: tf.Tensor

    @classmethod
    def of(cls, value: tf.Tensor, *, cell: Any = 0, mass: Any = 1.0) -> "Tally":
        """Broadcasts `cell` and `mass` against `value`, `[rows, ...]`, and flattens each row."""
        shape = tf.shape(value)
        flat = [shape[0], tf.reduce_prod(shape[1:])]
        parts = (tf.cast(cell, tf.int32), tf.cast(mass, value.dtype), value)
        return cls(*(tf.reshape(tf.broadcast_to(part, shape), flat) for part in parts))


class StreamingMetric(keras.metrics.Metric):
    """The base of every metric here. Its state is two vectors of sums, so batches and replicas simply add.

    A subclass defines what a batch adds (`tally`) and how the sums become a value (`summarise`, by default
    the mean). `bl.evaluation` bootstraps any such metric by reweighting the same tallies.

    Args:
        name: the metric's name in the logs; by default its class's, in snake case.
        dtype: the type of its sums.
    """

    takes_predictive = True  # Asks `BayesianModel` for its whole `Predictive` as `y_pred`, not the mean.
    cells = 1  # The table's rows. A subclass sets it before it calls this constructor.
    expects = "valid targets and predictions"  # For the error that a compiled step cannot raise itself.

    def __init__(self, *, name: str | None = None, dtype: Any = None) -> None:
        super().__init__(name=name or self.default_name(), dtype=dtype)
        self.mass = self.add_variable((self.cells,), "zeros", dtype=self.dtype, name="mass")
        self.total = self.add_variable((self.cells,), "zeros", dtype=self.dtype, name="total")
        self._mass_remainder = self.add_variable((self.cells,), "zeros", dtype=self.dtype)
        self._total_remainder = self.add_variable((self.cells,), "zeros", dtype=self.dtype)
        self._invalid_batches = self.add_variable((), "zeros", dtype=self.dtype)

    @classmethod
    def default_name(cls) -> str:
        """The class's name in snake case, without the counter that Keras appends to a second instance."""
        return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", cls.__name__).lower()

    def tally(self, y_true: Any, y_pred: Any) -> Tally:
        """What each row of a batch adds to the sums."""
        raise NotImplementedError

    def summarise(self, mass: tf.Tensor, total: tf.Tensor) -> tf.Tensor:
        """Turns sums of shape `[..., cells]` into figures of shape `[...]`. Empty cells may be left out."""
        return tf.math.divide_no_nan(tf.reduce_sum(total, -1), tf.reduce_sum(mass, -1))

    def weighted_tally(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Tally:
        """`tally` times the sample weights, and without the targets that a `Predictive` masks or ignores."""
        y_true, y_pred = without_origin(y_true, y_pred)
        tally = self.tally(y_true, y_pred)
        if (weight := masked_weight(y_true, y_pred, sample_weight)) is None:
            return tally
        weight = _entry_weights(tf.cast(weight, tally.value.dtype), tally.value)
        # Padding may hold NaN.
        return Tally(tally.cell, *(tf.math.multiply_no_nan(part, weight) for part in tally[1:]))

    @tf.autograph.experimental.do_not_convert
    def update_state(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> None:
        tally = self.weighted_tally(y_true, y_pred, sample_weight)
        cell = tf.clip_by_value(tally.cell, 0, self.cells - 1)
        mass, total = (sums_by_cell(part, cell, self.cells) for part in (tally.mass, tally.value))
        if predictive_of(y_pred) is None and not tf.executing_eagerly():
            self._check_batch(as_float(y_pred, self.dtype), mass + total)
        add_compensated(self.mass, self._mass_remainder, mass)
        add_compensated(self.total, self._total_remainder, total)

    def _check_batch(self, predictions: tf.Tensor, sums: tf.Tensor) -> None:
        """In a graph, invalid input becomes NaN. So does the output of a diverged network, which is no error.

        XLA drops assertions, so there the batch is counted, and `result` raises once it is read outside.
        """
        is_invalid = tf.reduce_any(tf.math.is_nan(sums)) & tf.reduce_all(predictions < np.inf)
        self._invalid_batches.assign_add(tf.cast(is_invalid, self.dtype))
        if not is_under_xla():
            tf.debugging.Assert(~is_invalid, [self._invalid_input_message()])

    def _invalid_input_message(self) -> str:
        return f"{type(self).__name__} received a batch that it cannot score. Expected {self.expects}."

    @tf.autograph.experimental.do_not_convert
    def result(self) -> tf.Tensor:
        if tf.executing_eagerly() and tf.convert_to_tensor(self._invalid_batches) > 0:
            raise ValueError(self._invalid_input_message())
        return self.summarise(tf.convert_to_tensor(self.mass), tf.convert_to_tensor(self.total))


def without_origin(y_true: Any, y_pred: Any) -> tuple[Any, Any]:
    """Targets and predictions that float32 can hold. No metric changes when both are shifted."""
    if (predictive := predictive_of(y_pred)) is None or predictive.origin is None:
        return y_true, y_pred
    return predictive.less_origin(y_true), predictive.without_origin()


def masked_weight(y_true: Any, y_pred: Any, sample_weight: Any) -> tf.Tensor | None:
    """The sample weights, with zeros where a `Predictive` masks or ignores a target."""
    weight = None if sample_weight is None else as_float(sample_weight, keras.config.floatx())
    if (predictive := predictive_of(y_pred)) is None:
        return weight
    observed = predictive.likelihood.observed(as_float(y_true, tf.float32), predictive.mean.shape)
    return product(None if weight is None else as_weight(weight), predictive.mask, observed)


def _entry_weights(weight: tf.Tensor, entries: tf.Tensor) -> tf.Tensor:
    """Spreads a weight for each row, or for each position in a row, over `entries`, `[rows, entries]`."""
    if weight.shape.rank == 0:
        return weight
    rows, count = tf.shape(entries)[0], tf.reduce_prod(tf.shape(weight)[1:])
    width = tf.shape(entries)[1]
    if tf.executing_eagerly() and (weight.shape[0] != entries.shape[0] or width % count):
        raise ValueError(
            f"Expected one sample weight for each of the {entries.shape[0]} rows; got shape {weight.shape}."
        )
    spread = tf.broadcast_to(tf.reshape(weight, [rows, count, 1]), [rows, count, width // count])
    return tf.reshape(spread, [rows, width])


def as_float(values: Any, dtype: Any) -> tf.Tensor:
    """`values` (an array, a list or a tensor, of numbers or booleans) as a tensor of `dtype`."""
    return tf.cast(values if tf.is_tensor(values) else np.asarray(values), dtype)


def predictive_of(y_pred: Any) -> Predictive | None:
    """`y_pred`, if it is a whole `Predictive` and not an array."""
    return y_pred if isinstance(y_pred, Predictive) else None
