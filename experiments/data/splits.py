"""A split: a known number of rows, served as `tf.data`. TensorFlow is imported on first use."""

from __future__ import annotations

import abc
import functools
import hashlib
import json
from typing import TYPE_CHECKING, Any

import numpy as np

from bayesian_layers.tabular.description import Features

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


class Split(abc.ABC):
    """Rows `(x, y)`. `y` is int32 `[rows]` for classes, else float32 `[rows, 1]` in the target's units.

    An out-of-distribution split has no labels: its `y` is zero throughout.
    """

    rows: int
    parts: tuple[tuple[str, int], ...] = ()  # The name and the rows of each source, if several were joined.

    @abc.abstractmethod
    def dataset(
        self, batch_size: int | None = None, *, seed: int | tf.Tensor | None = None
    ) -> tf.data.Dataset:
        """Every row once, as `(x, y)`, with known cardinality; single rows without `batch_size`.

        Without `seed` rows come in stored order. With it they are shuffled, in the same order on each pass.
        It may be a scalar tensor: `Dataset.range(epochs).flat_map(lambda e: split.dataset(seed=e))`.
        """

    @abc.abstractmethod
    def arrays(self, limit: int | None = None) -> tuple[Features, np.ndarray]:
        """The first `limit` rows (all by default) in memory, with the types and order of `dataset()`."""

    def inputs(self, batch_size: int) -> tf.data.Dataset:
        """Batches of `x` alone, in stored order."""
        return self.dataset(batch_size).map(lambda x, y: x)


class StoredSplit(Split):
    """A split straight from its source, rather than a view of another."""

    @abc.abstractmethod
    def partition(self, counts: list[int], seed: int, *, stratify: bool) -> list[StoredSplit]:
        """Divides the rows by `seed`. Returns the remaining rows, then a split of each requested size."""

    @abc.abstractmethod
    def digest(self) -> bytes:
        """A hash of the rows and their order."""


class ArraySplit(StoredSplit):
    """Rows held in memory. Pixels stay uint8 until they are batched."""

    def __init__(self, x: Features, y: np.ndarray) -> None:
        self.x, self.y, self.rows = x, y, len(y)

    @functools.cached_property
    def _tensors(self) -> Any:
        import tensorflow as tf

        with tf.init_scope(), tf.device("CPU"):
            return tf.nest.map_structure(tf.constant, (self.x, self.y))

    def dataset(
        self, batch_size: int | None = None, *, seed: int | tf.Tensor | None = None
    ) -> tf.data.Dataset:
        import tensorflow as tf

        tensors = self._tensors
        order = tf.range(self.rows)
        if seed is not None:
            order = tf.random.experimental.stateless_shuffle(order, tf.stack([tf.cast(seed, tf.int64), 0]))

        size = batch_size or 256

        def gather(start: tf.Tensor) -> Any:
            rows = order[start : start + size]
            parts = tf.nest.map_structure(lambda part: tf.gather(part, rows), tensors)
            return tf.nest.map_structure(lambda p: tf.cast(p, "float32") if p.dtype == tf.uint8 else p, parts)

        batches = tf.data.Dataset.range(0, self.rows, size).map(gather)
        if batch_size:
            return batches
        return batches.unbatch().apply(tf.data.experimental.assert_cardinality(self.rows))

    def arrays(self, limit: int | None = None) -> tuple[Features, np.ndarray]:
        x = take_rows(self.x, slice(limit))
        if isinstance(x, np.ndarray) and x.dtype == np.uint8:
            x = x.astype(np.float32)
        return x, self.y[:limit]

    def partition(self, counts: list[int], seed: int, *, stratify: bool) -> list[StoredSplit]:
        """With `stratify`, each split has the classes in proportion, and the first has every class."""
        random = np.random.default_rng(seed)
        order = random.permutation(self.rows)
        if stratify:  # Spread each class evenly along the order, with one of its rows at the very end.
            place = np.empty(self.rows)
            for rows in np.split(
                np.argsort(self.y[order], kind="stable"), np.cumsum(np.bincount(self.y))[:-1]
            ):
                place[rows] = (np.arange(len(rows)) + random.random()) / max(1, len(rows))
                place[rows[-1:]] = 1
            order = order[np.argsort(place, kind="stable")]
        *taken, rest = (random.permutation(rows) for rows in np.split(order, np.cumsum(counts, dtype=int)))
        return [ArraySplit(take_rows(self.x, rows), self.y[rows]) for rows in (rest, *taken)]

    def digest(self) -> bytes:
        digest = hashlib.sha256()
        for part in [*(self.x.values() if isinstance(self.x, dict) else [self.x]), self.y]:
            is_text = part.dtype == object
            digest.update(json.dumps(part.tolist()).encode() if is_text else np.ascontiguousarray(part).data)
        return digest.digest()
