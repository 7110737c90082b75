"""The continuous ranked probability score of a predictive mixture, for each target."""

import math

import numpy as np
import tensorflow as tf
from tensorflow_probability import distributions as tfd

from bayesian_layers.predictive import Predictive

_PAIRED = 32  # Components paired at a time, so that a long chain of samples needs no square array.
_BLOCK, _ROUNDS = 16, 14  # The CDF is read at a block of nodes in each round.
_TAIL = 1e-5
# The first nodes on each side of the median, as shares of the distance to that tail's quantile.
_FIRST_NODES = 4.0 ** np.arange(1, 2 - _BLOCK, -1, dtype=np.float32)


def crps(y: tf.Tensor, predictive: Predictive) -> tf.Tensor:
    """∫ (F(z) - 1{z ≥ y})² dz, in the shape of the mean."""
    marginals = predictive.likelihood.marginals(predictive.parameters.components)
    if isinstance(marginals, tfd.Normal):
        loc = marginals.mean()
        return _of_normals(y, loc, marginals.variance(), tf.ones_like(loc) / loc.shape[1])
    if isinstance(getattr(marginals, "components_distribution", None), tfd.Normal):
        normals, shares = marginals.components_distribution, marginals.mixture_distribution.probs_parameter()
        parts = normals.mean(), normals.variance(), shares / shares.shape[1]
        return _of_normals(y, *(tf.concat(tf.unstack(part, axis=-1), 1) for part in parts))
    return _by_quadrature(y, predictive, marginals)


def _of_normals(y: tf.Tensor, loc: tf.Tensor, variance: tf.Tensor, weight: tf.Tensor) -> tf.Tensor:
    """E|Y - y| - E|Y - Y'| / 2 for a mixture along axis 1 (Grimit et al., 2006)."""
    spread = 0.0
    for start in range(0, loc.shape[1], _PAIRED):
        block = (slice(None), slice(start, start + _PAIRED), None)
        pairs = mean_absolute(loc[block] - loc[:, None], variance[block] + variance[:, None])
        spread += tf.reduce_sum(weight[block] * weight[:, None] * pairs, [1, 2])
    return tf.reduce_sum(weight * mean_absolute(y[:, None] - loc, variance), 1) - spread / 2


def mean_absolute(mean: tf.Tensor, variance: tf.Tensor) -> tf.Tensor:
    """E|Z| for Z ~ N(mean, variance)."""
    width = tf.sqrt(2 * variance)
    return mean * tf.math.erf(mean / width) + width / math.sqrt(math.pi) * tf.exp(-tf.square(mean / width))


def _by_quadrature(y: tf.Tensor, predictive: Predictive, marginals: tfd.Distribution) -> tf.Tensor:
    """The adaptive trapezoid rule, with the nodes along a last axis.

    y is a node, so the integrand is monotone between any two, and a cell's width times its rise bounds its
    error. Each round halves the cells where that is largest. For counts the nodes are whole numbers, and
    where none is skipped the sum is exact.
    """
    support, target = predictive.likelihood.support, y[..., None]
    step = float(support.discrete)  # F(k) holds from k to k + 1.
    low, median, high = (predictive.quantile(level)[..., None] for level in (_TAIL, 0.5, 1 - _TAIL))
    sides = [median + (end - median) * _FIRST_NODES for end in (low - step, high + step)]
    first = tf.stack([tf.concat([sides[0], median], -1), tf.concat([sides[1], target], -1)])

    def placed(z: tf.Tensor) -> tf.Tensor:
        return tf.clip_by_value(tf.floor(z) if support.discrete else z, support.low - step, support.high)

    def cdf_at(z: tf.Tensor) -> tf.Tensor:
        found = support.cdf(marginals, tf.experimental.numpy.moveaxis(z, -1, 0)[:, :, None])
        return tf.experimental.numpy.moveaxis(tf.reduce_mean(found, 2), 0, -1)

    def cells(z: tf.Tensor, cdf: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """Each one's width, and the integrand at its two ends."""
        is_above = tf.cast(z[..., :-1] >= placed(target), cdf.dtype)
        left, right = tf.square(cdf[..., :-1] - is_above), tf.square(cdf[..., 1:] - is_above)
        return z[..., 1:] - z[..., :-1], left, right

    def add_block(number: tf.Tensor, z: tf.Tensor, cdf: tf.Tensor) -> tuple[tf.Tensor, ...]:
        width, left, right = cells(z, cdf)
        worst = tf.math.top_k((width - step) * tf.abs(right - left), _BLOCK).indices
        middles = tf.gather(z[..., :-1] + width / 2, worst, batch_dims=len(y.shape))
        new = placed(tf.where(number < 2, tf.gather(first, tf.minimum(number, 1)), middles))
        # A CDF rises, so sorting it by itself keeps it beside its nodes.
        return number + 1, _merged(z, new), _merged(cdf, cdf_at(new))

    # Nodes that are still to be placed wait at the top, where they bound cells of no width.
    top = placed(tf.reduce_max(first, [0, -1]))[..., None] + tf.zeros([_BLOCK * _ROUNDS + 1])
    _, z, cdf = tf.while_loop(
        lambda *_: True, add_block, (0, top, tf.ones_like(top)), maximum_iterations=_ROUNDS
    )
    width, left, right = cells(z, cdf)
    inside = tf.reduce_sum(width * (left + right) + tf.minimum(width, step) * (left - right), -1) / 2
    return inside + tf.abs(y - placed(y)) + 0 * median[..., 0]  # The last term keeps a NaN.


def _merged(values: tf.Tensor, new: tf.Tensor) -> tf.Tensor:
    """Sorted `values`, with the `new` ones in place of the largest."""
    return tf.ensure_shape(tf.sort(tf.concat([values[..., :-_BLOCK], new], -1)), values.shape)
