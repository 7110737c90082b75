"""A fixed logarithmic grid that lets rank statistics stream in constant memory."""

import math

import tensorflow as tf

_OCTAVES, _STEPS = 64, 256
RANK_CELLS = _OCTAVES * _STEPS


def rank_cell(uncertainty: tf.Tensor) -> tf.Tensor:
    """A cell index that rises with `uncertainty`: values within 0.27% may tie, as do those beyond 2^+-32."""
    octave = tf.math.log(tf.where(uncertainty > 1e-30, uncertainty, 1e-30)) / math.log(2)
    return tf.cast(tf.clip_by_value((octave + _OCTAVES / 2) * _STEPS, 0, RANK_CELLS - 1), tf.int32)
