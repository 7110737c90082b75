"""Likelihoods that score each class by itself, so that every score can be low at once."""

import math

import tensorflow as tf
from tensorflow_probability import distributions as tfd

from bayesian_layers._registry import LIKELIHOODS
from bayesian_layers.likelihoods.base import Likelihood
from bayesian_layers.likelihoods.classification import Categorical


@LIKELIHOODS.register("one-vs-all", for_classes=True)
class OneVsAll(Categorical):
    """For classes, when an input may belong to none of them. Its name is `"one-vs-all"`.

    Each class gets its own score, sigmoid(logit), so all scores can be low at once (Padhy et al., 2020).
    Training sums the classes' binary log losses. A `Predictive` divides the scores by their sum for `mean`
    and `log_prob`, and its `confidence` is the largest unnormalised score.

    The arguments are those of `Categorical`.
    """

    trains_on_density = False

    def log_scores(self, parameters: tf.Tensor) -> tf.Tensor:
        return tf.math.log_sigmoid(parameters)

    def log_complements(self, parameters: tf.Tensor) -> tf.Tensor:
        """log(1 - score)."""
        return tf.math.log_sigmoid(-parameters)

    def distribution(self, parameters: tf.Tensor) -> tfd.Distribution:
        return super().distribution(self.log_scores(parameters))

    def _log_probabilities(self, parameters: tf.Tensor) -> tf.Tensor:
        return super()._log_probabilities(self.log_scores(parameters))

    def training_log_probs(self, parameters: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(y * self.log_scores(parameters) + (1 - y) * self.log_complements(parameters), -1)

    def class_scores(self, parameters: tf.Tensor) -> tf.Tensor:
        return tf.exp(tf.minimum(self.log_scores(parameters), 0.0))


class _OfDistances(OneVsAll):
    """The outputs are minus distances, and a score is 1 at a distance of 0."""

    has_closed_form = False
    blurred = Likelihood.blurred  # Shorter distances would raise the scores.

    def log_complements(self, parameters: tf.Tensor) -> tf.Tensor:
        return tf.math.log(-tf.math.expm1(tf.minimum(self.log_scores(parameters), -1e-20)))


@LIKELIHOODS.register("one-vs-all-distance", for_classes=True)
class OneVsAllDistance(_OfDistances):
    """`OneVsAll` for a network that ends in `bl.distance.DistanceLogits` (Padhy et al., 2020).

    Its name is `"one-vs-all-distance"`. A class's score is 2 · sigmoid(z), where z is minus the distance. The
    arguments are those of `Categorical`.
    """

    def log_scores(self, parameters: tf.Tensor) -> tf.Tensor:
        return math.log(2) + tf.math.log_sigmoid(-tf.abs(parameters))


@LIKELIHOODS.register("duq", for_classes=True)
class RadialScores(_OfDistances):
    """`OneVsAll` for a network that ends in `bl.distance.DUQ` (van Amersfoort et al., 2020).

    Its name is `"duq"`. A class's score is exp(z), for the layer's output z. The arguments are those of
    `Categorical`.
    """

    def log_scores(self, parameters: tf.Tensor) -> tf.Tensor:
        return -tf.abs(parameters)
