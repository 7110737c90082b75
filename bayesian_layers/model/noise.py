"""Sets the size of a regression's noise from its errors, or by the likelihood of held-out rows."""

import math
from collections.abc import Iterable

import numpy as np
import tensorflow as tf

from bayesian_layers._inputs.batch import Batch
from bayesian_layers._inputs.weights import spread
from bayesian_layers.model.gathered import HeldOut
from bayesian_layers.predictive import Predictive

_WIDEST = math.log(1e6)


def mean_square_error(pairs: Iterable[tuple[Batch, Predictive]]) -> np.ndarray:
    """Of each target."""
    sums = 0.0
    for batch, predictive in pairs:
        errors = predictive.likelihood.targets(batch.y, predictive.mean.shape) - predictive.mean
        weight = spread(batch.masked_weight(predictive.mask), len(errors.shape)) * tf.ones_like(errors)
        squares = np.where(weight > 0, np.square(errors, dtype=np.float64), 0) * weight.numpy()
        sums += np.stack([squares, weight]).reshape(2, -1, errors.shape[-1]).sum(1)
    squares, weights = np.asarray(sums)
    if not weights.all():
        raise ValueError("Expected some targets with a weight above zero, to set the noise from.")
    return squares / weights


def best_noise_factors(rows: HeldOut) -> np.ndarray:
    """For each target, the factor on the noise under which held-out rows are likeliest."""
    from scipy import optimize

    predictive, targets, weight = rows
    likelihood, draws = predictive.likelihood, predictive.parameters.draws

    def nll(log_factors: np.ndarray) -> tuple[float, np.ndarray]:
        with tf.GradientTape() as tape:
            tape.watch(logs := tf.constant(log_factors, tf.float32))
            scaled = likelihood.with_noise_scaled(draws, tf.exp(logs))
            value = -tf.reduce_mean(tf.cast(likelihood.mixture_log_prob(scaled, targets, weight), tf.float64))
        return float(value), tape.gradient(value, logs).numpy().astype(np.float64)

    # The search starts where the noise alone would explain the errors. The draws' spread can only lower it.
    squares = tf.square(targets - predictive.mean) / predictive.aleatoric_variance
    counted = np.broadcast_to(spread(weight, len(squares.shape)), squares.shape)
    mean = np.ma.average(np.ma.masked_invalid(squares.numpy().astype(np.float64)), 0, counted)
    start = np.clip(np.log(np.ma.filled(mean, 1).clip(1e-12)) / 2, -_WIDEST, _WIDEST)
    bounds = np.stack([start - math.log(10), start + math.log(10)], 1)
    found = optimize.minimize(nll, start, jac=True, bounds=bounds, options={"ftol": 1e-7, "maxiter": 50}).x
    return np.exp(found) if np.isfinite(found).all() else np.ones_like(start)
