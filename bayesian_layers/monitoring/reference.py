"""Reads the reference rows once, and keeps only summaries of them."""

import collections
import dataclasses
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from bayesian_layers.data.schema import Schema
from bayesian_layers.monitoring import outcomes
from bayesian_layers.monitoring.alarm import Alarm
from bayesian_layers.monitoring.columns import column_signals
from bayesian_layers.monitoring.damage import KINDS, STRENGTHS, Kind, damaged
from bayesian_layers.monitoring.estimate import AnsweredRows, ErrorModel, ShiftModel
from bayesian_layers.monitoring.features import FeatureSummary
from bayesian_layers.monitoring.image_sample import ImageSample
from bayesian_layers.monitoring.outcomes import CLAIM, Figures, Values
from bayesian_layers.monitoring.pieces import Logged, Piece, Predicted
from bayesian_layers.monitoring.signals import Blanks, Dates, Numbers, Signal

FEWEST_ROWS = 30
_FEWEST_FOR_FEATURES = 100
_DAMAGED_ROWS = 100  # Of each kind and strength.


@dataclasses.dataclass(eq=False)
class Reference:
    """All that a monitor knows of the rows that it compares with.

    Attributes:
        form: of the answers, which logged responses must keep.
        columns: the name or place of each watched column, by its signal's name.
        errors: None if too few rows had labels.
        figures: as `Check.measured`.
    """

    form: str
    columns: dict[str, Any]
    features: FeatureSummary | None
    error_model: ErrorModel | ShiftModel
    inputs: Alarm
    errors: Alarm | None
    figures: dict[str, float]


def form_of(piece: Piece) -> str:
    served = [key for key in ("variance", "lower", "upper", "prediction_set") if key in piece.answers.arrays]
    served = [key for key in served if key != "variance" or not piece.answers.is_classification]
    return f"{piece.answers.kind} of width {piece.answers.arrays['mean'].shape[-1]}, with {['mean', *served]}"


def input_values(piece: Piece, columns: dict[str, Any], features: FeatureSummary | None) -> Values:
    """The value of each signal of `inputs` that there may be."""
    found = {key: piece.columns[name] for key, name in columns.items()} | outcomes.answer_values(piece)
    return found | (features.values(piece.hidden) if features else {})


def answered_rows(piece: Piece, values: Values, features: FeatureSummary | None) -> AnsweredRows:
    """What the estimate reads, given the piece's `input_values`."""
    count = len(piece.present)
    distances = features.distances(values) if features else np.zeros((count, 0))
    rows = AnsweredRows(values[CLAIM], distances, outcomes.first_class(piece), np.full(count, np.nan))
    return rows.take(piece.answers.answered)


class _Gathered:
    """The values of all the reference's rows, while its summaries are made."""

    def __init__(self, pieces: Iterable[Piece], random: np.random.Generator) -> None:
        self.figures, self.sample = Figures(), ImageSample(random)
        parts: dict[str, list[dict[Any, np.ndarray]]] = collections.defaultdict(list)
        for piece in pieces:
            parts["answers"].append(outcomes.answer_values(piece))
            parts["columns"].append(piece.columns)
            parts["hidden"].append({at: piece.hidden[at] for at in FeatureSummary.places(piece.hidden)})
            errors, labels = np.zeros(1), np.zeros(1, int)
            if (has_label := piece.has_label).any():
                self.figures.add(piece)
                parts["failures"].append(outcomes.failure_values(piece))
                errors, labels = outcomes.actual_error(piece), outcomes.first_class(piece, piece.targets)
            known = {"errors": np.where(has_label, errors, np.nan), "labels": np.where(has_label, labels, -1)}
            parts["outcomes"].append(known | {"classes": outcomes.first_class(piece)})
            if piece.hidden:
                self.sample.add(piece)
            self.last = piece
        self.answers, self.columns, self.hidden, self.failures, joined = (
            {key: np.concatenate([one[key] for one in parts[name]]) for key in next(iter(parts[name]), ())}
            for name in ("answers", "columns", "hidden", "failures", "outcomes")
        )
        self.count = len(joined.get("errors", ()))
        _require_enough(self.count, "rows")
        self.errors, self.labels, self.classes = joined.values()


def _require_enough(count: int, what: str) -> None:
    if count < FEWEST_ROWS:
        raise ValueError(
            f"Expected a reference of at least {FEWEST_ROWS} {what}, and better a thousand; got {count}."
        )


def read_reference(
    source: Logged | Predicted, x: Any, y: Any, *, rate: float, tolerance: float, ignore: Collection[Any]
) -> Reference:
    """Each of the two alarms gets half of `rate`."""
    schema, random = source.model.schema if isinstance(source, Predicted) else None, np.random.default_rng(0)
    rows = _Gathered(source.read(x, y, hidden=not (schema and schema.kind == "table")), random)
    if y is not None:
        _require_enough(rows.figures.rows, "labels")
    is_classification = rows.last.answers.is_classification
    error_model: Any = ErrorModel.fit(rows.answers[CLAIM], rows.errors, is_classification)

    of_columns = column_signals(rows.columns, schema, ignore)
    names = {f"column {place}": name for place, name in enumerate(of_columns)}
    signals: dict[str, Signal] = dict(zip(names, of_columns.values(), strict=True))
    values = {key: rows.columns[name] for key, name in names.items()}
    # What may change freely, such as a date, moves the answers and the hidden layers too.
    is_steady = sum(not isinstance(one, Blanks | Dates) for one in signals.values()) == len(rows.columns)
    if is_steady or not signals:
        classes = _class_names(source, schema, rows.last)
        signals |= {name: outcomes.answer_signal(one, classes) for name, one in rows.answers.items()}
        values |= rows.answers

    features, shape = None, rows.sample.image_shape()
    has_more_than_columns = shape or not rows.columns or len(tf.nest.flatten(rows.last.inputs)) > 1
    if rows.hidden and is_steady and has_more_than_columns and rows.count >= _FEWEST_FOR_FEATURES:
        # Rows are nearer to a summary of themselves than new ones are, so only the others are counted.
        is_counted = random.permutation(rows.count) >= min(rows.count // 2, FeatureSummary.MOST_ROWS)
        features = FeatureSummary.of({place: one[~is_counted] for place, one in rows.hidden.items()})
        found = features.values(rows.hidden)
        signals |= {name: Numbers.of(one[is_counted], resolution=1e-4) for name, one in found.items()}
        values = {name: one[is_counted] for name, one in (values | found).items()}
        if shape and is_classification and rows.last.present[0].size == 1 and isinstance(source, Predicted):
            clean = AnsweredRows(rows.answers[CLAIM], features.distances(found), rows.classes, rows.errors)
            error_model = _shift_model(source, rows, features, clean, is_counted, shape) or error_model

    options, errors = {"rate": rate / 2, "tolerance": tolerance}, None
    if rows.figures.rows >= FEWEST_ROWS:
        errors = Alarm.of(
            outcomes.failure_signals(rows.failures, is_classification), rows.failures, **options
        )
    inputs = Alarm.of(signals, values, num_tracks=2, **options)
    return Reference(form_of(rows.last), names, features, error_model, inputs, errors, rows.figures.result())


def _shift_model(
    source: Predicted,
    rows: _Gathered,
    features: FeatureSummary,
    clean: AnsweredRows,
    is_counted: np.ndarray,
    shape: tuple[int, ...],
) -> ShiftModel | None:
    """From what the model makes of the images under each kind and strength of damage. It needs labels."""
    is_usable, sample, random = is_counted & (rows.labels >= 0), rows.sample, np.random.default_rng(0)
    if len(usable := np.flatnonzero(is_usable[sample.rows])) < FEWEST_ROWS:
        return None

    def under(kind: Kind, strength: float) -> AnsweredRows:
        chosen = random.permutation(usable)[:_DAMAGED_ROWS]
        images = damaged(sample.inputs[chosen].reshape(-1, *shape), kind, strength, random)
        pieces = source.read_checked(images.reshape(-1, *sample.inputs.shape[1:]))
        found = AnsweredRows.joined(
            [answered_rows(one, input_values(one, {}, features), features) for one in pieces]
        )
        return found._replace(errors=(found.answers != rows.labels[sample.rows[chosen]]).astype(float))

    classes = rows.last.answers.class_probabilities.shape[-1]
    kinds = [[under(kind, strength) for strength in STRENGTHS] for kind in KINDS]
    return ShiftModel.fit(
        clean.take(is_usable), kinds, np.bincount(rows.labels[rows.labels >= 0], None, classes)
    )


def _class_names(source: Logged | Predicted, schema: Schema | None, piece: Piece) -> list[str]:
    given = source.classes if isinstance(source, Logged) else schema and schema.class_names
    return list(map(str, given or range(piece.answers.arrays["mean"].shape[-1])))
