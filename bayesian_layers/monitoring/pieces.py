"""Brings a batch, through a model or as logged responses, to NumPy, a bounded number of rows at a time."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
import tensorflow as tf

from bayesian_layers._inputs.batch import Batch, pieces, slice_rows
from bayesian_layers._inputs.signature import to_array
from bayesian_layers._inputs.sources import is_stream
from bayesian_layers._inputs.weights import spread
from bayesian_layers.calibration.conformal.regions import Conformal
from bayesian_layers.evaluation.logs import read_responses
from bayesian_layers.evaluation.responses import Responses
from bayesian_layers.likelihoods import Bernoulli, Likelihood
from bayesian_layers.model import access
from bayesian_layers.model.fronts import Front
from bayesian_layers.model.held_out import require_end
from bayesian_layers.model.stamps import digest
from bayesian_layers.monitoring.columns import Columns, columns_in
from bayesian_layers.predictive import Predictive

LEVEL = 0.9  # Of a regression's intervals, where none are served.
_NORMAL_DEVIATIONS = 1.6449
_ROWS_AT_ONCE, _VALUES_AT_ONCE = 2**14, 2**19
_ROWS_PARSED_AT_ONCE = 2**15
_LEAST_PROBABILITY = 1e-12


@dataclasses.dataclass
class Piece:
    """Some rows of a batch. All but the first five fields are None without labels.

    Attributes:
        inputs: as the network takes them.
        hidden: the network's hidden layers by their places, if they were asked for.
        present: the positions that are no padding, `[rows, ...]`.
        counted: those of them that have a label.
        targets: in the form of `Responses.targets`.
        nll: `[rows]`; None for a regression's logged responses, which do not say what the distribution is.
        covered: whether the set or the interval holds the target.
    """

    answers: Responses
    present: np.ndarray
    inputs: Any = None
    columns: Columns = dataclasses.field(default_factory=dict)
    hidden: dict[int, np.ndarray] = dataclasses.field(default_factory=dict)
    counted: Any = None
    targets: Any = None
    nll: np.ndarray | None = None
    covered: np.ndarray | None = None

    @property
    def has_label(self) -> np.ndarray:
        """`[rows]`."""
        counted = np.zeros(len(self.present), bool) if self.counted is None else self.counted
        return counted.reshape(len(counted), -1).sum(1) > 0


def row_means(values: np.ndarray, where: np.ndarray) -> np.ndarray:
    """Over each row's positions at which `where` is True."""
    kept, where = (one.reshape(len(one), -1) for one in (np.where(where, values, 0), where))
    return kept.sum(1, dtype=np.float64) / np.maximum(where.sum(1), 1)


def _entries(answers: Responses) -> tuple[int, ...]:
    return (
        answers.class_probabilities.shape[:-1] if answers.is_classification else answers.arrays["mean"].shape
    )


def _labelled(piece: Piece, targets: np.ndarray, counted: np.ndarray) -> Piece:
    """Scores all that the answers themselves allow."""
    arrays, covered, nll = piece.answers.arrays, None, None
    if piece.answers.is_classification:
        logs = np.log(np.maximum(piece.answers.class_probabilities, _LEAST_PROBABILITY))
        nll = -np.where(counted, (targets * logs).sum(-1), 0).reshape(len(logs), -1).sum(1)
        if "prediction_set" in arrays:
            covered = (arrays["prediction_set"].reshape(targets.shape) * targets).sum(-1)
    elif {"lower", "upper"} <= arrays.keys():
        covered = (arrays["lower"] <= targets) & (targets <= arrays["upper"])
    elif "variance" in arrays:
        covered = abs(targets - arrays["mean"]) <= _NORMAL_DEVIATIONS * np.sqrt(arrays["variance"])
    return dataclasses.replace(piece, counted=counted, targets=targets, nll=nll, covered=covered)


@dataclasses.dataclass
class Logged:
    """Reads logged responses. A row that the export refused has NaN for answers, and counts as a blank."""

    output: str | None
    classes: Sequence[Any] | None

    def read(self, x: Any, y: Any, *, hidden: bool = False) -> Iterator[Piece]:
        responses = read_responses(x, output=self.output, classes=self.classes)
        targets = None if y is None else responses.targets(y)
        for start in range(0, len(responses), _ROWS_PARSED_AT_ONCE):
            answers = responses.take(rows := slice(start, start + _ROWS_PARSED_AT_ONCE))
            piece = Piece(answers, np.ones(_entries(answers), bool))
            if targets is not None:
                counted = ~np.isnan(targets[rows]).reshape(*piece.present.shape, -1).any(-1)
                counted[~answers.answered] = False
                piece = _labelled(piece, targets[rows], counted)
            yield piece


class Predicted:
    """Runs a model. One without a seed runs with 0, as its exports do."""

    def __init__(self, front: Front, output: str | None) -> None:
        self.front, self.model, self._name = front, front.model, access.output_name(front.model, output)

    @property
    def _guarantee(self) -> Conformal | None:
        own = (stage for stage in self.model.stages if (stage.output or "") == self._name)
        return next((stage for stage in own if isinstance(stage, Conformal)), None)

    def fingerprint(self) -> dict[str, str]:
        """Of each part of the model that bears on what is watched."""
        stamp, stage = access.stamp_of(self.model, self._name), self._guarantee
        return {
            "weights": stamp.weights,
            "recalibration": stamp.recalibration,
            "draws": repr((stamp.noise, stamp.seed or 0, stamp.samples, stamp.dropout)),
            "guarantee": digest(stage and stage.get_config()),
        }

    def read(self, x: Any, y: Any, *, hidden: bool = False) -> Iterator[Piece]:
        access.require_fitted(self.model, self.model.stages)
        for batch in self._batches(x, y):
            for part in pieces(batch, access.rows_at_once(self.model, batch.x)):
                yield self._piece(part.for_output(self._name), hidden)

    def read_checked(self, inputs: np.ndarray) -> Iterator[Piece]:
        """Of one input that is already in the network's own form."""
        size = min(access.rows_at_once(self.model, inputs), max(_VALUES_AT_ONCE // inputs[0].size, 1))
        return (self._piece(Batch(tf.constant(part)), True) for part in pieces(inputs, size))

    def _batches(self, x: Any, y: Any) -> Iterator[Batch]:
        reader = access.reader_of(self.model)
        if is_stream(x) and not hasattr(x, "columns"):
            require_end(x)
            yield from reader.read(x, y, labelled=False).batches()
            return
        for rows, targets in self._parsed(x, y):
            values = sum(int(np.prod(part.shape[1:])) for part in tf.nest.flatten(rows))
            size = int(np.clip(_VALUES_AT_ONCE // max(values, 1), 1, _ROWS_AT_ONCE))
            has_label = np.zeros(1, bool) if targets is None else _has_label(targets)
            if has_label.any():
                kept = slice(None) if has_label.all() else has_label
                given = (
                    self.front.targets(_typed(targets[kept])) if isinstance(targets, np.ndarray) else targets
                )
                yield from reader.read(slice_rows(rows, kept), given).batches(size)
            if not has_label.all():
                rest = slice_rows(rows, ~has_label) if has_label.any() else rows
                yield from reader.read(rest, labelled=False).batches(size)

    def _parsed(self, x: Any, y: Any) -> Iterator[tuple[Any, Any]]:
        """A long table is parsed in parts, so that no second copy of it is made."""
        signature = access.reader_of(self.model).signature
        y = y if y is None or self._name else to_array(self.front.in_order(y))
        is_long = len(getattr(x, "shape", ())) == 2 and not self._name and x.shape[0] > _ROWS_PARSED_AT_ONCE
        whole = None if is_long else signature.arrays(self.front.inputs(x))
        count = x.shape[0] if is_long else len(tf.nest.flatten(whole)[0])
        if isinstance(y, np.ndarray) and y.shape[:1] != (count,):
            raise ValueError(f"Expected a label for each of {count:,} rows. Received: shape {y.shape}")
        if not is_long:
            yield whole, y
            return
        for start in range(0, count, _ROWS_PARSED_AT_ONCE):
            rows = slice(start, start + _ROWS_PARSED_AT_ONCE)
            yield (
                signature.arrays(self.front.inputs(getattr(x, "iloc", x)[rows])),
                None if y is None else y[rows],
            )

    def _from_summary(self, inputs: Any) -> Piece | None:
        """The quick way, by one compiled call. None for outputs that may have padding or an origin."""
        likelihood = access.likelihoods_of(self.model)[self._name]
        if self._name or likelihood.has_origin or len(access.output_shape(self.model)) > 2:
            return None
        summary = access.served_summary(self.model, inputs)
        arrays = {key: summary[key].numpy() for key in ("mean", "variance")}
        answers = Responses(arrays, _kind(likelihood))
        return Piece(answers, np.ones(_entries(answers), bool), inputs, columns_in(self.front, inputs))

    def _piece(self, batch: Batch, with_hidden: bool) -> Piece:
        if batch.y is None and not with_hidden and (quick := self._from_summary(batch.x)):
            return quick
        predictive, hidden = access.served_predictive(
            self.model, batch.x, self._name, with_hidden=with_hidden
        )
        likelihood, shape = predictive.likelihood, predictive.mean.shape
        arrays = {"mean": predictive.mean}
        if not likelihood.is_classification:
            arrays["variance"] = predictive.variance
        if batch.y is not None and (stage := self._guarantee):
            arrays |= stage.outputs_for(predictive, batch.x)
        answers = Responses({key: np.asarray(values) for key, values in arrays.items()}, _kind(likelihood))
        entries = _entries(answers)

        def positions(weight: Any) -> np.ndarray:
            return np.broadcast_to(weight is None or spread(weight, len(entries)).numpy() > 0, entries)

        piece = Piece(
            answers,
            positions(predictive.mask),
            batch.x,
            columns_in(self.front, batch.x),
            {place: values.numpy() for place, values in hidden.items()},
        )
        if batch.y is None:
            return piece
        targets, counted = likelihood.targets(batch.y, shape), positions(batch.masked_weight(predictive.mask))
        if likelihood.is_classification:
            return _labelled(piece, likelihood.class_probabilities(targets).numpy(), counted)
        piece = _labelled(piece, targets.numpy(), counted)
        piece.nll = -predictive.log_prob(batch.y, sample_weight=counted).numpy().astype(np.float64)
        if "lower" not in arrays:
            piece.covered = _in_central_interval(predictive, targets)
        return piece


def _kind(likelihood: Likelihood) -> Any:
    if not likelihood.is_classification:
        return "regression"
    return "bernoulli" if isinstance(likelihood, Bernoulli) else "categorical"


def _in_central_interval(predictive: Predictive, targets: tf.Tensor) -> np.ndarray:
    """As by `interval`, with no search for its ends. An end may have a mass of its own, as a count has."""
    just_below = targets - tf.maximum(abs(targets) * 2e-7, 1e-30)
    tail = (1 - LEVEL) / 2
    return ((predictive.cdf(targets) >= tail) & (predictive.cdf(just_below) < 1 - tail)).numpy()


def _has_label(y: Any) -> np.ndarray:
    if not isinstance(y, np.ndarray):
        return np.ones(1, bool)
    missing = pd.isna(y)
    if y.dtype.kind in "OU":
        missing = missing | (np.where(missing, "", y) == "")
    return ~missing.reshape(len(y), -1).all(1)


def _typed(y: np.ndarray) -> np.ndarray:
    """Numbers that were objects only because some were None."""
    return np.array(y.tolist()) if y.dtype == object and not isinstance(y.flat[0], str) else y
