"""The stages that save and serve an out-of-distribution score."""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import tensorflow as tf

from bayesian_layers._config import register
from bayesian_layers.calibration.conformal.quantile import false_alarm_threshold
from bayesian_layers.calibration.distances import Distance, unit_length
from bayesian_layers.model.refitting import NewRows, refit
from bayesian_layers.model.uncertainty_scores import uncertainty_scores
from bayesian_layers.predictive import Predictive, Stage, Threshold

_PER_LOG_LENGTH = 20.0  # So that features a sixth too long outweigh any direction.


def mean_distance(
    distances: Sequence[Distance], features: Sequence[Any], longest: Sequence[float] = ()
) -> tf.Tensor:
    """Over the networks of a deep ensemble, each of which has its own features.

    Args:
        longest: for each network, a length of the features beyond which the length itself adds to the score.
    """
    scores = [one(unit_length(own)) for one, own in zip(distances, features, strict=True)]
    for place, most in enumerate(longest):
        length = tf.norm(tf.cast(features[place], tf.float32), axis=-1)
        scores[place] += _PER_LOG_LENGTH * tf.math.log(tf.maximum(length / most, 1.0))
    return tf.reduce_mean(scores, 0)


@register
@dataclasses.dataclass(eq=False, kw_only=True)
class OutOfDistribution(Stage):
    """Adds `ood_score`, and `is_ood`: whether that is above `threshold`. A score's `attach` makes it.

    Attributes:
        fitted_for: the false-alarm rate. A file of 0.2 does not record it.
        longest: as in `mean_distance`.
    """

    distances: Sequence[Distance] = dataclasses.field(repr=False)
    threshold: float
    fitted_for: float | None = None
    longest: Sequence[float] = ()
    reads_features: ClassVar[bool] = True
    if_unreadable: ClassVar[dict[str, Any]] = {"is_ood": True, "ood_score": np.finfo(np.float32).max}
    depends_on = ("weights", "noise", "draws")
    fitted_by = "a new score, such as `bl.evaluation.NearestNeighbors(model, x).attach(x_validation)`"

    def outputs_for(self, predictive: Predictive, inputs: Any) -> dict[str, tf.Tensor]:
        score = mean_distance(self.distances, inputs, self.longest)
        return {"ood_score": score, "is_ood": score > self.threshold}


@register
@dataclasses.dataclass(eq=False, kw_only=True)
class UncertaintyFlag(Threshold):
    """The same two outputs, from one of `ood_scores`. `--false-alarm-rate` makes it."""

    score: str
    threshold: float
    fitted_for: float | None = None
    if_unreadable = OutOfDistribution.if_unreadable
    fitted_by = "`bl.decisions.OpenSet.fit`"

    def outputs(self, predictive: Predictive) -> dict[str, tf.Tensor]:
        values = uncertainty_scores(predictive)[self.score]()
        score = tf.reduce_mean(values, list(range(1, len(values.shape))))
        return {"ood_score": score, "is_ood": score > self.threshold}


@refit.register
def _(stage: UncertaintyFlag, model: Any, rows: NewRows) -> None:
    scores = np.concatenate(
        [stage.outputs(one)["ood_score"] for one in model.iter_predictive(rows.validation)]
    )
    model.attach(dataclasses.replace(stage, threshold=false_alarm_threshold(scores, stage.fitted_for or 0.0)))
