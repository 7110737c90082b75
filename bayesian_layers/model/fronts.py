"""Lets a function take a `BayesianModel` or a fitted estimator, with frames, labels and column names."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import numpy as np
import pandas as pd
import scipy.sparse
import tensorflow as tf

from bayesian_layers._inputs.sources import is_stream
from bayesian_layers.data.columns.description import Features
from bayesian_layers.data.columns.frames import frame_column, frame_inputs
from bayesian_layers.data.columns.new_rows import is_packed
from bayesian_layers.data.columns.spelling import match_spelling
from bayesian_layers.data.errors import listed
from bayesian_layers.data.schema import Schema
from bayesian_layers.model.access import require_model
from bayesian_layers.model.bayesian_model import BayesianModel

R = TypeVar("R")

_KEPT = "_front"  # The attribute in which an object keeps the front of its `__init__`.


@dataclasses.dataclass(frozen=True, eq=False)
class Front:
    """A model, and how its user writes rows and targets. For a model without a `schema` nothing is changed.

    Attributes:
        is_estimator: an estimator's arrays are raw tables, and its `y` holds labels. A model's arrays are
            its inputs, and its `y` holds class numbers unless it is text.
        classes: an estimator's labels, in the order of the model's outputs.
    """

    model: BayesianModel
    is_estimator: bool = False
    classes: np.ndarray | None = None

    @property
    def _table(self) -> Schema | None:
        schema = self.model.schema
        return schema if schema and schema.kind == "table" else None

    @property
    def columns(self) -> dict[str, str]:
        """The kind of each column that the model reads, by name: `"number"`, `"date"` or `"category"`."""
        return dict(self._table.columns) if self._table else {}

    def inputs(self, x: Any) -> Any:
        """The model's inputs. Those that are in that form already, such as a batch of tensors, pass."""
        if x is None or self._table is None or not self._is_raw(x):
            return x
        return frame_inputs(x, self._table)

    def _is_raw(self, x: Any) -> bool:
        if isinstance(x, Mapping):
            return self.is_estimator and not is_packed(x)
        return hasattr(x, "columns") or (self.is_estimator and not tf.is_tensor(x) and not is_stream(x))

    def targets(self, y: Any) -> Any:
        """The model's `y`: labels become class numbers."""
        schema = self.model.schema
        if y is None or schema is None:
            return y
        y = self.in_order(y)
        values = y.toarray() if scipy.sparse.issparse(y) else np.asarray(y)
        if self.classes is None and values.dtype.kind in "OSU" and schema.class_names and values.ndim == 1:
            return _class_numbers(values.astype(str), np.array(schema.class_names, object))
        if self.classes is not None and values.ndim and values.size == len(values):
            return _class_numbers(values.reshape(-1), self.classes)
        if self.is_estimator or schema.target_origin or schema.task == "multilabel":
            return values.astype(np.float64) - schema.target_origin
        return y

    def in_order(self, y: Any) -> Any:
        """A frame of several labels or targets, with its columns found by name if training had names."""
        schema = self.model.schema
        if schema is None or not hasattr(y, "columns"):
            return y
        wanted = schema.class_names if schema.task == "multilabel" else schema.target_names
        names = list(map(str, y.columns))
        if wanted == tuple(map(str, range(len(wanted)))):
            return y
        if schema.task == "regression" and set(wanted).isdisjoint(names):
            return y
        if missing := [name for name in wanted if name not in names]:
            what = "label" if schema.task == "multilabel" else "target"
            raise ValueError(f"Expected a column of y for each {what}. Missing: {listed(missing)}")
        return y[[y.columns[names.index(name)] for name in wanted]]

    def rows(self, data: Any) -> Any:
        """`(x, y)` or `(x, y, sample_weight)` for the model, or `x` alone. A data set passes."""
        if not isinstance(data, tuple) or len(data) < 2 or self.model.schema is None:
            return self.inputs(data)
        return (self.inputs(data[0]), self.targets(data[1]), *data[2:])

    def labels(self, numbers: Any) -> np.ndarray:
        """The labels of these class numbers; without any labels, the numbers."""
        names = self.model.schema.class_names if self.model.schema else ()
        classes = self.classes if self.classes is not None else np.array(names, object) if names else None
        return np.asarray(numbers) if classes is None else classes[np.asarray(numbers)]

    def place(self, name: str) -> tuple[str, int]:
        """A column's place in the model's inputs: `"categories"`, `"numbers"` or `"x"`, and its number."""
        table = self._table
        if table is None or name not in (found := match_spelling([name], table.columns)):
            raise ValueError(
                f"Expected a column that the model reads: {listed(self.columns, 30)}. Received: {name!r}"
            )
        if (name := found[name]) in (categories := table.named("category")):
            return "categories", categories.index(name)
        return "numbers" if categories else "x", table.named("number", "date").index(name)

    def by_column(self, inputs: Features) -> dict[str, Any]:
        """Each of `columns` as `[rows]`, from the model's inputs. Dates are days; gaps are NaN or ""."""
        places = {name: self.place(name) for name in self.columns}
        parts = inputs if isinstance(inputs, Mapping) else {"x": inputs}
        return {name: parts[part][:, number] for name, (part, number) in places.items()}

    def column(self, x: Any, given: Any) -> np.ndarray | None:
        """A value for each row of the user's `x`, as for `groups=`: the column named, or the values given."""
        if isinstance(given, str):
            return frame_column(x, given, self._table.header if self._table else None)
        return None if given is None else np.asarray(given)


def _class_numbers(labels: np.ndarray, classes: np.ndarray) -> np.ndarray:
    codes, values = pd.factorize(labels.astype(object), use_na_sentinel=False)
    numbers = {label: number for number, label in enumerate(classes.tolist())}
    texts = ([one for one in each if isinstance(one, str)] for each in (values, numbers))
    numbers |= {text: numbers[known] for text, known in match_spelling(*texts).items()}
    if unknown := [value for value in values if value not in numbers]:
        raise ValueError(
            f"Expected labels that the model was trained on: {listed(classes)}. Received: {listed(unknown)}. "
            "Correct or drop those rows."
        )
    return np.array([numbers[value] for value in values], np.int32)[codes]


def front_of(model: Any) -> Front:
    """The `Front` of a `BayesianModel` or of a fitted estimator."""
    if isinstance(model, Front):
        return model
    if hasattr(type(model), "_front"):
        return model._front()
    if hasattr(model, "get_params"):
        raise ValueError(
            f"Expected a BayesianModel, BayesianRegressor or BayesianClassifier; got {type(model).__name__}. "
            "Of a pipeline, pass the last step and the transformed rows; of a search, `best_estimator_`."
        )
    require_model(model)
    return Front(model)


def _pooled_by(front: Front, by: Any) -> Any:
    if front.is_estimator and isinstance(by, int) and front.model.schema:
        by = front.model.schema.header[by]
    is_column = isinstance(by, str) and by not in ("class", "target") and front.columns
    return front.place(by) if is_column else by


def _shifted_sets(front: Front, sets: Iterable[tuple[str, int, Any]]) -> Any:
    def batches(data: Any) -> Any:
        return iter([front.rows(data)]) if isinstance(data, tuple) else data

    return ((name, severity, batches(data)) for name, severity, data in sets) if front.columns else sets


def _label(front: Front, label: Any) -> Any:
    return int(front.targets([label])[0]) if isinstance(label, str) else label


_READERS: dict[str, Callable[[Front, Any], Any]] = {
    "x": Front.inputs,
    "ood": Front.inputs,
    "y": Front.targets,
    "reference": Front.rows,
    "training_data": Front.rows,
    "shifted_data": Front.rows,
    "validation_data": Front.rows,
    "by": _pooled_by,
    "sets": _shifted_sets,
    "label": _label,
}


def takes_estimator(function: Callable[..., R]) -> Callable[..., R]:
    """Lets `model` be an estimator. The function gets its `BayesianModel`, and arguments that suit that.

    Arguments are known by their names, which `_READERS` lists; `x_...` and `y_...` count as `x` and `y`. A
    `sample_weight` or `groups` may name a column of `x`. A method without a `model` uses that of its
    `__init__`, which must be decorated too.
    """
    signature = inspect.signature(function)

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> R:
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError:  # Python's own message names the function.
            return function(*args, **kwargs)
        given = dict(bound.arguments)
        if "model" in given:
            front = front_of(given["model"])
            bound.arguments["model"] = front.model
            if "self" in given:
                vars(given["self"])[_KEPT] = front
        else:
            front = vars(given["self"])[_KEPT]
        for name, value in given.items():
            if reader := _READERS.get(name[0] if name[:2] in ("x_", "y_") else name):
                bound.arguments[name] = reader(front, value)
            elif name in ("sample_weight", "groups") and isinstance(value, str):
                bound.arguments[name] = front.column(given["x"], value)
        return function(*bound.args, **bound.kwargs)

    wrapper.takes_estimator = True  # type: ignore[attr-defined]
    return wrapper
