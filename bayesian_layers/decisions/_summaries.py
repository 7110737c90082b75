"""The summaries of a `Predictive` that the decision rules use."""

import tensorflow as tf

from bayesian_layers.model.uncertainty_scores import uncertainty_scores
from bayesian_layers.predictive import Predictive


def require_predictive(predictive: Predictive) -> None:
    if not isinstance(predictive, Predictive):
        raise ValueError(
            f"Expected a Predictive, from `model.predictive(x)`. Received: {type(predictive).__name__}"
        )


def class_probabilities(predictive: Predictive, use: str) -> tf.Tensor:
    """`[rows, classes]`; a single Bernoulli logit counts as two classes."""
    require_predictive(predictive)
    probabilities = predictive.class_probabilities
    if probabilities is None or probabilities.shape[1:-1].num_elements() != 1:
        raise ValueError(
            f"{use} needs one class for each row. Received a {type(predictive.likelihood).__name__} "
            f"likelihood with a mean of shape {predictive.mean.shape}."
        )
    return tf.reshape(probabilities, [-1, probabilities.shape[-1]])


def class_draws(predictive: Predictive, use: str) -> tf.Tensor:
    """`[rows, draws, classes]`."""
    classes = class_probabilities(predictive, use).shape[-1]
    draws = predictive.likelihood.class_probabilities(predictive.draws)
    return tf.reshape(draws, tf.concat([tf.shape(draws)[:2], [classes]], 0))


def uncertainty(predictive: Predictive, score: str) -> tf.Tensor:
    """`[rows]`, larger where the model knows less: 1 - confidence, or the named quantity over all outputs."""
    require_predictive(predictive)
    if score not in (scores := uncertainty_scores(predictive)):
        raise ValueError(f"Expected `score` to be one of {tuple(scores)} for this model. Received: {score!r}")
    values = scores[score]()
    return tf.reduce_sum(values, list(range(1, len(values.shape))))
