"""Updates a table's model: which new rows are held out, and what the model now counts as seen."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from bayesian_layers._compat.private import layers_of
from bayesian_layers.calibration.scaling import VarianceScale
from bayesian_layers.data import ArrayRows, DataError, Schema
from bayesian_layers.data.copies import group_copies, in_order_of_values, merge_copies
from bayesian_layers.data.roles import numbers_in, with_exposure
from bayesian_layers.data.splitters import splitter_for
from bayesian_layers.model import BayesianModel
from bayesian_layers.predictive import Threshold
from bayesian_layers.tabular.beyond_range import BeyondRange
from bayesian_layers.tabular.codes import ColumnCodes
from bayesian_layers.training.trial import latest_rows

_FEWEST_ROWS, _MOST_HELD = 20, 10_000
_HELD, _HELD_FOR_A_THRESHOLD = 0.2, 0.3


def update_table(model: BayesianModel, rows: ArrayRows, *, seed: int = 0) -> list[str]:
    """Calls `model.update`, and returns notes for the user. If it fails, the model is as it was."""
    schema, notes = model.schema, list[str]()
    assert schema is not None
    rows = with_exposure(rows, schema, notes.append)
    rows = merge_copies(group_copies(in_order_of_values(rows), is_table=True))
    if rows.rows < _FEWEST_ROWS:
        raise DataError(
            f"Expected at least {_FEWEST_ROWS} different rows, to hold some out; got {rows.rows}."
        )
    has_threshold = any(isinstance(stage, Threshold) for stage in model.stages)
    train, held, how = _split(rows, schema, seed, has_threshold)
    with _familiar_with(model, schema, train):
        validation = (held.x, held.y) if held.weight is None else (held.x, held.y, held.weight)
        model.update(train.x, train.y, sample_weight=train.weight, validation_data=validation)
    return [*notes, f"Updated from {train.rows:,} new rows. Another {held.rows:,}, {how}, calibrated it."]


def _split(
    rows: ArrayRows, schema: Schema, seed: int, has_threshold: bool
) -> tuple[ArrayRows, ArrayRows, str]:
    """What a later date adds to the spread carries over from the first fit, but a guarantee does not.

    So only a guarantee or a threshold takes the latest rows, from which there is most to learn.
    """
    share = min(_HELD_FOR_A_THRESHOLD if has_threshold else _HELD, _MOST_HELD / rows.rows)
    if schema.time and has_threshold:
        later = latest_rows(numbers_in(rows, schema, schema.time), share)
        if share / 2 <= later.mean() <= 2 * share:
            return rows.take(np.flatnonzero(~later)), rows.take(np.flatnonzero(later)), "the latest"
    splitter = splitter_for(schema, seed)
    train, held = splitter.split(rows, [round(share * rows.rows)])
    if not train.rows:
        raise DataError("Expected rows of several groups, to hold some out; got one group. Collect more.")
    return (
        train,
        held,
        "of other groups" if splitter.by_subject and rows.subjects is not None else "at random",
    )


@contextlib.contextmanager
def _familiar_with(model: BayesianModel, schema: Schema, rows: ArrayRows) -> Iterator[None]:
    """The rows' times are no longer later ones, nor their numbers out of range. A failure undoes that."""
    codes = list(layers_of(model.network, ColumnCodes))
    with contextlib.ExitStack() as undo:

        def change(layer: Any, name: str, value: Any) -> None:
            undo.callback(setattr, layer, name, getattr(layer, name))
            setattr(layer, name, value)

        for layer in (layer for layer in codes if layer.time is not None):
            times = numbers_in(rows, schema, str(schema.time))
            change(layer, "present", float(np.nanmax(times, initial=layer.last_learned)))
        for layer in layers_of(model.network, BeyondRange):
            low, high = np.array([list(layer.low), list(layer.high)])
            numbers = rows.x["numbers"] if isinstance(rows.x, dict) else rows.x
            numbers = np.where(high > low, numbers, np.nan)  # The other columns do not count.
            change(layer, "low", np.fmin(low, np.fmin.reduce(numbers)).tolist())
            change(layer, "high", np.fmax(high, np.fmax.reduce(numbers)).tolist())
        before = _variance_scale(model)
        yield
        undo.pop_all()
    for layer in (layer for layer in codes if layer.costs):  # They were measured in the target's units.
        layer.costs = (np.array(layer.costs) * [[1], [before / _variance_scale(model)]]).tolist()


def _variance_scale(model: BayesianModel) -> float:
    return float(np.prod([stage.factor for stage in model.stages if isinstance(stage, VarianceScale)]))
