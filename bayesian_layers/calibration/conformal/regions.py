"""The stages that turn a bound into `prediction_set`, or into `lower` and `upper`."""

import dataclasses
import math
from typing import Any

import numpy as np
import tensorflow as tf

from bayesian_layers._config import register
from bayesian_layers._inputs.batch import Batch
from bayesian_layers._inputs.weights import row_weight, spread
from bayesian_layers.calibration.conformal.nonconformity import Score, at_labels
from bayesian_layers.calibration.conformal.pooling import Pooling
from bayesian_layers.predictive import Predictive, Threshold


@dataclasses.dataclass(eq=False)
class Conformal(Threshold):
    """A region that holds a new row's targets with probability `level` or more."""

    level: float
    fitted_by = "`bl.calibration.fit_conformal`"

    @property
    def covers_whole_rows(self) -> bool:
        """Whether the level is that of all a row's targets at once."""
        return True


@register
@dataclasses.dataclass(eq=False)
class ConformalSets(Conformal):
    """The stage that `fit_conformal` attaches to a classifier by default. It adds `prediction_set`.

    That output is `[rows, ..., classes]`, and True for each class in the set. These are the smallest sets on
    average (Sadinle et al., 2019). A row that fits no class gets an empty set.

    Args:
        level: the coverage that the threshold was fitted for.
        threshold: the least probability of a class in the set.
        output: for a model with several outputs, the name of the one that this is for.
    """

    threshold: float

    def outputs(self, predictive: Predictive) -> dict[str, tf.Tensor]:
        return Score("probability", self.level).region(predictive, -float(self.threshold), None)


@register
@dataclasses.dataclass(eq=False)
class ConformalIntervals(Conformal):
    """The stage that `fit_conformal` attaches to a regression by default. It adds `lower` and `upper`.

    Args:
        level: the coverage that `deviations` was fitted for.
        deviations: the interval is the mean ± this many standard deviations, cut to the values that the
            target can take.
        output: for a model with several outputs, the name of the one that this is for.
    """

    deviations: float

    def outputs(self, predictive: Predictive) -> dict[str, tf.Tensor]:
        return Score("deviation", self.level).region(predictive, float(self.deviations), None)


@register
@dataclasses.dataclass(eq=False, kw_only=True)
class ConformalRegions(Conformal):
    """Sets or intervals for any `score`, with a bound for each class, target or group. See `fit_conformal`.

    Attributes:
        bounds: on the score, in the order of `pooling.names`. None where there were too few rows.
    """

    score: str
    pooling: Pooling
    bounds: tuple[float | None, ...] = ()
    seed: int | None = None

    def outputs(self, predictive: Predictive) -> dict[str, tf.Tensor]:
        return self.outputs_for(predictive, None)

    def outputs_for(self, predictive: Predictive, inputs: Any) -> dict[str, tf.Tensor]:
        bounds = tf.constant([math.inf if b is None else b for b in (None, *self.bounds)], tf.float32)
        return self._score().region(
            predictive, tf.gather(bounds, 1 + self.pooling.pools(predictive, inputs)), inputs
        )

    @property
    def covers_whole_rows(self) -> bool:
        return self.pooling.by in ("all", "group")

    def check_inputs(self, inputs: Any) -> None:
        self.pooling.warn_of_unseen(inputs)

    def _score(self) -> Score:
        return Score(self.score, self.level, self.seed)

    def worst_scores(self, batch: Batch, predictive: Predictive) -> np.ndarray:
        """For each row and each pool that it has targets in: row, pool, worst score and weight, `[4, n]`."""
        targets = predictive.likelihood.targets(batch.y, predictive.mean.shape)
        scores = self._score().of_targets(predictive, targets, batch.x).numpy()
        pools, weight = self.pooling.pools(predictive, batch.x), batch.masked_weight(predictive.mask)
        if predictive.likelihood.is_classification:
            pools = at_labels(pools, predictive, targets)
        counted = np.broadcast_to((spread(weight, scores.ndim) > 0) & (pools >= 0), scores.shape)
        if np.isnan(scores[counted]).any():
            raise ValueError("Expected finite predictions for the calibration rows; got NaN.")
        count = len(self.pooling.names)
        keys = np.nonzero(counted)[0] * count + np.broadcast_to(pools, scores.shape)[counted]
        pairs, places = np.unique(keys, return_inverse=True)
        worst = np.full(len(pairs), -np.inf)
        np.maximum.at(worst, places, scores[counted])
        return np.stack([*np.divmod(pairs, count), worst, row_weight(weight).numpy()[pairs // count]])


def stored(bound: float) -> float | None:
    """JSON has no infinity."""
    return None if bound == math.inf else bound
