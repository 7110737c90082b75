"""Sums that stay right in float32, which is all that a TPU has.

A running float32 sum loses the low bits of each addend, and a count sticks at 2²⁴.
"""

import math

import keras
import tensorflow as tf

_PASSES = 3  # Of twenty million values, each pass leaves under 2% of their sum to the next.


def sums_by_cell(values: tf.Tensor, cell: tf.Tensor, cells: int) -> tf.Tensor:
    """The sum of the `values` in each `cell`, `[cells]`.

    Each pass rounds the values to multiples of a unit, whose sums are exact in int32, and passes on the rest.
    """
    values, cell = tf.reshape(values, [-1]), tf.reshape(cell, [-1])
    if cells == 1:
        return tf.reduce_sum(values)[None]  # TensorFlow adds these pairwise.
    sums = 0.0
    for _ in range(_PASSES):
        size = tf.reduce_sum(tf.abs(values))
        unit = 2.0 ** (tf.math.ceil(tf.math.log(size) / math.log(2)) - 30)
        is_usable = tf.math.is_finite(size) & (unit > 0)
        unit = tf.where(is_usable, unit, tf.ones_like(unit))
        multiples = tf.where(is_usable, tf.floor(values / unit + 0.5), tf.zeros_like(unit))
        exact = tf.math.unsorted_segment_sum(tf.cast(multiples, tf.int32), cell, cells)
        sums, values = sums + unit * tf.cast(exact, values.dtype), values - unit * multiples
    return sums + tf.math.unsorted_segment_sum(values, cell, cells)


def add_compensated(total: keras.Variable, remainder: keras.Variable, addend: tf.Tensor) -> None:
    """Adds to `total`, and keeps what rounding drops in `remainder` for the next call (Kahan, 1965)."""
    before, addend = tf.convert_to_tensor(total), addend + tf.convert_to_tensor(remainder)
    after = before + addend
    total.assign(after)
    remainder.assign(tf.where(tf.math.is_finite(after), addend - (after - before), tf.zeros_like(after)))
