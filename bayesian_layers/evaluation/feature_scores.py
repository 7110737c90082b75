"""Out-of-distribution scores that measure how far a row's features are from those of the training rows."""

from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
import scipy.spatial

from bayesian_layers._arguments import require_count, require_level
from bayesian_layers._inputs.weights import row_weight
from bayesian_layers.calibration.conformal.quantile import false_alarm_threshold
from bayesian_layers.calibration.distances import (
    FEWEST_ROWS,
    ClassMoments,
    Distance,
    NeighborDistance,
    RelativeDistance,
    unit_length,
    whitening,
)
from bayesian_layers.evaluation.ood_stage import OutOfDistribution, mean_distance
from bayesian_layers.likelihoods import Gaussian
from bayesian_layers.model import BayesianModel
from bayesian_layers.model.access import features_of, fix_seed, reader_of, require_one_output, stamp_of
from bayesian_layers.model.fronts import takes_estimator
from bayesian_layers.model.held_out import input_batches, labelled
from bayesian_layers.model.refitting import NewRows, refit

_MOST_FEATURES = 8192
_MOST_ENTRIES = 2**23  # Of the training rows' features that are kept, for each network.


class _FeatureScore:
    """Reads each network's features, averaged over draws. Call it on inputs to get `[rows]` scores."""

    def __init__(
        self, model: BayesianModel, features: keras.Model | None, samples: int | None, batch_size: int | None
    ) -> None:
        require_one_output(model, f"`{type(self).__name__}`")
        self._model, self._samples, self._batch_size = model, samples or model.samples, batch_size
        self._weights = stamp_of(model).weights
        self._own = None
        if features is not None:
            self._own = BayesianModel(features, Gaussian(1.0), samples=self._samples, mc_dropout=False)
            reader_of(self._own).signature.origins = reader_of(model).signature.origins

    def _features(self, inputs: Any) -> list[np.ndarray]:
        own = self._own
        found = (
            features_of(self._model, inputs, self._samples) if own is None else [own.predictive(inputs).mean]
        )
        flat = [values.numpy().reshape(len(values), -1) for values in found]
        if (width := max(values.shape[1] for values in flat)) > _MOST_FEATURES:
            raise ValueError(f"Expected at most {_MOST_FEATURES} features; got {width}. Pool them first.")
        return flat

    def _labelled_features(self, x: Any, y: Any) -> Iterator[tuple[list[np.ndarray], np.ndarray]]:
        """Batches of the rows that count, with their classes. A regression is one class."""
        for batch in labelled(self._model, x, y).batches(self._batch_size):
            if (counted := row_weight(batch.masked_weight()).numpy() > 0).any():
                is_classes = self._model.likelihood.is_classification
                labels = _class_numbers(batch.y.numpy()) if is_classes else np.zeros(len(counted))
                yield [values[counted] for values in self._features(batch.x)], labels[counted]

    def _unlabelled_features(self, x: Any) -> Iterator[tuple[list[np.ndarray], np.ndarray]]:
        found = map(self._features, input_batches(self._model, x, self._batch_size))
        return ((values, np.zeros(len(values[0]))) for values in found)

    def _score(self, features: list[np.ndarray]) -> np.ndarray:
        raise NotImplementedError

    @takes_estimator
    def __call__(self, x: Any) -> np.ndarray:
        if stamp_of(self._model).weights != self._weights:
            raise ValueError(
                f"This `{type(self).__name__}` is stale: the model's weights have changed since it was made. "
                "Make it again from the training rows."
            )
        batches = input_batches(self._model, x, self._batch_size)
        return np.concatenate([self._score(self._features(inputs)) for inputs in batches])


class _AttachableScore(_FeatureScore):
    _distances: list[Distance]
    _longest: Sequence[float] = ()

    def _score(self, features: list[np.ndarray]) -> np.ndarray:
        return mean_distance(self._distances, features, self._longest).numpy()

    def attach(self, x: Any, *, false_alarm_rate: float = 0.05) -> None:
        """Adds `ood_score` and `is_ood` to the model's `predict`, its saved file and its exports.

        It costs no further pass of the network. Training the model again removes it. The model keeps no
        training row, only summaries of three or more, and from now on this score measures to those too.

        Args:
            x: held-out inputs like the training rows, to set the threshold. No out-of-distribution inputs are
                needed.
            false_alarm_rate: a new row like these is flagged with at most this probability.
        """
        require_level(false_alarm_rate=false_alarm_rate)
        if self._own is not None:
            raise ValueError("A score with its own `features` cannot be attached. Leave that argument out.")
        fix_seed(self._model)
        self._distances = [distance.without_rows() for distance in self._distances]
        threshold = false_alarm_threshold(self(x), false_alarm_rate)
        stage = OutOfDistribution(distances=self._distances, threshold=threshold, fitted_for=false_alarm_rate)
        stage.longest, stage.stamp = self._longest, stamp_of(self._model)
        self._model.attach(stage)


class _UpdatedScore(_AttachableScore):
    """An attached score, once its model has also learned from the rows `x`."""

    @takes_estimator
    def __init__(self, model: BayesianModel, x: Any, earlier: OutOfDistribution) -> None:
        super().__init__(model, None, None, None)
        each, _ = _sample(self._unlabelled_features(x))
        self._distances = [one.including(own) for one, own in zip(earlier.distances, each, strict=True)]
        self._longest = earlier.longest


@refit.register
def _(stage: OutOfDistribution, model: BayesianModel, rows: NewRows) -> None:
    score = _UpdatedScore(model, rows.training, stage)
    score.attach(rows.validation, false_alarm_rate=stage.fitted_for or 0.0)


class NearestNeighbors(_AttachableScore):
    """An OOD score: the distance from a row's features to the k-th nearest training row's (Sun et al., 2022).

    ```python
    score = bl.evaluation.NearestNeighbors(model, x)
    distances = score(x_test)
    score.attach(x_val, false_alarm_rate=0.05)
    flagged = model.predict(x_test)["is_ood"]
    ```

    The features are a pretrained backbone's outputs, or else the inputs of the network's last layer with
    weights. They are averaged over the draws and scaled to unit length. A deep ensemble averages its members'
    distances.

    Args:
        model: a trained `BayesianModel` or estimator with one output.
        x: training inputs, as arrays or a data set. If they have over 8 million feature values in all, a
            random sample is kept.
        k: which neighbour. By default one for each thousand rows kept, as in the paper, and at least 3.
        features: a Keras model from the inputs to the features, for another layer or a subclassed network.
        batch_size: how many rows to predict at a time. It does not change the result.
    """

    @takes_estimator
    def __init__(
        self,
        model: BayesianModel,
        x: Any,
        *,
        k: int | None = None,
        features: keras.Model | None = None,
        batch_size: int | None = None,
    ) -> None:
        super().__init__(model, features, None, batch_size)
        require_count(k=k)
        each, labels = _sample(self._unlabelled_features(x))
        if (k := k or max(round(len(labels) / 1000), min(len(labels), 3))) > len(labels):
            raise ValueError(f"Expected `k` to be at most the {len(labels)} rows kept; got {k}.")
        self._distances = [NeighborDistance(rows.astype(np.float16), k) for rows in each]


class RelativeMahalanobis(_AttachableScore):
    """An OOD score for inputs that resemble the training data, such as new classes (Ren et al., 2021).

    It is the Mahalanobis distance to the nearest class, minus that to all the training rows. Directions that
    do not separate the classes cancel. The covariance within classes is shrunk (Ledoit and Wolf, 2004), so
    there may be fewer rows than features. The features are those of `NearestNeighbors`.

    Args:
        model: a trained `BayesianModel` or estimator for classes.
        x: training inputs, as arrays; or a data set of `(x, y)` batches.
        y: the labels, unless `x` is a data set.
        features: a Keras model from the inputs to the features, for another layer or a subclassed network.
        batch_size: how many rows to predict at a time.
    """

    @takes_estimator
    def __init__(
        self,
        model: BayesianModel,
        x: Any,
        y: Any = None,
        *,
        features: keras.Model | None = None,
        batch_size: int | None = None,
    ) -> None:
        super().__init__(model, features, None, batch_size)
        if not model.likelihood.is_classification:
            raise ValueError("RelativeMahalanobis is for classes. For regression use NearestNeighbors.")
        each, labels = _sample(self._labelled_features(x, y))
        self._distances = [_relative_distance(rows.astype(np.float64), labels) for rows in each]


def _sample(batches: Iterator[tuple[list[np.ndarray], np.ndarray]]) -> tuple[list[np.ndarray], np.ndarray]:
    """Each network's unit-length features, and the labels. Half are dropped whenever there are too many."""
    kept: list[list[np.ndarray]] = []
    share, random = 1.0, np.random.default_rng(0)

    def some(parts: list[np.ndarray], probability: float) -> list[np.ndarray]:
        chosen = random.random(len(parts[0])) < probability
        return [part[chosen] for part in parts]

    for features, labels in batches:
        kept.append(some([*(unit_length(values).numpy() for values in features), labels], share))
        while sum(parts[0].size for parts in kept) > _MOST_ENTRIES:
            kept, share = [some(parts, 0.5) for parts in kept], share / 2
    if not sum(len(parts[0]) for parts in kept):
        raise ValueError("Expected some training rows; got none.")
    *each, labels = map(np.concatenate, zip(*kept, strict=True))
    return each, labels


def _relative_distance(rows: np.ndarray, labels: np.ndarray) -> RelativeDistance:
    from sklearn.covariance import ledoit_wolf  # Importing scikit-learn takes a second.

    _, places, counts = np.unique(labels, return_inverse=True, return_counts=True)
    is_common = counts[places] >= FEWEST_ROWS  # The centre of a rarer class would be its rows.
    rows, (classes, places) = rows[is_common], np.unique(labels[is_common], return_inverse=True)
    if len(classes) < 2:
        raise ValueError(f"Expected several classes of at least {FEWEST_ROWS} rows; got {len(classes)}.")
    mean = rows.mean(0)
    centred = rows - mean
    centres = np.stack([centred[places == place].mean(0) for place in range(len(classes))])
    own = centres[places]
    shrunk = ledoit_wolf(centred - own, assume_centered=True)[0]
    # Shrunk separately, the two would not cancel in the directions that all classes share.
    within, overall = whitening(shrunk), whitening(shrunk + own.T @ own / len(rows))
    return RelativeDistance(*(part.astype(np.float32) for part in (mean, within, centres @ within, overall)))


class Mahalanobis(_FeatureScore):
    """An OOD score: the squared Mahalanobis distance to the nearest class's features (Lee et al., 2018).

    The score is min_k (f - m_k)ᵀ S⁺ (f - m_k), where m_k is a class's mean and S the covariance within
    classes. f is a row's features as in `NearestNeighbors`, but not scaled to unit length. A regression
    counts as one class.

    Args:
        model: a trained `BayesianModel` or estimator with one output.
        x: training inputs, as arrays; or a data set of `(x, y)` batches. They are read once, and not kept.
        y: the targets, unless `x` is a data set.
        features: a Keras model from the inputs to f, for another layer or a subclassed network.
        samples: the number of draws over which the features are averaged.
        batch_size: how many rows to predict at a time.
    """

    @takes_estimator
    def __init__(
        self,
        model: BayesianModel,
        x: Any,
        y: Any = None,
        *,
        features: keras.Model | None = None,
        samples: int = 4,
        batch_size: int | None = None,
    ) -> None:
        super().__init__(model, features, samples, batch_size)
        moments: list[ClassMoments] = []
        for found, labels in self._labelled_features(x, y):
            moments = moments or [ClassMoments() for _ in found]
            for each, values in zip(moments, found, strict=True):
                each.add(values.astype(np.float64), labels)
        if not moments:
            raise ValueError("Expected some training rows; got none.")
        self._fitted = []
        for *_, means, covariance in (each.summary() for each in moments):
            self._fitted.append((root := whitening(covariance), means @ root))

    def _score(self, features: list[np.ndarray]) -> np.ndarray:
        distances = [
            scipy.spatial.distance.cdist(values @ root, centres, "sqeuclidean").min(1)
            for values, (root, centres) in zip(features, self._fitted, strict=True)
        ]
        return np.mean(distances, 0)


def _class_numbers(targets: np.ndarray) -> np.ndarray:
    flat = targets.reshape(len(targets), -1)
    return flat[:, 0] if flat.shape[1] == 1 else flat.argmax(1)
