"""Calibrates an ensemble on each row's predictions by the members that did not train on it."""

import math
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from scipy import optimize, special, stats

from bayesian_layers.calibration.scaling import Temperature, VarianceScale, lowest_nll_factor
from bayesian_layers.likelihoods import Heteroscedastic, Likelihood
from bayesian_layers.likelihoods.numeric import MIN_SCALE
from bayesian_layers.model.held_out import HeldOut
from bayesian_layers.predictive import Parameters, Predictive, Stage

_LEVEL = 0.9
_FEWEST_DF, _MOST_DF = 4.0, 30.0
_LOG_FACTORS, _LOG_TOLERANCE = (-6.0, 6.0), 0.01
_LOG_TEMPERATURES = (-0.7, 1.5)  # Rows that are all classified rightly would otherwise ask for 0.


class OutOfFold(NamedTuple):
    """Some rows' targets and weights, and the network's outputs `[rows, members that held it out, width]`."""

    outputs: np.ndarray
    y: np.ndarray
    weight: np.ndarray

    def under(self, likelihood: Likelihood) -> HeldOut:
        predictive = Predictive(likelihood, Parameters(likelihood.parameters(tf.constant(self.outputs))))
        targets = likelihood.targets(tf.constant(self.y), predictive.mean.shape)
        return HeldOut(predictive, targets, tf.constant(self.weight))


class NoiseShape(NamedTuple):
    """Raw scales become `slope · raw + shift`, of a Student-t with `df` degrees of freedom or a Normal."""

    slope: float
    shift: np.ndarray
    df: float | None


def fit_noise_shape(rows: OutOfFold, likelihood: Heteroscedastic, *, heavy_tails: bool) -> NoiseShape:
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


def fit_stage(rows: HeldOut, members: int) -> Stage | None:
    """A temperature or a variance scale for all the `members`; None for a likelihood that takes neither."""
    likelihood = rows.predictive.likelihood
    if likelihood.is_classification:
        return Temperature(lowest_nll_factor(Temperature, rows, _LOG_TEMPERATURES, _LOG_TOLERANCE))
    if not likelihood.support.is_real_line and likelihood.widened(1.0) is None:
        return None
    if likelihood.support.discrete:
        factor = lowest_nll_factor(VarianceScale, rows, _LOG_FACTORS, _LOG_TOLERANCE)
    else:
        factor = _covering(rows)
    return VarianceScale(_for_more_members(factor, rows, members))


def _covering(rows: HeldOut) -> float:
    """The least factor of the variance at which the 90% intervals cover 90% of the rows."""
    low, high = _LOG_FACTORS
    while high - low > _LOG_TOLERANCE:
        middle = (low + high) / 2
        ranks = VarianceScale(math.exp(middle)).adjust(rows.predictive).cdf(rows.targets).numpy()
        covered = np.average(np.mean(np.abs(ranks - 0.5) <= _LEVEL / 2, -1), weights=rows.weight)
        low, high = (middle, high) if covered < _LEVEL else (low, middle)
    return math.exp(high)


def _for_more_members(factor: float, rows: HeldOut, members: int) -> float:
    """Corrects a factor that was fitted to a few of the members.

    If members scatter with variance v, going from c of them to m takes v (1/c - 1/m) from the squared error
    of their mean, and adds as much to the variance of their mixture.
    """
    predictive = rows.predictive
    few = predictive.draws.shape[1]
    shares = np.mean(predictive.epistemic_variance / predictive.variance, -1)
    moved = np.average(shares, weights=rows.weight) * few / (few - 1) * (1 / few - 1 / members)
    return float(max(factor - moved, factor / 2) / (1 + moved))
