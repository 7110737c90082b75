"""The figures for `--ood`: how well each score tells out-of-distribution rows from the test rows."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from bayesian_layers.data import Dataset
from bayesian_layers.evaluation import ODIN, Evaluation, Mahalanobis, NearestNeighbors, RelativeMahalanobis
from bayesian_layers.evaluation.bootstrap import detection_estimates
from bayesian_layers.experiments.scoring.estimates import as_json
from bayesian_layers.model import BayesianModel
from bayesian_layers.training.loop.progress import say

FEATURE_ROWS = 5000  # The training rows that the scores on features are fitted to.


def ood_figures(evaluation: Evaluation, ood_score: str, dataset: Dataset, seed: int) -> dict[str, Any]:
    """The figures of the method's own score, with those of every score under `scores`."""
    if ood_score not in evaluation.ood:
        raise ValueError(f"Expected one of this model's scores, {list(evaluation.ood)}; got {ood_score!r}.")
    every = {name: as_json(figures) for name, figures in evaluation.ood.items()}
    if dataset.ood is not None and dataset.ood.parts:
        for name, figures in every.items():
            figures["by_source"] = _by_source(evaluation, name, dataset.ood.parts, seed)
    return {"score": ood_score, **every[ood_score], "scores": every}


def _by_source(
    evaluation: Evaluation, name: str, parts: Sequence[tuple[str, int]], seed: int
) -> dict[str, Any]:
    inside = evaluation.test_scores[name]
    blocks = np.split(evaluation.ood_scores[name], np.cumsum([rows for _, rows in parts[:-1]]))
    return {
        source: as_json(detection_estimates(inside, outside, resamples=200, seed=seed))
        for (source, _), outside in zip(parts, blocks, strict=True)
    }


def make_scorers(model: BayesianModel, dataset: Dataset, names: Sequence[str]) -> dict[str, Any]:
    """The `--extra-scores` that apply to this dataset. BERT gets none, as its passes are costly."""
    scores: dict[str, Any] = {}
    if dataset.kind == "text" and not dataset.is_table:
        return scores
    rows = dataset.train.batches(250, seed=0).take(FEATURE_ROWS // 250)
    kinds: dict[str, Any] = {"knn": NearestNeighbors, "mahalanobis": Mahalanobis}
    kinds |= {"relative-mahalanobis": RelativeMahalanobis} if dataset.task == "classification" else {}
    for name in (name for name in names if name in kinds):
        with _if_possible(name):
            scores[name] = kinds[name](model, rows)
    pixel_max = dataset.schema.pixel_max if dataset.raw is dataset else None
    if "odin" in names and pixel_max and dataset.task == "classification":
        with _if_possible("odin"):
            odin = ODIN(model, epsilon=0.0014 * pixel_max)
            odin(dataset.test.arrays(2)[0])
            scores["odin"] = odin
    return scores


@contextlib.contextmanager
def _if_possible(score: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, LookupError):  # Not every network has a layer of features, or an input gradient.
        say(f"This method's network cannot give the {score} score.")
