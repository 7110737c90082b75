"""Distances from a row's features to summaries of the training rows'.

Distance scaling and the out-of-distribution scores share them. A summary is never of fewer than three rows.
"""

import base64
import dataclasses
import io
import math
from typing import Any, ClassVar, Self

import numpy as np
import tensorflow as tf

from bayesian_layers._config import register

FEWEST_ROWS = 3
_BLOCK_ROWS = 512


def unit_length(features: Any) -> tf.Tensor:
    return tf.math.l2_normalize(tf.cast(features, tf.float32), -1)


def _squared_distances(rows: tf.Tensor, others: tf.Tensor) -> tf.Tensor:
    lengths = tf.reduce_sum(rows**2, 1, keepdims=True) + tf.reduce_sum(others**2, 1)
    return tf.maximum(lengths - 2 * tf.matmul(rows, others, transpose_b=True), 0)


@dataclasses.dataclass(eq=False)
class Distance:
    """From one network's unit-length features to `[rows]`. Its arrays are saved as one text, not as lists."""

    name: ClassVar[str]
    _text = None  # As it was loaded. A stamp rests on it, and another NumPy may write other bytes.

    def __call__(self, features: tf.Tensor) -> tf.Tensor:
        raise NotImplementedError

    def without_rows(self) -> Self:
        """The same distance or nearly so, from which no training row can be read."""
        return self

    def including(self, rows: np.ndarray) -> Self:
        """The distance once the model has also learned from rows with these features."""
        return self

    def get_config(self) -> dict[str, Any]:
        if self._text is None:
            np.savez(
                file := io.BytesIO(), **{f.name: getattr(self, f.name) for f in dataclasses.fields(self)}
            )
            self._text = base64.b64encode(file.getvalue()).decode()
        return {"npz": self._text}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        with np.load(io.BytesIO(base64.b64decode(config["npz"]))) as arrays:
            distance = cls(**arrays)
        distance._text = config["npz"]
        return distance


@register
@dataclasses.dataclass(eq=False)
class NeighborDistance(Distance):
    """The distance to the k-th nearest of `rows`, which are float16 to halve the file.

    Attributes:
        of_groups: whether `rows` are the centres of groups. The next nearest then counts for a quarter, which
            evens out where the groups happen to be cut.
    """

    name: ClassVar[str] = "knn"
    rows: np.ndarray
    k: Any
    of_groups: Any = False

    def __call__(self, features: tf.Tensor) -> tf.Tensor:
        squares, k = _squared_distances(features, tf.constant(self.rows, tf.float32)), int(self.k)
        nearest = -tf.math.top_k(-squares, min(k + int(self.of_groups), len(self.rows))).values
        return tf.sqrt(0.75 * nearest[:, k - 1] + 0.25 * nearest[:, -1])

    def without_rows(self) -> Self:
        """It measures to the centres of groups of three to five near rows."""
        if self.of_groups:
            return self
        if len(rows := np.unique(self.rows, axis=0).astype(np.float32)) < FEWEST_ROWS:
            raise ValueError(f"Expected at least {FEWEST_ROWS} different training rows; got {len(rows)}.")
        groups = [block[own] for block in _blocks(rows) for own in _groups(block)]
        centres = np.stack([group.mean(0) for group in groups]).astype(np.float16)
        return type(self)(centres, min(math.ceil(self.k / FEWEST_ROWS), len(groups)), True)

    def including(self, rows: np.ndarray) -> Self:
        earlier = self.without_rows()
        if len(np.unique(rows := rows.astype(np.float16), axis=0)) < FEWEST_ROWS:
            return earlier
        new = type(self)(rows, 1).without_rows()
        return type(self)(np.concatenate([earlier.rows, new.rows]), earlier.k, True)


def _blocks(rows: np.ndarray) -> list[np.ndarray]:
    """Halves the rows across their widest direction, until each part is small."""
    if len(rows) <= _BLOCK_ROWS:
        return [rows]
    centred, direction = rows - rows.mean(0), rows[0] - rows[-1]
    for _ in range(4):
        direction = centred.T @ (centred @ direction)
        direction /= np.linalg.norm(direction)
    halves = np.array_split(np.argsort(centred @ direction), 2)
    return [block for half in halves for block in _blocks(rows[half])]


def _groups(rows: np.ndarray) -> list[list[int]]:
    """Takes out the tightest three rows, again and again. Each that is left over joins its nearest group."""
    squares, groups = _squared_distances(tf.constant(rows), tf.constant(rows)).numpy(), []
    left = np.ones(len(rows), bool)
    np.fill_diagonal(squares, -1.0)
    while left.sum() >= FEWEST_ROWS:
        places = np.flatnonzero(left)
        among = squares[np.ix_(places, places)]
        nearest = np.argpartition(among, FEWEST_ROWS - 1)[:, :FEWEST_ROWS]
        tightest = np.argsort(np.take_along_axis(among, nearest, 1).sum(1))
        for group in places[nearest[tightest[: len(places) // 4 + 1]]]:
            if left[group].all():
                groups.append(group.tolist())
                left[group] = False
    for row in np.flatnonzero(left):
        min(groups, key=lambda group: squares[row, group].mean()).append(row)
    return groups


@register
@dataclasses.dataclass(eq=False)
class RelativeDistance(Distance):
    """min_k |(f - m) W - c_k|² - |(f - m) V|², where W whitens within classes and V over all rows."""

    name: ClassVar[str] = "relative-mahalanobis"
    mean: np.ndarray
    within: np.ndarray
    centres: np.ndarray
    overall: np.ndarray

    def __call__(self, features: tf.Tensor) -> tf.Tensor:
        centred = features - self.mean
        nearest = tf.reduce_min(_squared_distances(centred @ self.within, tf.constant(self.centres)), 1)
        return nearest - tf.reduce_sum((centred @ self.overall) ** 2, 1)


class ClassMoments:
    """Each class's mean, and the covariance within classes, from batches of rows.

    The sums are about the first row, so that a large offset costs no precision.
    """

    def __init__(self) -> None:
        self._origin: Any = None
        self._scatter: Any = 0.0
        self._classes: dict[Any, Any] = {}

    def add(self, values: np.ndarray, labels: np.ndarray) -> None:
        self._origin = values[0] if self._origin is None else self._origin
        values = values - self._origin
        self._scatter += values.T @ values
        for label in np.unique(labels):
            self._count(label, np.sum(labels == label), values[labels == label].sum(0))

    def _count(self, label: Any, rows: float, total: np.ndarray) -> None:
        before = self._classes.get(label, (0, 0.0))
        self._classes[label] = before[0] + rows, before[1] + total

    def add_summary(
        self, labels: np.ndarray, counts: np.ndarray, means: np.ndarray, covariance: np.ndarray
    ) -> None:
        """Adds rows of which only what `summary` returns is known."""
        self._origin = means[0] if self._origin is None else self._origin
        means = means - self._origin
        self._scatter += counts.sum() * covariance + means.T @ (counts[:, None] * means)
        for label, count, mean in zip(labels, counts, means, strict=True):
            self._count(label, count, count * mean)

    def summary(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """The labels, their counts, their means and the covariance."""
        counts, totals = (np.array(part) for part in zip(*self._classes.values(), strict=True))
        means = totals / counts[:, None]
        covariance = (self._scatter - means.T @ totals) / counts.sum()
        return np.array(list(self._classes)), counts, means + self._origin, covariance


def whitening(covariance: np.ndarray) -> np.ndarray:
    """W with W W' the covariance's pseudo-inverse."""
    variances, directions = np.linalg.eigh(covariance)
    kept = variances > 1e-10 * variances.max()
    return directions[:, kept] / np.sqrt(variances[kept])
