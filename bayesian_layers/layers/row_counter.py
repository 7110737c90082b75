"""Finds N, the number of training rows, under a plain `keras.Model.fit`.

Keras tells a layer nothing about its data, nor when a step ends. So this module, alone in the package, works
by observation: it reads the arguments of the running `fit`, and takes the reading of a layer's loss after a
training call as the end of a step. `BayesianModel` needs none of it, as it counts its own data.
"""

import threading
import weakref
from typing import Any

import keras
import tensorflow as tf

from bayesian_layers._compat.private import dataset_of, is_recording, running_method
from bayesian_layers._inputs.sources import count_by_reading
from bayesian_layers.layers.adapting import adapt_in_plain_fit
from bayesian_layers.layers.kl_scale import KLScale

_METHODS = ("fit", "evaluate", "train_on_batch", "test_on_batch", "train_step", "test_step")
_FIX = "Call `bl.set_num_examples(model, n)`, or pass `num_examples=` to the layers."
UNCOUNTABLE = (
    "The KL is divided by the number of training examples, which cannot be counted in data that may be "
    f"endless. {_FIX}"
)

_FITS: "weakref.WeakKeyDictionary[Any, dict[Any, int]]" = weakref.WeakKeyDictionary()  # By their callbacks.


class RowCounter(keras.metrics.Metric):
    """One layer's count of training rows, once a step however often the layer is called.

    It is a metric, with nothing to report, because that is the one part of a layer that `fit` calls at the
    start (`reset_state`) and at the end (`result`) of each epoch. Until N is known, the rows seen so far
    stand in for it.
    """

    def __init__(self, scale: KLScale) -> None:
        super().__init__(name="row_counter", dtype="float32")
        self._scale = scale
        self.batch_rows = self.add_variable((), "zeros", dtype="int64")
        self.rows = self.add_variable((), "zeros", dtype="int64")
        # For `KLAnnealing`'s logs: KL / N before and after its weight, summed over this epoch's rows.
        self.kl_sums = self.add_variable((2,), "zeros", dtype="float32")
        self._counting_fit: Any = lambda: None  # A weak reference to the callbacks of the `fit` that counts.
        self._open_steps: set[int] = set()  # By thread, as replicas are traced in turns.

    def update_state(self, *args: Any, **kwargs: Any) -> None:
        """Does nothing, for a custom `train_step` that updates all of a model's metrics."""

    def note_call(self, rows: tf.Tensor) -> None:
        self.batch_rows.assign(tf.cast(rows, tf.int64))
        self._open_steps.add(threading.get_ident())

    def end_step(self, rows: tf.Tensor | None = None) -> bool:
        """Counts the batch, if the layer has trained on one since the last step, and says whether it had."""
        if threading.get_ident() not in self._open_steps:
            return False
        self._open_steps.discard(threading.get_ident())
        if is_recording() or not tf.executing_eagerly():  # Otherwise the loss is only being looked at.
            self.require_num_examples()
        self.rows.assign_add(self.batch_rows if rows is None else tf.cast(rows, tf.int64))
        return True

    def rows_seen(self) -> tf.Tensor:
        replica = tf.distribute.get_replica_context()
        return tf.cast(self.rows, tf.float32) * (replica.num_replicas_in_sync if replica else 1)

    def reset_state(self) -> None:
        method, fit = running_method(_METHODS)
        if method == "fit":
            if fit["callbacks"] not in _FITS:
                _FITS[fit["callbacks"]] = {}
                adapt_in_plain_fit(fit["self"], fit["x"])
            super().reset_state()
            self._counting_fit = weakref.ref(fit["callbacks"])
            self._learn(fit, 0)

    def result(self) -> dict[str, Any]:
        method, fit = running_method(_METHODS)
        if method == "fit" and tf.executing_eagerly():
            self._learn(fit, int(self.rows.numpy()))
        return {}

    def _learn(self, fit: dict[str, Any], epoch_rows: int) -> None:
        if self._scale.is_given:
            return
        found = _FITS.setdefault(fit["callbacks"], {})
        if "whole" not in found:  # Once for all the layers, and all the epochs, of this `fit`.
            found["whole"] = _rows_of(fit["x"], fit["steps_per_epoch"])
        # The longest epoch is the whole one: a generator is used up by the first.
        found[id(self)] = max(found.get(id(self), 0), epoch_rows)
        self._scale.learn(found["whole"] or found[id(self)])

    def require_num_examples(self) -> None:
        """Refuses a training step while N is neither known nor being counted."""
        with tf.init_scope():
            if self._scale.num_examples.numpy() > 0 or self._counting_fit() is not None:
                return
            # A model that lists its own `metrics` hides this one from `fit`, whose data may still be counted.
            method, fit = running_method(["fit"])
            if method and (rows := _rows_of(fit["x"], fit.get("steps_per_epoch"), now=True)):
                self._scale.learn(rows)
                return
        raise ValueError(
            "The KL is divided by the number of training examples, which cannot be counted in this way of "
            f"training. {_FIX}"
        )


def _rows_of(x: Any, steps: int | None, *, now: bool = False) -> int:
    """The rows in `fit`'s data. Unless they are needed `now`, a stream's are left to an epoch: 0."""
    if shape := getattr(tf.nest.flatten(x)[0], "shape", None):
        return shape[0]
    if not steps and not now:
        return 0
    dataset = dataset_of(x) if isinstance(x, keras.utils.PyDataset) else x
    if isinstance(dataset, tf.data.Dataset) and (dataset.cardinality() > 0 or not steps):
        return count_by_reading(dataset)
    raise ValueError(UNCOUNTABLE)
