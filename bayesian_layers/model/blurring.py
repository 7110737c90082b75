"""Widens the predictive of rows in which a layer has met something that training never saw."""

import tensorflow as tf

from bayesian_layers.predictive import Parameters, Predictive


def blurred(predictive: Predictive, shift: tf.Tensor, variance: tf.Tensor) -> Predictive:
    """`Likelihood.blurred` of every draw. In a regression, the added variance counts as epistemic."""
    likelihood, parts = predictive.likelihood, predictive.parameters

    def blur(parameters: tf.Tensor, added: tf.Tensor) -> tf.Tensor:
        return likelihood.blurred(parameters, shift, added)[1]

    if likelihood.is_classification:
        softened = Parameters(*parts[:3]).map(lambda part: blur(part, variance))
        return predictive.with_parameters(softened._replace(latent_variance=parts.latent_variance))
    wider, marginals = likelihood.blurred(parts.components, shift, variance)
    draws = blur(parts.draws, 0 * variance)
    centres = draws if parts.centres is None else blur(parts.centres, 0 * variance)
    return Predictive(
        wider, Parameters(draws, marginals, centres, parts.latent_variance), mask=predictive.mask
    )
