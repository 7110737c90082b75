"""Batches of no rows, such as an empty request, or a replica's share of a short last batch.

Batch normalisation would turn NaN on one in training, and oneDNN's convolution hands one back in the shape of
its input. So a row of zeros stands in, and its results are dropped.
"""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf


def at_least_one_row(values: tf.Tensor | None) -> tf.Tensor | None:
    if values is None or values.shape[0]:
        return values
    filler = tf.zeros(
        tf.concat([[tf.maximum(1 - tf.shape(values)[0], 0)], tf.shape(values)[1:]], 0), values.dtype
    )
    return tf.ensure_shape(tf.concat([values, filler], 0), [None, *values.shape[1:]])


def on_any_rows(function: Callable[[Any], Any], x: Any, *, may_be_empty: bool = False) -> Any:
    """`function(x)`, whose tensors all lead with the rows of `x`, even if there are none.

    Args:
        may_be_empty: whether an unknown number of rows may be 0. That costs a copy of `x`.
    """
    first = tf.nest.flatten(x)[0]
    if first.shape[0] or (first.shape[0] is None and not may_be_empty):
        return function(x)
    rows, results = tf.shape(first)[0], function(keras.tree.map_structure(at_least_one_row, x))
    return tf.nest.map_structure(lambda values: None if values is None else values[:rows], results)
