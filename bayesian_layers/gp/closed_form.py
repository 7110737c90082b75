"""Fits a sparse GP without gradient steps, as `ExactGP` fits an exact one."""

from collections.abc import Iterable

import numpy as np
import tensorflow as tf

from bayesian_layers.gp.evidence import Observations, maximise
from bayesian_layers.gp.exact import best_log_gain
from bayesian_layers.gp.sparse import SparseGP
from bayesian_layers.layers import gp_laplace
from bayesian_layers.likelihoods import Likelihood

TUNING_ROWS = 1000


def fit_regression(
    layer: SparseGP,
    sample: Observations,
    batches: Iterable[Observations],
    noise: float | None,
) -> float:
    """Sets the kernel, the inducing points and the posterior. Returns `noise`, or else the best noise.

    The kernel and the noise maximise the exact marginal likelihood of part of the `sample`, and the points
    are at its k-means centres. The posterior then takes one pass over `batches`. In it, the variance that the
    points leave unexplained at a row counts as noise there (Snelson and Ghahramani 2006).
    """
    return _solve(layer, sample, batches, noise)[0]


def fit_classes(
    layer: SparseGP, sample: Observations, batches: Iterable[Observations], likelihood: Likelihood
) -> None:
    """`fit_regression` on centred class indicators, scaled into logits by leave-one-out likelihood."""
    noise, loc, root = _solve(layer, sample, batches, None)
    basis, unexplained, precision = _projected(layer, layer.inducing_root(), sample, noise)
    variance = np.sum((basis @ root) ** 2, 1, keepdims=True)
    kept = np.maximum(1 - precision * variance, 1e-12)  # One less each row's leverage.
    left_out = sample.y - (sample.y - basis @ loc) / kept, variance / kept + unexplained
    log_gain = best_log_gain(*left_out, sample.y + 1 / layer.units, sample.weight, likelihood)
    layer.covariance.rescale(np.ones(sample.x.shape[1]), np.exp(log_gain))


def _solve(
    layer: SparseGP, sample: Observations, batches: Iterable[Observations], noise: float | None
) -> tuple[float, np.ndarray, np.ndarray]:
    """Fits the layer. Returns the noise, and in float64 the posterior's mean and its covariance's root."""
    noise = maximise(layer.covariance, sample.at_most(TUNING_ROWS), noise)
    layer.adapt(sample.x)
    lower = layer.inducing_root()
    gram, pull = np.zeros(lower.shape), np.zeros(layer.loc.shape)
    for batch in batches:
        basis, _, precision = _projected(layer, lower, batch, noise)
        gp_laplace.accumulate(gram, basis, precision)
        pull += basis.T @ (precision * batch.y)
    # Factorising in reverse order makes the covariance's root lower triangular, as the layer keeps it.
    root = gp_laplace.conditioned(None, gram[::-1, ::-1])[::-1, ::-1]
    loc = root @ (root.T @ pull)
    layer.set_posterior(loc, root)
    return noise, loc, root


def _projected(
    layer: SparseGP, lower: tf.Tensor, rows: Observations, noise: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """ψ, the unexplained variance, and the precision of each row's target."""
    basis, unexplained = (part.numpy() for part in layer.project(tf.constant(rows.x), lower))
    return basis, unexplained, 1 / (noise**2 / rows.weight[:, None] + unexplained)
