"""How often the conformal sets or intervals hold the test targets, and how large they are."""

import warnings
from typing import Any

import numpy as np

from bayesian_layers.data import Dataset
from bayesian_layers.model import BayesianModel

THIRDS = np.array(["Low predictions", "Middle predictions", "High predictions"])


def coverage_figures(model: BayesianModel, dataset: Dataset, by: str | None) -> dict[str, Any]:
    """Overall, and for each category of the column `by`; without one, each class or third of the rows."""
    with warnings.catch_warnings(action="ignore"):  # An unseen group shows in its size.
        found = model.predict(dataset.test.inputs(256), verbose=0)
    y = dataset.test.targets().reshape(-1)
    if dataset.task == "classification":
        covered, size = found["prediction_set"][np.arange(len(y)), y], found["prediction_set"].sum(1)
        groups = np.array(dataset.class_names, object)[y]
    else:
        lower, upper, mean = (found[key][:, 0] for key in ("lower", "upper", "mean"))
        covered, size = (lower <= y) & (y <= upper), upper - lower
        groups = THIRDS[np.searchsorted(np.quantile(mean, [1 / 3, 2 / 3]), mean)]
    if by in (columns := list(dataset.schema.named("category"))) and (
        by != "class" or not dataset.class_names
    ):
        groups = dataset.test.arrays()[0]["categories"][:, columns.index(by)]
        # A value that the model does not hold may be one person's, and these figures are shared.
        groups = np.where(np.isin(groups, dataset.schema.categories[by]), groups, "(other)")

    def figures(rows: Any) -> dict[str, Any]:
        mean_size = float(size[rows].mean())
        return {
            "rows": len(size[rows]),
            "coverage": float(covered[rows].mean()),
            "size": mean_size if np.isfinite(mean_size) else None,  # JSON has no infinity.
        }

    return figures(slice(None)) | {"groups": {str(g): figures(groups == g) for g in np.unique(groups)}}
