"""Gaussian noise on the training inputs of an ensemble's members, which would otherwise fit the rows alike.

It is as large as the gaps between the classes allow, so it vanishes where they touch.
"""

from typing import Any

import numpy as np
import tensorflow as tf
from sklearn.metrics import euclidean_distances

from bayesian_layers.recipes.data import TrainingData
from bayesian_layers.recipes.training.small_tables import is_small_table

_SHARE_OF_GAP, _MOST_NOISE = 0.17, 0.5
_MEASURED_ROWS = 1000
_NORMAL_DECILE_RANGE = 2.563


def noise_scales(problem: TrainingData) -> tuple[float, ...]:
    """A standard deviation for each column, in its units; only for a small table of numbers and classes."""
    has_only_numbers = not (problem.has_strings or problem.statistics.get("cycles"))
    if not (problem.task == "classification" and is_small_table(problem) and has_only_numbers):
        return ()
    x, labels = problem.train.arrays(_MEASURED_ROWS)
    x = np.ma.masked_invalid(np.asarray(x, np.float64))
    deviation, centred = x.std(0).filled(0), (x - x.mean(0)).filled(0)
    distances = euclidean_distances(centred / np.where(deviation > 0, deviation, 1))
    np.fill_diagonal(distances, np.inf)
    same = labels[:, None] == labels
    own, other = (np.where(among, distances, np.inf).min(1) for among in (same, ~same))
    known = np.isfinite(own) & np.isfinite(other)
    gap = np.median(other[known] - own[known]) if known.any() else 0.0
    # Outliers would inflate a deviation, and the noise would then drown the other rows.
    spread = np.minimum(deviation, np.ptp(np.quantile(centred, [0.1, 0.9], 0), 0) / _NORMAL_DECILE_RANGE)
    return tuple((min(_SHARE_OF_GAP * gap, _MOST_NOISE) * spread).tolist()) if gap > 0 else ()


def with_noise(
    stream: tf.data.Dataset, scales: tuple[float, ...], *, seed: int, first: int
) -> tf.data.Dataset:
    """Adds noise that depends on the seed and the element's number, of which `first` is the first."""

    @tf.autograph.experimental.do_not_convert
    def add(number: tf.Tensor, batch: Any) -> Any:
        x, *rest = batch
        keys = tf.stack([tf.constant(seed, tf.int64), -1 - number])  # Apart from those that shuffle.
        return x + tf.constant(scales) * tf.random.stateless_normal(x.shape, keys), *rest

    return stream.enumerate(first).map(add)
