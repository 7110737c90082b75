"""A known number of rows, served as arrays or as `tf.data`. TensorFlow is imported on first use."""

from __future__ import annotations

import abc
import functools
import hashlib
import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd

from bayesian_layers.data.columns.description import Features

if TYPE_CHECKING:
    import tensorflow as tf


def take_rows(x: Features, rows: np.ndarray | slice) -> Features:
    """Indexes an array, or each array of a dict, along the first axis."""
    return {name: part[rows] for name, part in x.items()} if isinstance(x, dict) else x[rows]


def join_rows(parts: list[Any]) -> Features:
    """Concatenates arrays, or dicts of arrays."""
    if isinstance(parts[0], dict):
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def count_rows(x: Features) -> int:
    """The length of an array, or of the arrays of a dict."""
    return len(next(iter(x.values())) if isinstance(x, dict) else x)


def columns_of(x: Features) -> list[np.ndarray]:
    """The columns of an array, or of all the arrays of a dict."""
    parts = x.values() if isinstance(x, dict) else [x]
    return [column for part in parts for column in part.reshape(len(part), -1).T]


def hash_columns(columns: Sequence[np.ndarray]) -> np.ndarray:
    """One number for each row of the columns side by side."""
    # Files and frames differ in the signs of their zeros and NaNs.
    plain = [np.where(np.isnan(c), np.nan, c + 0.0) if c.dtype.kind == "f" else c for c in columns]
    return pd.util.hash_pandas_object(pd.DataFrame(dict(enumerate(plain))), index=False).to_numpy()


class Rows(abc.ABC):
    """Rows `(x, y)`. `y` is int32 `[rows]` for classes, else `[rows, targets]` in the target's units.

    Out-of-distribution rows have no labels: their `y` is zero throughout.
    """

    rows: int
    parts: tuple[tuple[str, int], ...] = ()  # The name and the rows of each source, if several were joined.

    @abc.abstractmethod
    def batches(
        self, batch_size: int | None = None, *, seed: int | tf.Tensor | None = None
    ) -> tf.data.Dataset:
        """Every row once, as `(x, y)`, with known cardinality; single rows without `batch_size`.

        Without `seed` rows come in stored order. With it they are shuffled, in the same order on each pass.
        It may be a scalar tensor: `Dataset.range(epochs).flat_map(lambda e: rows.batches(seed=e))`.
        """

    @abc.abstractmethod
    def arrays(self, limit: int | None = None) -> tuple[Features, np.ndarray]:
        """The first `limit` rows (all by default) in memory, with the types and order of `batches()`."""

    def inputs(self, batch_size: int) -> tf.data.Dataset:
        """Batches of `x` alone, in stored order."""
        return self.batches(batch_size).map(lambda x, *_: x)

    def targets(self) -> np.ndarray:
        """Every row's `y`."""
        return np.concatenate([batch[1] for batch in self.batches(1024)])

    def in_memory(self) -> ArrayRows:
        return ArrayRows(*self.arrays())


class StoredRows(Rows):
    """Rows straight from their source, rather than a view of other rows."""

    def slices(self, counts: Sequence[int], seed: int) -> list[StoredRows]:
        """For a stream, whose rows cannot be picked: those that remain, and a random run of each size."""
        raise NotImplementedError

    @abc.abstractmethod
    def digest(self) -> bytes:
        """A hash of the rows and their order."""


class ArrayRows(StoredRows):
    """Rows held in memory. Pixels stay uint8 until they are batched.

    Args:
        weight: float32 `[rows]`. With it, `batches` gives `(x, y, weight)`.
        groups: `[rows]`. Rows with the same value are held out together or not at all.
        subjects: `[rows]`. Which person or thing each row is of, in a table where they recur.
    """

    subjects: np.ndarray | None = None

    def __init__(
        self,
        x: Features,
        y: np.ndarray,
        weight: np.ndarray | None = None,
        groups: np.ndarray | None = None,
        subjects: np.ndarray | None = None,
    ) -> None:
        self.x, self.y, self.weight, self.groups, self.rows = x, y, weight, groups, len(y)
        self.subjects = subjects

    @classmethod
    def joined(cls, parts: Sequence[ArrayRows]) -> Self:
        """The parts' rows, one after another."""
        weights = [part.each_weight() for part in parts]
        weight = np.concatenate(weights) if any(part.weight is not None for part in parts) else None
        known = [part.subjects for part in parts if part.subjects is not None]
        subjects = np.concatenate(known) if len(known) == len(parts) else None
        x, y = join_rows([part.x for part in parts]), np.concatenate([part.y for part in parts])
        return cls(x, y, weight, subjects=subjects)

    def each_weight(self) -> np.ndarray:
        """`weight`, or ones if there is none."""
        return np.ones(self.rows, np.float32) if self.weight is None else self.weight

    def targets(self) -> np.ndarray:
        return self.y

    def in_memory(self) -> ArrayRows:
        return ArrayRows(*self.arrays(), self.weight, self.groups, self.subjects)

    def take(self, rows: np.ndarray) -> ArrayRows:
        others = (None if part is None else part[rows] for part in (self.weight, self.groups, self.subjects))
        return type(self)(take_rows(self.x, rows), self.y[rows], *others)

    def hashes(self) -> np.ndarray:
        """One number for each row, from its inputs and its target."""
        # Parsers of a file differ in the last bit of a float64.
        y = columns_of((self.y - self.y.min(0)).astype(np.float32) if self.y.dtype == np.float64 else self.y)
        if isinstance(self.x, np.ndarray) and self.x.ndim > 2:  # An image has too many columns.
            digests = [hashlib.sha256(row.tobytes()).hexdigest() for row in self.x]
            return hash_columns([np.array(digests, object), *y])
        return hash_columns(columns_of(self.x) + y)

    @functools.cached_property
    def _tensors(self) -> Any:
        import tensorflow as tf

        with tf.init_scope(), tf.device("CPU"):
            parts = (self.x, self.y) if self.weight is None else (self.x, self.y, self.weight)
            return tf.nest.map_structure(tf.constant, parts)

    def batches(
        self, batch_size: int | None = None, *, seed: int | tf.Tensor | None = None
    ) -> tf.data.Dataset:
        import tensorflow as tf

        order = tf.range(self.rows)
        if seed is not None:
            order = tf.random.experimental.stateless_shuffle(order, tf.stack([tf.cast(seed, tf.int64), 0]))

        size = batch_size or 256
        batches = tf.data.Dataset.range(0, self.rows, size).map(
            lambda start: self.gather(order[start : start + size])
        )
        if batch_size:
            return batches
        return batches.unbatch().apply(tf.data.experimental.assert_cardinality(self.rows))

    def gather(self, rows: tf.Tensor) -> Any:
        """One batch, as `batches` gives it."""
        import tensorflow as tf

        parts = tf.nest.map_structure(lambda part: tf.gather(part, rows), self._tensors)
        return tf.nest.map_structure(lambda p: tf.cast(p, "float32") if p.dtype == tf.uint8 else p, parts)

    def arrays(self, limit: int | None = None) -> tuple[Features, np.ndarray]:
        x = take_rows(self.x, slice(limit))
        if isinstance(x, np.ndarray) and x.dtype == np.uint8:
            x = x.astype(np.float32)
        return x, self.y[:limit]

    def digest(self) -> bytes:
        digest = hashlib.sha256()
        for part in [*(self.x.values() if isinstance(self.x, dict) else [self.x]), self.y]:
            is_text = part.dtype == object
            digest.update(json.dumps(part.tolist()).encode() if is_text else np.ascontiguousarray(part).data)
        if self.weight is not None:
            digest.update(self.weight.tobytes())
        return digest.digest()
