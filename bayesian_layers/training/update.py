"""Updates a table's model: which new rows are held out, and what the model now counts as seen."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from bayesian_layers._compat.private import layers_of
from bayesian_layers.data import ArrayRows, DataError, Schema
from bayesian_layers.data.copies import group_copies, in_order_of_values, merge_copies
from bayesian_layers.data.roles import exposed_rows, numbers_in
from bayesian_layers.data.rounding import rounded_ranges
from bayesian_layers.data.splitters import splitter_for
from bayesian_layers.model import BayesianModel
from bayesian_layers.model.updating import update
from bayesian_layers.predictive import Threshold
from bayesian_layers.tabular.beyond_range import BeyondRange
from bayesian_layers.tabular.codes import ColumnCodes
from bayesian_layers.training.meter import Meter
from bayesian_layers.training.trial import Held, latest_rows
from bayesian_layers.training.unfamiliar import (
    horizon_of,
    keep_costs,
    predicted_mean,
    unweighted,
    variance_scale,
)

_FEWEST_ROWS, _FEWEST_LATER, _MOST_HELD = 20, 100, 10_000
_RATE = 0.03  # A table's small network bears larger steps than a pretrained one.
_RECENCY = 20.0  # The weight of the latest new row, over that of the earliest.
_HELD, _HELD_FOR_A_THRESHOLD = 0.2, 0.3


def update_table(model: BayesianModel, rows: ArrayRows, *, seed: int = 0) -> list[str]:
    """Does what `model.update` does, and returns notes for the user. If it fails, the model is as it was."""
    schema, notes = model.schema, list[str]()
    assert schema is not None
    rows = exposed_rows(rows, schema, notes.append)
    rows = merge_copies(group_copies(in_order_of_values(rows), is_table=True))
    if rows.rows < _FEWEST_ROWS:
        raise DataError(
            f"Expected at least {_FEWEST_ROWS} different rows, to hold some out; got {rows.rows}."
        )
    has_threshold = any(isinstance(stage, Threshold) for stage in model.stages)
    train, held, how = _split(rows, schema, seed, has_threshold)
    later = None if has_threshold else _later_rows(model, schema, rows)
    scale, before = variance_scale(model), model.network.get_weights()
    with _familiar_with(model, train, rows.y):
        validation = (held.x, held.y) if held.weight is None else (held.x, held.y, held.weight)
        update(model, (train.x, train.y, _weights(train, schema)), validation, None, None, 0, _RATE)
    if not has_threshold:  # A threshold has just been fitted to the costs as they are.
        _renew_costs(model, schema, later, scale)
    pairs = zip(before, model.network.get_weights(), strict=True)
    if all(np.array_equal(old, new) for old, new in pairs if np.ndim(old)):  # A scalar may count the rows.
        outcome = f"Training on {train.rows:,} new rows made it no better, so its weights are as they were."
    else:
        outcome = f"Updated from {train.rows:,} new rows."
    return [*notes, f"{outcome} Another {held.rows:,}, {how}, calibrated it."]


def _split(
    rows: ArrayRows, schema: Schema, seed: int, has_threshold: bool
) -> tuple[ArrayRows, ArrayRows, str]:
    """What a later date adds to the spread carries over from an earlier model, but a guarantee does not.

    So only a guarantee or a threshold takes the latest rows, from which there is most to learn.
    """
    share = min(_HELD_FOR_A_THRESHOLD if has_threshold else _HELD, _MOST_HELD / rows.rows)
    if schema.time and has_threshold:
        later = latest_rows(numbers_in(rows, schema, schema.time), share)
        if share / 2 <= later.mean() <= 2 * share:
            return rows.take(np.flatnonzero(~later)), rows.take(np.flatnonzero(later)), "the latest"
    splitter = splitter_for(schema, seed)
    train, held = splitter.split(group_copies(rows, is_table=True), [round(share * rows.rows)])
    if not train.rows:
        raise DataError("Expected rows of several groups, to hold some out; got one group. Collect more.")
    return (
        train,
        held,
        "of other groups" if splitter.by_subject and rows.subjects is not None else "at random",
    )


@contextlib.contextmanager
def _familiar_with(model: BayesianModel, rows: ArrayRows, targets: np.ndarray) -> Iterator[None]:
    """The rows' times are no longer later ones, nor their numbers out of range. A failure undoes that.

    A limit of the predictions, such as 0, is dropped if any of the `targets` passes it.
    """
    with contextlib.ExitStack() as undo:

        def change(layer: Any, name: str, value: Any) -> None:
            undo.callback(setattr, layer, name, getattr(layer, name))
            setattr(layer, name, value)

        numbers: Any = rows.x.get("numbers") if isinstance(rows.x, dict) else rows.x
        for layer in layers_of(model.network, ColumnCodes):
            ends = [[i, float(np.fmax.reduce(numbers[:, int(i)], initial=end))] for i, end in layer.latest]
            change(layer, "latest", ends)
        for layer in layers_of(model.network, BeyondRange):
            low, high = np.array([list(layer.low), list(layer.high)])
            least, most = rounded_ranges(np.where(high > low, numbers, np.nan))
            change(layer, "low", np.fmin(low, least).tolist())
            change(layer, "high", np.fmax(high, most).tolist())
        if not (likelihood := model.likelihood).is_classification:
            change(likelihood, "support", likelihood.support.admitting(targets))
        yield
        undo.pop_all()


def _weights(rows: ArrayRows, schema: Schema) -> np.ndarray | None:
    """The later a row, the more it counts. The network's bins end with its first dates, and barely tell."""
    if not schema.time:
        return rows.weight
    rank = pd.Series(numbers_in(rows, schema, schema.time)).rank(pct=True).fillna(0.5).to_numpy()
    weight = _RECENCY**rank * (1 if rows.weight is None else rows.weight)
    return np.asarray(weight / weight.mean(), np.float32)


def _later_rows(model: BayesianModel, schema: Schema, rows: ArrayRows) -> Held | None:
    """The model has yet to see them, so its errors there show what a later date now costs."""
    layer = next((one for one in layers_of(model.network, ColumnCodes) if one.costs), None)
    if layer is None or layer.time is None:
        return None
    is_later = numbers_in(rows, schema, str(schema.time)) > dict(map(tuple, layer.latest))[layer.time]
    if schema.groups in schema.columns:  # A new group has a cost of its own.
        groups = rows.x["categories"][:, schema.named("category").index(str(schema.groups))]
        is_later &= np.isin(groups, schema.categories[str(schema.groups)])
    later = rows.take(np.flatnonzero(is_later)[:_MOST_HELD])
    return unweighted(Held(later, predicted_mean(model, later.x))) if later.rows >= _FEWEST_LATER else None


def _renew_costs(model: BayesianModel, schema: Schema, later: Held | None, scale: float) -> None:
    """They are kept before the variance scale, which was `scale`."""
    layers = [layer for layer in layers_of(model.network, ColumnCodes) if layer.costs]
    if not layers:
        return
    costs, horizon = np.array(layers[0].costs) * [[1], [scale]], layers[0].horizon
    if later:
        costs[-1, 1], growth = Meter(model).cost_of_trial(later, later.rows.x)
        horizon = horizon_of(later, schema, growth)
    keep_costs(model, layers, costs, horizon, np.array(layers[0].trend) * np.sqrt(scale))
