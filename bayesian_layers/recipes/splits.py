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


def stratified_order(labels: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """A random order that spreads each class evenly, with one of its rows at the very end."""
    order, place = random.permutation(len(labels)), np.empty(len(labels))
    for rows in np.split(np.argsort(labels[order], kind="stable"), np.cumsum(np.bincount(labels))[:-1]):
        place[rows] = (np.arange(len(rows)) + random.random()) / max(1, len(rows))
        place[rows[-1:]] = 1
    return order[np.argsort(place, kind="stable")]


class Split(abc.ABC):
    """Rows `(x, y)`. `y` is int32 `[rows]` for classes, else float32 `[rows, targets]` in the target's units.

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
        return self.dataset(batch_size).map(lambda x, *_: x)

    def targets(self) -> np.ndarray:
        """Every row's `y`."""
        return np.concatenate([batch[1] for batch in self.dataset(1024)])

    def in_memory(self) -> ArraySplit:
        return ArraySplit(*self.arrays())


class StoredSplit(Split):
    """A split straight from its source, rather than a view of another."""

    @abc.abstractmethod
    def partition(self, counts: list[int], seed: int, *, stratify: bool) -> list[StoredSplit]:
        """Divides the rows by `seed`. Returns the remaining rows, then a split of each requested size."""

    @abc.abstractmethod
    def digest(self) -> bytes:
        """A hash of the rows and their order."""


class ArraySplit(StoredSplit):
    """Rows held in memory. Pixels stay uint8 until they are batched.

    Args:
        weight: float32 `[rows]`. With it, `dataset` gives `(x, y, weight)`.
    """

    def __init__(self, x: Features, y: np.ndarray, weight: np.ndarray | None = None) -> None:
        self.x, self.y, self.weight, self.rows = x, y, weight, len(y)

    def targets(self) -> np.ndarray:
        return self.y

    def in_memory(self) -> ArraySplit:
        return ArraySplit(*self.arrays(), self.weight)

    def take(self, rows: np.ndarray) -> ArraySplit:
        return type(self)(
            take_rows(self.x, rows), self.y[rows], None if self.weight is None else self.weight[rows]
        )

    @functools.cached_property
    def _tensors(self) -> Any:
        import tensorflow as tf

        with tf.init_scope(), tf.device("CPU"):
            parts = (self.x, self.y) if self.weight is None else (self.x, self.y, self.weight)
            return tf.nest.map_structure(tf.constant, parts)

    def dataset(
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
        """One batch, as `dataset` gives it."""
        import tensorflow as tf

        parts = tf.nest.map_structure(lambda part: tf.gather(part, rows), self._tensors)
        return tf.nest.map_structure(lambda p: tf.cast(p, "float32") if p.dtype == tf.uint8 else p, parts)

    def arrays(self, limit: int | None = None) -> tuple[Features, np.ndarray]:
        x = take_rows(self.x, slice(limit))
        if isinstance(x, np.ndarray) and x.dtype == np.uint8:
            x = x.astype(np.float32)
        return x, self.y[:limit]

    def partition(self, counts: list[int], seed: int, *, stratify: bool) -> list[Any]:
        """With `stratify`, each split has the classes in proportion, and the first has every class."""
        random = np.random.default_rng(seed)
        order = stratified_order(self.y, random) if stratify else random.permutation(self.rows)
        *taken, rest = (random.permutation(rows) for rows in np.split(order, np.cumsum(counts, dtype=int)))
        return [self.take(rows) for rows in (rest, *taken)]

    def digest(self) -> bytes:
        digest = hashlib.sha256()
        for part in [*(self.x.values() if isinstance(self.x, dict) else [self.x]), self.y]:
            is_text = part.dtype == object
            digest.update(json.dumps(part.tolist()).encode() if is_text else np.ascontiguousarray(part).data)
        return digest.digest()
