"""Fits a sparse GP to a regression without gradient steps."""

from collections.abc import Iterable

import numpy as np
import tensorflow as tf

from bayesian_layers.gp import evidence
from bayesian_layers.gp.sparse import SparseGP
from bayesian_layers.layers import gp_laplace

TUNING_ROWS = 1000


def fit_regression(
    layer: SparseGP,
    sample: evidence.Observations,
    batches: Iterable[evidence.Observations],
    noise: float | None,
) -> float:
    """Sets the kernel, the inducing points and the posterior. Returns `noise`, or else the best noise.

    The kernel and the noise maximise the exact marginal likelihood of part of the `sample`, and the points
    are at its k-means centres. The posterior then takes one pass over `batches`. In it, the variance that the
    points leave unexplained at a row counts as noise there (Snelson and Ghahramani 2006).
    """
    noise = evidence.maximise(layer.covariance, sample.at_most(TUNING_ROWS), noise)
    layer.adapt(sample.x)
    lower = layer.inducing_root()
    gram, pull = np.zeros(lower.shape), np.zeros(layer.loc.shape)
    for batch in batches:
        basis, unexplained = (part.numpy() for part in layer.project(tf.constant(batch.x), lower))
        weight = batch.weight / (noise**2 + batch.weight * unexplained[:, 0])
        gp_laplace.accumulate(gram, basis, weight)
        pull += basis.T @ (weight[:, None] * batch.y)
    # Factorising in reverse order makes the covariance's root lower triangular, as the layer keeps it.
    root = gp_laplace.conditioned(None, gram[::-1, ::-1])[::-1, ::-1]
    layer.set_posterior(root @ (root.T @ pull), root)
    return noise
