"""Split conformal prediction (Papadopoulos et al., 2002; Lei et al., 2018)."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from bayesian_layers._arguments import require_level, require_positive
from bayesian_layers._inputs.sources import Data
from bayesian_layers._progress import progress
from bayesian_layers.calibration._attaching import attach_fitted
from bayesian_layers.calibration.conformal.drift import AdaptiveConformal
from bayesian_layers.calibration.conformal.nonconformity import score_name
from bayesian_layers.calibration.conformal.pooling import By, Pooling
from bayesian_layers.calibration.conformal.quantile import conformal_quantile, rows_needed
from bayesian_layers.calibration.conformal.regions import (
    Conformal,
    ConformalIntervals,
    ConformalRegions,
    ConformalSets,
    stored,
)
from bayesian_layers.data.columns.description import FEWEST_ROWS
from bayesian_layers.model import BayesianModel
from bayesian_layers.model.access import likelihoods_of, reader_of
from bayesian_layers.model.fronts import takes_estimator
from bayesian_layers.model.held_out import predicted
from bayesian_layers.model.refitting import NewRows, refit


@takes_estimator
@progress("Calibrating")
def fit_conformal(
    model: BayesianModel,
    x: Any,
    y: Any = None,
    *,
    level: float = 0.9,
    batch_size: int | None = None,
    score: str | None = None,
    by: By = None,
    adapt: float | None = None,
    seed: int | None = 0,
    sample_weight: Any = None,
    output: str | Sequence[str] | None = None,
) -> Any:
    """Gives a model prediction sets or intervals with a coverage guarantee, by split conformal prediction.

    `predict` and the exports then also return `prediction_set` for classes, or `lower` and `upper` for
    numbers.

    ```python
    bl.calibration.fit_conformal(model, x_val, y_val, level=0.9, by="class")
    sets = model.predict(x_test)["prediction_set"]  # Boolean, [rows, classes].
    ```

    The n calibration rows must have been used for nothing else, and new rows must be exchangeable with them.
    A new row's targets are then covered with probability `level` or more. Without ties, the probability is at
    most `level` + 1 / (n + 1).

    With `by`, there may be up to 1,000 groups. A class with too few rows is put in every set. A group with
    too few rows, or one that calibration never saw, gets every class or infinite bounds.

    Args:
        model: a trained `BayesianModel` or estimator.
        x: calibration inputs, as arrays; or a data set of `(x, y)` batches.
        y: the targets, unless `x` is a data set.
        level: the coverage to guarantee.
        batch_size: how many rows to predict at a time. It does not change the result.
        score: the nonconformity score. For classes, `"probability"` (the default), `"aps"` (Romano et al.,
            2020) or `"raps"` (Angelopoulos et al., 2021). For numbers, `"deviation"` (the default) or
            `"quantile"` (Romano et al., 2019).
        by: where the guarantee holds. By default it holds on average over rows, for all of a row's targets at
            once. With `"class"` it holds within each class, and with `"target"` for each of a row's targets
            separately. For groups of rows, give the column that holds the group: the name of an input, the
            name or number of a column, or `(input, column number)`.
        adapt: a step size, such as 0.005, with which `update_conformal` follows a drift.
        seed: randomises `"aps"` and `"raps"`. None turns that off, which gives larger sets.
        sample_weight: for covariate shift, how much likelier each row's inputs are among the new rows
            (Tibshirani et al., 2019). A new row is taken to weigh as much as the heaviest of these. Masked
            and ignored targets, and those of weight 0, are left out.
        output: for a model with several outputs, the one to cover, or a list to cover all at once. By default
            each is covered separately.

    Returns:
        The attached stage. For several outputs, a dict of stages by name.
    """
    require_level(level=level)
    require_positive(adapt=adapt)
    if isinstance(output, list | tuple) and output:
        level = 1 - (1 - level) / len(output)  # Bonferroni's bound.

    def fit(data: Data, name: str) -> Conformal:
        pooling = Pooling.from_argument(by, reader_of(model).signature)
        chosen = score_name(score, likelihoods_of(model)[name])
        stage, parts = ConformalRegions(level, score=chosen, pooling=pooling, seed=seed), []
        for batch, predictive in predicted(model, data, batch_size, name):
            pooling.discover(predictive, batch.x)
            parts.append(stage.worst_scores(batch, predictive))
        _, pools, scores, weights = np.concatenate(parts, 1)
        weights, members = weights / weights.max(initial=0), [pools == p for p in range(len(pooling.names))]
        stage.bounds = tuple(stored(conformal_quantile(scores[m], level, weights[m])) for m in members)
        _require_rows(stage, [weights[rows].sum() for rows in members], model)
        if pooling.by == "group":
            members = _without_rare_groups(stage, members)
        if adapt is None:
            return _simplest(stage)
        if (weights < 1).any():
            raise ValueError("Expected either `adapt` or weights that differ; got both.")
        return AdaptiveConformal.starting_from(stage, adapt, [scores[rows] for rows in members])

    return attach_fitted(model, fit, (x, y, sample_weight), output, lambda _: True, replaces=Conformal)


@refit.register
def _(stage: Conformal, model: BayesianModel, rows: NewRows) -> None:
    settings: dict[str, Any] = {}
    if isinstance(stage, ConformalRegions):
        settings = {"score": stage.score, "by": stage.pooling, "seed": stage.seed}
    adapt = stage.step if isinstance(stage, AdaptiveConformal) else None
    fit_conformal(model, rows.validation, level=stage.level, adapt=adapt, output=stage.output, **settings)


def _require_rows(stage: ConformalRegions, counts: list[float], model: BayesianModel) -> None:
    """Refuses too few rows in all, and warns of too few in some pools."""
    classes = model.schema.class_names if model.schema and stage.pooling.by == "class" else ()
    pools = zip(
        classes if len(classes) == len(counts) else stage.pooling.names, counts, stage.bounds, strict=True
    )
    short = {name: float(f"{count:.3g}") for name, count, bound in pools if bound is None}
    needed = f"at least {rows_needed(stage.level)} rows for level {stage.level:g}"
    if not counts or (short and stage.pooling.by in ("all", "target") and len(short) == len(counts)):
        raise ValueError(f"Expected {needed}; got {max(counts, default=0):g}. Add rows, or lower it.")
    if short:
        warnings.warn(
            f"Each {stage.pooling.by} needs {needed}. These have too few, so nothing is ruled out for them: "
            f"{dict(list(short.items())[:10])}",
            stacklevel=7,
        )


def _without_rare_groups(stage: ConformalRegions, members: list[np.ndarray]) -> list[np.ndarray]:
    """Their names would give their rows away. They count as unseen, so nothing is ruled out for them."""
    kept = [place for place, rows in enumerate(members) if rows.sum() >= FEWEST_ROWS]
    if not kept:
        raise ValueError(
            f"Expected `by` to give groups of {FEWEST_ROWS} rows or more; got only smaller ones."
        )
    stage.pooling.names = tuple(stage.pooling.names[place] for place in kept)
    stage.bounds = tuple(stage.bounds[place] for place in kept)
    return [members[place] for place in kept]


def _simplest(stage: ConformalRegions) -> Conformal:
    if stage.pooling.by == "all" and (bound := stage.bounds[0]) is not None:
        if stage.score == "probability":
            return ConformalSets(stage.level, -bound)
        if stage.score == "deviation":
            return ConformalIntervals(stage.level, bound)
    return stage
