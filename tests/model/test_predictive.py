"""`Predictive` and the likelihoods, against NumPy and SciPy in float64."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats
from tensorflow_probability import distributions as tfd

import bayesian_layers as bl
from bayesian_layers.predictive import Parameters

seeds = st.integers(0, 2**31)
sizes = st.floats(0.1, 20)


def predictive_of(likelihood, outputs):
    likelihood.build((None, outputs.shape[-1]))
    return bl.Predictive(likelihood, Parameters(likelihood.parameters(tf.constant(outputs, tf.float32))))


def close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=2e-5)


@given(seeds, sizes)
def test_categorical(seed, size):
    random = np.random.default_rng(seed)
    logits, y = size * random.normal(size=(5, 7, 3)), random.integers(3, size=5)
    p, draws = predictive_of(bl.likelihoods.Categorical(), logits), special.softmax(logits, -1)
    mean = draws.mean(1)
    close(p.mean, mean)
    close(p.variance, mean * (1 - mean))
    close(p.aleatoric_variance, (draws * (1 - draws)).mean(1))
    close(p.epistemic_variance, draws.var(1))
    close(p.confidence, mean.max(1))
    close(p.entropy, stats.entropy(mean, axis=1))
    close(p.mutual_information, stats.entropy(mean, axis=1) - stats.entropy(draws, axis=2).mean(1))
    for labels in (y, y[:, None], np.eye(3)[y]):
        close(p.log_prob(labels), np.log(mean[range(5), y]))
    close(p.distribution.log_prob(y), p.log_prob(y))
    soft = random.dirichlet([1, 1, 1], 5)
    close(p.log_prob(soft), (soft * np.log(mean)).sum(1))
    close(p[[3, 1]].mean, mean[[3, 1]])


@given(seeds, st.integers(1, 3))
def test_bernoulli(seed, labels):
    random = np.random.default_rng(seed)
    logits, y = 3 * random.normal(size=(5, 7, labels)), random.integers(2, size=(5, labels))
    p, draws = predictive_of(bl.likelihoods.Bernoulli(), logits), special.expit(logits)
    mean = draws.mean(1)
    close(p.mean, mean)
    close(p.confidence, np.maximum(mean, 1 - mean).squeeze())
    close(p.entropy, stats.bernoulli(mean).entropy().squeeze())
    close(p.log_prob(y), np.log(stats.bernoulli(draws).pmf(y[:, None]).prod(-1).mean(1)))


@given(seeds, sizes, st.sampled_from([0.5, 0.9, 0.99]))
def test_heteroscedastic_mixture_in_the_targets_units(seed, size, level):
    random = np.random.default_rng(seed)
    outputs, y = random.normal(size=(5, 7, 4)), size * random.normal(size=(5, 2))
    p = predictive_of(bl.likelihoods.Heteroscedastic(target_mean=[1, -1], target_scale=size), outputs)
    parts = stats.norm(outputs[..., :2] * size + [1, -1], special.softplus(outputs[..., 2:]) * size)
    close(p.mean, parts.mean().mean(1))
    close(p.aleatoric_variance, parts.var().mean(1))
    close(p.variance, parts.var().mean(1) + parts.mean().var(1))
    close(p.log_prob(y), special.logsumexp(parts.logpdf(y[:, None]).sum(-1), 1) - np.log(7))
    close(p.distribution.log_prob(y.astype("float32")), p.log_prob(y))
    for bound, mass in zip(p.interval(level), (0.5 - level / 2, 0.5 + level / 2), strict=True):
        close(parts.cdf(bound.numpy()[:, None]).mean(1), mass)


def test_a_new_likelihood_needs_only_its_distribution():
    class Poisson(bl.likelihoods.Likelihood):
        def distribution(self, parameters):
            return tfd.Poisson(log_rate=parameters)

    x, y = np.zeros((4, 1), "float32"), np.array([1, 2, 3, 6])
    model = bl.BayesianModel(keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)]), Poisson())
    model.compile(keras.optimizers.SGD(0.2))
    model.fit(x, y, epochs=20, verbose=0)
    close(model.predictive(x).log_prob(y), stats.poisson(3).logpmf(y))


def test_gaussian_noise_is_learned_or_set_from_residuals():
    random = np.random.default_rng(0)
    x = random.normal(size=(1000, 1)).astype("float32")
    y = np.hstack([x, -x]) + [0.1, 0.6] * random.normal(size=(1000, 2))
    network = keras.Sequential([keras.Input((1,)), keras.layers.Dense(2)])
    model = bl.BayesianModel(network, "gaussian")
    model.compile(keras.optimizers.Adam(0.005), steps_per_execution=32)
    model.fit(x, y, epochs=30, verbose=0)
    np.testing.assert_allclose(model.likelihood.scale, [0.1, 0.6], rtol=0.12)
    wrapped = bl.BayesianModel(network, "gaussian")
    with pytest.raises(ValueError, match="noise has not been learned"):
        wrapped.predictive(x[:1])
    wrapped.fit_posterior(x, y)
    close(wrapped.predictive(x[:1]).variance[0], np.mean((model.predict(x)["mean"] - y) ** 2, 0))
