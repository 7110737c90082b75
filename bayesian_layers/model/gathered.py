"""Many batches' targets and predictives as one, of a bounded size."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from bayesian_layers._inputs.batch import Batch, join
from bayesian_layers._inputs.weights import row_weight, spread
from bayesian_layers.predictive import Parameters, Predictive

HELD_OUT_BYTES = 128 * 2**20


class HeldOut(NamedTuple):
    """The predictive of many rows, their targets in the shape of its mean, and their weights."""

    predictive: Predictive
    targets: tf.Tensor
    weight: tf.Tensor

    def log_probs(self, predictive: Predictive | None = None) -> tf.Tensor:
        """Each row's, weighted; by default under the rows' own predictive."""
        own = self.predictive if predictive is None else predictive
        return own.likelihood.mixture_log_prob(own.parameters.components, self.targets, self.weight)

    def nll(self, predictive: Predictive | None = None) -> float:
        return -float(np.mean(self.log_probs(predictive), dtype=np.float64))


def gathered(pairs: Iterable[tuple[Batch, Predictive]]) -> HeldOut:
    """The rows that have any weight. Each position of a sequence or an image counts as a row of its own.

    Where their draws would take more than `HELD_OUT_BYTES`, a random share of them is kept.
    """
    return gathered_with_rows(pairs, HELD_OUT_BYTES)[0]


def gathered_with_rows(
    pairs: Iterable[tuple[Batch, Predictive]], most_bytes: int
) -> tuple[HeldOut, tf.Tensor]:
    """`gathered`, and the number of the row that each of its rows or positions came from."""
    parts, share, random, count = [], 1.0, np.random.default_rng(0), 0

    def some(part: Any, chosen: np.ndarray) -> Any:
        return tf.nest.map_structure(lambda t: None if t is None else tf.boolean_mask(t, chosen), part)

    for batch, predictive in pairs:
        own, rows = _by_position(batch, predictive), len(predictive)
        part, count = (*own, count + tf.repeat(tf.range(rows), len(own[2]) // rows)), count + rows
        parts.append(some(part, (row_weight(part[2]).numpy() > 0) & (random.random(len(part[2])) < share)))
        while sum(4 * one[0].draws.shape.num_elements() for one in parts) > most_bytes:
            parts, share = [some(one, random.random(len(one[2])) < 0.5) for one in parts], share / 2
    parameters, targets, weight, numbers = join(parts)
    if not len(weight):
        raise ValueError("Expected some targets that are not masked, and have a weight above zero.")
    whole = predictive.with_parameters(parameters)
    whole.mask = None  # It is part of the weights now.
    return HeldOut(whole, targets, weight), numbers


def _by_position(batch: Batch, predictive: Predictive) -> tuple[Parameters, tf.Tensor, tf.Tensor]:
    targets = predictive.likelihood.targets(batch.y, predictive.mean.shape)
    entries, axes = predictive.likelihood.entry_shape(targets.shape), max(len(targets.shape) - 1, 1)
    weight = tf.broadcast_to(spread(batch.masked_weight(predictive.mask), len(entries)), entries)

    def flat(values: tf.Tensor) -> tf.Tensor:
        return tf.reshape(values, [-1, *values.shape[axes:]])

    parameters = predictive.parameters.map(
        lambda values: flat(tf.experimental.numpy.moveaxis(values, 1, axes))
    )
    return parameters, flat(targets), flat(weight)
