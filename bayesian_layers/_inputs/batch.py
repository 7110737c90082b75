"""One batch of rows, as the objective, the metrics and the posterior pass see it."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from bayesian_layers._inputs.weights import product

UNEVEN_BATCHES = (
    "Expected batches whose outputs have one size, so that they can be joined. Pad the batches to one "
    "length, or take them one at a time from `model.iter_predictive(x)`."
)


class Batch(NamedTuple):
    """Inputs, targets, and how much each target counts.

    For a model with several outputs, `y`, `weight` and `mask` are dicts by the output's name.

    Attributes:
        weight: float32, one for each row or for each position in a row.
        mask: False where a target is missing or to be ignored; None if none can be.
        extras: the fourth part of a data set's element, for penalties.
    """

    x: Any
    y: Any = None
    weight: Any = None
    mask: Any = None
    extras: Any = None

    @property
    def rows(self) -> tf.Tensor:
        return rows_in(self.x)

    def for_output(self, name: str) -> "Batch":
        """The batch with the targets of one output."""
        return self._replace(y=pick(self.y, name), weight=pick(self.weight, name), mask=pick(self.mask, name))

    def masked_weight(self, output_mask: tf.Tensor | None = None) -> tf.Tensor:
        """The weight, with zeros where the targets' mask or the network's own is False."""
        return product(self.weight, self.mask, output_mask)


def pick(values: Any, name: str) -> Any:
    """One output's entry in a dict; anything else serves every output."""
    return values.get(name) if isinstance(values, Mapping) else values


def unpack(element: Any) -> tuple[Any, Any, Any, Any]:
    """A data set's `x`, `(x, y)`, `(x, y, weight)` or `(x, y, weight, extras)`, padded with None."""
    parts = element if isinstance(element, tuple) else (element,)
    if len(parts) > 4:
        raise ValueError(
            f"Expected batches of (x, y), (x, y, weight) or (x, y, weight, extras). Received: {element}"
        )
    x, y, weight, extras = (*parts, None, None, None)[:4]
    return x, y, weight, extras


def rows_in(x: Any) -> tf.Tensor:
    return tf.shape(tf.nest.flatten(x)[0])[0]


def slice_rows(parts: Any, rows: slice | np.ndarray) -> Any:
    """The same rows of every array in a structure."""
    return tf.nest.map_structure(lambda part: None if part is None else part[rows], parts)


def join(batches: list[Any]) -> Any:
    """Structures of tensors, end to end along the rows."""
    if len(batches) == 1:
        return batches[0]

    def joined(*parts: Any) -> Any:
        if parts[0] is not None and any(part.shape[1:] != parts[0].shape[1:] for part in parts):
            raise ValueError(UNEVEN_BATCHES)
        return None if parts[0] is None else tf.concat(parts, 0)

    return tf.nest.map_structure(joined, *batches)


def pieces(parts: Any, rows: int) -> Iterator[Any]:
    """An eager batch, `rows` at a time."""
    count = len(tf.nest.flatten(parts)[0])
    if count <= rows:
        return iter([parts])
    return (slice_rows(parts, slice(start, start + rows)) for start in range(0, count, rows))


class JoinedArrays:
    """Batches of arrays by name, end to end. They grow in place, so a large result is never held twice."""

    def __init__(self) -> None:
        self._arrays: dict[str, np.ndarray] = {}
        self._rows = 0

    def add(self, batch: Mapping[str, Any]) -> None:
        start = self._rows
        for name, values in batch.items():
            values = np.asarray(values)
            whole = self._arrays.setdefault(name, values[:0].copy())
            if whole.shape[1:] != values.shape[1:]:
                raise ValueError(UNEVEN_BATCHES)
            self._rows = start + len(values)
            if self._rows > len(whole):
                whole.resize((self._rows + start // 8, *whole.shape[1:]), refcheck=False)
            whole[start : self._rows] = values

    def arrays(self) -> dict[str, np.ndarray]:
        return {name: whole[: self._rows] for name, whole in self._arrays.items()}
