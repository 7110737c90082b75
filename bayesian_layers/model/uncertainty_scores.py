"""The measures of uncertainty that need only a `Predictive`. What is reported by one can be served by it."""

import math
from collections.abc import Callable

import tensorflow as tf

from bayesian_layers.likelihoods import Categorical, HeteroscedasticCategorical
from bayesian_layers.predictive import Predictive

NEED_DRAWS = ("mutual_information", "epistemic_variance")


def uncertainty_scores(predictive: Predictive) -> dict[str, Callable[[], tf.Tensor]]:
    """By name, a function that gives `[rows, ...]`, larger where the model knows less."""
    parameters = predictive.parameters

    def energy() -> tf.Tensor:
        return -tf.reduce_logsumexp(parameters.components, -1)

    def dempster_shafer() -> tf.Tensor:
        return tf.reduce_mean(tf.sigmoid(energy() + math.log(parameters.components.shape[-1])), 1)

    if predictive.likelihood.is_classification:
        found = {
            "confidence": lambda: 1 - predictive.confidence,
            "entropy": lambda: predictive.entropy,
            "mutual_information": lambda: predictive.mutual_information,
        }
    else:
        found = {
            "variance": lambda: predictive.variance,
            "epistemic_variance": lambda: predictive.epistemic_variance,
        }
    if type(predictive.likelihood) in (Categorical, HeteroscedasticCategorical):
        found |= {"energy": lambda: tf.reduce_mean(energy(), 1), "dempster_shafer": dempster_shafer}
    if parameters.latent_variance is not None:
        found["gp_variance"] = lambda: tf.reduce_mean(parameters.latent_variance, 1)
    return found
