"""Which family of distributions suits a regression's targets.

The targets alone settle most cases, at no cost. A second family is trained only if the first one's held-out
errors show it to be wrong.
"""

from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from bayesian_layers import likelihoods
from bayesian_layers.likelihoods.positive import LogLinked
from bayesian_layers.training.out_of_fold import OutOfFold

_MANY_ZEROS, _FEW_REFUNDS = 0.02, 0.1
# A target's standard deviation over its mean. Below the first, the inputs may well explain the skew.
_SKEWED, _FAR_FROM_ZERO = 2.0, 0.25
_STEADIER_THAN_COUNTS = 0.6  # A variance over the mean. No family of counts goes below 1.
_LARGE_COUNT = 30.0  # From this mean, counts are much like real numbers.
_SLIGHTLY_BIASED, _BIASED = 0.05, 0.2  # The mean error over the errors' mean size. An exponential's is 0.3.
_SIGNIFICANT, _NEGLIGIBLE = 2.5, 0.01  # The mean error: in standard errors; over the targets' deviation.
_HARMLESS = 0.02  # A rise of the NLL.
_FEWEST_ROWS = 20
_MOST_GRADES, _ROWS_AT_AN_END, _SHARE_AT_AN_END = 11, 10, 0.05


class Family(NamedTuple):
    likelihood: Any
    reason: str


_REAL = Family("heteroscedastic", "Each row gets its own noise, with heavy tails if the errors show them.")
_COUNTS = Family("negative-binomial", "The targets are counts.")
_AMOUNTS = Family("gamma", "The targets are skewed amounts above zero.")
_ZEROS = Family("hurdle", "The targets are amounts, of which some are exactly zero.")


def family_for(y: np.ndarray, *, has_exposure: bool = False) -> Family:
    """From targets `[rows, targets]`. With an exposure it is always one for counts or amounts."""
    found = {_family_of_one(np.asarray(column, np.float64), has_exposure) for column in y.T}
    if len(found) == 1 or _REAL in found:
        return found.pop() if len(found) == 1 else _REAL
    return _AMOUNTS if y.min() > 0 else _ZEROS


def _family_of_one(y: np.ndarray, has_exposure: bool) -> Family:
    if has_exposure:
        return _never_negative(y)
    if y.min() < 0 or len(y) < _FEWEST_ROWS or not np.ptp(y):
        return _REAL
    family, has_zeros = _never_negative(y), np.sum(y == 0) >= max(_MANY_ZEROS * len(y), 3)
    if family == _COUNTS and y.var() < _STEADIER_THAN_COUNTS * y.mean():
        return _REAL
    are_small_counts = family == _COUNTS and y.mean() < _LARGE_COUNT
    return family if has_zeros or are_small_counts or y.std() > _SKEWED * y.mean() else _REAL


def _never_negative(y: np.ndarray) -> Family:
    """Amounts may be whole numbers too. But then zeros are far commoner than ones, and ones are rare."""
    zeros, ones = np.sum(y == 0), np.sum(y == 1)
    if ones and not (y % 1).any() and (zeros <= 3 * ones or ones >= 0.1 * (len(y) - zeros)):
        return _COUNTS
    return _ZEROS if zeros else _AMOUNTS


def bias_of(errors: np.ndarray, weight: np.ndarray, least: float = _SLIGHTLY_BIASED) -> np.ndarray:
    """Each target's mean error; 0 if chance explains it, or it is under `least` of the errors' mean size.

    The CRPS of a Normal has such a bias: it puts the centre between the median and the mean.
    """
    errors = np.asarray(errors, np.float64)
    bias, size, square = (np.average(values, 0, weight) for values in (errors, np.abs(errors), errors**2))
    return bias * (np.abs(bias) > np.maximum(least * size, _SIGNIFICANT * np.sqrt(square / len(errors))))


def better_family(
    likelihood: likelihoods.Likelihood, y: np.ndarray, errors: np.ndarray, weight: np.ndarray
) -> Family | None:
    """Another one to train, given all the targets and some held-out errors. Usually there is none."""
    if isinstance(likelihood, LogLinked):
        square = np.average(np.square(errors), 0, weight)
        is_steady = likelihood.support.discrete and (square < _STEADIER_THAN_COUNTS * y.mean(0)).any()
        return _REAL._replace(reason="The whole numbers vary less than counts do.") if is_steady else None
    bias = bias_of(errors, weight, _BIASED)
    if not (np.abs(bias) > _NEGLIGIBLE * y.std(0)).any():
        return None
    if y.min() >= 0 and (bias >= 0).all() and (y.std(0) > _FAR_FROM_ZERO * y.mean(0)).all():
        return family_for(y, has_exposure=True)
    return Family(likelihoods.MixtureNormal(3), "The errors are skewed, so a Normal would miss the mean.")


def moves_for_total(mixture: likelihoods.MixtureNormal, rows: OutOfFold) -> tuple[np.ndarray, np.ndarray]:
    """The slopes and shifts of a mixture's outputs that make amounts add up, since its NLL loses their tail.

    Amounts come here when a few are below zero, as refunds are. Each component moves by a factor, so one that
    stands for the zeros stays where it is. If a narrow one stands for anything else, nothing moves.
    """
    mean = np.asarray(rows.under(mixture).predictive.mean)
    total, found, size = (np.average(one, 0, rows.weight) for one in (rows.y, mean, np.abs(rows.y)))
    are_amounts = (np.mean(rows.y < 0, 0) < _FEW_REFUNDS) & (rows.y.std(0) > size) & (found > total / 2)
    growth = np.divide(total - found, found, out=np.zeros(len(total)), where=are_amounts & (total > size / 2))
    starts = np.asarray(mixture.standard_parts(tf.zeros(rows.outputs.shape[-1]))[0]).T
    slopes, shifts = np.ones(rows.outputs.shape[-1], np.float32), np.zeros(rows.outputs.shape[-1], np.float32)
    slopes[: starts.size] = np.tile(1 + growth, mixture.components)
    shifts[: starts.size] = np.ravel(growth * (starts - mixture.standardised(np.zeros(len(total)))))
    moved = rows._replace(outputs=rows.outputs * slopes + shifts)
    does_harm = moved.under(mixture).nll() > rows.under(mixture).nll() + _HARMLESS
    return (np.ones_like(slopes), np.zeros_like(shifts)) if does_harm else (slopes, shifts)


def limits_of(y: np.ndarray) -> tuple[float | None, float | None]:
    """0 for targets that are never negative; and 1 too for shares, which come near 1 and never pass it.

    A rating's few grades end where many rows are at the lowest or the highest.
    """
    if not (y % 1).any() and 0 < np.ptp(y) < _MOST_GRADES:
        many = max(_ROWS_AT_AN_END, _SHARE_AT_AN_END * len(y))
        low, high = (float(end) if (y == end).sum(0).min() >= many else None for end in (y.min(), y.max()))
        if low is not None and high is not None:
            return low, high
    if len(y) < _FEWEST_ROWS or y.min() < 0:
        return None, None
    return 0.0, 1.0 if y.max() <= 1 and (y > 0.95).sum(0).min() >= max(0.01 * len(y), 3) else None
