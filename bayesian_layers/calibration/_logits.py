"""A classifier's predictive as logits, whatever its likelihood, for the stages that recalibrate it."""

from typing import Any

import numpy as np
import tensorflow as tf

from bayesian_layers.likelihoods import Bernoulli, Categorical, HeteroscedasticCategorical
from bayesian_layers.likelihoods.base import log_mean_exp
from bayesian_layers.predictive import Parameters, Predictive

_HIGHEST_LEVEL = 1e4  # Of logits. Beyond it, float32 would round their differences away.


def as_logits(predictive: Predictive) -> Predictive:
    """The same probabilities, from parameters that are plain logits and not scores that carry a distance."""
    is_plain = type(predictive.likelihood) in (Categorical, HeteroscedasticCategorical, Bernoulli)
    return predictive if is_plain else _WithRawScores(predictive)


def pooled(predictive: Predictive) -> tf.Tensor:
    """The logits of the model average."""
    logits = predictive.parameters.components
    if isinstance(predictive.likelihood, Bernoulli):
        return log_mean_exp(tf.math.log_sigmoid(logits)) - log_mean_exp(tf.math.log_sigmoid(-logits))
    return log_mean_exp(tf.nn.log_softmax(logits))


def by_class(predictive: Predictive) -> tf.Tensor:
    """The logarithms of `class_probabilities`, without their rounding."""
    logits = pooled(predictive)
    if isinstance(predictive.likelihood, Bernoulli):
        return tf.stack([tf.math.log_sigmoid(-logits), tf.math.log_sigmoid(logits)], -1)
    return logits


def with_average(predictive: Predictive, logits: tf.Tensor, draws: tf.Tensor | None = None) -> Predictive:
    """The predictive whose `by_class` is these logits, once normalised. Its confidence follows them."""
    parameters = predictive.parameters
    if isinstance(predictive.likelihood, Bernoulli):
        logits = logits[..., 1] - logits[..., 0]
    else:  # The logits keep their level, which is the energy score.
        level = tf.reduce_mean(tf.reduce_logsumexp(parameters.components, -1, keepdims=True), 1)
        logits = tf.nn.log_softmax(logits) + tf.clip_by_value(level, -_HIGHEST_LEVEL, _HIGHEST_LEVEL)
    parameters = parameters._replace(marginals=logits[:, None])
    changed = predictive.with_parameters(parameters if draws is None else parameters._replace(draws=draws))
    if isinstance(changed, _WithRawScores):
        changed.before = predictive if changed.before is None else changed.before
    return changed


class _WithRawScores(Predictive):
    """Another class likelihood's predictive, as logits. A temperature leaves `confidence` the raw score.

    Attributes:
        before: once `with_average` has changed the probabilities, what they were.
    """

    def __init__(self, raw: Predictive) -> None:
        def logits(parameters: tf.Tensor | None) -> tf.Tensor | None:
            if parameters is None:
                return None
            probabilities = raw.likelihood.class_probabilities(raw.likelihood.mean(parameters))
            return tf.math.log(tf.maximum(probabilities, np.finfo(np.float32).tiny))

        *parts, latent_variance = raw.parameters
        ignoring = {name: getattr(raw.likelihood, name, None) for name in ("ignore_class", "ignore_nan")}
        parameters = Parameters(*map(logits, parts))._replace(latent_variance=latent_variance)
        super().__init__(Categorical(**ignoring), parameters, mask=raw.mask)
        self._raw = raw
        self.before: Predictive | None = None

    @property
    def confidence(self) -> tf.Tensor:
        if self.before is None:
            return self._raw.confidence
        ratio = tf.reduce_max(self.mean, -1) / tf.reduce_max(self.before.mean, -1)
        return tf.minimum(self._raw.confidence * ratio, 1.0)

    def __getitem__(self, rows: Any) -> Predictive:
        chosen: Any = super().__getitem__(rows)
        chosen._raw, chosen.before = self._raw[rows], None if self.before is None else self.before[rows]
        return chosen
