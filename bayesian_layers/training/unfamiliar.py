"""Measures what it costs not to know an input: a blank, an unknown category, a new group or a later date.

`ColumnCodes` keeps the costs, and widens each row's prediction by those that apply to it.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import special, stats

from bayesian_layers._compat.private import layers_of
from bayesian_layers.calibration.scaling import Temperature, VarianceScale
from bayesian_layers.data import ArrayRows, Dataset, Schema
from bayesian_layers.data.roles import numbers_in
from bayesian_layers.data.rows import Features, count_rows, join_rows, take_rows
from bayesian_layers.likelihoods import Bernoulli
from bayesian_layers.likelihoods.positive import LogLinked, LogNormal, LogNormalByMean
from bayesian_layers.model import BayesianModel
from bayesian_layers.tabular.codes import ColumnCodes
from bayesian_layers.training.class_shares import prior_logits
from bayesian_layers.training.softening import bisect, softening, softening_and_shift
from bayesian_layers.training.trial import Held

_LEVEL = 0.9
_Z = float(special.ndtri((1 + _LEVEL) / 2))
_FEWEST_ROWS, _MOST_ROWS, _ROWS_IN_ALL, _BATCH_SIZE = 32, 512, 16_384, 2048
_UNKNOWN = "\x01"  # No table that has been read holds it.
_DRIFTS = 0.5  # A later date that adds this share of the variance will add more as time goes on.
_GAMMA_MARGIN = 1.2
_PERIODS, _ROWS_OF_A_PERIOD = 6, 60
_LONGEST_LAG, _MOST_SPANS = 0.75, 3  # Times the span of the training rows.
_IN_STEP = 0.9  # The correlation from which another date moves with the time.
_FINER = 4  # So many times as many rows stand for weighted ones.


class _Answers(NamedTuple):
    """Each `[..., rows, targets]`, on the scale of `Likelihood.blurred`. For classes, only probabilities."""

    location: np.ndarray
    variance: np.ndarray

    def take(self, index: Any) -> "_Answers":
        return _Answers(self.location[index], self.variance[index])


def forget_costs(model: BayesianModel) -> list[ColumnCodes]:
    """Returns the layers that keep them."""
    layers = list(layers_of(model.network, ColumnCodes))
    for layer in (layer for layer in layers if layer.costs):
        layer.costs, layer.horizon, layer.trend, layer.prior = [], None, [], []
    return layers


def predicted_mean(model: BayesianModel, x: Features) -> np.ndarray:
    return np.asarray(model.predictive(x, batch_size=_BATCH_SIZE).mean, np.float64)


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
        layer.prior = (prior * _temperature(model)).tolist()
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


def _trend(meter: "Meter", dataset: Dataset, layer: ColumnCodes) -> np.ndarray:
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
    kinds, order = (
        [dataset.schema.columns[name] for name in dataset.schema.named("number", "date")],
        np.argsort(times),
    )
    columns = [
        column
        for column in (int(place) for place, _ in layer.latest)
        if kinds[column] == "number" or pd.Series(times).corr(pd.Series(numbers[:, column])) > _IN_STEP
    ]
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


def _temperature(model: BayesianModel) -> float:
    return float(np.prod([stage.temperature for stage in model.stages if isinstance(stage, Temperature)]))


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


def _costs_of_blanks(meter: "Meter", dataset: Dataset, layer: ColumnCodes) -> np.ndarray:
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
    found = _Answers(*(part.reshape(-1, count_rows(x), *part.shape[1:]) for part in found))
    measured = meter.cost_of_hiding(found.take(0), found.take(slice(1, None)), periods)

    alone, among_others = np.zeros((2, count, *measured.shape[1:]))
    alone[filled], among_others[filled] = measured[: len(filled)], measured[: len(filled)]
    among_others[guessed] = measured[len(filled) : len(filled) + len(guessed)]
    among_others[:, 1] = np.maximum(among_others[:, 1], alone[:, 1])
    blank = measured[len(filled) + len(guessed) :]
    unknown = blank.copy()  # It may be a new one, and the mean of a few known ones is unsure itself.
    unknown[:, 1] *= 1 + 1 / np.maximum(sizes, 1)[:, None]
    return np.concatenate([alone, among_others, blank, unknown, np.zeros((1, *measured.shape[1:]))])


class Meter:
    """Reads a model's answers, and the shift and the variance that would make up for a loss of knowledge."""

    def __init__(self, model: BayesianModel) -> None:
        self._model, self._likelihood = model, model.likelihood
        self._is_logarithmic = isinstance(model.likelihood, LogLinked)
        is_log_normal = isinstance(model.likelihood, LogNormal | LogNormalByMean)
        is_log_normal |= getattr(model.likelihood, "amounts", None) == "log-normal"
        self._is_like_gamma = self._is_logarithmic and not is_log_normal
        # In a logarithm, a greater variance would pile the distribution up at zero.
        self.largest_change = 1.0 if self._is_logarithmic else np.inf
        # Shifts and priors of logits are kept as they are before the temperature.
        self._temperature, layers = _temperature(model), layers_of(model.network, ColumnCodes)
        prior = np.array([list(layer.prior) for layer in layers[:1]]) / self._temperature
        self._has_prior, self._has_labels = bool(prior.size), isinstance(model.likelihood, Bernoulli)
        prior = np.stack([0 * prior[0], prior[0]], -1) if self._has_labels and prior.size else prior
        self._prior = prior if prior.size else np.zeros(1)
        df = getattr(model.likelihood, "df", None) or 0
        # For its variance, a Student-t's interval is narrower than a Normal's.
        self._z = stats.t.ppf((1 + _LEVEL) / 2, df) * np.sqrt(1 - 2 / df) if df >= 4 else _Z

    def answers(self, x: Features) -> _Answers:
        found = self._model.predictive(x, batch_size=_BATCH_SIZE).without_origin()
        mean, variance = np.asarray(found.mean, np.float64), np.asarray(found.variance, np.float64)
        if self._likelihood.is_classification:
            return _Answers(self._probabilities(mean), variance)
        if self._is_logarithmic:
            mean = np.maximum(mean, 1e-30)
            return _Answers(np.log(mean), np.log1p(variance / mean**2))
        return _Answers(mean, variance)

    def _probabilities(self, mean: np.ndarray) -> np.ndarray:
        """`[rows, labels, classes]`."""
        found = np.asarray(self._likelihood.class_probabilities(np.float32(mean)), np.float64)
        return found.reshape(len(found), -1, found.shape[-1])

    def change(self, before: _Answers, after: _Answers) -> np.ndarray:
        """`[targets]`: the root of the variance that would make up for what moved all rows alike."""
        if self._likelihood.is_classification:
            return np.sqrt(softening(before.location[None], after.location, self._prior)[0])
        return np.abs(np.mean(after.location - before.location, 0))

    def cost_of_hiding(self, whole: _Answers, hidden: _Answers, periods: int) -> np.ndarray:
        """`[cases, 2, targets]`, from `hidden` answers for each case. The rows are in order of time."""
        if self._has_prior:
            variance, shift = softening_and_shift(hidden.location, whole.location, self._prior)
            shift = shift[..., 1] - shift[..., 0] if self._has_labels else shift[:, 0] - shift.mean(-1)
            return np.stack(np.broadcast_arrays(shift * self._temperature, variance), 1)
        if self._likelihood.is_classification:
            variance = softening(hidden.location, whole.location, self._prior)
            return np.stack([np.zeros_like(variance), variance], 1)
        moves = whole.location - hidden.location
        if self._is_logarithmic:
            shift = special.logsumexp(whole.location, 0) - special.logsumexp(hidden.location, 1)
            moves -= moves.mean(1, keepdims=True)
        else:
            shift = moves.mean(1)
            moves -= shift[:, None]
        # Where chance makes the zeros, the variance of a logarithm says little of the network's doubt.
        given = whole.variance if self._likelihood.support.closed else hidden.variance
        parts = (np.array_split(values, periods, -2) for values in (moves, whole.variance, given))
        return np.stack([shift, np.max(list(map(self._variance_for, *parts)), 0)], 1)

    def _variance_for(self, moves: np.ndarray, noise: np.ndarray, given: np.ndarray) -> np.ndarray:
        """What must be added to the `given` variance, for a target that has moved and has its own noise."""
        moment = np.mean(moves**2 + noise - given, -2)
        deviation, largest = np.sqrt(noise) + 1e-30, np.max(moves**2 + noise, -2)

        def is_short(added: np.ndarray) -> np.ndarray:
            reach = _Z * np.sqrt(given + np.square(added[..., None, :]))
            inside = special.ndtr((reach - moves) / deviation) - special.ndtr((-reach - moves) / deviation)
            return inside.mean(-2) < _LEVEL - 1e-6

        covering = bisect(is_short, 2 * np.sqrt(largest)) ** 2 * (_Z / self._z) ** 2
        if not self._is_like_gamma:
            return np.maximum(covering, moment)
        # Given a log-normal's great variance, a gamma would pile up at zero. So the factors' own is a bound.
        ratio = np.mean(np.exp(2 * moves), -2) / np.mean(np.exp(moves), -2) ** 2
        bound = (
            _GAMMA_MARGIN * np.log(ratio) + moves.mean(-2) ** 2 + np.maximum(np.mean(noise - given, -2), 0)
        )
        return np.clip(np.maximum(covering, moment), 0, np.maximum(bound, 0))

    def cost_of_trial(self, held: Held, x: Features) -> tuple[np.ndarray, float]:
        """The variance to add to the answers for `x`, and its size beside the variance of familiar rows."""
        y, whole = held.rows.y, self.answers(held.rows.x)
        if self._likelihood.is_classification:
            labels = np.eye(held.mean.shape[-1])[y] if y.ndim == 1 else y
            added = softening(self._probabilities(held.mean)[None], self._probabilities(labels), self._prior)[
                0
            ]
            return added, float(added.max())
        given = whole.variance if x is held.rows.x else self.answers(x).variance
        if self._is_logarithmic:  # A zero has no logarithm, so the final model stands in for the targets.
            least = np.exp(np.minimum(whole.location - 2, np.quantile(whole.location, 0.1, 0)))
            moves = whole.location - np.log(np.maximum(held.mean - self._likelihood.origin, least))
            added = self._variance_for(moves, whole.variance, whole.variance if y.min() == 0 else given)
        else:
            errors = y - held.mean
            added = np.maximum(np.quantile(np.square(errors / self._z) - given, _LEVEL, 0), 0)
        usual = np.median(whole.variance, 0)
        return added, float(np.max((added + np.median(given, 0)) / usual - 1))
