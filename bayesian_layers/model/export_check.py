"""Runs an exported file on some rows, compares it with `predict`, and scores both where there are labels."""

import collections
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bayesian_layers._inputs.batch import Batch, pieces
from bayesian_layers._inputs.sources import Data
from bayesian_layers.export import NotPortable
from bayesian_layers.export.comparison import Answers, Comparison, Limits
from bayesian_layers.metrics import (
    ExpectedCalibrationError,
    NegativeLogLikelihood,
    RegressionCalibrationError,
)
from bayesian_layers.model.example_inputs import example_inputs, plain_inputs
from bayesian_layers.model.outputs import output_key

Run = Callable[[dict[str, np.ndarray]], Answers]  # A file in its runtime, from named inputs to named outputs.

_LOST_COVERAGE = 0.02  # A file may cover this much less than the model, or as much less as chance explains.


class ExportCheck:
    """Checks one file.

    Args:
        spec: the file's inputs, as named `TensorSpec`s.
        data: the user's rows, if there are any.
    """

    def __init__(self, model: Any, spec: Any, data: Data | None, limits: Limits) -> None:
        self._model, self._spec, self._data = model, spec, data
        self._likelihoods = model._outputs.likelihoods
        origins = {
            output_key(name, ""): likelihood.origin
            for name, likelihood in self._likelihoods.items()
            if not likelihood.is_classification
        }
        self._comparison = Comparison(limits, origins)
        self._covered: dict[str, list[np.ndarray]] = collections.defaultdict(list)

    @property
    def rows(self) -> int:
        """How many have been compared."""
        return self._comparison.rows

    def compare(self, run: Run, level: float | None = None) -> None:
        """On the user's rows, or else on the first of the made-up ones that the model answers.

        Args:
            level: of the central interval that the file returns, if it does.
        """
        specs = tf.nest.flatten(self._spec)
        if self._data is None:
            guesses = example_inputs(self._model, specs)
            self._compare_first(
                run, specs, guesses, lambda parts: tf.nest.pack_sequence_as(self._spec, parts), level
            )
            return
        for batch in self._batches():
            own, found = self._summary(batch.x, level), _answer(run, specs, self._as_requested(batch.x))
            self._comparison.add(own, found)
            if batch.y is not None:
                self._count_covered(batch, own, found)

    def compare_behind(self, run: Run, specs: Sequence[tf.TensorSpec], preprocessor: Any) -> None:
        """For a signature that is a preprocessor and then the model."""

        def preprocess(parts: list[np.ndarray]) -> Any:
            return preprocessor(*tf.nest.pack_sequence_as(preprocessor.input_signature, parts))

        self._compare_first(run, specs, plain_inputs(specs), preprocess)

    def _compare_first(
        self,
        run: Run,
        specs: Sequence[tf.TensorSpec],
        guesses: Iterable[Any],
        to_inputs: Callable[..., Any],
        level: float | None = None,
    ) -> None:
        for parts in guesses:
            try:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")  # Those of unseen groups would not be of the user's rows.
                    own = self._summary(self._model._reader.signature.checked(to_inputs(parts)), level)
            except (ValueError, tf.errors.OpError):
                continue
            before = self.rows
            self._comparison.add(own, _answer(run, specs, parts))
            if self.rows > before:
                return

    def verdict(self) -> dict[str, float]:
        """Raises if the file is too far from the model; otherwise returns how far it is."""
        self._comparison.require_agreement()
        report = {"largest_difference": self._comparison.largest_difference}
        for name, parts in self._covered.items():
            own, found, weight = np.concatenate(parts, 1)
            before, after = (float(np.average(one, weights=weight)) for one in (own, found))
            chance = 3 * math.sqrt(np.sum(np.square(weight * (own - found)))) / weight.sum()
            if before - after > max(_LOST_COVERAGE, chance):
                raise NotPortable(
                    f"Its guarantee covers {before:.1%} of the rows, but the file's {after:.1%}."
                )
            report |= {output_key(name, "coverage"): before, output_key(name, "exported_coverage"): after}
        return report

    def scores(self, run: Run) -> dict[str, float]:
        """The NLL and calibration error of the model, and of a file that returns its `numbered` draws."""
        scores: dict[str, keras.Metric] = {}
        for batch in self._batches():
            own = self._own("draws", batch.x)
            found = _answer(run, tf.nest.flatten(self._spec), self._as_requested(batch.x))
            parts = [found.get(f"part_{place}") for place in range(len(tf.nest.flatten(own)))]
            theirs = tf.nest.pack_sequence_as(own, [p if p is None else tf.constant(p) for p in parts])
            for prefix, drawn in ("", own), ("exported_", theirs):
                for name, predictive in self._model._predictor.predictives(drawn).items():
                    rows, is_classes = batch.for_output(name), predictive.likelihood.is_classification
                    calibration = ExpectedCalibrationError if is_classes else RegressionCalibrationError
                    for label, kind in ("nll", NegativeLogLikelihood), ("ece", calibration):
                        key = output_key(name, prefix + label)
                        scores[key] = scores.get(key) or kind()
                        scores[key].update_state(rows.y, predictive, rows.masked_weight(predictive.mask))
        return {key: float(metric.result()) for key, metric in scores.items()}

    def _batches(self) -> Iterator[Batch]:
        assert self._data is not None
        for batch in self._data.batches(None):
            yield from pieces(batch, self._model._outputs.rows_at_once(batch.x, self._model.samples))

    def _own(self, result: str, x: Any, level: float | None = None) -> Any:
        request = self._model._request(result)._replace(jit_compile=False, level=level)
        return self._model._predictor.answer(request, x, tf.constant(self._model.seed or 0, tf.int64))

    def _summary(self, x: Any, level: float | None) -> Answers:
        return {key: values.numpy() for key, values in self._own("summary", x, level).items()}

    def _as_requested(self, x: Any) -> list[Any]:
        """A checked batch's inputs in the user's own units, as a file takes them."""
        parts = tf.nest.flatten(x)
        for place, (origin, scale) in self._model._reader.signature.origins.items():
            parts[place] = tf.cast(parts[place], tf.float64) * scale + origin
        pairs = zip(parts, tf.nest.flatten(self._spec), strict=True)
        return [tf.cast(part, spec.dtype).numpy() for part, spec in pairs]

    def _count_covered(self, batch: Batch, own: Answers, found: Answers) -> None:
        for stage in (stage for stage in self._model.stages if hasattr(stage, "covers_whole_rows")):
            name = stage.output or ""
            rows, likelihood = batch.for_output(name), self._likelihoods[name]
            targets = likelihood.targets(rows.y, tf.TensorShape(own[output_key(name, "mean")].shape))
            hits = np.array([_holds(answers, name, likelihood, targets) for answers in (own, found)])
            weight = rows.masked_weight(self._output_mask(name, batch.x, hits.ndim - 1)).numpy()
            weight = np.broadcast_to(
                weight.reshape(weight.shape + (1,) * (hits.ndim - 1 - weight.ndim)), hits.shape[1:]
            )
            hits, weight = hits.reshape(2, len(weight), -1), weight.reshape(len(weight), -1)
            if stage.covers_whole_rows:
                hits, weight = (hits | (weight == 0)).all(-1), weight.max(-1)
            self._covered[name].append(np.vstack([hits.reshape(2, -1), weight.ravel()]))

    def _output_mask(self, name: str, x: Any, rank: int) -> tf.Tensor | None:
        """Only outputs for each position can have padding."""
        return self._own("draws", x)[name].mask if rank > 1 else None


def numbered(drawn: Any) -> dict[str, tf.Tensor]:
    return {f"part_{place}": part for place, part in enumerate(tf.nest.flatten(drawn)) if part is not None}


def _holds(answers: Answers, name: str, likelihood: Any, targets: tf.Tensor) -> np.ndarray:
    """Whether each target is in its set or its interval."""
    if likelihood.is_classification:
        labels = np.asarray(likelihood.class_probabilities(targets))
        return np.sum(answers[output_key(name, "prediction_set")] * labels, -1) > 0.5
    y = np.asarray(targets, np.float64) + likelihood.origin
    return (answers[output_key(name, "lower")] <= y) & (y <= answers[output_key(name, "upper")])


def _answer(run: Run, specs: Sequence[tf.TensorSpec], parts: Sequence[np.ndarray]) -> Mapping[str, Any]:
    """The file's answer. One that takes a fixed number of rows gets them in turn, the last ones repeated."""
    rows = len(parts[0])
    step = specs[0].shape[0] or rows
    try:
        answers = [
            run(
                {
                    spec.name: part[np.arange(start, start + step) % rows]
                    for spec, part in zip(specs, parts, strict=True)
                }
            )
            for start in range(0, rows, step)
        ]
    except Exception as error:  # Each runtime has its own kinds.
        shapes = ", ".join(str(part.shape) for part in parts)
        raise NotPortable(f"The file fails on inputs of shape {shapes}: {str(error).strip()}") from error
    return {key: np.concatenate([answer[key] for answer in answers])[:rows] for key in answers[0]}
