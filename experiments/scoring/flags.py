"""The figures of a model's `is_ood`, from the answers that it serves."""

import dataclasses
from typing import Any

import numpy as np

from bayesian_layers.data import Dataset
from bayesian_layers.evaluation import Evaluation
from bayesian_layers.evaluation.bootstrap import detection_estimates
from bayesian_layers.evaluation.ood_stage import OutOfDistribution, UncertaintyFlag
from bayesian_layers.model import BayesianModel
from bayesian_layers.training.flag import out_of_fold_scores

_BATCH_SIZE = 256


def served_score(model: BayesianModel) -> str | None:
    """The name of the score behind `is_ood`, if the model has one."""
    for stage in model.stages:
        if isinstance(stage, OutOfDistribution | UncertaintyFlag):
            return stage.score if isinstance(stage, UncertaintyFlag) else stage.distances[0].name
    return None


def with_flag(
    evaluation: Evaluation, name: str, model: BayesianModel, dataset: Dataset, pool: Dataset | None, seed: int
) -> tuple[Evaluation, dict[str, Any]]:
    """The evaluation with the served score among its own; and the share flagged of each split.

    Args:
        model: it takes the rows of `dataset`.
        pool: the features, if the model has trained on the test rows too.
    """
    splits = {split: dataset.splits.get(split) for split in ("test", "ood")}
    served = {
        split: model.predict(rows.inputs(_BATCH_SIZE), verbose=0) for split, rows in splits.items() if rows
    }
    flagged = {split: float(answers["is_ood"].mean()) for split, answers in served.items()}
    if "ood" not in served:
        return evaluation, flagged
    inside = out_of_fold_scores(pool, few_labels=True) if pool else served["test"]["ood_score"]
    outside = served["ood"]["ood_score"]
    if (
        unreadable := served["ood"].get("unreadable")
    ) is not None:  # Their own score would not fit in a plot.
        outside = np.where(
            unreadable, np.nextafter(outside[~unreadable].max(initial=inside.max()), np.inf), outside
        )
    return dataclasses.replace(
        evaluation,
        ood=evaluation.ood | {name: detection_estimates(inside, outside, resamples=200, seed=seed)},
        test_scores=evaluation.test_scores | {name: inside},
        ood_scores=evaluation.ood_scores | {name: outside},
    ), flagged
