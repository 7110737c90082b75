"""Summaries of an evaluation's rows, of a fixed size, for the report's plots."""

from typing import Any

import numpy as np

from bayesian_layers.data import Dataset
from bayesian_layers.evaluation import Evaluation
from bayesian_layers.model import BayesianModel
from bayesian_layers.plots.calibration import reliability_bins

_POINTS = 100


def curves(evaluation: Evaluation, ood_score: str, model: BayesianModel, dataset: Dataset) -> dict[str, Any]:
    """For each plot, its columns by name."""
    rows = evaluation.rows
    found: dict[str, dict[str, Any]] = {}
    if dataset.task == "classification":
        _, confidence, accuracy, count = reliability_bins(rows["confidence"], rows["correct"])
        found["reliability"] = {"confidence": confidence, "accuracy": accuracy, "rows": count}
        found["classes"] = _means(rows["label"], accuracy=rows["correct"], confidence=rows["confidence"])
        uncertainty, loss = 1 - rows["confidence"], 1 - rows["correct"]
    else:
        predictive = model.predictive(dataset.test.arrays(_POINTS)[0])
        lower, upper = predictive.interval(0.9)
        found["band"] = {"mean": predictive.mean, "lower": lower, "upper": upper}
        found["coverage"] = {"cdf": _quantiles(rows["cdf"])}
        uncertainty, loss = rows["variance"], rows["error"] ** 2
    found["risk"] = _means(np.searchsorted(_quantiles(uncertainty)[3::4], uncertainty), loss=loss)
    if evaluation.ood:
        inside, outside = evaluation.test_scores[ood_score], evaluation.ood_scores[ood_score]
        found["ood"] = {"test": _quantiles(inside), "ood": _quantiles(outside)}
    return {
        plot: {name: _rounded(np.ravel(column)) for name, column in columns.items()}
        for plot, columns in found.items()
    }


def _rounded(values: np.ndarray) -> list[float]:
    """To seven digits, or more for large values that differ little."""
    size, spread = np.abs(values).max(), np.ptp(values)
    digits = 15 if 0 < spread < 1e-3 * size else 7
    return [float(f"{value:.{digits}g}") for value in values]


def _quantiles(values: np.ndarray) -> np.ndarray:
    """Evenly spaced quantiles of `values`, or all of them, sorted, if there are few."""
    if len(values) <= 2 * _POINTS:
        return np.sort(values)
    return np.quantile(values, (np.arange(2 * _POINTS) + 0.5) / (2 * _POINTS), method="nearest")


def _means(group: np.ndarray, **columns: np.ndarray) -> dict[str, np.ndarray]:
    groups, place, count = np.unique(group, return_inverse=True, return_counts=True)
    return {"group": groups, "rows": count} | {
        name: np.bincount(place, each) / count for name, each in columns.items()
    }
