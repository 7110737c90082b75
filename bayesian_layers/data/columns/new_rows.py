"""A model that knows its columns takes them raw, or packed as its network does."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from bayesian_layers.data.columns.description import Description
from bayesian_layers.data.columns.frames import frame_inputs
from bayesian_layers.data.columns.spelling import match_spelling
from bayesian_layers.data.columns.table import tidy


def is_packed(x: Any) -> bool:
    """Whether `x` is the dict of `"numbers"` and `"categories"`, and not one of columns."""
    return isinstance(x, Mapping) and any(
        np.ndim(x.get(key, 0)) == 2 for key in ("categories", "numbers", "x")
    )


def read_table(x: Any, description: Description) -> Any:
    """The network's inputs, from a frame or a dict of columns. Packed ones get their categories respelled."""
    if not is_packed(x):
        has_columns = isinstance(x, Mapping) and not set(x) <= {"categories", "numbers", "x"}
        return frame_inputs(x, description) if has_columns or hasattr(x, "columns") else x
    names, given = description.named("category"), x.get("categories")
    if not names or np.shape(given)[1:] != (len(names),) or np.asarray(given).dtype.kind not in "OSU":
        return x
    pairs = zip(np.asarray(given).T, names, strict=True)
    return {**x, "categories": np.stack([_respelled(c, description.categories[n]) for c, n in pairs], 1)}


def _respelled(column: np.ndarray, known: list[str]) -> np.ndarray:
    coded = pa.array(column, pa.string(), from_pandas=True).dictionary_encode(null_encoding="encode")
    values = tidy(pa.chunked_array([coded.dictionary])).to_pylist()
    spelling = match_spelling(values, known)
    return np.array([spelling.get(value, value) for value in values], object)[coded.indices.to_numpy()]
