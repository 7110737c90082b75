"""Reads the reference rows once, and keeps only summaries of them."""

import dataclasses
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from bayesian_layers.data.schema import Schema
from bayesian_layers.monitoring import outcomes
from bayesian_layers.monitoring.alarm import Alarm
from bayesian_layers.monitoring.columns import column_signals
from bayesian_layers.monitoring.damage import GROUPS, Sample, damaged
from bayesian_layers.monitoring.estimate import ErrorModel, Rows, ShiftModel
from bayesian_layers.monitoring.features import FeatureSummary
from bayesian_layers.monitoring.outcomes import Figures, Values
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


def read_reference(
    source: Logged | Predicted, x: Any, y: Any, *, rate: float, tolerance: float, ignore: Collection[Any]
) -> Reference:
    """Each of the two alarms gets half of `rate`."""
    schema = source.model.schema if isinstance(source, Predicted) else None
    random, figures = np.random.default_rng(0), Figures()
    rows, sample = _Rows(), Sample(random)
    wants_hidden = isinstance(source, Predicted) and not (schema and schema.kind == "table")
    for piece in source.read(x, y, hidden=wants_hidden):
        rows.add(piece)
        if piece.has_label.any():
            figures.add(piece)
        if wants_hidden:
            sample.add(piece)
    answers, columns, hidden, failures = map(
        _joined, (rows.answers, rows.columns, rows.hidden, rows.failures)
    )
    claims, errors = answers[outcomes.CLAIM], np.concatenate(rows.errors)
    _require_enough(len(claims), "rows")
    if y is not None:
        _require_enough(figures.rows, "labels")
    error_model: ErrorModel | ShiftModel = ErrorModel.fit(claims, errors, piece.answers.is_classification)

    of_columns = column_signals(columns, schema, ignore)
    names = {f"column {place}": name for place, name in enumerate(of_columns)}
    signals: dict[str, Signal] = dict(zip(names, of_columns.values(), strict=True))
    values = {key: columns[name] for key, name in names.items()}
    # What may change freely, such as a date, changes the answers too.
    is_steady = len(of_columns) == len(columns) and not any(
        isinstance(s, Blanks | Dates) for s in signals.values()
    )
    if is_steady or not signals:
        classes = _class_names(source, schema, piece)
        signals |= {name: outcomes.answer_signal(one, classes) for name, one in answers.items()}
        values |= answers

    features, shape = None, sample.image_shape()
    are_features_needed = shape or not columns or len(tf.nest.flatten(piece.inputs)) > 1
    if hidden and is_steady and are_features_needed and len(claims) >= _FEWEST_FOR_FEATURES:
        # Rows are nearer to a summary of themselves than new ones are, so new ones are compared with the rest.
        is_summarised = random.permutation(len(claims)) < min(len(claims) // 2, FeatureSummary.MOST_ROWS)
        features = FeatureSummary.of({place: one[is_summarised] for place, one in hidden.items()})
        found = features.values(hidden)
        signals |= {name: Numbers.of(one[~is_summarised], resolution=1e-4) for name, one in found.items()}
        values = {name: one[~is_summarised] for name, one in (values | found).items()}
        is_usable = ~is_summarised & ~np.isnan(errors)
        has_one_class = piece.answers.is_classification and piece.present[0].size == 1
        if (
            shape
            and has_one_class
            and isinstance(source, Predicted)
            and is_usable[sample.rows].sum() >= FEWEST_ROWS
        ):
            labels, classes = np.concatenate(rows.labels), piece.answers.class_probabilities.shape[-1]
            clean = Rows(claims, features.distances(found), np.concatenate(rows.chosen), errors).take(
                is_usable
            )
            kept = is_usable[sample.rows]
            sets = _damaged_sets(
                source, features, sample.inputs[kept], labels[sample.rows[kept]], shape, random
            )
            error_model = ShiftModel.fit(
                clean, list(sets), np.bincount(labels[labels >= 0], minlength=classes)
            )

    options = {"rate": rate / 2, "tolerance": tolerance}
    errors_alarm = None
    if figures.rows >= FEWEST_ROWS:
        of_failures = outcomes.failure_signals(failures, piece.answers.is_classification)
        errors_alarm = Alarm.of(of_failures, failures, **options)
    inputs = Alarm.of(signals, values, num_tracks=2, **options)
    return Reference(form_of(piece), names, features, error_model, inputs, errors_alarm, figures.result())


def _damaged_sets(
    source: Predicted,
    features: FeatureSummary,
    inputs: np.ndarray,
    labels: np.ndarray,
    shape: tuple[int, ...],
    random: np.random.Generator,
) -> Iterator[Rows]:
    """What the model makes of some of these images under each kind and strength of damage."""
    for group in range(GROUPS):
        chosen = random.permutation(len(inputs))[:_DAMAGED_ROWS]
        images = damaged(inputs[chosen].reshape(-1, *shape), group, random).reshape(-1, *inputs.shape[1:])
        found = [
            estimate_rows(piece, features.values(piece.hidden), features)
            for piece in source.read_checked(images)
        ]
        claims, distances, answers = (np.concatenate(part) for part in list(zip(*found, strict=True))[:3])
        yield Rows(claims, distances, answers, (answers != labels[chosen]).astype(float))


def estimate_rows(piece: Piece, values: Values, features: FeatureSummary | None) -> Rows:
    """What the estimate reads of the rows that were answered."""
    claims = values[outcomes.CLAIM] if outcomes.CLAIM in values else outcomes.claimed_error(piece)
    distances = features.distances(values) if features else np.zeros((len(claims), 0))
    return Rows(claims, distances, _first_class(piece), np.full(len(claims), np.nan)).take(
        piece.answers.answered
    )


def _first_class(piece: Piece, targets: np.ndarray | None = None) -> np.ndarray:
    """Each row's answer or label, where it has just one."""
    if not piece.answers.is_classification:
        return np.zeros(len(piece.present), int)
    values = piece.answers.class_probabilities if targets is None else targets
    return values.reshape(len(values), -1, values.shape[-1])[:, 0].argmax(1)


@dataclasses.dataclass
class _Rows:
    """The values of the reference's rows, a piece at a time."""

    answers: list[Values] = dataclasses.field(default_factory=list)
    columns: list[Values] = dataclasses.field(default_factory=list)
    hidden: list[dict[int, np.ndarray]] = dataclasses.field(default_factory=list)
    failures: list[Values] = dataclasses.field(default_factory=list)
    errors: list[np.ndarray] = dataclasses.field(default_factory=list)
    chosen: list[np.ndarray] = dataclasses.field(default_factory=list)
    labels: list[np.ndarray] = dataclasses.field(default_factory=list)

    def add(self, piece: Piece) -> None:
        self.answers.append(outcomes.answer_values(piece))
        self.columns.append(piece.columns)
        self.hidden.append({place: piece.hidden[place] for place in FeatureSummary.places(piece.hidden)})
        if (has_label := piece.has_label).any():
            self.failures.append(outcomes.failure_values(piece))
        self.chosen.append(_first_class(piece))
        self.labels.append(np.where(has_label, _first_class(piece, piece.targets), -1))
        self.errors.append(
            np.where(has_label, outcomes.actual_error(piece) if has_label.any() else 0, np.nan)
        )


def _joined(parts: Sequence[dict[Any, np.ndarray]]) -> dict[Any, np.ndarray]:
    return {key: np.concatenate([part[key] for part in parts]) for key in (parts[0] if parts else ())}


def _require_enough(count: int, what: str) -> None:
    if count < FEWEST_ROWS:
        raise ValueError(
            f"Expected a reference of at least {FEWEST_ROWS} {what}, and better a thousand; got {count}."
        )


def _class_names(source: Logged | Predicted, schema: Schema | None, piece: Piece) -> list[str]:
    given = source.classes if isinstance(source, Logged) else schema and schema.class_names
    return list(map(str, given or range(piece.answers.arrays["mean"].shape[-1])))
