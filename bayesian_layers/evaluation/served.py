"""Scores the sets or intervals that `predict` and the exports return."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from bayesian_layers._inputs.batch import Batch
from bayesian_layers._inputs.weights import spread
from bayesian_layers.calibration.conformal.regions import Conformal
from bayesian_layers.evaluation.bootstrap import Bootstrap
from bayesian_layers.metrics.streaming import StreamingMetric, Tally
from bayesian_layers.model.access import require_fitted
from bayesian_layers.predictive import Predictive


class MeanOf(StreamingMetric):
    """Of the values at its own name in `y_pred`."""

    def tally(self, y_true: Any, y_pred: Any) -> Tally:
        return Tally.of(y_pred[self.name])


def region_values(
    region: Mapping[str, Any], targets: np.ndarray, weight: Any, *, whole_rows: bool
) -> dict[str, np.ndarray]:
    """`conformal_coverage`, and `conformal_size`: the classes in a set, or an interval's width.

    Args:
        targets: for classes, one-hot.
        whole_rows: whether a row is covered only if all its targets are.
    """
    if "prediction_set" in region:
        sets = np.asarray(region["prediction_set"], np.float32).reshape(targets.shape)
        covered, size = (sets * targets).sum(-1), sets.sum(-1)
    else:
        lower, upper = np.asarray(region["lower"]), np.asarray(region["upper"])
        covered, size = ((lower <= targets) & (targets <= upper)).astype(np.float32), upper - lower
    if whole_rows:
        counted = np.where(spread(weight, covered.ndim) > 0, covered, 1)
        covered = counted.min(tuple(range(1, covered.ndim)), keepdims=True) * np.ones_like(covered)
    return {"conformal_coverage": covered, "conformal_size": size}


class ServedRegions:
    """Streams the `region_values` of a model's guarantee. The options are those of `Bootstrap`."""

    def __init__(self, stage: Conformal, **options: Any) -> None:
        self.stage = stage
        metrics = {name: MeanOf(name=name) for name in ("conformal_coverage", "conformal_size")}
        self.bootstrap = Bootstrap(metrics, **options)

    def update(self, batch: Batch, predictive: Predictive) -> None:
        likelihood, weight = predictive.likelihood, batch.masked_weight(predictive.mask)
        targets = likelihood.targets(batch.y, predictive.mean.shape)
        values = region_values(
            self.stage.outputs_for(predictive, batch.x),
            np.asarray(likelihood.class_probabilities(targets) if likelihood.is_classification else targets),
            weight,
            whole_rows=self.stage.covers_whole_rows,
        )
        self.bootstrap.update(batch.y, values, weight)


def served_regions(model: Any, output: str, **options: Any) -> list[ServedRegions]:
    """One for each guarantee on that output, if it still holds."""
    guarantees = [s for s in model.stages if isinstance(s, Conformal) and (s.output or "") == output]
    if guarantees:
        require_fitted(model, guarantees)
    return [ServedRegions(stage, **options) for stage in guarantees]
