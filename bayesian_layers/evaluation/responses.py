"""What a model answered for some rows, without the model; and labels in the form of those answers."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import pandas as pd

from bayesian_layers._inputs.signature import to_array

Arrays = dict[str, np.ndarray]

ROUNDING = 0.02  # How far a sum of logged probabilities may stray from 1.


@dataclasses.dataclass(frozen=True)
class Responses:
    """What a model answered for some rows, for one of its outputs.

    Attributes:
        arrays: by the keys of `predict`, with the rows first. `mean` is `[rows, ..., targets or classes]`.
        kind: one class of several, a yes or no for each label, or numbers.
        classes: the label of each class, if known.
    """

    arrays: Arrays
    kind: Literal["categorical", "bernoulli", "regression"]
    classes: tuple[Any, ...] | None = None

    def __len__(self) -> int:
        return len(self.arrays["mean"])

    def take(self, rows: Any) -> "Responses":
        return dataclasses.replace(self, arrays={key: value[rows] for key, value in self.arrays.items()})

    @property
    def is_classification(self) -> bool:
        return self.kind != "regression"

    @functools.cached_property
    def answered(self) -> np.ndarray:
        """`[rows]`, False where the export refused a row's inputs, and returned NaN."""
        return ~np.asarray(np.isnan(self.arrays["mean"]).any(tuple(range(1, self.arrays["mean"].ndim))))

    @property
    def class_probabilities(self) -> np.ndarray:
        """As in `Predictive`: `[rows, ..., classes]`, with a last axis of 2 for yes or no."""
        mean = self.arrays["mean"]
        return np.stack([1 - mean, mean], -1) if self.kind == "bernoulli" else mean

    def named_by(self, y: np.ndarray) -> "Responses":
        """With the `classes` that the `prediction`s show, if y holds such labels and not class numbers."""
        shown, count = self.arrays.get("prediction", np.zeros(0)), self.arrays["mean"].shape[-1]
        is_named = self.kind == "categorical" and shown.dtype.kind in "OSU" and shown.ndim == 1
        if self.classes is not None or not is_named or y.size != len(self):
            return self
        named = self.answered & shown.astype(object).astype(bool)
        # A decision rule chooses by its `action`. Rounding may have turned a few close calls of the `mean`.
        chosen = self.arrays["mean"].argmax(-1).ravel()
        if (action := self.arrays.get("action")) is not None:
            pairs = pd.DataFrame({"action": action[named], "shown": shown[named]}).drop_duplicates()
            chosen = action if (pairs.nunique() == len(pairs)).all() else chosen
        table = pd.crosstab(chosen[named], shown[named])
        names = {place: as_text(name) for name, place in table.idxmax().items()} if named.any() else {}
        labels = set(map(as_text, pd.unique(y[~pd.isna(y)])))
        if not has_text(y) and not labels & set(names.values()):
            return self
        # An estimator sorts its labels, which places those of classes that were never predicted.
        every = sorted(labels | set(names.values()), key=None if has_text(y) else _by_value)
        if len(every) == count and all(every[place] == name for place, name in names.items()):
            names = dict(enumerate(every))
        if len(names) < count and (unplaced := labels - set(names.values())):
            raise ValueError(
                f"Expected to find each label of y among the responses' `prediction`s; {min(unplaced)!r} is "
                "not. Pass `classes=`, the labels in the order of `mean`."
            )
        return dataclasses.replace(self, classes=tuple(names.get(k, f"class {k}") for k in range(count)))

    def targets(self, y: Any) -> np.ndarray:
        """y in the shape of `class_probabilities`, or of a regression's mean. A missing target is NaN."""
        y, shape = to_array(y), self.arrays["mean"].shape
        if y.shape[:1] != shape[:1]:
            raise ValueError(f"Expected a target for each of the {len(self)} responses; got shape {y.shape}.")
        is_one_hot = self.kind == "categorical" and y.shape == shape
        if not is_one_hot and (classes := self.named_by(y).classes) is not None:
            y = class_numbers(y, classes)
        try:
            y = np.where(pd.isna(y), np.nan, y).astype(np.float64)
        except (TypeError, ValueError) as error:
            fix = " Pass `classes=`, the labels in the order of `mean`." if self.is_classification else ""
            raise ValueError(f"Expected numbers in y; got {y.flat[0]!r}.{fix}") from error
        if self.kind == "categorical" and not is_one_hot:
            numbers = _shaped(y, (*shape[:-1], 1))
            _require(np.isin(numbers, range(shape[-1])), numbers, f"class numbers from 0 to {shape[-1] - 1}")
            return (numbers == np.arange(shape[-1])) + 0 * numbers
        y = _shaped(y, shape)
        if self.kind == "regression":
            _require(np.isfinite(y), y, "finite targets")
            return y
        _require((y >= 0) & (y <= 1), y, "labels from 0 to 1")
        if is_one_hot:
            _require(abs(y.sum(-1) - 1) <= ROUNDING, y.sum(-1), "one-hot or soft labels that sum to 1")
        return y if is_one_hot else np.stack([1 - y, y], -1)


def class_numbers(labels: np.ndarray, classes: Sequence[Any]) -> np.ndarray:
    """Each label's place among `classes`, as floats; NaN for a missing one. A label may match as text."""
    codes, distinct = pd.factorize(labels.ravel())
    places = {as_text(name): place for place, name in enumerate(classes)}
    places |= {name: place for place, name in enumerate(classes)}
    found = [places.get(label, places.get(as_text(label))) for label in distinct]
    if None in found:
        raise ValueError(f"Expected labels among {list(classes)[:20]}; got {distinct[found.index(None)]!r}.")
    return np.array([*found, np.nan])[codes].reshape(labels.shape)


def has_text(labels: np.ndarray) -> bool:
    return pd.api.types.infer_dtype(labels.ravel()) in ("string", "bytes", "mixed", "mixed-integer")


def _by_value(label: str) -> tuple[float, str]:
    return np.nan_to_num(pd.to_numeric(label, errors="coerce")), label


def as_text(label: Any) -> str:
    is_whole = isinstance(label, float | np.floating) and float(label).is_integer()
    return label.decode() if isinstance(label, bytes) else str(int(label) if is_whole else label)


def _shaped(y: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    if y.shape != shape and (*y.shape, 1) != shape and y.shape != (*shape, 1):
        raise ValueError(f"Expected targets of shape {shape}, to match the responses; got {y.shape}.")
    return y.reshape(shape)


def _require(valid: np.ndarray, values: np.ndarray, expected: str) -> None:
    if (wrong := ~valid & ~np.isnan(values)).any():
        raise ValueError(
            f"Expected {expected}; got {values[wrong][0]:g}. To leave a target out, make it NaN."
        )
