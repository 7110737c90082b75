"""Square roots of Λ, a likelihood's Fisher information about the outputs of each row."""

import math

import tensorflow as tf
from tensorflow_probability import distributions as tfd

from bayesian_layers import likelihoods
from bayesian_layers._inputs.weights import spread

MOST_ROOTS = 32  # Each costs a backward pass.
FISHER_SAMPLES = 8
_DIAGONAL = (likelihoods.Bernoulli, likelihoods.Gaussian, likelihoods.Heteroscedastic, likelihoods.Poisson)


def fisher_roots(
    likelihood: likelihoods.Likelihood, outputs: tf.Tensor, weight: tf.Tensor, seed: tf.Tensor
) -> list[tf.Tensor]:
    """Tensors r in the shape of `outputs`, with Σ r rᵀ = Λ for each row.

    That is exact up to `MOST_ROOTS` outputs if the likelihood's KL has a formula, and else true on average.
    """
    if type(likelihood) is likelihoods.Categorical:
        # Λ = diag(p) - p pᵀ = R Rᵀ, with R = (I - p 1ᵀ) diag(√p).
        p = tf.nn.softmax(outputs)
        scaled = [tf.sqrt(p * spread(weight, len(p.shape))) * probe for probe in _probes(outputs, seed)]
        return [one - p * tf.reduce_sum(one, -1, keepdims=True) for one in scaled]
    if type(likelihood) in _DIAGONAL:
        (diagonal,) = tf.gradients(_kl_slope(likelihood, outputs, weight), outputs)
        return [tf.sqrt(tf.maximum(diagonal, 0)) * probe for probe in _probes(outputs, seed)]
    if math.prod(outputs.shape[1:]) <= MOST_ROOTS:
        try:
            return _eigenvector_roots(likelihood, outputs, weight)
        except NotImplementedError:
            pass
    return _sampled_roots(likelihood, outputs, weight, seed)


def _probes(outputs: tf.Tensor, seed: tf.Tensor) -> list[tf.Tensor]:
    """Unit vectors. Where there are too many, several share a probe, with random signs: E[Σ z zᵀ] = I."""
    width = math.prod(outputs.shape[1:])
    signs = tf.where(tf.random.stateless_uniform(tf.shape(outputs), seed) < 0.5, -1.0, 1.0)
    groups = tf.reshape(tf.range(width) % MOST_ROOTS, outputs.shape[1:])
    return [tf.where(groups == group, signs, 0.0) for group in range(min(width, MOST_ROOTS))]


def _kl_slope(likelihood: likelihoods.Likelihood, outputs: tf.Tensor, weight: tf.Tensor) -> tf.Tensor:
    """The gradient of the KL from the distribution at `outputs` to one that moves. Its Jacobian is Λ."""
    here = likelihood.distribution(likelihood.parameters(tf.stop_gradient(outputs)))
    with tf.GradientTape() as tape:
        tape.watch(outputs)
        divergence = _kl(here, likelihood.distribution(likelihood.parameters(outputs)))
        divergence *= spread(weight, len(divergence.shape))
    return tape.gradient(divergence, outputs)


def _kl(here: tfd.Distribution, there: tfd.Distribution) -> tf.Tensor:
    if isinstance(here, tfd.Poisson):  # TFP has no formula for it.
        rate = here.rate_parameter()
        return rate * (here.log_rate_parameter() - there.log_rate_parameter() - 1) + there.rate_parameter()
    return here.kl_divergence(there)


def _eigenvector_roots(
    likelihood: likelihoods.Likelihood, outputs: tf.Tensor, weight: tf.Tensor
) -> list[tf.Tensor]:
    width = math.prod(outputs.shape[1:])
    flat = tf.reshape(outputs, [-1, width])
    with tf.GradientTape() as tape:
        tape.watch(flat)
        slope = _kl_slope(likelihood, tf.reshape(flat, [-1, *outputs.shape[1:]]), weight)
        slope = tf.reshape(slope, [-1, width])
    values, vectors = tf.linalg.eigh(tf.cast(tape.batch_jacobian(slope, flat), tf.float64))
    roots = tf.cast(vectors * tf.sqrt(tf.maximum(values, 0))[:, None], tf.float32)
    return [tf.reshape(root, tf.shape(outputs)) for root in tf.unstack(roots, width, axis=2)]


def _sampled_roots(
    likelihood: likelihoods.Likelihood, outputs: tf.Tensor, weight: tf.Tensor, seed: tf.Tensor
) -> list[tf.Tensor]:
    """The scores of targets drawn from the model itself."""
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(outputs)
        distribution = likelihood.distribution(likelihood.parameters(outputs))
        drawn = tf.stop_gradient(distribution.sample(FISHER_SAMPLES, seed=seed))
        log_probs = tf.unstack(distribution.log_prob(drawn), FISHER_SAMPLES)
        terms = [one * tf.sqrt(spread(weight, len(one.shape)) / FISHER_SAMPLES) for one in log_probs]
    return [tape.gradient(term, outputs) for term in terms]
