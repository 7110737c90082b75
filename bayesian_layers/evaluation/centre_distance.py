"""The distance behind the command's `is_ood`. It keeps each class's centre, and no row."""

import dataclasses
from typing import Any, ClassVar, Self

import numpy as np
import tensorflow as tf

from bayesian_layers._config import register
from bayesian_layers.calibration.distances import FEWEST_ROWS, Distance, unit_length

_SHORTENED = 128  # The most directions that are kept.
_ROUNDING = 1e-3  # The logarithm of a smaller distance would differ between runtimes.


def different_rows(rows: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """How many each class has. The centre of a row's copies would be that row."""
    return np.bincount(np.unique(np.column_stack([labels, rows]), axis=0)[:, 0].astype(int))


@register
@dataclasses.dataclass(eq=False)
class CentreDistance(Distance):
    """How far a row is from the nearest class, for how far it is from the others: log d₁ - mean(log d) / 2.

    Each d is a cosine distance from a class's centre. Before it is taken, half of the mean is removed, and
    the `directions` in which rows vary within their class are shortened, each by its share in `shrinkage`.
    """

    name: ClassVar[str] = "class-distance"
    origin: np.ndarray
    directions: np.ndarray
    shrinkage: np.ndarray
    centres: np.ndarray

    @classmethod
    def of(cls, rows: np.ndarray, labels: np.ndarray) -> Self:
        """From unit-length features. A class of fewer than three different rows is left out."""
        from sklearn.utils.extmath import randomized_svd  # Importing scikit-learn takes a second.

        counted = different_rows(rows, labels)[labels] >= FEWEST_ROWS
        rows, (classes, places) = rows[counted], np.unique(labels[counted], return_inverse=True)
        centres = np.stack([rows[places == place].mean(0) for place in range(len(classes))])
        within = rows - centres[places]
        count = min(_SHORTENED, len(rows) - len(classes), rows.shape[1])
        _, sizes, directions = randomized_svd(within, count, n_iter=2, random_state=0)
        # It whitens a covariance that is shrunk three quarters of the way to a sphere.
        shrinkage = 1 - (1 + sizes**2 / (3 * np.sum(within**2) / rows.shape[1] + 1e-30)) ** -0.5
        return cls(*(part.astype(np.float32) for part in (rows.mean(0) / 2, directions, shrinkage, centres)))

    def _whitened(self, features: Any) -> tf.Tensor:
        moved = tf.convert_to_tensor(features) - self.origin
        along = tf.matmul(moved, self.directions, transpose_b=True) * self.shrinkage
        return unit_length(moved - along @ self.directions)

    def __call__(self, features: tf.Tensor) -> tf.Tensor:
        cosines = tf.matmul(self._whitened(features), self._whitened(self.centres), transpose_b=True)
        logs = tf.math.log(tf.maximum(1 - cosines, 0) + _ROUNDING)
        nearest = tf.reduce_min(logs, 1)
        return nearest - (tf.reduce_sum(logs, 1) - nearest) / (2 * max(len(self.centres) - 1, 1))
