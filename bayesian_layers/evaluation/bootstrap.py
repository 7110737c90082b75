"""The Poisson bootstrap: each resample weighs each row by a Poisson(1) count, so it needs one pass."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
import tensorflow as tf

from bayesian_layers.metrics import calibration_error, regression
from bayesian_layers.metrics.detection import Ranking
from bayesian_layers.metrics.streaming import StreamingMetric

_ABSOLUTE_GAPS = (calibration_error.BinnedError, regression.RegressionCalibrationError)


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


class Bootstrap:
    """Streams metrics over the rows and over `resamples` reweightings of them, in float64 and flat memory.

    Row i gets the same weights from the same seed, whatever the batch size.
    """

    def __init__(self, metrics: Mapping[str, StreamingMetric], *, resamples: int, seed: int) -> None:
        self._metrics, self._resamples, self._random = metrics, resamples, np.random.default_rng(seed)
        self._sums = {name: np.zeros((2, metric.cells, 1 + resamples)) for name, metric in metrics.items()}

    def update(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> None:
        counts = self._random.poisson(size=(len(y_true), self._resamples))
        weights = np.concatenate([np.ones((len(counts), 1)), counts], 1)
        for name, metric in self._metrics.items():
            cell, *addends = (part.numpy() for part in metric.weighted_tally(y_true, y_pred, sample_weight))
            used, place = np.unique(cell.ravel(), return_inverse=True)
            row = np.arange(len(cell)).repeat(cell.shape[1])
            for sums, addend in zip(self._sums[name], addends, strict=True):
                sums[used] += scipy.sparse.csr_array((addend.ravel().astype(float), (place, row))) @ weights

    def figures(self) -> dict[str, np.ndarray]:
        """For each metric, the argument of `Estimate.of`."""
        return {name: self._summarise(metric, self._sums[name]) for name, metric in self._metrics.items()}

    def _summarise(self, metric: StreamingMetric, sums: np.ndarray) -> np.ndarray:
        mass, total = sums[:, sums[0, :, 0] > 0].transpose(0, 2, 1)
        figures = np.where(mass.any(1), metric.summarise(tf.constant(mass), tf.constant(total)), np.nan)
        if isinstance(metric, _ABSOLUTE_GAPS) and mass[1:].any():
            # Resampling adds noise to every |gap|, which would lift the whole interval above the figure.
            figures[1:] = np.maximum(figures[1:] - np.nanmedian(figures[1:]) + figures[0], 0)
        return figures


def detection_estimates(
    inside: np.ndarray, outside: np.ndarray, *, resamples: int, seed: int
) -> dict[str, Estimate]:
    """`ood_detection`'s figures with intervals, resampling each set within itself."""
    ranking, random = Ranking(inside, outside), np.random.default_rng(seed)
    figures = [ranking.figures()]
    for _ in range(resamples):
        counts = (np.bincount(random.integers(n, size=n), minlength=n) for n in (len(inside), len(outside)))
        figures.append(ranking.figures(tuple(counts)))
    return {name: Estimate.of(np.array([each[name] for each in figures])) for name in figures[0]}
