"""`is_ood`: the one way in which a trained model says "none of these". It needs no such inputs."""

import dataclasses
from typing import Any

import numpy as np

from bayesian_layers.calibration.conformal.quantile import rows_needed
from bayesian_layers.calibration.distances import (
    FEWEST_ROWS,
    Distance,
    NeighborDistance,
    unit_length,
)
from bayesian_layers.data import Dataset, Rows
from bayesian_layers.evaluation.centre_distance import CentreDistance, different_rows
from bayesian_layers.evaluation.ood import ood_scores
from bayesian_layers.evaluation.ood_stage import OutOfDistribution, UncertaintyFlag, mean_distance
from bayesian_layers.model import BayesianModel
from bayesian_layers.model.access import features_of, stamp_of
from bayesian_layers.model.held_out import input_batches
from bayesian_layers.training.few_labels import FOLDS, cut_folds, learned_rows, learned_splits

DEFAULT_RATE = 0.05  # On a pretrained model. Others get a flag only if the user gives a rate.
_ENOUGH_ALARMS = 5  # Above the threshold. Where the validation rows give fewer, more rows join them.
_MOST_ROWS, _BATCH_SIZE = 4000, 100
_DISTANCE_FOLDS = 20  # A fold's distances must be nearly those of the final summary, and cost little.
_LONG = 0.98  # The quantile of the features' lengths from which a length counts.
_DRAWS = 4  # Enough for a class's centre.


@dataclasses.dataclass(frozen=True)
class Flag:
    """How a threshold was set.

    Attributes:
        rate: the share of ordinary rows that it is to flag.
        rows: the number that set it.
        measured: if the test rows are among those, the share flagged by thresholds set on the other folds.
    """

    rate: float
    rows: int
    measured: float | None


def attach_flag(
    model: BayesianModel, dataset: Dataset, rate: float | None, *, own_score: str, few_labels: bool = False
) -> Flag:
    """Attaches the flag to a model that is `for_scoring`.

    Args:
        rate: None for the default, or the lowest that so few rows can give.
        own_score: the method's measure of uncertainty. The distance of the features takes its place
            for a pretrained model, and for a table's network whose confidence grows beyond the data.
        few_labels: whether the model was made by `train_on_all`.
    """
    names, learned = _threshold_splits(dataset, rate or DEFAULT_RATE, few_labels)
    held_out = [dataset.splits[name] for name in names]
    is_surer_far_away = dataset.is_table and own_score == "confidence"
    scores = None if dataset.pretrained or is_surer_far_away else _uncertainties(model, held_out, own_score)
    stage: Any
    if scores is not None:
        stage = UncertaintyFlag(score=own_score, threshold=0.0)
    else:
        features, y = _features(model, learned_rows(dataset) if few_labels else dataset.train, _DRAWS)
        distances = [_distance(unit_length(own).numpy(), y, dataset) for own in features]
        # Far along one direction, a table's features only grow longer.
        longest = [] if dataset.pretrained else [_long(own) for own in features]
        parts = [mean_distance(distances, _features(model, rows)[0], longest).numpy() for rows in held_out]
        scores = np.concatenate(parts + ([out_of_fold_scores(dataset, few_labels)] if learned else []))
        stage = OutOfDistribution(distances=distances, threshold=0.0, longest=longest)
    rate = max(rate or DEFAULT_RATE, 1 / (len(scores) + 1))
    stage.threshold, stage.fitted_for, stage.stamp = _threshold(scores, rate), rate, stamp_of(model)
    model.attach(stage)
    uses_test = "test" in (learned_splits(dataset) if few_labels else names)
    return Flag(rate, len(scores), _cross_measured(scores, rate) if uses_test else None)


def require_rows(dataset: Dataset, rate: float, few_labels: bool) -> None:
    """Refuses a rate that the rows cannot vouch for. It reads none of them."""
    names, learned = _threshold_splits(dataset, rate, few_labels)
    if learned:
        names += learned_splits(dataset) if few_labels else ["train"]
    rows = sum(min(dataset.splits[name].rows, _MOST_ROWS) for name in names)
    if rows < (needed := rows_needed(1 - rate)):
        raise ValueError(
            f"--false-alarm-rate {rate:g} needs at least {needed:,} rows to set its threshold; got {rows:,}. "
            "Raise the rate, or add rows."
        )


def out_of_fold_scores(dataset: Dataset, few_labels: bool) -> np.ndarray:
    """Each training row's distance from a summary of the other folds, by a frozen backbone's features."""
    rows = learned_rows(dataset) if few_labels else dataset.train.in_memory()
    rows = rows.take(np.arange(min(rows.rows, _MOST_ROWS)))
    features, scores = unit_length(rows.x).numpy(), np.empty(rows.rows)
    for fold in cut_folds(rows, _DISTANCE_FOLDS, 0, stratify=dataset.task == "classification"):
        rest = np.delete(np.arange(rows.rows), fold)
        scores[fold] = _distance(features[rest], rows.y[rest], dataset)(features[fold])
    return scores


def _threshold_splits(dataset: Dataset, rate: float, few_labels: bool) -> tuple[list[str], bool]:
    """The held-out splits that set the threshold, and whether the training rows' out-of-fold scores do."""
    if few_labels:
        return [], True
    if dataset.validation.rows * rate >= _ENOUGH_ALARMS:
        return ["validation"], False
    if dataset.form == "features":
        return ["validation"], True
    return ["validation"] if dataset.test_is_given else ["validation", "test"], False


def _batches(rows: Rows) -> Any:
    return rows.batches(_BATCH_SIZE, seed=0).take(_MOST_ROWS // _BATCH_SIZE)


def _uncertainties(model: BayesianModel, splits: list[Rows], name: str) -> np.ndarray | None:
    """None if the model has no such measure, or if it is the same for every row."""
    found: list[Any]
    found = [ood_scores(one).get(name) for rows in splits for one in model.iter_predictive(_batches(rows))]
    scores = None if found[0] is None else np.concatenate(found)
    return scores if scores is not None and np.ptp(scores) else None


def _features(
    model: BayesianModel, rows: Rows, draws: int | None = None
) -> tuple[list[np.ndarray], np.ndarray]:
    """Each network's features, and the targets."""
    found, targets = [], []
    for x, y, *_ in _batches(rows):
        found += [features_of(model, piece, draws) for piece in input_batches(model, x, None)]
        targets.append(y)
    return [np.concatenate(own) for own in zip(*found, strict=True)], np.concatenate(targets)


def _long(features: np.ndarray) -> float:
    return float(np.quantile(np.linalg.norm(features, axis=-1), _LONG)) or 1.0


def _distance(features: np.ndarray, y: np.ndarray, dataset: Dataset) -> Distance:
    if dataset.task == "classification" and different_rows(features, y).max() >= FEWEST_ROWS:
        return CentreDistance.of(features, y)
    return NeighborDistance(features.astype(np.float16), FEWEST_ROWS).without_rows()


def _threshold(scores: np.ndarray, rate: float) -> float:
    """At the rank (n + 1)(1 - rate). Rounded up to a whole rank, 75 rows would give 3.9% for 5%."""
    return float(np.quantile(scores, 1 - rate, method="weibull"))


def _cross_measured(scores: np.ndarray, rate: float) -> float:
    folds = np.array_split(np.random.default_rng(0).permutation(len(scores)), FOLDS)
    flagged = [scores[fold] > _threshold(np.delete(scores, fold), rate) for fold in folds]
    return float(np.concatenate(flagged).mean())
