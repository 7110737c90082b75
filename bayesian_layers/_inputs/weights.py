"""Weights and masks. Their axes are the first axes of what they weigh: `[rows]`, `[rows, positions]`..."""

import functools
import operator
from typing import Any

import numpy as np
import tensorflow as tf

from bayesian_layers._checks import require


def spread(weight: tf.Tensor, rank: int) -> tf.Tensor:
    """`weight` with last axes of size 1 added, so that it broadcasts against a tensor of `rank` axes."""
    return weight[(..., *[None] * (rank - len(weight.shape)))] if len(weight.shape) < rank else weight


def product(*factors: tf.Tensor | None) -> tf.Tensor | None:
    """The float32 product of the weights and masks that are not None."""
    given = [tf.cast(factor, tf.float32) for factor in factors if factor is not None]
    rank = max((len(factor.shape) for factor in given), default=0)
    return functools.reduce(operator.mul, (spread(factor, rank) for factor in given)) if given else None


def row_weight(weight: tf.Tensor) -> tf.Tensor:
    """The largest weight in each row, `[rows]`."""
    return tf.reduce_max(weight, list(range(1, len(weight.shape)))) if len(weight.shape) > 1 else weight


def as_weight(weight: Any) -> tf.Tensor:
    """A user's weights as float32, without last axes of size 1."""
    weight = tf.cast(weight if tf.is_tensor(weight) else np.asarray(weight), tf.float32)
    while len(weight.shape) > 1 and weight.shape[-1] == 1:
        weight = weight[..., 0]
    return weight


def checked_weight(weight: Any, entries: tf.TensorShape) -> tf.Tensor:
    """`as_weight`, if it suits targets whose log probabilities have the shape `entries`."""
    weight = as_weight(weight)
    if not len(weight.shape) or not weight.shape.is_compatible_with(entries[: len(weight.shape)]):
        raise ValueError(
            f"Expected one sample weight for each row, or for each position of shape {entries}. "
            f"Received: shape {weight.shape}"
        )
    valid = (weight >= 0) & (weight < np.inf)
    require(valid, weight, "Expected finite weights of zero or more. Received: {}")
    return weight
