"""Figures averaged over a family of shifted test sets (Ovadia et al., 2019)."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from bayesian_layers._arguments import require_count
from bayesian_layers._progress import progress
from bayesian_layers.evaluation.bootstrap import Bootstrap, Estimate
from bayesian_layers.evaluation.figures import headline_metrics
from bayesian_layers.model import BayesianModel
from bayesian_layers.model.access import output_name
from bayesian_layers.model.fronts import takes_estimator
from bayesian_layers.model.held_out import labelled, predicted

Figures = dict[str, Estimate]


@dataclasses.dataclass(frozen=True)
class ShiftEvaluation:
    """The result of `evaluate_shift`.

    The metrics are `accuracy`, `nll` and `ece`; for regression, `rmse`, `nll` and `coverage_90`.

    Attributes:
        mean: an `Estimate` of each metric, averaged over all the sets. Over the 15 corruptions and 5
            severities, these are the cA, cNLL and cECE of the literature.
        by_severity: the same for each severity.
        by_corruption: the same for each corruption.
        pooled: each metric on all the sets' rows together. A small set's ECE is high by chance alone, and
            this one is not.
    """

    mean: Figures
    by_severity: dict[int, Figures]
    by_corruption: dict[str, Figures]
    pooled: dict[str, float] = dataclasses.field(default_factory=dict, kw_only=True)


@takes_estimator
@progress("Evaluating")
def evaluate_shift(
    model: BayesianModel,
    sets: Iterable[tuple[str, int, Any]],
    *,
    resamples: int = 200,
    seed: int = 0,
    output: str | None = None,
) -> ShiftEvaluation:
    """Measures how accuracy and calibration hold up on shifted test sets (Ovadia et al., 2019).

    ```python
    result = bl.evaluation.evaluate_shift(model, bl.shift.corrupted_sets(images, labels))
    worst = result.by_severity[5]["accuracy"]
    ```

    The bootstrap takes row i of every set to be the same picture, and resamples its copies together.

    Args:
        model: a `BayesianModel` or estimator.
        sets: the shifted sets, such as those from `bl.shift.corrupted_sets`. Each is a name, a severity, and
            a data set or iterator of `(x, y)` batches.
        resamples: the number of bootstrap resamples behind each interval.
        seed: seeds the bootstrap.
        output: for a model with several outputs, the name of the one to evaluate.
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
