"""The rows that an estimator trains on: checked, weighted, and with copies merged."""

from typing import Any

import numpy as np
import pandas as pd
from sklearn.utils import check_array

from bayesian_layers.recipes.splits import ArraySplit, count_rows
from bayesian_layers.tabular.description import Features

_FEWEST_MERGED, _LEAST_DISTINCT, _LEAST_DECIDED = 5, 0.25, 0.95


def training_rows(x: Features, y: np.ndarray, sample_weight: Any) -> ArraySplit:
    """The rows that have any weight, in an order that depends on their values alone. Weights average 1."""
    if len(y) != count_rows(x):
        raise ValueError(f"X and y have inconsistent numbers of samples: {count_rows(x)} and {len(y)}.")
    weight = np.ones(len(y)) if sample_weight is None else _checked(sample_weight, len(y))
    places = np.flatnonzero(weight)
    inputs = _hashes(*(x.values() if isinstance(x, dict) else [x]))[places]
    keys = _hashes(inputs, y[places])
    _, first, group = np.unique(keys, return_index=True, return_inverse=True)
    if _are_copies(len(keys), len(first), len(np.unique(inputs))):
        places, weight = places[first], np.bincount(group, weight[places])
    else:
        places = places[np.argsort(keys, kind="stable")]
        weight = weight[places]
    rows = ArraySplit(x, y).take(places)
    return ArraySplit(rows.x, rows.y, (weight / weight.mean()).astype(np.float32) if np.ptp(weight) else None)


def _are_copies(rows: int, distinct_rows: int, distinct_inputs: int) -> bool:
    """Whether equal rows should become one heavier row.

    A copy, as oversampling makes, would be validated by a network that trained on its original, and the
    model would come out too sure. But in a table with few possible inputs, equal rows are separate evidence.
    They then make up most of the table, or equal inputs come with different targets.
    """
    is_varied = distinct_rows >= max(_FEWEST_MERGED, _LEAST_DISTINCT * rows)
    return is_varied and distinct_inputs >= _LEAST_DECIDED * distinct_rows


def _hashes(*parts: np.ndarray) -> np.ndarray:
    """One number for each row of the arrays side by side."""
    columns = [column for part in parts for column in part.reshape(len(part), -1).T]
    return pd.util.hash_pandas_object(pd.DataFrame(dict(enumerate(columns))), index=False).to_numpy()


def _checked(sample_weight: Any, rows: int) -> np.ndarray:
    weight = check_array(sample_weight, ensure_2d=False, dtype=np.float64, input_name="sample_weight")
    if weight.shape != (rows,):
        raise ValueError(f"Expected a sample_weight for each of {rows} rows; got the shape {weight.shape}.")
    if (weight < 0).any() or not weight.any():
        raise ValueError("Expected sample weights that are not negative, and not all zero.")
    return weight
