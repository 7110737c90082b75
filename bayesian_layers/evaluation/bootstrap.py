"""The Poisson bootstrap: each resample weighs each row by a Poisson(1) count, so it needs one pass."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse
import scipy.stats
import tensorflow as tf

from bayesian_layers.metrics import calibration_error, regression
from bayesian_layers.metrics.detection import Ranking
from bayesian_layers.metrics.streaming import StreamingMetric

_ABSOLUTE_GAPS = (calibration_error.BinnedError, regression.RegressionCalibrationError)
_POISSON_CDF = scipy.stats.poisson.cdf(np.arange(16), 1)
_FEW_RESAMPLES = 50  # Enough for a mean.
SHARES = ("accuracy", "coverage_90", "conformal_coverage", "target_coverage")


class Estimate(NamedTuple):
    """A metric's value with its 95% bootstrap interval. `float(estimate)` is the value.

    The interval reflects the choice of test rows, not the randomness of training.

    Attributes:
        value: the metric on the rows as given.
        low: the lower end of the interval.
        high: the upper end of the interval.
    """

    value: float
    low: float
    high: float

    @classmethod
    def of(cls, figures: np.ndarray) -> "Estimate":
        """From the figure on the rows as they are, followed by that of each resample."""
        resampled = figures[1:][~np.isnan(figures[1:])]
        low, high = np.quantile(resampled if len(resampled) else figures, [0.025, 0.975], method="nearest")
        return cls(float(figures[0]), float(low), float(high))

    def __float__(self) -> float:
        return self.value

    def __str__(self) -> str:
        return f"{self.value:.4g} ({self.low:.4g} to {self.high:.4g})"


def estimates(figures: Mapping[str, np.ndarray], units: float) -> dict[str, Estimate]:
    """No resample can move a share of 0 or 1, so it gets the exact interval of so many independent rows."""
    found, least = (
        {name: Estimate.of(values) for name, values in figures.items()},
        0.025 ** (1 / max(units, 1)),
    )
    exact = {0.0: Estimate(0.0, 0.0, 1 - least), 1.0: Estimate(1.0, least, 1.0)}
    return {name: exact.get(one.value, one) if name in SHARES else one for name, one in found.items()}


class Bootstrap:
    """Streams metrics over the rows and over `resamples` reweightings of them, in float64 and flat memory.

    Row i gets the same weights from the same seed, whatever the batch size or the model. So two models'
    resamples can be subtracted.

    Args:
        groups: a number from 0 up for each row. Rows that share one get the same weights.
    """

    def __init__(
        self,
        metrics: Mapping[str, StreamingMetric],
        *,
        resamples: int,
        seed: int,
        groups: np.ndarray | None = None,
    ) -> None:
        self._metrics, self._resamples, self._random = metrics, resamples, np.random.default_rng(seed)
        self._sums = {name: np.zeros((2, metric.cells, 1 + resamples)) for name, metric in metrics.items()}
        self._groups, self._seed, self._rows = groups, seed, 0

    def _counts(self, rows: int) -> np.ndarray:
        self._rows += rows
        if self._groups is None:
            return self._random.poisson(size=(rows, self._resamples))
        if self._rows > len(self._groups):
            raise ValueError(f"Expected one of `groups` for each row; got only {len(self._groups)}.")
        # A hash gives a group the same counts in every batch, with no table of them.
        keys = pd.util.hash_array(self._groups[self._rows - rows : self._rows] + (self._seed % 2**30 << 32))
        hashes = pd.util.hash_array((keys[:, None] + np.arange(self._resamples, dtype=np.uint64)).ravel())
        return np.searchsorted(_POISSON_CDF, hashes / 2.0**64).reshape(rows, -1)

    def update(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> None:
        weights = np.concatenate([np.ones((len(y_true), 1)), self._counts(len(y_true))], 1)
        for name, metric in self._metrics.items():
            cell, *addends = (part.numpy() for part in metric.weighted_tally(y_true, y_pred, sample_weight))
            used, place = np.unique(cell.ravel(), return_inverse=True)
            row = np.arange(len(cell)).repeat(cell.shape[1])
            for sums, addend in zip(self._sums[name], addends, strict=True):
                sums[used] += scipy.sparse.csr_array((addend.ravel().astype(float), (place, row))) @ weights

    def figures(self, *, centred: bool = True) -> dict[str, np.ndarray]:
        """For each metric, the argument of `Estimate.of`."""
        if self._groups is not None and self._rows != len(self._groups):
            raise ValueError(
                f"Expected one of `groups` for each of {self._rows} rows; got {len(self._groups)}."
            )
        found = {}
        for name, metric in self._metrics.items():
            figures = found[name] = _summarise(metric, *self._sums[name])
            if centred and isinstance(metric, _ABSOLUTE_GAPS) and not np.isnan(figures[1:]).all():
                # Resampling adds noise to every |gap|, which would lift the whole interval above the figure.
                figures[1:] = np.maximum(figures[1:] - np.nanmedian(figures[1:]) + figures[0], 0)
        return found

    def excess(self, name: str, other: "Bootstrap") -> float:
        """The most by which chance is likely to lift this figure further than it lifts the `other`'s.

        That is 0 but for calibration errors, which add up absolute gaps. Chance lifts one by the size of its
        noise at most, and by less the more its gaps stand out. Two whose gaps are alike are lifted alike.
        """
        metric, (mass, total) = self._metrics[name], self._sums[name]
        if not isinstance(metric, _ABSOLUTE_GAPS):
            return 0.0
        some = slice(1 + _FEW_RESAMPLES)
        value = _summarise(metric, mass[:, :1], total[:, :1])[0]
        noise = _summarise(metric, mass[:, :1] + 0 * mass[:, some], total[:, some] - total[:, :1])[1:].mean()
        their_mass, their_total = other._sums[name][:, :, :1]
        apart = _summarise(metric, (mass[:, :1] + their_mass) / 2, total[:, :1] - their_total)[0]
        return float(min(noise * noise / max(value, noise, 1e-300), 2 * apart))


def _summarise(metric: StreamingMetric, mass: np.ndarray, total: np.ndarray) -> np.ndarray:
    """From sums `[cells, resamples]`. NaN for a resample with no row."""
    mass, total = (sums[mass[:, 0] > 0].T for sums in (mass, total))
    return np.where(mass.any(1), metric.summarise(tf.constant(mass), tf.constant(total)), np.nan)


def detection_figures(
    inside: np.ndarray, outside: np.ndarray, *, resamples: int, seed: int
) -> dict[str, np.ndarray]:
    """`ood_detection`'s figures, each as the argument of `Estimate.of`. Each set is resampled by itself."""
    ranking, random = Ranking(inside, outside), np.random.default_rng(seed)
    figures = [ranking.figures()]
    for _ in range(resamples):
        counts = (np.bincount(random.integers(n, size=n), minlength=n) for n in (len(inside), len(outside)))
        figures.append(ranking.figures(tuple(counts)))
    return {name: np.array([each[name] for each in figures]) for name in figures[0]}


def detection_estimates(
    inside: np.ndarray, outside: np.ndarray, *, resamples: int, seed: int
) -> dict[str, Estimate]:
    figures = detection_figures(inside, outside, resamples=resamples, seed=seed)
    return {name: Estimate.of(values) for name, values in figures.items()}
