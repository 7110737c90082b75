"""The GP head's posterior, through `BayesianModel`."""

import keras
import numpy as np
import pytest
from scipy import special
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF

import bayesian_layers as bl

X = np.random.default_rng(0).normal(size=(60, 2)).astype("float32")
Y = (X[:, 0] > 0).astype(int)


def make(likelihood="categorical", units=2, below=()):
    head = bl.RandomFeatureGaussianProcess(units, num_features=128)
    model = bl.BayesianModel(keras.Sequential([keras.Input((2,)), *below, head]), likelihood)
    model.compile("adam")
    return model, head


def formula(head, x, weight):
    train, test = (np.float64(head.random_features(rows)) for rows in (X, x))
    precision = np.eye(128) + train.T @ (np.reshape(weight, (-1, 1)) * train)
    return np.sum(test * np.linalg.solve(precision, test.T).T, 1, keepdims=True)


def test_variance_is_the_documented_formula_after_any_number_of_epochs():
    model, head = make(bl.likelihoods.Gaussian(0.5), units=1)
    x, weight = np.vstack([X[:5], X[:5] + 100]), np.linspace(0.5, 2, 60)
    for epochs in (1, 3):
        model.fit(X, X[:, 0], sample_weight=weight, epochs=epochs, batch_size=7, verbose=0)
        p = model.predictive(x)
        np.testing.assert_allclose(p.epistemic_variance, formula(head, x, weight / 0.25), rtol=2e-3)
    np.testing.assert_allclose(p.mean, model.network(x), atol=1e-5)
    np.testing.assert_allclose(p.aleatoric_variance, 0.25, rtol=1e-4)
    assert np.min(p.epistemic_variance[5:]) > 20 * np.max(p.epistemic_variance[:5])
    draws = model.predictive(x, samples=2000).draws.numpy()
    np.testing.assert_allclose(draws.var(1), p.epistemic_variance, rtol=0.12)


def test_above_random_layers_only_the_mean_sees_their_noise():
    layer = bl.DenseReparameterization(2, posterior=bl.posteriors.Normal(initial_scale=0.3))
    model, head = make(bl.likelihoods.Gaussian(1.0), 1, below=[layer, bl.MCDropout(0.6)])
    model.fit_posterior(X, batch_size=7)
    features = np.float64(head.random_features(X @ layer.kernel.numpy()))
    precision = np.eye(128) + features.T @ features
    np.testing.assert_allclose(head.precision, precision, atol=1e-3)
    found = model.predictive(X, samples=6, seed=7).parameters
    variance = np.sum(features * np.linalg.solve(precision, features.T).T, 1)
    np.testing.assert_allclose(found.latent_variance[..., 0], np.tile(variance[:, None], 6), rtol=2e-3)
    assert np.ptp(found.centres[..., 0], axis=1).min() > 0


def test_an_exact_gp_above_dropout_holds_each_row_once_and_has_the_variance_of_one_without():
    options = {"kernel": bl.kernels.RBF(fixed=True), "capacity": 60, "num_features": 8}
    network = keras.Sequential([keras.Input((2,)), bl.MCDropout(0.5), bl.gp.ExactGP(**options)])
    model = bl.BayesianModel(network, bl.likelihoods.Gaussian(0.5), samples=8)
    model.fit_posterior(X, X[:, 0])
    _, deviation = (
        GaussianProcessRegressor(RBF(2**0.5), alpha=0.25, optimizer=None).fit(X, X[:, 0]).predict(X, True)
    )
    found = model.predictive(X).parameters
    np.testing.assert_allclose(found.latent_variance[..., 0], np.tile(deviation[:, None] ** 2, 8), rtol=1e-3)
    assert np.ptp(found.centres[..., 0], axis=1).min() > 0


def test_classes_follow_the_mean_field_rule():
    model, head = make()
    model.fit(X, Y, epochs=5, validation_data=(X, Y), verbose=0)
    x = 3 * X
    expected = special.softmax(model.network(x) / np.sqrt(1 + np.pi / 8 * formula(head, x, 1.0)), -1)
    p = model.predictive(x)
    np.testing.assert_allclose(p.mean, expected, atol=1e-4)
    np.testing.assert_allclose(p.aleatoric_variance + p.epistemic_variance, p.variance, atol=1e-6)
    assert np.min(p.aleatoric_variance) >= 0 and np.min(p.epistemic_variance) > 0


def test_a_missing_or_stale_posterior_is_refused(tmp_path):
    below = keras.layers.Dense(2)
    model, _ = make(below=[below, bl.MCDropout()])
    with pytest.raises(ValueError, match=r"missing.*fit_posterior"):
        model.predict(X)
    stop = keras.callbacks.EarlyStopping("loss", mode="max", patience=1, restore_best_weights=True)
    model.fit(X, Y, epochs=4, callbacks=[stop], verbose=0)
    model.network.save(tmp_path / "network.keras")
    again = bl.BayesianModel(keras.models.load_model(tmp_path / "network.keras"), "categorical")
    np.testing.assert_array_equal(again.predict(X)["mean"], model.predict(X)["mean"])
    below.kernel.assign(below.kernel * 2)
    for act in (
        lambda: model.predictive(X),
        lambda: model.evaluate(X, Y),
        lambda: model.export(tmp_path / "1"),
    ):
        with pytest.raises(ValueError, match="stale"):
            act()
    model.fit_posterior(X, Y)
    assert np.isfinite(model.predict(X)["variance"]).all()
