import keras
import numpy as np
import pytest
import tensorflow as tf
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, ConstantKernel, Matern, WhiteKernel

import bayesian_layers as bl
from bayesian_layers import gp, kernels

_generator = np.random.default_rng(0)
X = _generator.uniform(-2, 2, (60, 2)).astype("float32")
Y = (np.sin(2 * X[:, 0]) + 0.5 * X[:, 1] + 0.1 * _generator.normal(size=60)).astype("float32")
NEW = _generator.uniform(-3, 3, (25, 2)).astype("float32")


def fixed_kernel():
    return kernels.Matern(2.5, length_scale=[0.8, 2.0], amplitude=1.5, fixed=True)


def reference(x, y, noise_variance=0.01):
    kernel = ConstantKernel(1.5**2) * Matern([0.8, 2.0], nu=2.5)
    return GaussianProcessRegressor(kernel, alpha=noise_variance, optimizer=None).fit(
        np.float64(x), np.float64(y)
    )


@pytest.fixture(scope="module")
def model():
    return gp.regression(X, Y, kernel=fixed_kernel(), noise=0.1, mean="zero", capacity=130)


@pytest.mark.parametrize("case", ["duplicates", "weights", "plain"])
def test_matches_scikit_learn_at_fixed_hyperparameters(model, case):
    x, y = (np.vstack([X, X]), np.hstack([Y, Y + 0.1])) if case == "duplicates" else (X, Y)
    weight = np.linspace(0.5, 4, len(x)) if case == "weights" else np.ones(len(x))
    model.fit_posterior(x, y, sample_weight=weight)
    expected, found = reference(x, y, 0.01 / weight), model.predictive(NEW)
    mean, deviation = expected.predict(np.float64(NEW), return_std=True)
    np.testing.assert_allclose(found.mean[:, 0], mean, atol=1e-5)
    np.testing.assert_allclose(np.sqrt(found.epistemic_variance[:, 0]), deviation, atol=1e-5)
    np.testing.assert_allclose(found.aleatoric_variance, 0.01, rtol=1e-5)
    evidence = model.network.layers[-1].log_evidence.numpy()
    assert evidence == pytest.approx(expected.log_marginal_likelihood_value_, abs=1e-4)


def test_draws_have_the_posterior_covariance(model):
    model.fit_posterior(X, Y)
    mean, covariance = reference(X, Y).predict(np.float64(NEW), return_cov=True)
    draws = model.predictive(NEW, samples=2000).draws.numpy()[..., 0]
    deviation = np.sqrt(np.diag(covariance))
    np.testing.assert_allclose((draws.mean(1) - mean) / deviation, 0, atol=0.1)
    np.testing.assert_allclose(draws.std(1), deviation, rtol=0.07)
    expected = covariance / np.outer(deviation, deviation)
    assert np.abs(np.corrcoef(draws) - expected).mean() < 0.05 and np.sort(expected.ravel())[-30] > 0.5


def test_marginal_likelihood_reaches_the_optimum_of_scikit_learn():
    kernel = kernels.RBF()
    model = gp.regression(X, Y, kernel=kernel, mean="zero")
    expected = GaussianProcessRegressor(ConstantKernel() * RBF([1.0, 1.0]) + WhiteKernel(0.1)).fit(X, Y)
    evidence = model.network.layers[-1].log_evidence.numpy()
    assert evidence == pytest.approx(expected.log_marginal_likelihood_value_, abs=0.02)
    np.testing.assert_allclose(kernel.length_scale, expected.kernel_.k1.k2.length_scale, rtol=0.05)
    np.testing.assert_allclose(model.likelihood.scale**2, expected.kernel_.k2.noise_level, rtol=0.05)

    # Other units, and duplicate rows without any noise, need no help.
    x, y = np.vstack([X[:30], X[:30]]) * 1e3, np.tile(1e4 + 500 * np.sin(X[:30, 0]), 2)
    model.fit_posterior(x, y)
    np.testing.assert_allclose(model.predictive(X * 1e3).mean[:, 0], 1e4 + 500 * np.sin(X[:, 0]), atol=25)


def test_duplicate_rows_survive_without_noise():
    x, y = np.repeat(X[:20], 3, 0), np.repeat(Y[:20], 3)
    found = gp.regression(x, y, kernel=fixed_kernel(), noise=1e-12).predictive(x)
    np.testing.assert_allclose(found.mean[:, 0], y, atol=1e-4)
    assert 0 <= np.min(found.variance) <= np.max(found.variance) < 1e-4


def test_mean_functions_are_added_back_and_hold_far_away():
    far = np.float32([[50, 80], [-70, 20]])
    trend = keras.layers.Dense(1, kernel_initializer="ones", bias_initializer="ones")
    given = gp.regression(X, Y, kernel=fixed_kernel(), noise=0.1, mean=trend)
    points = np.vstack([NEW, far])
    expected = reference(X, Y - X.sum(1) - 1).predict(points) + points.sum(1) + 1
    np.testing.assert_allclose(given.predictive(points).mean[:, 0], expected, atol=1e-4)
    linear = gp.regression(X, X @ [2.0, -1.0] + 3, kernel=fixed_kernel(), noise=0.1, mean="linear")
    np.testing.assert_allclose(linear.predictive(far).mean[:, 0], far @ [2.0, -1.0] + 3, atol=1e-3)


def test_the_posterior_mean_is_differentiable_in_the_inputs(model):
    model.fit_posterior(X, Y)

    @tf.function
    def slope(x):
        return tf.gradients(model.predictive(x).mean, x)[0]

    step, exact = np.array([1e-5, 0]), reference(X, Y)
    expected = (exact.predict(NEW + step) - exact.predict(NEW - step)) / 2e-5
    np.testing.assert_allclose(slope(tf.constant(NEW))[:, 0], expected, atol=1e-3)


def test_infinite_width_network_classifies_digits(digits):
    x, x_test, y, y_test = digits
    found = gp.classification(x[:500], y[:500], kernel="nngp", num_features=64, tuning_rows=80).predictive(
        x_test
    )
    assert np.mean(np.argmax(found.mean, 1) == y_test) > 0.95
    assert -np.mean(found.log_prob(y_test)) < 0.2


def test_refusals_name_the_fix_and_lose_nothing(model):
    before = model.predict(X)
    with pytest.raises(ValueError, match=r"at most 5,000 .*SparseGP"):
        gp.regression(np.zeros((5001, 1)), np.zeros(5001))
    with pytest.raises(ValueError, match="Raise `capacity`"):
        model.fit_posterior(np.tile(X, (3, 1)), np.tile(Y, 3))
    with pytest.raises(ValueError, match="Expected targets"):
        model.fit_posterior(X)
    np.testing.assert_equal(model.predict(X), before)
    with pytest.raises(ValueError, match=r"x\[:, None\]"):
        gp.regression(Y, Y)
    with pytest.raises(ValueError, match="SparseGP"):
        network = keras.Sequential([keras.Input((2,)), gp.ExactGP(2, capacity=60, num_features=8)])
        bl.BayesianModel(network, "heteroscedastic").fit_posterior(X, Y)
