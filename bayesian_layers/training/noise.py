"""Fits a regression's noise to held-out rows, since the errors on training rows understate it.

`BayesianModel.fit` does so for the model that it trains, by the same search. This allows for few rows too.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from scipy import optimize, special, stats

from bayesian_layers import inference, likelihoods
from bayesian_layers.data import Dataset, Rows
from bayesian_layers.inference._refit_noise import gaussian_noise
from bayesian_layers.likelihoods.numeric import MIN_SCALE
from bayesian_layers.model import BayesianModel
from bayesian_layers.model.held_out import held_out, labelled
from bayesian_layers.model.noise import best_noise_factors
from bayesian_layers.training.loop.fit import posterior_rows
from bayesian_layers.training.out_of_fold import OutOfFold
from bayesian_layers.training.plan import Plan

_MOST_ROWS, _BATCH_SIZE = 20_000, 250
_ENOUGH_ROWS, _COMPARED_ROWS = 500, 1000
_SCATTER = math.sqrt(math.pi / 2 - 1)  # Of a Normal's absolute value, over its mean.
_MOST_LUCK = 2.5  # In standard errors. Validation rows that are easier still are of another kind.
_SPREAD_ROWS = 3000
_FEWEST_DF, _MOST_DF = 4.0, 30.0


def learns_one_noise(likelihood: likelihoods.Likelihood) -> bool:
    """Whether the likelihood has a noise to fit that all rows share."""
    return isinstance(likelihood, likelihoods.Gaussian) and likelihood.given_scale is None


def fit_noise(model: BayesianModel, dataset: Dataset, plan: Plan, *, was_validated: bool = False) -> float:
    """Sets any learned noise from the validation rows. Returns the largest `allowance` that it got.

    Args:
        was_validated: the model's own `fit` had those rows, so only the allowance is left.
    """
    is_shared = learns_one_noise(likelihoods.get(plan.likelihood))
    if not is_shared and not model.likelihood.learns_noise:
        return 1.0
    if not was_validated:
        rows = dataset.validation.batches(_BATCH_SIZE).take(_MOST_ROWS // _BATCH_SIZE)
        if is_shared:
            inference.refit_noise(model, rows)  # It also finds a noise that each sample has for itself.
        else:
            model.likelihood.scale_noise(best_noise_factors(held_out(model, labelled(model, rows, None))))
    factors = allowance(model, dataset)
    if was_validated and (factors == 1).all():
        return 1.0
    if is_shared:
        noise = gaussian_noise(model)
        noise.assign(noise.numpy() + np.log(factors) / likelihoods.Gaussian.SPEED)
    else:
        model.likelihood.scale_noise(factors)
    if (train := posterior_rows(model, dataset, plan)) is not None:  # A GP's posterior depends on the noise.
        model.fit_posterior(train)
    return float(factors.max())


def allowance(model: BayesianModel, dataset: Dataset) -> np.ndarray:
    """For each target, how much to widen a spread that was fitted to few validation rows.

    Forty rows give the size of the errors only to within a quarter. But new rows' errors are no smaller than
    the training rows', which are many. So this is the expected size, given that it is at least theirs.
    """
    if dataset.validation.rows >= _ENOUGH_ROWS:
        return np.ones(dataset.num_outputs)
    with np.errstate(divide="ignore", invalid="ignore"):  # A target may have no errors at all.
        (size, count), (least, _) = (_error_size(model, rows) for rows in (dataset.validation, dataset.train))
        standard_error = _SCATTER / np.sqrt(count)
        luck = np.minimum(np.log(least / size) / standard_error, _MOST_LUCK)
        return np.exp(np.nan_to_num(standard_error * stats.norm.pdf(luck) / stats.norm.sf(luck)))


def _error_size(model: BayesianModel, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
    """Each target's mean absolute error in standard deviations, and how many rows that is worth."""
    some = rows.batches(_BATCH_SIZE, seed=0).take(_COMPARED_ROWS // _BATCH_SIZE)
    predictive, targets, weight = held_out(model, labelled(model, some, None))
    sizes = np.abs(targets - predictive.mean, dtype=np.float64) / np.sqrt(predictive.variance)
    weight = np.reshape(weight, (len(sizes), -1)) * np.isfinite(sizes)
    return np.nansum(sizes * weight, 0) / weight.sum(0), weight.sum(0) ** 2 / np.square(weight).sum(0)


def fit_noise_out_of_fold(likelihood: likelihoods.Likelihood, rows: OutOfFold) -> None:
    """The same for an ensemble whose members have each held out a fold of the training rows."""
    if learns_one_noise(likelihood):
        errors = rows.y - np.asarray(rows.under(likelihood).predictive.mean)
        likelihood.fit_noise(np.average(np.square(errors), 0, rows.weight))


class NoiseShape(NamedTuple):
    """Raw scales become `slope · raw + shift`, of a Student-t with `df` degrees of freedom or a Normal."""

    slope: float
    shift: np.ndarray
    df: float | None = None


def fit_noise_shape(
    rows: OutOfFold, likelihood: likelihoods.Heteroscedastic, *, heavy_tails: bool
) -> NoiseShape:
    """The shape with the lowest NLL. A slope below 1 trusts less in the noise that each row was given."""
    loc, raw = np.split(np.float64(rows.outputs), 2, -1)
    errors, centre = likelihood.standardised(rows.y)[:, None] - loc, raw.mean((0, 1))

    def nll(point: np.ndarray) -> float:
        slope, shift, *tail = point
        scale = np.logaddexp(0, centre + slope * (raw - centre) + shift) + MIN_SCALE
        family = (stats.t, 1 / tail[0]) if tail else (stats.norm,)
        terms = family[0].logpdf(errors, *family[1:], scale=scale).sum(-1)
        return -np.average(special.logsumexp(terms, 1), weights=rows.weight)

    bounds = [(0.0, 1.5), (-5.0, 5.0), (1e-3, 1 / _FEWEST_DF)][: 2 + heavy_tails]
    slope, shift, *tail = optimize.minimize(nll, [0.8, 0.2, 0.1][: len(bounds)], bounds=bounds).x
    df = round(1 / tail[0], 1) if tail and 1 / tail[0] < _MOST_DF else None
    return NoiseShape(float(slope), np.asarray((1 - slope) * centre + shift, np.float32), df)


def fit_spread_shape(
    rows: OutOfFold, families: Sequence[likelihoods.Likelihood]
) -> tuple[likelihoods.Likelihood, NoiseShape]:
    """The same for the spread of counts or amounts, under the best of families that read outputs alike."""
    # A hurdle's zeros say nothing of its spread.
    telling = rows.y.any(-1) if families[0].support.has_zero and rows.y.any() else np.ones(len(rows.y), bool)
    outputs, y, weight = (part[telling][:_SPREAD_ROWS] for part in rows)
    spreads = slice(y.shape[-1], 2 * y.shape[-1])
    centre = outputs[..., spreads].mean((0, 1))

    def nll(point: np.ndarray, family: likelihoods.Likelihood) -> float:
        changed = outputs.copy()
        changed[..., spreads] = centre + point[0] * (outputs[..., spreads] - centre) + point[1]
        densities = family.log_densities(family.parameters(tf.constant(changed)), tf.constant(y[:, None]))
        return -np.average(special.logsumexp(densities.numpy().sum(-1, np.float64), 1), weights=weight)

    options = {"initial_simplex": [[1, 0], [0.6, 0], [1, 0.4]], "xatol": 0.03, "fatol": 1e-3, "maxfev": 50}
    found = [
        optimize.minimize(nll, [1, 0], (one,), "Nelder-Mead", bounds=[(0, 1.5), (-5, 20)], options=options)
        for one in families
    ]
    best = int(np.argmin([np.nan_to_num(result.fun, nan=np.inf) for result in found]))
    slope, shift = found[best].x
    return families[best], NoiseShape(float(slope), np.asarray((1 - slope) * centre + shift, np.float32))
