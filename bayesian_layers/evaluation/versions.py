"""One version of a model, in whatever form it is at hand: a model, an estimator, an export or a log."""

import dataclasses
import functools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bayesian_layers._inputs.batch import pick, unpack
from bayesian_layers._inputs.signature import to_array
from bayesian_layers._inputs.sources import NO_ROWS, is_stream
from bayesian_layers.data.columns.frames import frame_column
from bayesian_layers.data.schema import FILE_NAME, Schema
from bayesian_layers.evaluation.exported import Arrays, Exported, open_export
from bayesian_layers.evaluation.logs import is_responses, output_names, read_arrays, read_responses
from bayesian_layers.evaluation.responses import Responses, as_text, has_text
from bayesian_layers.model.access import likelihoods_of
from bayesian_layers.model.fronts import Front, front_of
from bayesian_layers.model.held_out import batch_predictive, input_batches, require_end

Rows = tuple[Any, Any, Any]  # x, y and the weights.


@dataclasses.dataclass(frozen=True)
class Version:
    """Exactly one of its attributes is set."""

    front: Front | None = None
    export: Exported | None = None
    log: Arrays | None = None

    @classmethod
    def of(cls, given: Any) -> "Version":
        if isinstance(given, str | os.PathLike) and os.path.exists(given):
            path = Path(given)
            path = path / "model.keras" if (path / "model.keras").is_file() else path
            if path.suffix == ".keras":
                front = front_of(keras.models.load_model(path))
                if front.model.schema is None and (path.parent.parent / "run.json").is_file():
                    front.model.schema = (
                        Schema.load(path.parent) if (path.parent / FILE_NAME).exists() else None
                    )
                return cls(front)
            if export := open_export(path):
                return cls(export=export)
            if path.is_dir():
                raise ValueError(
                    f"Expected a SavedModel, or one method's folder of a run; '{path}' is neither."
                )
        return cls(log=read_arrays(given)) if is_responses(given) else cls(front_of(given))

    @property
    def schema(self) -> Schema | None:
        return self.front.model.schema if self.front else self.export.schema if self.export else None

    @property
    def classes(self) -> tuple[Any, ...] | None:
        if self.schema is None or self.schema.task != "classification":
            return None
        if self.front and self.front.classes is not None:
            return tuple(self.front.classes.tolist())
        return self.schema.class_names or None

    def answers(self, x: Any, batch_size: int | None) -> Arrays:
        """What `predict` returns."""
        if self.log is not None:
            return self.log
        if x is None:
            raise ValueError("Expected the rows `x`. Only logged responses can be scored without them.")
        if self.front:
            found = self.front.model.predict(self.front.inputs(x), batch_size, verbose=0)
        else:
            assert self.export is not None
            found = self.export.predict(x, batch_size)
        origin = self.schema.target_origin if self.schema else 0.0
        return found | {
            k: found[k] + np.float64(origin) for k in ("mean", "lower", "upper") if origin and k in found
        }

    def responses(self, answers: Arrays, output: str, x: Any, y: np.ndarray, classes: Any) -> Responses:
        """Of one output, with its classes' labels if they are known, and a model's own `mask`."""
        found = read_responses(answers, output=output, classes=self.classes or classes).named_by(y)
        if self.front and found.arrays["mean"].ndim > 2:
            model = self.front.model
            masks = [
                batch_predictive(model, b, output).mask
                for b in input_batches(model, self.front.inputs(x), None)
            ]
            if masks[0] is not None:
                found.arrays["mask"] = np.concatenate(masks)
        return found

    def without_ignored(self, y: np.ndarray, output: str) -> np.ndarray:
        """NaN for the labels that its likelihood leaves out."""
        likelihood = likelihoods_of(self.front.model)[output] if self.front else None
        ignored = getattr(likelihood, "ignore_class", None)
        return y if ignored is None or has_text(y) else np.where(y == ignored, np.nan, y)


def batches_of(x: Any, y: Any, sample_weight: Any) -> Iterator[Rows]:
    """A data set's batches, read once, so that a shuffled one is the same for all; or arrays as they are."""
    if not is_stream(x):
        yield x, y, frame_column(x, sample_weight) if isinstance(sample_weight, str) else sample_weight
        return
    if y is not None or sample_weight is not None:
        raise ValueError(
            "Expected a data set to yield its own targets and weights, not `y` or `sample_weight`."
        )
    require_end(x)
    element = None
    for element in (x[i] for i in range(len(x))) if isinstance(x, keras.utils.PyDataset) else x:
        yield unpack(element)[:3]
    if element is None:
        raise ValueError(NO_ROWS)


def joined(batches: Sequence[Rows]) -> Rows:
    if len(batches) == 1:
        return batches[0]
    return tf.nest.map_structure(lambda *parts: None if parts[0] is None else np.concatenate(parts), *batches)


def outputs_to_score(names: Sequence[Sequence[str]], output: str | None) -> list[str]:
    """The one asked for, or all those that every version has."""
    shared = [name for name in names[0] if all(name in others for others in names)]
    if not shared or (output is not None and output not in shared):
        found = " and ".join(str([name or None for name in own]) for own in names)
        raise ValueError(f"Expected an `output` that is among {found}. Received: {output!r}")
    return shared if output is None else [output]


def own_targets(values: Any, output: str, *, needed: bool = True) -> Any:
    """One output's targets, or its weights."""
    if output and hasattr(values, "columns"):
        values = {name: values[name] for name in values.columns}
    if needed and (pick(values, output) is None or (output and isinstance(values, list | tuple))):
        raise ValueError(
            "Expected the targets `y`" + f", as a dict with the key {output!r}" * bool(output) + "."
        )
    return pick(values, output)


def served(
    versions: Sequence[Version],
    rows: Rows,
    output: str | None,
    classes: Sequence[Any],
    batch_size: int | None,
) -> Iterator[tuple[str, list[Responses], np.ndarray, Any]]:
    """For each output: its name, each version's responses, the targets and the weights."""
    x, y, weight = rows
    y = next((version.front.in_order(y) for version in versions if version.front), y)
    answers = [version.answers(x, batch_size) for version in versions]
    for name in outputs_to_score(list(map(output_names, answers)), output):
        given = to_array(own_targets(y, name))
        targets = functools.reduce(lambda y, one: one.without_ignored(y, name), versions, given)
        found = [
            version.responses(own, name, x, targets, labels)
            for version, own, labels in zip(versions, answers, classes, strict=True)
        ]
        if _holds_numbers(versions, found, classes, targets):
            found = [Responses(_without_names(one.arrays), one.kind) for one in found]
        yield name, found, targets, own_targets(weight, name, needed=False)


def _without_names(arrays: Arrays) -> Arrays:
    return {key: value for key, value in arrays.items() if key != "prediction"}


def _holds_numbers(
    versions: Sequence[Version], found: Sequence[Responses], classes: Sequence[Any], y: np.ndarray
) -> bool:
    """Whether y holds class numbers, as a model's does, although the classes have labels."""
    labels = [list(map(as_text, one.classes)) for one in found if one.classes]
    if not labels or has_text(y) or any(given is not None for given in classes):
        return False
    if any(version.front and version.front.is_estimator for version in versions):
        return False
    if any(own[: len(other)] != other[: len(own)] for own in labels for other in labels):
        return False  # A number would be another class for each.
    if all(version.front for version in versions):
        return True
    known = {label for own in labels for label in own}
    return not set(map(as_text, np.unique(y[y == y]))) <= known
