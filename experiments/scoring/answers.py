"""A classifier's answers on the first rows of each set, from which the report picks mistakes to show."""

from typing import Any

import numpy as np

from bayesian_layers.data import Dataset
from bayesian_layers.experiments.scoring.shifted import image_shape, rotated
from bayesian_layers.model import BayesianModel

DEGREES = 30  # People still read such an image with ease.
_ROWS = 500


def answers(model: BayesianModel, dataset: Dataset, shift: str | None) -> dict[str, dict[str, list[Any]]]:
    """For images and text: each row's `label` (-1 if out of distribution), `answer` and `confidence`."""
    if dataset.task != "classification" or not (dataset.kind == "text" or image_shape(dataset)):
        return {}
    found = {}
    for name in ["ood"] * (dataset.ood is not None) + ["rotated"] * (shift == "rotation") + ["test"]:
        x, y = first_rows(dataset, name, _ROWS)
        mean = np.asarray(model.predictive(x).mean, np.float64)
        found[name] = {
            "label": [-1] * len(y) if name == "ood" else y.tolist(),
            "answer": mean.argmax(1).tolist(),
            "confidence": mean.max(1).round(6).tolist(),
        }
    return found


def first_rows(dataset: Dataset, name: str, count: int) -> tuple[Any, np.ndarray]:
    """`(x, y)` of the set `test`, `ood` or `rotated`."""
    if name != "rotated":
        return dataset.splits[name].arrays(count)
    x, y = dataset.raw.test.arrays(count)
    (turned,) = rotated(dataset, x, y, degrees=[DEGREES])
    return dataset.encode(np.concatenate([images for images, _ in turned.batches])), y
