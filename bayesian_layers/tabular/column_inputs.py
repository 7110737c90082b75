"""An export's input for each of a table's columns, and how those become the model's inputs."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from bayesian_layers.data.columns.description import Description
from bayesian_layers.data.columns.spelling import match_spelling
from bayesian_layers.tabular.text_ops import days_since_1970, known_spelling

_UNKNOWN = " unknown "  # No category has spaces at its ends.


@dataclasses.dataclass(frozen=True)
class ColumnInputs:
    """The graph's counterpart of `read_features`.

    Attributes:
        parses_text: whether the format has operations on text. LiteRT and ONNX can only compare it, so there
            a date is a number of days since 1970, and a category is found in its usual spellings.
        groups: by column, values that the network does not know, but that have a conformal bound.
    """

    description: Description
    parses_text: bool = True
    groups: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=dict)

    @property
    def spec(self) -> dict[str, tf.TensorSpec]:
        """Each is `[rows]`, so that a row of a REST request is a plain JSON object."""
        return {name: tf.TensorSpec([None], self._dtype(name), name) for name in self.description.columns}

    def _dtype(self, name: str) -> tf.DType:
        kind = self.description.columns[name]
        if kind == "category" or (kind == "date" and self.parses_text):
            return tf.string
        return tf.float64 if name in self.description.origins else tf.float32

    def __call__(self, columns: Mapping[str, tf.Tensor]) -> Any:
        x = {}
        if names := self.description.named("number", "date"):
            x["numbers"] = tf.stack([self._numbers(columns[name], name) for name in names], 1)
        if names := self.description.named("category"):
            x["categories"] = self.categories([columns[name] for name in names])
        return x if "categories" in x else x["numbers"]

    def _numbers(self, values: tf.Tensor, name: str) -> tf.Tensor:
        values = days_since_1970(values, name) if values.dtype == tf.string else values
        if name == self.description.exposure:  # Python refuses a negative one. Infinity gets no answer.
            values = tf.where(values < 0, np.inf, values)
        origin = self.description.origins.get(name)
        return tf.cast(values - origin if origin else values, tf.float32)

    def categories(self, columns: Sequence[tf.Tensor]) -> tf.Tensor:
        """The columns side by side, each value in the spelling that the model knows."""
        pairs = zip(self.description.named("category"), columns, strict=True)
        if self.parses_text:
            return tf.stack([known_spelling(text, self.description.categories[n]) for n, text in pairs], 1)
        values, places = [_UNKNOWN], []
        for name, text in pairs:  # LiteRT cannot stack strings, so their places are stacked.
            spellings = self._spellings(name)
            numbers = np.arange(len(values), len(values) + len(spellings), dtype=np.int32)
            matches = tf.cast(tf.equal(text[:, None], list(spellings)), tf.int32)
            places.append(tf.reduce_max(matches * numbers, 1))
            values += spellings.values()
        return tf.gather(values, tf.stack(places, 1))

    def _spellings(self, name: str) -> dict[str, str]:
        known = self.description.categories[name]
        cases = (str.lower, str.upper, str.title, str.capitalize)
        typed = [*known, *(case(value) for value in known for case in cases)]
        return {value: value for value in ("", *self.groups.get(name, ()))} | match_spelling(typed, known)

    def request(self, x: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """The columns that give the model's inputs `x`, which are under their names. It checks an export."""
        columns = dict(
            zip(self.description.named("category"), np.transpose(x.get("categories", [])), strict=True)
        )
        for place, name in enumerate(self.description.named("number", "date")):
            numbers = x["numbers" if "numbers" in x else "x"][:, place].astype(np.float64)
            values, dtype = numbers + self.description.origins.get(name, 0.0), self._dtype(name)
            if dtype == tf.string:
                columns[name] = (values * 86400e6).astype("datetime64[us]").astype(str).astype(object)
            else:
                columns[name] = values.astype(dtype.as_numpy_dtype)
        return columns
