"""Quick measurements of a small table, on which `defaults.py` bases its choices."""

import math

import numpy as np
from sklearn.kernel_approximation import Nystroem
from sklearn.linear_model import RidgeCV
from sklearn.metrics import euclidean_distances

from bayesian_layers.data import Dataset
from bayesian_layers.training.networks import preprocess

_FEWEST_ROWS, _MOST_ROWS, _MEASURED_ROWS = 20, 20_000, 1000
_LANDMARKS, _KERNEL_GAMMAS, _RIDGES = 200, (0.25, 2.0), np.logspace(-5, 3, 17)
_SHARE_OF_GAP, _MOST_NOISE = 0.17, 0.5
_NORMAL_DECILE_RANGE = 2.563


def is_small_table(dataset: Dataset) -> bool:
    return dataset.is_table and _FEWEST_ROWS <= dataset.train.rows <= _MOST_ROWS


def count_features(dataset: Dataset) -> int:
    return preprocess(dataset, dataset.train.arrays(1)[0]).shape[-1]


def input_noise(dataset: Dataset) -> tuple[float, ...]:
    """For classes from numbers alone: as much noise for each column as the gaps between the classes allow.

    Each is a standard deviation in the column's units. There is none where the classes touch.
    """
    if dataset.task != "classification" or dataset.has_strings or dataset.statistics.get("cycles"):
        return ()
    x, labels = dataset.train.arrays(_MEASURED_ROWS)
    x = np.ma.masked_invalid(np.asarray(x, np.float64))
    deviation, centred = x.std(0).filled(0), (x - x.mean(0)).filled(0)
    distances = euclidean_distances(centred / np.where(deviation > 0, deviation, 1))
    np.fill_diagonal(distances, np.inf)
    same = labels[:, None] == labels
    own, other = (np.where(among, distances, np.inf).min(1) for among in (same, ~same))
    known = np.isfinite(own) & np.isfinite(other)
    gap = np.median(other[known] - own[known]) if known.any() else 0.0
    # Outliers would inflate a deviation, and the noise would then drown the other rows.
    spread = np.minimum(deviation, np.ptp(np.quantile(centred, [0.1, 0.9], 0), 0) / _NORMAL_DECILE_RANGE)
    return tuple((min(_SHARE_OF_GAP * gap, _MOST_NOISE) * spread).tolist()) if gap > 0 else ()


def regularization_strength(dataset: Dataset) -> float | None:
    """From 0, for a clear and curved signal, to 1, for a noisy or a linear one. None if no small table.

    Two ridge regressions stand in for a network: a linear one, and one with Gaussian-kernel features too.
    If the kernel adds nothing, all that a network could add to a linear fit is noise.
    """
    if not is_small_table(dataset):
        return None
    inputs, y = dataset.train.arrays(_MEASURED_ROWS)  # The rows are in a random order.
    x = np.asarray(preprocess(dataset, inputs), np.float64)
    return _strength_for_classes(x, y) if dataset.task == "classification" else _strength_for_numbers(x, y)


def _strength_for_numbers(x: np.ndarray, y: np.ndarray) -> float:
    """From 0, where the kernel removes all of the linear fit's error, to 1, where it removes none."""
    y = (y - y.mean(0, np.float64)) / np.where(y.std(0) > 0, y.std(0), 1)
    linear, best = (np.mean((fitted - y) ** 2) for fitted in _left_out_fits(x, y))
    return float(best / linear) ** 2 if linear > 0 else 1.0


def _strength_for_classes(x: np.ndarray, labels: np.ndarray) -> float:
    """From 0 to 1. Classes that are many, or easy to tell apart, need large logits and so little decay."""
    _, labels, counts = np.unique(labels, return_inverse=True, return_counts=True)
    if len(counts) < 2:
        return 0.0
    _, best = _left_out_fits(x, np.equal.outer(labels, range(len(counts))).astype(np.float64))
    share_of_errors = np.sum(best.argmax(1) != labels) / (len(labels) - counts.max())
    return math.sqrt(min(share_of_errors, 1) / (len(counts) - 1))


def _left_out_fits(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row's prediction from the others: by the linear ridge, and by the best ridge of all."""
    x = (x - x.mean(0)) / (math.sqrt(x.var(0).sum()) or 1)

    def left_out(features: np.ndarray) -> np.ndarray:
        # With a scorer, `cv_results_` holds the predictions and not their squared errors.
        ridge = RidgeCV(_RIDGES, scoring="neg_mean_squared_error", store_cv_results=True).fit(features, y)
        return ridge.cv_results_.reshape(*y.shape, -1)[..., list(_RIDGES).index(ridge.alpha_)]

    kernels = [
        Nystroem(gamma=g, n_components=min(_LANDMARKS, len(x)), random_state=0) for g in _KERNEL_GAMMAS
    ]
    fits = [left_out(x), *(left_out(np.hstack([x, kernel.fit_transform(x)])) for kernel in kernels)]
    return fits[0], min(fits, key=lambda fitted: np.mean((fitted - y) ** 2))
