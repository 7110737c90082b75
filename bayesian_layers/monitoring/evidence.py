"""A sequential test of whether shares of rows have left their limits, which may be asked after every batch.

For a share with the upper limit u, and each step s, a batch of n rows with h hits multiplies a bettor's
wealth by exp(s h) / (1 - u + u exp(s))^n. While the true share is at most u, that factor's mean is at most 1.
Each batch first adds a stake, and the stakes sum to 1, so by Ville's inequality the wealth ever reaches 1 / r
with a chance of at most r. The new stakes let a late change be found almost as fast as an early one. Only a
batch's counts are read, so the order of its rows does not matter.
"""

import math
from collections.abc import Sequence

import numpy as np

_STEPS = np.array([0.1, 0.25, 0.6, 1.5, 3.5])  # In log odds. Each suits one size of change.
_HEADROOM = 10 * _STEPS  # Wealth is held this near the threshold, so that an alarm ends soon after its cause.


class ShareTest:
    """Tests several signals at once. It holds no state: the caller keeps the log wealth, `[bets, steps]`.

    Args:
        limits: for each signal, the least and the greatest share of each of its events, `[2, events]`.
        rate: the chance that any signal ever fires while all shares keep their limits.
        alone: the fewest rows with which one batch can fire by itself.
    """

    def __init__(self, limits: Sequence[np.ndarray], rate: float, *, alone: int = 1) -> None:
        low, high = np.concatenate([np.zeros((2, 0)), *limits], 1)
        owner = np.repeat(np.arange(len(limits)), [one.shape[1] for one in limits])
        upper = np.concatenate([high, 1 - low])  # A share falls when its complement rises.
        self._can_rise = upper < 1
        self._owner, self._signals, self._alone = np.tile(owner, 2)[self._can_rise], len(limits), alone
        self._upper = upper[self._can_rise]
        self._cost = np.log1p(self._upper[:, None] * np.expm1(_STEPS))
        bets = np.bincount(self._owner)[self._owner, None] * len(_STEPS)
        self._threshold = np.log(bets * len(limits) / rate)

    def start(self) -> np.ndarray:
        return np.full(self._cost.shape, -np.inf)

    def step(self, wealth: np.ndarray, hits: np.ndarray, rows: int, number: int) -> np.ndarray:
        """The log wealth after batch `number`, from 1, in which each event had these `hits`."""
        gain = np.concatenate([hits, rows - hits])[self._can_rise, None] * _STEPS - rows * self._cost
        stake = _log_stake(number)
        if rows < self._alone:
            gain = np.minimum(gain, (self._threshold - stake) * max(rows / self._alone, 1 / 4))
        return np.minimum(np.logaddexp(wealth, stake) + gain, self._threshold + _HEADROOM)

    def fired(self, wealth: np.ndarray) -> np.ndarray:
        """Whether each bet has reached its threshold."""
        return (wealth - self._threshold).max(1) >= 0

    def beyond(self, shares: np.ndarray) -> np.ndarray:
        """Whether these shares of the events are beyond each bet's limit."""
        return np.concatenate([shares, 1 - shares])[self._can_rise] > self._upper

    def signals(self, bets: np.ndarray) -> np.ndarray:
        """Whether any of each signal's bets is among these."""
        return np.bincount(self._owner[bets], minlength=self._signals) > 0


def _log_stake(number: int) -> float:
    """Of 1 / log2(k + 1) - 1 / log2(k + 2)."""
    first, second = math.log(number + 1), math.log(number + 2)
    return math.log(math.log(2) * math.log1p(1 / (number + 1)) / (first * second))
