"""Measures what it costs not to know an input: a blank, an unknown category, a new group or a later date.

`ColumnCodes` keeps the costs, and widens each row's prediction by those that apply to it.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from bayesian_layers._compat.private import layers_of
from bayesian_layers.calibration.scaling import VarianceScale
from bayesian_layers.data import ArrayRows, Dataset, Schema
from bayesian_layers.data.roles import numbers_in
from bayesian_layers.data.rows import Features, count_rows, join_rows, take_rows
from bayesian_layers.model import BayesianModel
from bayesian_layers.tabular.codes import ColumnCodes
from bayesian_layers.training.class_shares import prior_logits
from bayesian_layers.training.meter import BATCH_SIZE, Answers, Meter, temperature_of
from bayesian_layers.training.trial import Held

_FEWEST_ROWS, _MOST_ROWS, _ROWS_IN_ALL = 32, 512, 16_384
_UNKNOWN = "\x01"  # No table that has been read holds it.
_DRIFTS = 0.5  # A later date that adds this share of the variance will add more as time goes on.
_PERIODS, _ROWS_OF_A_PERIOD = 6, 60
_LONGEST_LAG, _MOST_SPANS = 0.75, 3  # Times the span of the training rows.
_IN_STEP = 0.9  # The correlation from which another date moves with the time.
_FINER = 4  # So many times as many rows stand for weighted ones.


def forget_costs(model: BayesianModel) -> list[ColumnCodes]:
    """Returns the layers that keep them."""
    layers = list(layers_of(model.network, ColumnCodes))
    for layer in (layer for layer in layers if layer.costs):
        layer.costs, layer.horizon, layer.trend, layer.prior = [], None, [], []
    return layers


def predicted_mean(model: BayesianModel, x: Features) -> np.ndarray:
    return np.asarray(model.predictive(x, batch_size=BATCH_SIZE).mean, np.float64)


def unweighted(held: Held) -> Held:
    """Each row as often as its weight says."""
    if held.rows.weight is None:
        return held
    places = _some_rows(held.rows.weight, _FINER * held.rows.rows)
    return Held(held.rows.take(places), held.mean[places])


def _some_rows(weight: np.ndarray, count: int) -> np.ndarray:
    """The places of `count` rows, each in proportion to its weight."""
    order = np.random.default_rng(0).permutation(len(weight))
    ends = np.cumsum(weight[order], dtype=np.float64)
    return order[np.searchsorted(ends, (np.arange(count) + 0.5) / count * ends[-1])]


def _sample(rows: ArrayRows, places: np.ndarray, most: int) -> np.ndarray:
    if rows.weight is None:
        return np.random.default_rng(0).permutation(places)[:most]
    return places[_some_rows(rows.weight[places], most)]


def measure_costs(model: BayesianModel, dataset: Dataset, trials: Mapping[str, Held]) -> list[str]:
    """Sets the costs in a table's model, and returns notes on those of the `trials`.

    A blank's cost needs no held-out rows. It is how far the prediction moves when the column is hidden.
    """
    if not (layers := forget_costs(model)) or layers[0].fills is None:
        return []
    prior = prior_logits(model.likelihood, dataset.train.in_memory(), dataset.num_outputs)
    for layer in layers:
        layer.prior = (prior * temperature_of(model)).tolist()
    schema, meter = dataset.schema, Meter(model)
    costs, horizon, notes = _costs_of_blanks(meter, dataset, layers[0]), None, []
    categories = schema.named("category")
    for case, held in trials.items():
        count, held = held.rows.rows, unweighted(held)
        x, places = held.rows.x, [-1]
        if case == "new":
            column = categories.index(str(schema.groups))
            x = _with_value(x, "categories", column, _UNKNOWN)
            places = [column - 1 - len(categories) * times for times in (1, 2)]
        added, growth = meter.cost_of_trial(held, x)
        costs[places, 1] = added
        if case == "later":
            horizon = horizon_of(held, schema, growth)
        what = "a later date" if case == "later" else "a new group"
        notes.append(
            f"By {count:,} held-out rows, {what} makes the spread {np.sqrt(1 + growth):.2f} times "
            "as large. That carries over to the final model."
        )
    trend = _trend(meter, dataset, layers[0])
    keep_costs(model, layers, costs, horizon, trend)
    if trend.size:
        notes.append("A trend in time is not carried on. The later a row, the more any trend widens it.")
    return notes


def _trend(meter: Meter, dataset: Dataset, layer: ColumnCodes) -> np.ndarray:
    """The `trend` of `ColumnCodes`. The model does not carry a trend on, so it must allow for one.

    Early rows are moved later by about half the table's span, and by whole cycles, so that no season counts.
    What moves with the time, such as the year, comes from a row of that time.
    """
    if layer.time is None:
        return np.zeros(0)
    train: ArrayRows = dataset.train.in_memory()
    times = numbers_in(train, dataset.schema, str(dataset.schema.time))
    span = float(np.nanmax(times) - np.nanmin(times))
    lag = span / 2
    for period in sorted((period for column, period in layer.cycles if column == layer.time), reverse=True):
        lag = period * max(round(lag / period), 1) if period < _LONGEST_LAG * span else lag
    early = np.flatnonzero(times + lag <= np.nanmax(times))
    if not lag or not early.size:
        return np.zeros(0)
    some = _sample(train, early, _MOST_ROWS)
    x = take_rows(train.x, some)
    numbers = train.x["numbers"] if isinstance(train.x, dict) else train.x
    kinds = [kind for kind in dataset.schema.columns.values() if kind != "category"]
    columns = [
        column
        for column in (int(place) for place, _ in layer.latest)
        if kinds[column] == "number" or pd.Series(times).corr(pd.Series(numbers[:, column])) > _IN_STEP
    ]
    order = np.argsort(times)
    lenders = order[np.searchsorted(times[order], times[some] + lag)]
    moved = _with_value(x, "numbers", columns, numbers[lenders][:, columns])
    moved = _with_value(moved, "numbers", layer.time, times[some] + lag)
    slope = meter.change(meter.answers(x), meter.answers(moved)) / lag
    reach = float(f"{span * _MOST_SPANS:.2g}")  # Rounded, or it would give away the earliest row's time.
    return np.stack([slope, np.minimum(slope * reach, meter.largest_change)])


def horizon_of(later: Held, schema: Schema, growth: float) -> float | None:
    """A table that drifts goes on as in a random walk, from these rows' mean horizon."""
    span = float(np.ptp(numbers_in(later.rows, schema, str(schema.time))))
    return span / 2 if span and growth > _DRIFTS else None


def variance_scale(model: BayesianModel) -> float:
    return float(np.prod([stage.factor for stage in model.stages if isinstance(stage, VarianceScale)]))


def keep_costs(
    model: BayesianModel,
    layers: list[ColumnCodes],
    costs: np.ndarray,
    horizon: float | None,
    trend: np.ndarray,
) -> None:
    """The costs are those of the model's answers. The layers add them before its variance scale."""
    scale = variance_scale(model)
    kept = costs / np.array([[1], [scale]])
    for layer in layers:
        layer.costs, layer.horizon = np.nan_to_num(kept).tolist(), horizon
        layer.trend = np.nan_to_num(trend / np.sqrt(scale)).tolist()


def _with_value(x: Any, kind: str, column: int | list[int], value: Any) -> Features:
    changed = (x[kind] if isinstance(x, dict) else x).copy()
    changed[:, column] = value
    return x | {kind: changed} if isinstance(x, dict) else changed


def _costs_of_blanks(meter: Meter, dataset: Dataset, layer: ColumnCodes) -> np.ndarray:
    """The `costs` of `ColumnCodes`, with none yet for a later time."""
    fills, sizes = layer.fills, np.array([len(known) for known in layer.vocabularies])
    count, weights = len(fills["median"]), np.array(fills["weights"])
    filled = np.flatnonzero(fills["is_filled"])
    guessed = np.flatnonzero(weights.any(0)) if weights.size else filled[:0]
    changes: list[tuple[str, int, Any]] = [("numbers", int(column), np.nan) for column in filled]
    changes += [("numbers", column, fills["median"][column]) for column in guessed]
    changes += [("categories", column, _UNKNOWN) for column in range(len(sizes))]
    rows = np.clip(_ROWS_IN_ALL // (len(changes) + 1), _FEWEST_ROWS, _MOST_ROWS)
    train: ArrayRows = dataset.train.in_memory()
    some, periods = _sample(train, np.arange(train.rows), int(rows)), 1
    if time := dataset.schema.time:  # New rows come a period at a time, so the cost is that of the worst.
        some = some[np.argsort(numbers_in(train, dataset.schema, time)[some])]
        periods = int(np.clip(len(some) // _ROWS_OF_A_PERIOD, 1, _PERIODS))
    x = take_rows(train.x, some)
    found = meter.answers(join_rows([x, *(_with_value(x, *change) for change in changes)]))
    found = Answers(*(part.reshape(-1, count_rows(x), *part.shape[1:]) for part in found))
    measured = meter.cost_of_hiding(found.take(0), found.take(slice(1, None)), periods)

    alone, among_others = np.zeros((2, count, *measured.shape[1:]))
    alone[filled], among_others[filled] = measured[: len(filled)], measured[: len(filled)]
    among_others[guessed] = measured[len(filled) : len(filled) + len(guessed)]
    among_others[:, 1] = np.maximum(among_others[:, 1], alone[:, 1])
    blank = measured[len(filled) + len(guessed) :]
    unknown = blank.copy()  # It may be a new one, and the mean of a few known ones is unsure itself.
    unknown[:, 1] *= 1 + 1 / np.maximum(sizes, 1)[:, None]
    return np.concatenate([alone, among_others, blank, unknown, np.zeros((1, *measured.shape[1:]))])
