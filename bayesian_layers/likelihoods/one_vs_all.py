"""Likelihoods that score each class by itself, so that every score can be low at once."""

import math

import tensorflow as tf

from bayesian_layers.likelihoods.base import log_mean_exp, named, sum_over_outputs
from bayesian_layers.likelihoods.classification import Categorical


@named("one-vs-all")
class OneVsAll(Categorical):
    """A yes or no for each class, with score sₖ = sigmoid(zₖ) (Padhy et al. 2020).

    Training sums the classes' binary log losses. A `Predictive` divides the scores by their sum for `mean`
    and `log_prob`, and its `confidence` is the largest raw score. The parameters are log-scores.
    """

    def log_scores(self, outputs: tf.Tensor) -> tf.Tensor:
        return tf.math.log_sigmoid(outputs)

    def parameters(self, outputs: tf.Tensor, variance: tf.Tensor | None = None) -> tf.Tensor:
        return self.log_scores(super().parameters(outputs, variance))

    def log_prob(self, parameters: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        y = self.targets(y, parameters.shape[:1] + parameters.shape[2:])[:, None]
        log_rest = tf.math.log(-tf.math.expm1(tf.minimum(parameters, -1e-20)))
        return sum_over_outputs(y * parameters + (1 - y) * log_rest)

    def mixture_log_prob(self, parameters: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        if len(parameters.shape) == 3:
            return super().mixture_log_prob(parameters, y)
        return log_mean_exp(Categorical.log_prob(self, parameters, y))

    def class_scores(self, parameters: tf.Tensor) -> tf.Tensor:
        return tf.exp(tf.minimum(parameters, 0.0))


@named("one-vs-all-distance")
class OneVsAllDistance(OneVsAll):
    """sₖ = 2 · sigmoid(zₖ), for the outputs z of `bl.distance.DistanceLogits` (Padhy et al. 2020)."""

    has_closed_form = False

    def log_scores(self, outputs: tf.Tensor) -> tf.Tensor:
        return math.log(2) + tf.math.log_sigmoid(-tf.abs(outputs))


@named("duq")
class RadialScores(OneVsAll):
    """sₖ = exp(zₖ), for the outputs z of `bl.distance.DUQ` (van Amersfoort et al. 2020)."""

    has_closed_form = False

    def log_scores(self, outputs: tf.Tensor) -> tf.Tensor:
        return -tf.abs(outputs)
