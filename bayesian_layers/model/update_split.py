"""Which of an update's rows are held out. A row and its copies are on one side, in every epoch."""

import math
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import tensorflow as tf

_FEWEST_INPUTS = 20  # Fewer could be all the inputs that are possible.
_MOST_ROWS = 0.9  # As a share.
_BATCHES_READ_AGAIN = 8
_MOST_BYTES = 2 * 2**30

_as_written = tf.autograph.experimental.do_not_convert


def _hashes(values: Any) -> tf.Tensor:
    """`[rows]`. Each part counts by its place, so rows that only swap two inputs differ."""
    return tf.bitcast(
        tf.fingerprint(tf.concat(list(map(tf.fingerprint, tf.nest.flatten(values))), 1)), tf.int64
    )


class _Pass(NamedTuple):
    """One reading of `(x, y, ...)` batches: each row's hash without and with its target, and their sizes."""

    inputs: np.ndarray
    labelled: np.ndarray
    batch_sizes: list[int]
    size_in_bytes: int

    @classmethod
    def of(cls, batches: tf.data.Dataset) -> "_Pass":
        inputs, labelled, size = [], [], 0
        for batch in batches:
            inputs.append(_hashes(batch[0]).numpy())
            labelled.append(_hashes(batch[:2]).numpy())
            size += sum(part.numpy().nbytes for part in tf.nest.flatten(batch))
        if (count := sum(map(len, inputs))) < 2:
            raise ValueError(
                f"Expected enough rows to hold some out; got {count}. Give more `validation_data`."
            )
        return cls(np.concatenate(inputs), np.concatenate(labelled), list(map(len, inputs)), size)

    def equal_inputs_are_copies(self) -> bool:
        """Otherwise they recur by chance: they are few, or come with several targets, or one is common."""
        sizes = np.unique(self.inputs, return_counts=True)[1]
        decides_target = len(sizes) >= _MOST_ROWS * len(np.unique(self.labelled))
        return bool(decides_target and sizes.max() < len(self.inputs) / _FEWEST_INPUTS)

    def held(self, one_in: int) -> np.ndarray:
        units = (
            pd.factorize(self.inputs)[0] if self.equal_inputs_are_copies() else np.arange(len(self.inputs))
        )
        order = np.random.default_rng(0).permutation(units.max() + 1)
        return np.isin(units, order[: math.ceil(len(order) / one_in)])


def held_rows(batches: tf.data.Dataset, one_in: int) -> np.ndarray:
    """Whether each row is held out, for batches that always come in one order."""
    return _Pass.of(batches).held(one_in)


def split_stream(batches: tf.data.Dataset, one_in: int) -> tuple[tf.data.Dataset, tf.data.Dataset]:
    """One row in so many, and the others, however the data set is shuffled.

    A row is known by its inputs' hash. Where that fails, as when few inputs are possible or they are
    augmented or padded anew in each epoch, one reading is kept in memory, and a row is known by its place.
    """
    seen = _Pass.of(batches)
    again = np.concatenate([_hashes(batch[0]) for batch in batches.take(_BATCHES_READ_AGAIN)])
    if seen.equal_inputs_are_copies() and np.isin(again, seen.inputs).mean() >= _MOST_ROWS:
        distinct = np.unique(seen.inputs)
        edge = distinct[math.ceil(len(distinct) / one_in)]
        marked = batches.map(_as_written(lambda *batch: (batch, _hashes(batch[0]) < edge)))
    elif seen.size_in_bytes > _MOST_BYTES:
        raise ValueError(
            "Expected rows that can be told apart, to hold some out; got over 2 GiB of rows that repeat, or "
            "change in each epoch. Give `validation_data`, without augmentation and of at most that size."
        )
    else:
        kept = _Pass.of(batches := batches.cache())
        marks = tf.RaggedTensor.from_row_lengths(kept.held(one_in), kept.batch_sizes)
        marked = tf.data.Dataset.zip((batches, tf.data.Dataset.from_tensor_slices(marks)))
    return _side(marked, True), _side(marked, False)


def _side(marked: tf.data.Dataset, is_held: bool) -> tf.data.Dataset:
    def has_rows(batch: Any, held: tf.Tensor) -> tf.Tensor:
        return tf.reduce_any(tf.equal(held, is_held))

    def chosen(batch: Any, held: tf.Tensor) -> Any:
        return tf.nest.map_structure(lambda part: tf.boolean_mask(part, tf.equal(held, is_held)), batch)

    return marked.filter(_as_written(has_rows)).map(_as_written(chosen))
