"""One method's entry in `results.json`, and the description of the data beside it."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from bayesian_layers._compat.private import layers_of
from bayesian_layers._inputs.batch import Batch
from bayesian_layers.data import Dataset
from bayesian_layers.evaluation import Evaluation, evaluate, evaluate_shift
from bayesian_layers.evaluation.bootstrap import Bootstrap, detection_figures, estimates
from bayesian_layers.evaluation.figures import all_metrics, row_values
from bayesian_layers.experiments.config import Settings
from bayesian_layers.experiments.scoring.answers import answers
from bayesian_layers.experiments.scoring.curves import curves
from bayesian_layers.experiments.scoring.estimates import as_json, for_pairing
from bayesian_layers.experiments.scoring.flags import served_score, with_flag
from bayesian_layers.experiments.scoring.latency import latencies
from bayesian_layers.experiments.scoring.out_of_distribution import make_scorers, ood_figures
from bayesian_layers.experiments.scoring.shifted import check_shift, shift_figures
from bayesian_layers.experiments.scoring.votes import read_votes
from bayesian_layers.inference._networks import WeightSamples
from bayesian_layers.model import BayesianModel
from bayesian_layers.training.few_labels import FOLDS, CrossValidation

VALIDATION_ROWS = 3000
_BATCH_SIZE = 256


def describe_dataset(dataset: Dataset) -> dict[str, Any]:
    """What the report says about the data."""
    return {
        "name": dataset.name,
        "task": dataset.task,
        "target": dataset.schema.target,
        "class_names": list(dataset.class_names),
        "rows": {name: int(split.rows) for name, split in dataset.splits.items()},
        "notes": list(dataset.notes),
    }


def check_scoring(dataset: Dataset, *, shift: str | None = None, label_counts: str | None = None) -> None:
    """Checks the arguments of `score` before training, so that a mistake costs no time."""
    if label_counts:
        read_votes(label_counts, dataset)
    if shift is not None:
        check_shift(dataset, shift)


def held_out_figures(model: BayesianModel, dataset: Dataset, seed: int) -> dict[str, Any]:
    """On the rows that `--split-by` has held out."""
    rows = dataset.splits["shifted"].batches(_BATCH_SIZE)
    found = evaluate_shift(model, [("held out", 1, rows)], seed=seed)
    return {"source": "column", **as_json(found.mean)}


def score(
    model: BayesianModel,
    dataset: Dataset,
    *,
    ood_score: str = "confidence",
    seed: int = 0,
    extra_scores: Sequence[str] = Settings.extra_scores,
    shift: str | None = None,
    shift_rows: int = Settings.shift_rows,
    label_counts: str | None = None,
    validated: CrossValidation | None = None,
) -> dict[str, Any]:
    """Evaluates a trained model on the dataset's test, out-of-distribution and shifted rows.

    `ood_score` is the method's fixed score for classes; regression uses `variance`, and a model with an
    attached score uses that. The others are listed beside it. Each group of figures has `intervals`, their
    95% bootstrap intervals. `answers` is for the report alone, and a run stores it apart from the rest.

    A model that has trained on the test rows comes with its cross-validation, `validated`. All the rows'
    out-of-fold answers then give the `test` figures, and a head that never saw the test rows gives the rest.
    """
    ood_score = ood_score if dataset.task == "classification" else "variance"
    saved, final = model, dataset.for_scoring(model)
    model = dataset.for_scoring(validated.without_test) if validated else final
    scorers = {} if dataset.ood is None else make_scorers(model, dataset, extra_scores)
    evaluation = evaluate(
        model,
        dataset.test.batches(_BATCH_SIZE),
        ood=None if dataset.ood is None else dataset.ood.inputs(_BATCH_SIZE),
        scores=scorers,
        label_counts=read_votes(label_counts, dataset) if label_counts else None,
        seed=seed,
        groups=_groups(dataset.test),
    )
    if validated:
        evaluation = _out_of_fold(evaluation, validated, seed)
    if served := served_score(final):  # Features do not tell which texts are unreadable.
        whole, rows = (saved, dataset.raw) if dataset.kind == "text" else (final, dataset)
        evaluation, flagged = with_flag(evaluation, served, whole, rows, dataset if validated else None, seed)
        ood_score = served
    sample = dataset.validation.batches(100, seed=seed).take(VALIDATION_ROWS // 100)
    entry: dict[str, Any] = {
        "test": as_json(evaluation.test),
        "validation": as_json(evaluate_shift(model, [("none", 0, sample)], seed=seed).mean),
    }
    entry["paired"] = {"nll": for_pairing(evaluation.resampled["nll"], evaluation.units)}
    if evaluation.ood:
        entry["ood"] = ood_figures(evaluation, ood_score, dataset, seed)
        scores = evaluation.test_scores[ood_score], evaluation.ood_scores[ood_score]
        auroc = detection_figures(*scores, resamples=200, seed=seed)["auroc"]
        entry["paired"]["auroc"] = for_pairing(auroc, min(map(len, scores)))
    if served:
        entry["flagged"] = flagged
    if validated:
        entry["out_of_fold"] = {"rows": len(validated.y), "folds": FOLDS}
    if dataset.shifted is not None:
        entry["shift"] = held_out_figures(model, dataset, seed)
    elif shift is not None:
        entry["shift"] = shift_figures(model, dataset, shift, shift_rows, seed, _BATCH_SIZE)
    stacks = [stack for stored in layers_of(model, WeightSamples) for stack in stored.stacks]
    weights = stacks or model.trainable_weights  # Every stored sample counts.
    return entry | {
        "parameters": sum(math.prod(weight.shape) for weight in weights),
        "latency_ms": latencies([saved], dataset.raw)[0],
        "curves": curves(evaluation, ood_score, model, dataset),
        "answers": answers(model, dataset, shift),
    }


def _groups(rows: Any) -> np.ndarray | None:
    """The person or thing that each row is of; or else which rows are copies of each other."""
    subjects = getattr(rows, "subjects", None)
    return getattr(rows, "groups", None) if subjects is None else subjects


def _out_of_fold(evaluation: Evaluation, validated: CrossValidation, seed: int) -> Evaluation:
    predictive, batch = validated.predictive, Batch(None, tf.constant(validated.y), tf.ones(len(validated.y)))
    bootstrap = Bootstrap(all_metrics(predictive), resamples=200, seed=seed)
    bootstrap.update(batch.y, predictive)
    figures = {name: values for name, values in bootstrap.figures().items() if not np.isnan(values[0])}
    return dataclasses.replace(
        evaluation,
        test=estimates(figures, len(validated.y)),
        rows=row_values(batch, predictive, np.random.default_rng(seed)),
        resampled=figures,
        units=len(validated.y),
    )
