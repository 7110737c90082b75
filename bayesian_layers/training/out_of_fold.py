"""Calibrates an ensemble on each row's predictions by the members that did not train on it."""

import math
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from bayesian_layers.calibration.scaling import VarianceScale, best_temperature, lowest_nll_factor
from bayesian_layers.likelihoods import Bernoulli, Likelihood, MixtureNormal
from bayesian_layers.model.held_out import HeldOut
from bayesian_layers.predictive import Parameters, Predictive, Stage

_LEVEL = 0.9
_FLATTERED_ROWS = 300
_LOG_FACTORS, _LOG_TOLERANCE = (-6.0, 6.0), 0.01


class OutOfFold(NamedTuple):
    """Some rows' targets and weights, and the network's outputs `[rows, members that held it out, width]`.

    `y` is less the likelihood's origin.
    """

    outputs: np.ndarray
    y: np.ndarray
    weight: np.ndarray

    def under(self, likelihood: Likelihood) -> HeldOut:
        predictive = Predictive(likelihood, Parameters(likelihood.parameters(tf.constant(self.outputs))))
        targets = likelihood.targets(tf.constant(self.y), predictive.mean.shape)
        weight = tf.constant(self.weight)
        if isinstance(likelihood, Bernoulli):  # Each label has a weight, as in `gathered`.
            weight = tf.broadcast_to(weight[:, None], targets.shape)
        return HeldOut(predictive, targets, weight)


def fit_stage(rows: HeldOut, members: int) -> Stage | None:
    """A temperature or a variance scale for all the `members`; None for a likelihood that takes neither."""
    likelihood = rows.predictive.likelihood
    if likelihood.is_classification:
        return best_temperature(rows)
    if not likelihood.support.is_real_line and likelihood.widened(1.0) is None:
        return None
    if not likelihood.support.closed and not isinstance(likelihood, MixtureNormal):
        return VarianceScale(_for_more_members(_covering(rows), rows, members))
    factor = lowest_nll_factor(VarianceScale, rows, _LOG_FACTORS, _LOG_TOLERANCE)  # Ties upset a coverage.
    # Any other factor may move a mixture's narrow component off its rows.
    return VarianceScale(_for_more_members(factor, rows, members) if likelihood.support.closed else factor)


def _covering(rows: HeldOut) -> float:
    """The least factor of the variance at which the 90% intervals cover 90% of the rows.

    As in conformal prediction, a new row counts as one more that is not covered.
    """
    low, high = _LOG_FACTORS
    wanted = min(_LEVEL * (1 + 1 / len(rows.weight)), 1) - 1e-6
    while high - low > _LOG_TOLERANCE:
        middle = (low + high) / 2
        ranks = VarianceScale(math.exp(middle)).adjust(rows.predictive).cdf(rows.targets).numpy()
        covered = np.average(np.mean(np.abs(ranks - 0.5) <= _LEVEL / 2, -1), weights=rows.weight)
        low, high = (middle, high) if covered < wanted else (low, middle)
    return math.exp(high)


def _for_more_members(factor: float, rows: HeldOut, members: int) -> float:
    """Corrects a factor that was fitted to a few of the members.

    If members scatter with variance v, going from c of them to m takes v (1/c - 1/m) from the squared error
    of their mean, and adds as much to the variance of their mixture. But the rows have also chosen the epochs
    and the members. Where they are few, that has flattered the errors by about as much.
    """
    predictive = rows.predictive
    few = predictive.draws.shape[1]
    shares = np.mean(predictive.epistemic_variance / predictive.variance, -1)
    moved = np.average(shares, weights=rows.weight) * few / (few - 1) * (1 / few - 1 / members)
    moved *= len(shares) / (len(shares) + _FLATTERED_ROWS)
    return float(max(factor - moved, factor / 2) / (1 + moved))
