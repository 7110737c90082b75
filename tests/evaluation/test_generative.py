"""Scores from an autoencoder, against probabilistic PCA, whose density is a known Gaussian."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy import stats

import bayesian_layers as bl
from bayesian_layers.evaluation.generative import LikelihoodRatio, NegativeLogDensity, Typicality

X = np.random.default_rng(0).normal(0, 1.5, (12, 3)).astype("float32")
LOADINGS = np.array([[2.0, -1.0, 1.0], [0.5, 1.0, 0.0]])


def linear_autoencoder(loadings, *, widening=1.0, front=(), shape=(3,)):
    """z ~ N(0, I) and x ~ N(z · loadings, I). With no `widening` the encoder is the exact posterior."""
    covariance = np.linalg.inv(np.eye(2) + loadings @ loadings.T)
    (a, _), (b, c) = widening * np.linalg.cholesky(covariance)
    latent, decoder = bl.LatentGaussian(2, covariance="full", kl_weight=0.1), keras.layers.Dense(3)
    network = keras.Sequential([keras.Input(shape), *front, latent, decoder])
    kernel = np.c_[loadings.T @ covariance, np.zeros((3, 3))]
    latent.projection.set_weights([kernel, np.array([0, 0, np.log(np.expm1(c)), b, np.log(np.expm1(a))])])
    decoder.set_weights([loadings, np.zeros(3)])
    return bl.BayesianModel(network, bl.likelihoods.Gaussian(1.0), samples=2)


def exact(loadings, x=X):
    return -stats.multivariate_normal(cov=loadings.T @ loadings + np.eye(3)).logpdf(x)


@pytest.fixture(scope="module")
def model():
    return linear_autoencoder(LOADINGS)


def test_a_poor_encoder_reaches_the_density_with_many_draws_and_in_any_batch():
    score = NegativeLogDensity(linear_autoencoder(LOADINGS, widening=2.0), samples=2000)
    np.testing.assert_allclose(score(X), exact(LOADINGS), atol=0.08)  # The ELBO is 1.6 off.
    np.testing.assert_allclose(score(X[5:6]), score(X)[5:6], 1e-5)


def test_the_likelihood_ratio_reads_a_stream_once(model):
    ratio = LikelihoodRatio(model, linear_autoencoder(LOADINGS / 3))
    found = ratio(batch for batch in np.split(X, 3))
    np.testing.assert_allclose(found, exact(LOADINGS) - exact(LOADINGS / 3), atol=1e-3)


def test_typicality_of_rows_and_of_groups(model):
    typicality = Typicality(model, tf.data.Dataset.from_tensor_slices(X).batch(5))
    rows, entropy = np.r_[0 * X[:2], 2 * X[:2]], exact(LOADINGS).mean()
    gaps = exact(LOADINGS, rows) - entropy
    assert gaps.min() < -0.5 and gaps.max() > 0.5  # Rows that are too likely, and too unlikely.
    np.testing.assert_allclose(typicality(rows), np.abs(gaps), atol=1e-3)
    np.testing.assert_allclose(typicality(rows, group_size=2), np.abs(gaps.reshape(2, 2).mean(1)), atol=1e-3)
    with pytest.raises(ValueError, match="multiple of group_size=3"):
        typicality(rows, group_size=3)


def test_padding_is_not_scored():
    model = linear_autoencoder(LOADINGS, front=[keras.layers.Masking()], shape=(None, 3))
    padded = np.pad(X.reshape(4, 3, 3), [(0, 0), (0, 2), (0, 0)])
    np.testing.assert_allclose(NegativeLogDensity(model)(padded), exact(LOADINGS).reshape(4, 3).sum(1), 1e-4)


def test_what_has_no_density_is_refused(model):
    plain = keras.Sequential([keras.Input((3,)), keras.layers.Dense(3)])
    with pytest.raises(ValueError, match="LatentGaussian"):
        NegativeLogDensity(bl.BayesianModel(plain, model.likelihood))(X)
    with pytest.raises(ValueError, match="labels from 0 to 1"):
        NegativeLogDensity(bl.BayesianModel(model.network, "bernoulli"))(X)
    bl.set_stochastic(quiet := linear_autoencoder(LOADINGS), False)
    with pytest.raises(ValueError, match="noise is off"):
        NegativeLogDensity(quiet)(X)
