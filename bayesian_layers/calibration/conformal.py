"""Split conformal prediction (Papadopoulos et al., 2002; Lei et al., 2018)."""

import dataclasses
import math
from typing import Any

import numpy as np
import tensorflow as tf

from bayesian_layers._config import register
from bayesian_layers._inputs.batch import Batch
from bayesian_layers._inputs.sources import Data
from bayesian_layers._inputs.weights import row_weight, spread
from bayesian_layers.calibration._attaching import attach_fitted
from bayesian_layers.model import BayesianModel
from bayesian_layers.model.access import likelihoods_of
from bayesian_layers.model.held_out import predicted
from bayesian_layers.predictive import Predictive, Threshold


@dataclasses.dataclass(eq=False)
class Conformal(Threshold):
    """A region that holds all of a new row's targets with probability `level` or more."""

    level: float


@register
@dataclasses.dataclass(eq=False)
class ConformalSets(Conformal):
    """Outputs `prediction_set`, `[rows, ..., classes]`: True for classes of probability `threshold` or more.

    These are the smallest sets on average (Sadinle et al., 2019). A row that suits no class gets none.
    """

    threshold: float

    def outputs(self, predictive: Predictive) -> dict[str, tf.Tensor]:
        return {"prediction_set": tf.greater_equal(predictive.class_probabilities, self.threshold)}


@register
@dataclasses.dataclass(eq=False)
class ConformalIntervals(Conformal):
    """Outputs `lower` and `upper`: the mean, less and plus `deviations` predictive standard deviations."""

    deviations: float

    def outputs(self, predictive: Predictive) -> dict[str, tf.Tensor]:
        reach = self.deviations * tf.sqrt(predictive.variance)
        return {"lower": predictive.mean - reach, "upper": predictive.mean + reach}


def fit_conformal(
    model: BayesianModel,
    x: Any,
    y: Any = None,
    *,
    level: float = 0.9,
    batch_size: int | None = None,
    sample_weight: Any = None,
    output: str | None = None,
) -> Any:
    """Attaches `ConformalSets` or `ConformalIntervals` to the model, and returns it.

    The bound is the ceil((n + 1) level)-th smallest score of the n rows. If those were used for nothing else,
    and new rows are exchangeable with them, coverage is from `level` to `level` + 1 / (n + 1) on average over
    both. It is not promised for any one class or region, nor under shift.

    Args:
        sample_weight: a row counts in proportion to its largest weight. Masked and ignored targets, and those
            of weight 0, are left out.
        output: for a model with several outputs, the one to cover. By default each is covered by itself, and
            the result is a dict by their names.
    """
    if not 0 < level < 1:
        raise ValueError(f"Expected `level` between 0 and 1, such as 0.9; got {level!r}.")

    def fit(data: Data, name: str) -> Conformal:
        parts = [_worst_scores(*pair) for pair in predicted(model, data, batch_size, name)]
        scores, weights = np.concatenate(parts, 1)
        bound = _bound(scores, weights, level)
        is_classification = likelihoods_of(model)[name].is_classification
        return ConformalSets(level, -bound) if is_classification else ConformalIntervals(level, bound)

    return attach_fitted(model, fit, (x, y, sample_weight), output, lambda _: True)


def _worst_scores(batch: Batch, predictive: Predictive) -> np.ndarray:
    """`[2, rows]`: the score of each row's worst target, and the row's weight."""
    likelihood, weight = predictive.likelihood, batch.masked_weight(predictive.mask)
    targets = likelihood.targets(batch.y, predictive.mean.shape)
    if likelihood.is_classification:
        labels = likelihood.class_probabilities(targets)
        if not np.isin(labels, (0, 1)).all():
            raise ValueError("Expected one class for each label; got soft labels, which no set can cover.")
        scores = -tf.reduce_sum(labels * predictive.class_probabilities, -1)
    else:
        scores = tf.abs(targets - predictive.mean) / tf.sqrt(predictive.variance)
    scores = np.where(spread(weight, len(scores.shape)) > 0, scores, -np.inf)
    return np.stack([scores.reshape(len(scores), -1).max(1), row_weight(weight)])


def _bound(scores: np.ndarray, weights: np.ndarray, level: float) -> float:
    """The `level` quantile of the scores and of one more, at infinity, that stands for the new row."""
    order = np.argsort(scores)[weights[np.argsort(scores)] > 0]
    counts = np.cumsum(weights[order].astype(np.float64) / weights.max()) if len(order) else np.zeros(1)
    rank = np.searchsorted(counts, round((counts[-1] + 1) * level, 9))
    if rank >= len(order):
        needed = math.ceil(round(level / (1 - level), 6))
        raise ValueError(
            f"Expected at least {needed} rows for level {level}; got {counts[-1]:g}. Add rows, or lower it."
        )
    return float(scores[order[rank]])
