"""Fits a sparse GP without gradient steps, as `ExactGP` fits an exact one."""

from collections.abc import Iterable

import numpy as np
import tensorflow as tf

from bayesian_layers.gp import evidence
from bayesian_layers.gp.exact import best_log_gain
from bayesian_layers.gp.sparse import SparseGP
from bayesian_layers.layers import gp_laplace
from bayesian_layers.likelihoods import Likelihood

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
        basis, _, precision = _projected(layer, lower, batch, noise)
        gp_laplace.accumulate(gram, basis, precision)
        pull += basis.T @ (precision * batch.y)
    # Factorising in reverse order makes the covariance's root lower triangular, as the layer keeps it.
    root = gp_laplace.conditioned(None, gram[::-1, ::-1])[::-1, ::-1]
    layer.set_posterior(root @ (root.T @ pull), root)
    return noise


def scale_to_logits(
    layer: SparseGP, sample: evidence.Observations, noise: float, likelihood: Likelihood
) -> None:
    """Multiplies a regression on centred class indicators by the factor that is best, leaving one row out."""
    basis, unexplained, precision = _projected(layer, layer.inducing_root(), sample, noise)
    mean, variance, _ = layer.combine(tf.constant(basis, tf.float32), layer.noise(), joint=False)
    kept = np.maximum(1 - precision * np.float64(variance), 1e-6)  # One less each row's leverage.
    left_out = sample.y - (sample.y - mean.numpy()) / kept, variance.numpy() / kept + unexplained
    log_gain = best_log_gain(*left_out, sample.y + 1 / layer.units, sample.weight, likelihood)
    layer.covariance.rescale(np.ones(sample.x.shape[1]), np.exp(log_gain))


def _projected(
    layer: SparseGP, lower: tf.Tensor, rows: evidence.Observations, noise: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """ψ, the unexplained variance, and the precision of each row's target."""
    basis, unexplained = (part.numpy() for part in layer.project(tf.constant(rows.x), lower))
    return basis, unexplained, 1 / (noise**2 / rows.weight[:, None] + unexplained)
