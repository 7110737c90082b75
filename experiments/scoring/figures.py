"""One method's entry in `results.json`, and the description of the data beside it."""

import math
from collections.abc import Sequence
from typing import Any

from bayesian_layers._compat.private import layers_of
from bayesian_layers.data import Dataset
from bayesian_layers.evaluation import evaluate, evaluate_shift
from bayesian_layers.evaluation.ood_stage import OutOfDistribution, mean_distance
from bayesian_layers.experiments.config import Settings
from bayesian_layers.experiments.scoring.answers import answers
from bayesian_layers.experiments.scoring.curves import curves
from bayesian_layers.experiments.scoring.estimates import as_json
from bayesian_layers.experiments.scoring.latency import latencies
from bayesian_layers.experiments.scoring.out_of_distribution import make_scorers, ood_figures
from bayesian_layers.experiments.scoring.shifted import check_shift, shift_figures
from bayesian_layers.experiments.scoring.votes import read_votes
from bayesian_layers.inference._networks import WeightSamples
from bayesian_layers.model import BayesianModel
from bayesian_layers.model.access import features_of

VALIDATION_ROWS = 3000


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


def score(
    model: BayesianModel,
    dataset: Dataset,
    *,
    ood_score: str = "confidence",
    seed: int = 0,
    batch_size: int = 256,
    extra_scores: Sequence[str] = Settings.extra_scores,
    shift: str | None = None,
    shift_rows: int = Settings.shift_rows,
    label_counts: str | None = None,
) -> dict[str, Any]:
    """Evaluates a trained model on the dataset's test, out-of-distribution and shifted rows.

    `ood_score` is the method's fixed score for classes; regression uses `variance`, and a model with an
    attached score uses that. The others are listed beside it. Each group of figures has `intervals`, their
    95% bootstrap intervals. `answers` is for the report alone, and a run stores it apart from the rest.
    """
    ood_score = ood_score if dataset.task == "classification" else "variance"
    saved, model = model, dataset.for_scoring(model)
    attached = next((stage for stage in model.stages if isinstance(stage, OutOfDistribution)), None)
    scorers = {} if dataset.ood is None else make_scorers(model, dataset, extra_scores)
    if attached:
        ood_score = attached.distances[0].name
        scorers[ood_score] = lambda x: mean_distance(attached.distances, features_of(model, x))
    evaluation = evaluate(
        model,
        dataset.test.batches(batch_size),
        ood=None if dataset.ood is None else dataset.ood.inputs(batch_size),
        scores=scorers,
        label_counts=read_votes(label_counts, dataset) if label_counts else None,
        seed=seed,
    )
    sample = dataset.validation.batches(100, seed=seed).take(VALIDATION_ROWS // 100)
    entry: dict[str, Any] = {
        "test": as_json(evaluation.test),
        "validation": as_json(evaluate_shift(model, [("none", 0, sample)], seed=seed).mean),
    }
    if evaluation.ood:
        entry["ood"] = ood_figures(evaluation, ood_score, dataset, seed)
    if attached:
        found = {"test": evaluation.test_scores, "ood": evaluation.ood_scores}
        entry["flagged"] = {
            k: float((v[ood_score] > attached.threshold).mean()) for k, v in found.items() if v
        }
    if dataset.shifted is not None:
        held_out = evaluate_shift(model, [("held out", 1, dataset.shifted.batches(batch_size))], seed=seed)
        entry["shift"] = {"source": "column", **as_json(held_out.mean)}
    elif shift is not None:
        entry["shift"] = shift_figures(model, dataset, shift, shift_rows, seed, batch_size)
    stacks = [stack for stored in layers_of(model, WeightSamples) for stack in stored.stacks]
    weights = stacks or model.trainable_weights  # Every stored sample counts.
    return entry | {
        "parameters": sum(math.prod(weight.shape) for weight in weights),
        "latency_ms": latencies([saved], dataset.raw)[0],
        "curves": curves(evaluation, ood_score, model, dataset),
        "answers": answers(model, dataset, shift),
    }
