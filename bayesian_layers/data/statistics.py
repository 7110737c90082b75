"""The constants of preprocessing, from the training rows alone."""

import math
from typing import Any

import numpy as np

from bayesian_layers.data.rounding import rounded_median, rounded_ranges
from bayesian_layers.data.rows import Features, Rows
from bayesian_layers.data.schema import Schema

_PIXELS = 10_000_000  # Plenty for a mean and a standard deviation.
_PERIODS = (365.2425, 7.0, 1.0)
_NEARLY_ALL = 0.9  # Of a cycle. What dates leave of it is then close to where they start or end.
_FEWEST_GAPS, _ENOUGH_GAPS, _SHARE_OF_GAPS = 5, 100, 0.05  # From which a network learns what a blank means.
_MOST_GUESSED, _GUESSING_ROWS, _RIDGE, _WORTH_GUESSING = 64, 10_000, 0.01, 0.25
_FEATURE_LENGTH = 5.0  # Of a typical row. Under a prior of N(0, 1), logits are then of about this size.


def learn_statistics(schema: Schema, train: Rows, *, are_features: bool = False) -> dict[str, Any]:
    """The arguments of `TableEncoder` for a table, and of `keras.layers.Rescaling` for other numbers."""
    if are_features:
        return _of_features(np.asarray(train.arrays()[0], np.float64))
    if schema.kind == "text":
        return {}
    if schema.kind == "table":
        return _of_table(schema, train.arrays()[0])
    pixels = schema.kind == "image" or schema.pixel_max is not None
    x = np.asarray(train.arrays(max(1, _PIXELS // math.prod(schema.shape)) if pixels else None)[0])
    # Pixels share a scale: one that is almost always dark would otherwise be blown up when it is not.
    mean, scale = _mean_and_scale(x.reshape(-1, 1 if pixels and schema.kind != "image" else schema.shape[-1]))
    return {"scale": (1 / scale).tolist(), "offset": (-mean / scale).tolist()}


def _mean_and_scale(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Mean and standard deviation over the first axis, passing over NaN; 1 for a constant's deviation."""
    masked = np.ma.masked_invalid(x.astype(np.float64), copy=False)
    mean, scale = np.ma.filled(masked.mean(axis=0), 0), np.ma.filled(masked.std(axis=0), 0)
    return mean, np.where(scale > 1e-12 * np.abs(mean), scale, 1.0)


def _of_features(features: np.ndarray) -> dict[str, Any]:
    """Centres a backbone's features and scales them all alike, which keeps the distances between rows."""
    scale = _FEATURE_LENGTH / (math.sqrt(features.var(0).sum()) or 1.0)
    return {"scale": scale, "offset": (-scale * features.mean(0)).tolist()}


def _of_table(schema: Schema, x: Features) -> dict[str, Any]:
    names = schema.named("number", "date")
    numbers = (x["numbers"] if isinstance(x, dict) else x) if names else np.empty((1, 0))
    mean, scale = np.reshape([_mean_and_scale(column) for column in numbers.T], (-1, 2)).T
    cycles, latest = [], []
    times = numbers[:, names.index(schema.time)] if schema.time else None
    for i, name in enumerate(names):
        is_time = schema.columns[name] == "date" or name == schema.time
        if not is_time and (times is None or name == schema.exposure or not _counts(times, numbers[:, i])):
            continue
        days = np.unique(numbers[:, i][~np.isnan(numbers[:, i])])
        latest.append([i, float(days.max(initial=-np.finfo(np.float32).max))])
        if schema.columns[name] == "date" and len(days) > 1:
            # A cycle can be learned only from dates that cover it and fall at several points of it.
            cycles += [[i, p] for p in _PERIODS if np.diff(days).min() < p <= np.ptp(days) / _NEARLY_ALL]
    is_feature = np.array([name != schema.exposure for name in names], bool)
    has_gaps = np.isnan(numbers).sum(0) >= np.clip(_SHARE_OF_GAPS * len(numbers), _FEWEST_GAPS, _ENOUGH_GAPS)
    return {
        "vocabularies": list(schema.categories.values()),
        "mean": mean.tolist(),
        "scale": scale.tolist(),
        "ignored": np.flatnonzero(~is_feature).tolist(),
        "flagged": np.flatnonzero(has_gaps).tolist(),
        "cycles": cycles,
        "latest": latest,
        "time": names.index(schema.time) if schema.time else None,
        "fills": learn_fills(numbers, cycles, is_feature, [int(i) for i, _ in latest])
        | {"is_filled": (~has_gaps).tolist()},
    }


def _counts(times: np.ndarray, values: np.ndarray) -> bool:
    """Whether values rise with the time and never fall, as a year does. Later rows will go beyond them."""
    is_known = ~np.isnan(times + values)
    steps = np.diff(values[is_known][np.lexsort((values[is_known], times[is_known]))])
    return bool(is_known.mean() > 0.5 and np.ptp(times[is_known]) and steps.any() and (steps >= 0).all())


def learn_fills(
    numbers: np.ndarray, cycles: list[list[Any]], is_feature: np.ndarray, dates: list[int]
) -> dict[str, Any]:
    """What stands in for a blank number: its `median`, plus a linear guess from the rest of the row.

    The guess is `[numbers less their medians, cycles, 1] @ weights`, with all numbers from `low` to `high`.
    It reads the cycles of the `dates` and not their trend, which would mislead it at a later date.
    """
    sample = np.array(numbers[:_GUESSING_ROWS], np.float64)
    sample[:, np.isnan(sample).all(0)] = 0
    median, (low, high) = np.array([*map(rounded_median, sample.T)]), rounded_ranges(sample)
    found = {"median": median.tolist(), "low": low.tolist(), "high": high.tolist(), "weights": []}
    if not 1 < len(median) <= _MOST_GUESSED:
        return found
    waves = [wave(2 * np.pi / p * sample[:, i]) for i, p in cycles for wave in (np.sin, np.cos)]
    given = np.nan_to_num(np.column_stack([sample - median, *waves]))
    source = np.r_[np.arange(len(median)), np.repeat([i for i, _ in cycles], 2)].astype(int)
    centre, scale = _mean_and_scale(given)
    standard = (given - centre) / scale
    correlation = standard.T @ standard / len(given)
    weights = np.zeros((len(source) + 1, len(median)))
    is_read = is_feature[source] & ~np.isin(np.arange(len(source)), dates)
    for column in np.flatnonzero(is_feature):
        others = np.flatnonzero((source != column) & is_read)
        ridge = (_RIDGE + len(others) / len(given)) * np.eye(len(others))
        slopes = np.linalg.solve(correlation[np.ix_(others, others)] + ridge, correlation[others, column])
        if slopes @ correlation[others, column] > _WORTH_GUESSING + len(others) / len(given):
            weights[others, column] = slopes * scale[column] / scale[others]
            weights[-1, column] = centre[column] - centre @ weights[:-1, column]
    return found | {"weights": weights.tolist() if weights.any() else []}
