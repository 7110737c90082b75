"""Fits how a classifier's probabilities should change where it knows less.

They become softmax(prior + (logits + shift - prior) / sqrt(1 + v)), where `prior` is the logarithm of the
classes' shares. So they fall back on those shares, and a rare class stays rare. Probabilities here are
`[cases, rows, labels, classes]`.
"""

from collections.abc import Callable

import numpy as np
from scipy import special

_HALVINGS, _ROUNDS = 24, 3
_SOFTEST = 10.0  # The logarithm of the largest divisor of logits.
_STILL_ROWS = 0.5  # So many rows of each class hold its shift back.


def softening(probabilities: np.ndarray, wanted: np.ndarray, prior: np.ndarray) -> np.ndarray:
    """The v of lowest cross-entropy with no shift, `[cases, labels]`."""
    return _best_variance(logarithm(probabilities) - prior, prior, wanted)


def softening_and_shift(
    probabilities: np.ndarray, wanted: np.ndarray, prior: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Also the shift, `[cases, labels, classes]`, under which each class keeps its share."""
    evidence = logarithm(probabilities) - prior
    centre = evidence.mean(1, keepdims=True)  # About it, the shift and v hardly depend on each other.
    base, total = prior + centre, wanted.sum(-3, keepdims=True) + _STILL_ROWS
    for _ in range(_ROUNDS):
        variance = _best_variance(evidence - centre, base, wanted)
        divisor = np.sqrt(1 + variance)[:, None, :, None]
        for _ in range(_ROUNDS):
            found = special.softmax(base + (evidence - centre) / divisor, -1)
            base = base + np.log(total / (found.sum(1, keepdims=True) + _STILL_ROWS))
    return variance, ((base - prior) * divisor - centre)[:, 0]


def logarithm(probabilities: np.ndarray) -> np.ndarray:
    return np.log(np.maximum(probabilities, 1e-30))


def _best_variance(evidence: np.ndarray, base: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    def is_short(log_divisor: np.ndarray) -> np.ndarray:
        softened = special.softmax(base + evidence / np.exp(log_divisor)[:, None, :, None], -1)
        return np.sum((softened - wanted) * evidence, (1, 3)) > 0

    return np.expm1(2 * bisect(is_short, np.full(evidence.shape[::2], _SOFTEST)))


def bisect(is_short: Callable[[np.ndarray], np.ndarray], high: np.ndarray) -> np.ndarray:
    """For each entry, where from 0 to `high` the value stops being short."""
    low = np.zeros_like(high)
    for _ in range(_HALVINGS):
        short = is_short(middle := (low + high) / 2)
        low, high = np.where(short, middle, low), np.where(short, high, middle)
    return low
