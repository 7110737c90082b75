"""Fits a sparse GP without gradient steps, as `ExactGP` fits an exact one."""

import dataclasses
from collections.abc import Iterable

import numpy as np
import tensorflow as tf

from bayesian_layers.gp.evidence import maximise
from bayesian_layers.gp.exact import best_log_gain
from bayesian_layers.gp.solutions import Observations
from bayesian_layers.gp.sparse import SparseGP
from bayesian_layers.layers import gp_laplace
from bayesian_layers.likelihoods import Likelihood

TUNING_ROWS = 1000


def fit_regression(
    layer: SparseGP, sample: Observations, batches: Iterable[Observations], noise: float | np.ndarray | None
) -> np.ndarray:
    """Sets the kernel, the inducing points and the posterior. Returns each target's noise.

    The kernel and the noise, unless that is given, maximise the exact marginal likelihood of part of the
    `sample`, and the points are at its k-means centres. The posterior then takes one pass over `batches`. In
    it, the variance that the points leave unexplained at a row counts as noise there (Snelson and Ghahramani
    2006).
    """
    return _solve(layer, sample, batches, noise, own_noise=True)[0]


def fit_classes(
    layer: SparseGP, sample: Observations, batches: Iterable[Observations], likelihood: Likelihood
) -> None:
    """`fit_regression` on centred class indicators, scaled into logits by leave-one-out likelihood."""
    noise, loc, root = _solve(layer, sample, batches, None, own_noise=False)
    basis, unexplained, precision = _projected(layer, layer.inducing_root(), sample, noise)
    variance = np.sum((basis @ root) ** 2, 1, keepdims=True)
    kept = np.maximum(1 - precision * variance, 1e-12)  # One less each row's leverage.
    left_out = sample.y - (sample.y - basis @ loc) / kept, variance / kept + unexplained
    log_gain = best_log_gain(*left_out, sample.y + 1 / layer.units, sample.weight, likelihood)
    layer.covariance.rescale(np.ones(sample.x.shape[1]), np.exp(log_gain))


def _solve(
    layer: SparseGP,
    sample: Observations,
    batches: Iterable[Observations],
    noise: float | np.ndarray | None,
    *,
    own_noise: bool,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Fits the layer. Returns the noises, and in float64 the posterior's mean and its covariance's root."""
    layer.fit_scaling(sample.x)
    scaled = dataclasses.replace(sample, x=layer.scaled(sample.x))
    noises = maximise(layer.covariance, scaled.at_most(TUNING_ROWS), noise, own_noise=own_noise).noise
    layer.place_points(scaled.x)
    lower = layer.inducing_root()
    grams, pull = np.zeros((len(noises), *lower.shape)), np.zeros(layer.loc.shape)
    for batch in batches:
        basis, _, precision = _projected(layer, lower, batch, noises)
        for gram, own in zip(grams, precision.T, strict=True):
            gp_laplace.accumulate(gram, basis, own[:, None])
        pull += basis.T @ (precision * batch.y)
    roots = [_covariance_root(gram) for gram in grams]
    loc = np.hstack([r @ (r.T @ part) for r, part in zip(roots, np.hsplit(pull, len(roots)), strict=True)])
    # The outputs share one covariance. The best, by the ELBO, has the mean of their precisions.
    root = roots[0] if len(roots) == 1 else _covariance_root(grams.mean(0))
    layer.set_posterior(loc, root)
    return noises, loc, root


def _covariance_root(gram: np.ndarray) -> np.ndarray:
    """Of (I + gram)⁻¹. Factorising in reverse order makes it lower triangular, as the layer keeps it."""
    return gp_laplace.conditioned(None, gram[::-1, ::-1])[::-1, ::-1]


def _projected(
    layer: SparseGP, lower: tf.Tensor, rows: Observations, noise: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """ψ, the unexplained variance, and the precision of each row's target."""
    basis, unexplained = (part.numpy() for part in layer.project(layer.input_scaling.apply(rows.x), lower))
    return basis, unexplained, 1 / (noise**2 / rows.weight[:, None] + unexplained)
