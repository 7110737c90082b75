"""Distances from a row's features to the training rows', and the stage that saves and serves one."""

import base64
import dataclasses
import io
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import numpy as np
import tensorflow as tf

from bayesian_layers._config import register
from bayesian_layers.predictive import Predictive, Stage


def unit_length(features: Any) -> tf.Tensor:
    return tf.math.l2_normalize(tf.cast(features, tf.float32), -1)


def _squared_distances(rows: tf.Tensor, others: tf.Tensor) -> tf.Tensor:
    lengths = tf.reduce_sum(rows**2, 1, keepdims=True) + tf.reduce_sum(others**2, 1)
    return tf.maximum(lengths - 2 * tf.matmul(rows, others, transpose_b=True), 0)


@dataclasses.dataclass(eq=False)
class Distance:
    """From one network's unit-length features to `[rows]`. Its arrays are saved as one text, not as lists."""

    name: ClassVar[str]

    def __call__(self, features: tf.Tensor) -> tf.Tensor:
        raise NotImplementedError

    def get_config(self) -> dict[str, Any]:
        np.savez(file := io.BytesIO(), **vars(self))
        return {"npz": base64.b64encode(file.getvalue()).decode()}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        with np.load(io.BytesIO(base64.b64decode(config["npz"]))) as arrays:
            return cls(**arrays)


@register
@dataclasses.dataclass(eq=False)
class NeighborDistance(Distance):
    """The distance to the k-th nearest of `rows`, which are float16 to halve the file."""

    name: ClassVar[str] = "knn"
    rows: np.ndarray
    k: Any

    def __call__(self, features: tf.Tensor) -> tf.Tensor:
        squares = _squared_distances(features, tf.constant(self.rows, tf.float32))
        return tf.sqrt(-tf.math.top_k(-squares, int(self.k)).values[:, -1])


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


def mean_distance(distances: Sequence[Distance], features: Sequence[Any]) -> tf.Tensor:
    """Over the networks of a deep ensemble, each of which has its own features."""
    return tf.reduce_mean([one(unit_length(own)) for one, own in zip(distances, features, strict=True)], 0)


@register
@dataclasses.dataclass(eq=False, kw_only=True)
class OutOfDistribution(Stage):
    """Adds `ood_score`, and `is_ood`: whether that is above `threshold`. A score's `attach` makes it."""

    distances: Sequence[Distance] = dataclasses.field(repr=False)
    threshold: float
    reads_features: ClassVar[bool] = True
    if_unreadable: ClassVar[dict[str, Any]] = {"is_ood": True, "ood_score": np.finfo(np.float32).max}
    depends_on = ("weights", "noise", "draws")
    fitted_by = "a new score, such as `bl.evaluation.NearestNeighbors(model, x).attach(x_validation)`"

    def outputs_for(self, predictive: Predictive, inputs: Any) -> dict[str, tf.Tensor]:
        score = mean_distance(self.distances, inputs)
        return {"ood_score": score, "is_ood": score > self.threshold}
