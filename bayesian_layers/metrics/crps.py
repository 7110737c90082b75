"""The continuous ranked probability score of a predictive mixture, for each target."""

import math

import numpy as np
import tensorflow as tf
from tensorflow_probability import distributions as tfd

from bayesian_layers.predictive import Predictive

_PAIRED = 32  # Components paired at a time, so that a long chain of samples needs no square array.
# Where the CDF is read, in half-distances between the quartiles from the median: close together in the
# middle, and out to 550 in the tails. `_CELLS` has each node between its neighbours, in blocks of eight.
_NODES = np.sinh(np.linspace(-7, 7, 256, dtype=np.float32))
_CELLS = np.stack([np.r_[_NODES[0], _NODES[:-1]], _NODES, np.r_[_NODES[1:], _NODES[-1]]]).reshape(3, -1, 8)


def crps(y: tf.Tensor, predictive: Predictive) -> tf.Tensor:
    """∫ (F(z) - 1{z ≥ y})² dz, in the shape of the mean."""
    marginals = predictive.likelihood.marginals(predictive.parameters.components)
    return _of_normals(y, marginals) if isinstance(marginals, tfd.Normal) else _by_quadrature(y, predictive)


def _of_normals(y: tf.Tensor, normals: tfd.Normal) -> tf.Tensor:
    """E|Y - y| - E|Y - Y'| / 2 (Grimit et al., 2006)."""
    loc, variance = normals.mean(), normals.variance()
    count, spread = loc.shape[1], 0.0
    for start in range(0, count, _PAIRED):
        block = (slice(None), slice(start, start + _PAIRED), None)
        pairs = mean_absolute(loc[block] - loc[:, None], variance[block] + variance[:, None])
        spread += tf.reduce_sum(pairs, [1, 2])
    return tf.reduce_mean(mean_absolute(y[:, None] - loc, variance), 1) - spread / (2 * count**2)


def mean_absolute(mean: tf.Tensor, variance: tf.Tensor) -> tf.Tensor:
    """E|Z| for Z ~ N(mean, variance)."""
    width = tf.sqrt(2 * variance)
    return mean * tf.math.erf(mean / width) + width / math.sqrt(math.pi) * tf.exp(-tf.square(mean / width))


def _by_quadrature(y: tf.Tensor, predictive: Predictive) -> tf.Tensor:
    """The midpoint rule. For counts the nodes are whole numbers, and where none is skipped it is exact."""
    support = predictive.likelihood.support
    marginals = predictive.likelihood.marginals(predictive.parameters.components)
    low, median, high = (predictive.quantile(level) for level in (0.25, 0.5, 0.75))
    unit = tf.maximum((high - low) / 2, 0.5 if support.discrete else 0.0)
    half_step = 0.5 if support.discrete else 0.0  # F(k) holds from k to k + 1.

    def place(nodes: tf.Tensor) -> tf.Tensor:
        z = median + unit * tf.reshape(nodes, [-1] + [1] * len(y.shape))
        return tf.clip_by_value(
            tf.round(z) if support.discrete else z, support.low - half_step * 2, support.high
        )

    def add_block(block: tf.Tensor, total: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        before, z, after = map(place, tf.unstack(tf.gather(_CELLS, block, axis=1), 3))
        left, right = (before + z) / 2 + half_step, (z + after) / 2 + half_step
        cdf, cut = (
            tf.reduce_mean(support.cdf(marginals, z[:, :, None]), 2),
            tf.clip_by_value(y + 0 * z, left, right),
        )
        terms = tf.square(cdf) * (cut - left) + tf.square(1 - cdf) * (right - cut)
        return block + 1, tf.ensure_shape(total + tf.reduce_sum(terms, 0), total.shape)

    first, last = tf.unstack(place(_NODES[[0, -1]]) + half_step, 2)
    beyond = tf.nn.relu(first - y) + tf.nn.relu(y - last)
    blocks = _CELLS.shape[1]
    return tf.while_loop(
        lambda *_: True, add_block, (0, beyond), maximum_iterations=blocks, parallel_iterations=1
    )[1]
