"""The classes' shares of the training rows, as logits."""

import numpy as np
from scipy import special

from bayesian_layers.data import ArrayRows
from bayesian_layers.likelihoods import Bernoulli, Categorical, Likelihood

_ROUNDS = 8


def has_plain_logits(likelihood: Likelihood) -> bool:
    """Whether adding to an output multiplies its class's odds."""
    return type(likelihood) in (Categorical, Bernoulli)


def prior_logits(likelihood: Likelihood, rows: ArrayRows, count: int) -> np.ndarray:
    """The outputs that predict the shares of `count` classes or labels. Empty for any other likelihood."""
    if not has_plain_logits(likelihood):
        return np.zeros(0)
    return _as_logits(likelihood, _shares(rows, count), rows.rows)


def shifts_for_shares(likelihood: Likelihood, logits: np.ndarray, rows: ArrayRows) -> np.ndarray:
    """What to add to the rows' `logits`, for their mean probabilities to be the classes' shares."""
    wanted, shifts = prior_logits(likelihood, rows, logits.shape[1]), np.zeros(logits.shape[1], np.float32)
    for _ in range(_ROUNDS):
        moved = logits + shifts
        found = special.expit(moved) if isinstance(likelihood, Bernoulli) else special.softmax(moved, -1)
        shifts += wanted - _as_logits(likelihood, np.average(found, 0, rows.weight), rows.rows)
    return shifts


def _shares(rows: ArrayRows, count: int) -> np.ndarray:
    if rows.y.ndim > 1:
        return np.average(rows.y, 0, rows.weight)
    totals = np.bincount(rows.y, rows.weight, count)
    return totals / totals.sum()


def _as_logits(likelihood: Likelihood, shares: np.ndarray, rows: int) -> np.ndarray:
    """Each class counts one more row, so none is ruled out."""
    logits = np.log(1 + rows * shares)
    return logits - (np.log(1 + rows * (1 - shares)) if isinstance(likelihood, Bernoulli) else logits.mean())
