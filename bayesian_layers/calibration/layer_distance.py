"""The distance that distance scaling measures, from a row's hidden layers to the training rows'."""

import dataclasses
from typing import ClassVar, Self

import numpy as np
import scipy.linalg
import tensorflow as tf

from bayesian_layers._config import register
from bayesian_layers.calibration.distances import FEWEST_ROWS, ClassMoments, Distance

_DIRECTIONS = 96  # In which a class's spread is kept; all the others share one variance.
_LEAST_VARIANCE = 1e-3  # Of any direction, as a share of the mean.


def _direction_and_size(features: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """The features at unit length, and the logarithm of their length."""
    squares = tf.reduce_sum(tf.square(features), 1, keepdims=True) + 1e-12
    return features * tf.math.rsqrt(squares), tf.math.log(squares[:, 0]) / 2


@register
@dataclasses.dataclass(eq=False)
class LayerDistance(Distance):
    """The squared Mahalanobis distance to the nearest class (Lee et al., 2018), in direction and in length.

    The covariance within classes keeps its largest directions, and the rest share one variance (Tipping and
    Bishop, 1999). It takes features of any length.

    Attributes:
        units: multiply the features first.
        basis, variances: the kept directions, with one more variance for all the others.
        size: the mean and the variance of the features' log length.
    """

    name: ClassVar[str] = "mahalanobis"
    units: np.ndarray
    labels: np.ndarray
    counts: np.ndarray
    centres: np.ndarray
    basis: np.ndarray
    variances: np.ndarray
    size: np.ndarray

    @classmethod
    def of(
        cls,
        features: np.ndarray,
        labels: np.ndarray,
        units: np.ndarray,
        earlier: "LayerDistance | None" = None,
    ) -> Self:
        """Summarises some rows, together with those that an `earlier` distance stands for."""
        directions, sizes = (
            np.asarray(part, np.float64) for part in _direction_and_size(tf.constant(features * units))
        )
        _, places, counts = np.unique(labels, return_inverse=True, return_counts=True)
        labels = np.where(counts[places] < FEWEST_ROWS, labels[counts[places].argmax()], labels)
        of_directions, of_sizes = ClassMoments(), ClassMoments()
        of_directions.add(directions, labels)
        of_sizes.add(sizes[:, None], 0 * labels)
        if earlier is not None:
            of_directions.add_summary(earlier.labels, earlier.counts, earlier.centres, earlier._covariance())
            of_sizes.add_summary(np.zeros(1), earlier.counts.sum(keepdims=True), *earlier.size[:, None, None])
        labels, counts, centres, covariance = of_directions.summary()
        width = len(covariance)
        kept = min(_DIRECTIONS, width, counts.sum() // (2 * FEWEST_ROWS))
        variances, basis = scipy.linalg.eigh(covariance, subset_by_index=(width - kept, width - 1))
        rest = (np.trace(covariance) - variances.sum()) / max(width - kept, 1)
        least = max(rest, _LEAST_VARIANCE * np.trace(covariance) / width, 1e-6 / width)
        *_, size, size_variance = of_sizes.summary()
        variances, size = (
            np.maximum([*variances, 0], least),
            np.array([size.item(), size_variance.item() + 1e-6]),
        )
        return cls(
            units, labels, counts, *(part.astype(np.float32) for part in (centres, basis, variances, size))
        )

    def _covariance(self) -> np.ndarray:
        rest = self.variances[-1]
        return (self.basis * (self.variances[:-1] - rest)) @ self.basis.T + rest * np.eye(len(self.basis))

    def __call__(self, features: tf.Tensor) -> tf.Tensor:
        directions, sizes = _direction_and_size(features * self.units)
        # It is the distance under the shared variance, less what the kept directions' larger ones excuse.
        mean, rest = self.centres.mean(0), self.variances[-1]
        excused = self.basis * np.sqrt(1 - rest / self.variances[:-1])
        centres, directions = self.centres - mean, directions - mean
        kept = centres @ excused
        products = directions @ np.hstack([excused, 2 * (centres - kept @ excused.T).T])
        along, towards = products[:, : kept.shape[1]], products[:, kept.shape[1] :]
        nearest = tf.reduce_min(np.sum(centres**2, 1) - np.sum(kept**2, 1) - towards, 1)
        squares = tf.reduce_sum(tf.square(directions), 1) - tf.reduce_sum(tf.square(along), 1) + nearest
        return tf.maximum(squares, 0) / rest + tf.square(sizes - self.size[0]) / self.size[1]
