"""Out-of-distribution scores. All are higher for rows less like the training data."""

import math
from typing import Any

import keras
import numpy as np
import scipy.spatial
import tensorflow as tf

from bayesian_layers._config import require_positive
from bayesian_layers._inputs.weights import row_weight, spread
from bayesian_layers.calibration.scaling import Temperature
from bayesian_layers.layers.deep_ensemble import networks_of
from bayesian_layers.likelihoods import Categorical, Gaussian
from bayesian_layers.model import BayesianModel
from bayesian_layers.model.access import require_one_output
from bayesian_layers.model.held_out import input_batches, labelled
from bayesian_layers.predictive import Predictive

_MOST_FEATURES = 8192


def ood_scores(predictive: Predictive) -> dict[str, np.ndarray]:
    """Every score that can be read off this predictive, each `[rows]` and averaged over a row's outputs.

    | name | value | for |
    |---|---|---|
    | `confidence` | 1 - confidence | classes |
    | `entropy`, `mutual_information` | as in `Predictive` | classes; the latter if the draws differ |
    | `energy` | -logsumexp(logits) (Liu et al., 2020) | the categorical likelihood |
    | `dempster_shafer` | K / (K + sum exp(logits)) (Sensoy et al., 2018) | the same |
    | `variance`, `epistemic_variance` | as in `Predictive` | regression; the latter if the draws differ |
    | `gp_variance` | the variance of a GP head's outputs | networks that end in one |
    """
    parameters = predictive.parameters
    is_random = parameters.draws.shape[1] > 1
    if predictive.likelihood.is_classification:
        found = {"confidence": 1 - predictive.confidence, "entropy": predictive.entropy}
        found |= {"mutual_information": predictive.mutual_information} if is_random else {}
    else:
        found = {"variance": predictive.variance}
        found |= {"epistemic_variance": predictive.epistemic_variance} if is_random else {}
    if type(predictive.likelihood) is Categorical:
        energy = -tf.reduce_logsumexp(parameters.components, -1)
        classes = parameters.components.shape[-1]
        found |= {"energy": tf.reduce_mean(energy, 1)}
        found["dempster_shafer"] = tf.reduce_mean(tf.sigmoid(energy + math.log(classes)), 1)
    if parameters.latent_variance is not None:
        found["gp_variance"] = tf.reduce_mean(parameters.latent_variance, 1)
    return {name: _for_each_row(values, predictive.mask) for name, values in found.items()}


def _for_each_row(values: tf.Tensor, mask: tf.Tensor | None = None) -> np.ndarray:
    counted = True if mask is None else np.broadcast_to(spread(mask, len(values.shape)), values.shape)
    return values.numpy().mean(tuple(range(1, len(values.shape))), where=counted)


class Mahalanobis:
    """min_k (f - m_k)' S^+ (f - m_k): the squared distance to the nearest class (Lee et al., 2018).

    f is the input of the network's last layer with weights, averaged over draws; m_k is a class's mean and S
    the covariance within classes. A regression is one class. A deep ensemble averages its members' distances.
    Call the object on inputs to get `[rows]` scores.

    Args:
        x, y: training rows, as arrays or a data set; they are read once, in flat memory.
        features: a Keras model from the inputs to f, for another layer or a subclassed network.
    """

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
        require_one_output(model, "`Mahalanobis`")
        networks = [features] if features is not None else map(_below_head, networks_of(model.network))
        self._extractors = [BayesianModel(network, Gaussian(1.0), samples=samples) for network in networks]
        self._model, self._batch_size = model, batch_size
        moments = [_ClassMoments() for _ in self._extractors]
        for batch in labelled(model, x, y).batches(batch_size):
            counted = row_weight(batch.masked_weight()).numpy() > 0
            is_classes = model.likelihood.is_classification
            labels = _class_numbers(batch.y.numpy()) if is_classes else np.zeros(len(counted))
            for each, values in zip(moments, self._features(batch.x) if counted.any() else (), strict=False):
                each.add(values[counted], labels[counted])
        self._fitted = [each.whitened() for each in moments]

    def _features(self, inputs: Any) -> list[np.ndarray]:
        means = (extractor.predictive(inputs).mean.numpy() for extractor in self._extractors)
        return [mean.reshape(len(mean), -1).astype(np.float64) for mean in means]

    def __call__(self, x: Any) -> np.ndarray:
        return np.concatenate(
            [self._score(inputs) for inputs in input_batches(self._model, x, self._batch_size)]
        )

    def _score(self, inputs: Any) -> np.ndarray:
        distances = [
            scipy.spatial.distance.cdist(values @ whitening, centres, "sqeuclidean").min(1)
            for values, (whitening, centres) in zip(self._features(inputs), self._fitted, strict=True)
        ]
        return np.mean(distances, 0)


def _class_numbers(targets: np.ndarray) -> np.ndarray:
    flat = targets.reshape(len(targets), -1)
    return flat[:, 0] if flat.shape[1] == 1 else flat.argmax(1)


def _below_head(network: keras.Layer) -> keras.Model:
    heads = [layer for layer in getattr(network, "layers", ()) if layer.weights]
    if not heads or not getattr(network, "inputs", None):
        raise ValueError(
            "Expected a built Sequential or functional network, to find the features below its last layer. "
            "Pass `features=`, a Keras model that returns them."
        )
    inputs = network.inputs[0] if isinstance(network, keras.Sequential) else network.input
    return keras.Model(inputs, keras.layers.Identity()(keras.tree.flatten(heads[-1].input)[0]))


class _ClassMoments:
    """Running sums, about the first row so that a large offset costs no precision."""

    def __init__(self) -> None:
        self._origin: Any = None
        self._scatter: Any = 0.0
        self._classes: dict[Any, Any] = {}

    def add(self, values: np.ndarray, labels: np.ndarray) -> None:
        if values.shape[1] > _MOST_FEATURES:
            raise ValueError(
                f"Expected at most {_MOST_FEATURES} features; got {values.shape[1]}. Pool them first."
            )
        self._origin = values[0] if self._origin is None else self._origin
        values = values - self._origin
        self._scatter += values.T @ values
        for label in np.unique(labels):
            count, total = self._classes.get(label, (0, 0.0))
            self._classes[label] = count + np.sum(labels == label), total + values[labels == label].sum(0)

    def whitened(self) -> tuple[np.ndarray, np.ndarray]:
        """W with W W' = S^+, and the class means times W."""
        if not self._classes:
            raise ValueError("Expected some training rows; got none.")
        counts, totals = (np.array(part) for part in zip(*self._classes.values(), strict=True))
        means = totals / counts[:, None]
        variances, directions = np.linalg.eigh((self._scatter - means.T @ totals) / counts.sum())
        kept = variances > 1e-10 * variances.max()
        whitening = directions[:, kept] / np.sqrt(variances[kept])
        return whitening, (means + self._origin) @ whitening


class ODIN:
    """1 - max p(x + epsilon sign(grad_x log max p(x))), at a high temperature (Liang et al., 2018).

    `epsilon` is in the inputs' units; the paper's 0.0014 is for pixels from 0 to 1. Only float inputs
    move. Call the object on inputs to get `[rows]` scores.
    """

    def __init__(
        self,
        model: BayesianModel,
        *,
        temperature: float = 1000.0,
        epsilon: float = 0.0014,
        samples: int = 4,
        batch_size: int | None = None,
    ) -> None:
        require_one_output(model, "`ODIN`")
        require_positive(epsilon=epsilon or None)
        if not model.likelihood.is_classification:
            raise ValueError("ODIN is for classes. For regression use the variance, or Mahalanobis.")
        self._model, self._stage, self._epsilon = model, Temperature(temperature), epsilon
        self._samples, self._batch_size = samples, batch_size
        self._traces: dict[Any, Any] = {}

    def _top(self, inputs: Any) -> tf.Tensor:
        predictive = self._stage.adjust(self._model.predictive(inputs, samples=self._samples))
        return tf.reduce_max(predictive.class_probabilities, -1)

    def _score(self, inputs: Any) -> tf.Tensor:
        parts = tf.nest.flatten(inputs)
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(movable := {i: part for i, part in enumerate(parts) if part.dtype.is_floating})
            objective = tf.math.log(self._top(inputs))
        gradients = tape.gradient(objective, movable) if movable else {}
        if not any(gradient is not None for gradient in gradients.values()):
            raise ValueError("ODIN needs a gradient for a floating-point input, and this network has none.")
        for i, gradient in gradients.items():
            if gradient is not None:  # A distance has no gradient at zero, nor has a missing value.
                parts[i] += self._epsilon * tf.where(tf.math.is_nan(gradient), 0.0, tf.sign(gradient))
        return 1 - self._top(tf.nest.pack_sequence_as(inputs, parts))

    def _traced(self, inputs: Any) -> Any:
        specs = tuple(tf.TensorSpec([None, *part.shape[1:]], part.dtype) for part in tf.nest.flatten(inputs))
        if specs not in self._traces:
            # Called eagerly, the model checks that its posterior is fitted.
            self._model.predictive(tf.nest.map_structure(lambda part: part[:1], inputs))
            function = tf.function(self._score, autograph=False)
            self._traces[specs] = function.get_concrete_function(tf.nest.pack_sequence_as(inputs, specs))
        return self._traces[specs]

    def __call__(self, x: Any) -> np.ndarray:
        batches = input_batches(self._model, x, self._batch_size)
        return np.concatenate([_for_each_row(self._traced(inputs)(inputs)) for inputs in batches])
