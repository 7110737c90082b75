"""Figures averaged over a family of shifted test sets (Ovadia et al., 2019)."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from bayesian_layers._arguments import require_count
from bayesian_layers.evaluation.bootstrap import Bootstrap, Estimate
from bayesian_layers.evaluation.figures import headline_metrics
from bayesian_layers.model import BayesianModel
from bayesian_layers.model.access import output_name
from bayesian_layers.model.held_out import labelled, predicted

Figures = dict[str, Estimate]


@dataclasses.dataclass(frozen=True)
class ShiftEvaluation:
    """Means over sets of `accuracy`, `nll` and `ece`; for regression, of `rmse`, `nll` and `coverage_90`.

    Over the 15 corruptions and 5 severities, those of `mean` are the cA, cNLL and cECE of the literature.
    A small set's ECE is high by chance alone, so `pooled` has the figures of all the sets' rows together.
    """

    mean: Figures
    by_severity: dict[int, Figures]
    by_corruption: dict[str, Figures]
    pooled: dict[str, float] = dataclasses.field(default_factory=dict, kw_only=True)


def evaluate_shift(
    model: BayesianModel,
    sets: Iterable[tuple[str, int, Any]],
    *,
    resamples: int = 200,
    seed: int = 0,
    output: str | None = None,
) -> ShiftEvaluation:
    """Scores each of `sets`, such as `bl.shift.corrupted_sets(x, y)` or `bl.shift.published_sets(name)`.

    Each is a name, a severity, and a data set or iterator of `(x, y)` batches. The bootstrap takes row i of
    every set to be the same picture, and resamples its copies together. `output` names one of several.
    """
    name = output_name(model, output)
    require_count(resamples=resamples)
    found, pool = [], None
    for corruption, severity, batches in sets:
        bootstrap = None
        for batch, predictive in predicted(model, labelled(model, batches, None), None, name):
            bootstrap = bootstrap or Bootstrap(headline_metrics(predictive), resamples=resamples, seed=seed)
            bootstrap.update(batch.y, predictive, batch.weight)
            pool = pool or Bootstrap(headline_metrics(predictive), resamples=1, seed=seed)
            pool.update(batch.y, predictive, batch.weight)
        assert bootstrap is not None  # The reader refuses a set with no rows.
        found.append((corruption, severity, bootstrap.figures()))
    if pool is None:
        raise ValueError("Expected some shifted sets; got none. `corrupted_sets` can be read only once.")

    corruptions, severities, figures = zip(*found, strict=True)
    pooled = {figure: Estimate.of(values).value for figure, values in pool.figures().items()}
    return ShiftEvaluation(
        _mean(figures), _means_by(severities, figures), _means_by(corruptions, figures), pooled=pooled
    )


def _mean(group: Sequence[dict[str, np.ndarray]]) -> Figures:
    return {name: Estimate.of(np.mean([figures[name] for figures in group], 0)) for name in group[0]}


def _means_by(keys: Sequence[Any], figures: Sequence[dict[str, np.ndarray]]) -> dict[Any, Figures]:
    return {
        key: _mean([each for other, each in zip(keys, figures, strict=True) if other == key])
        for key in dict.fromkeys(keys)
    }
