import keras
import numpy as np
import pytest
import tensorflow as tf
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF

import bayesian_layers as bl
from bayesian_layers.gp import closed_form, solutions

_generator = np.random.default_rng(0)
X = _generator.uniform(-2, 2, (40, 1)).astype("float32")
Y = np.sin(2 * X) + 0.2 * _generator.normal(size=X.shape).astype("float32")
NEW = np.linspace(-4, 4, 30, dtype="float32")[:, None]


def scramble(layer):
    for variable in layer.trainable_weights:
        variable.assign_add(0.3 * np.random.normal(size=variable.shape))


def test_a_trained_sparse_gp_reaches_the_exact_posterior():
    layer = bl.gp.SparseGP(1, num_inducing=12, kernel=bl.kernels.RBF(length_scale=0.8, fixed=True))
    layer.adapt(X)
    model = bl.BayesianModel(keras.Sequential([keras.Input((1,)), layer]), bl.likelihoods.Gaussian(0.2))
    rate = keras.optimizers.schedules.CosineDecay(0.03, 1500)
    model.compile(keras.optimizers.Adam(rate), steps_per_execution=100)
    bl.set_num_examples(model, 40)
    model.fit(tf.data.Dataset.from_tensors((np.tile(X, (8, 1)), np.tile(Y, (8, 1)))).repeat(1500), verbose=0)
    exact = GaussianProcessRegressor(RBF(0.8), alpha=0.04, optimizer=None).fit(X, Y)
    mean, covariance = exact.predict(NEW, return_cov=True)
    found = model.predictive(NEW, samples=1000)
    np.testing.assert_allclose(found.mean[:, 0], mean, atol=0.1)
    np.testing.assert_allclose(
        np.sqrt(found.epistemic_variance[:, 0]), np.sqrt(np.diag(covariance)), rtol=0.25
    )
    np.testing.assert_allclose(np.cov(found.draws[..., 0]), covariance, atol=0.2)


def test_the_closed_form_is_the_exact_posterior_of_weighted_rows_in_batches():
    layer = bl.gp.SparseGP(1, num_inducing=16, kernel=bl.kernels.RBF(length_scale=0.8, fixed=True))
    layer.build((None, 1))
    parts = np.float64(X), np.float64(Y), np.linspace(0.5, 2, 40), np.zeros((40, 1))
    batches = [solutions.Observations(*(part[rows] for part in parts)) for rows in (slice(25), slice(25, 40))]
    closed_form.fit_regression(layer, solutions.Observations(*parts), batches, 0.2)
    exact = GaussianProcessRegressor(RBF(0.8), alpha=0.04 / parts[2], optimizer=None).fit(X, Y)
    mean, deviation = exact.predict(NEW, return_std=True)
    found, variance, _ = layer.draw(tf.constant(NEW), layer.noise(), joint=False)
    np.testing.assert_allclose(found[:, 0], mean, atol=0.01)
    np.testing.assert_allclose(np.sqrt(variance[:, 0]), deviation, rtol=0.01)


def test_with_a_point_for_each_row_the_closed_form_classifies_as_the_exact_gp():
    labels = np.int32(Y[:, 0] > 0)
    exact = bl.gp.classification(X, labels, kernel="matern32", mean="zero", num_features=8)
    layer = bl.gp.SparseGP(2, num_inducing=40, kernel="matern32", num_features=8)
    layer.build((None, 1))
    rows = solutions.Observations(np.float64(X), np.eye(2)[labels] - 0.5, np.ones(40), np.zeros((40, 1)))
    closed_form.fit_classes(layer, rows, [rows], exact.likelihood)
    np.testing.assert_allclose(
        layer.draw(tf.constant(NEW), layer.noise(), joint=False)[0], exact.network(NEW), rtol=0.03, atol=0.03
    )


@pytest.mark.parametrize("posterior", ["full", "diagonal"])
def test_kl_and_training_noise_follow_the_posterior(posterior):
    layer = bl.gp.DeepGPLayer(2, num_features=6, posterior=posterior, num_examples=10)
    layer.build((None, 1))
    scramble(layer)
    loc, covariance = layer.posterior.mean().numpy(), layer.posterior.covariance().numpy()
    traces, log_determinants = np.trace(covariance, axis1=1, axis2=2), np.linalg.slogdet(covariance)[1]
    kl = np.sum(traces + np.sum(loc**2, 1) - 6 - log_determinants) / 2
    assert float(sum(layer.losses)) == pytest.approx(kl / 10, rel=1e-4)
    features = layer.random_features(X[:1]).numpy()[0]
    outputs = layer(np.repeat(X[:1], 20_000, 0), training=True).numpy()
    np.testing.assert_allclose(outputs.mean(0), loc @ features, atol=0.02)
    np.testing.assert_allclose(outputs.var(0), features @ covariance @ features, rtol=0.05)
    assert np.ptp(layer(np.repeat(X[:1], 8, 0)), axis=0).max() < 1e-6  # One function for all rows.


@pytest.mark.parametrize("frequencies", ["variational", "variational-fixed"])
def test_variational_frequencies_add_their_kl(frequencies):
    fixed, layer = (
        bl.gp.DeepGPLayer(1, num_features=5, frequencies=f, seed=0) for f in ("fixed", frequencies)
    )
    fixed.build((None, 2))
    layer.build((None, 2))
    weight = layer.frequency_weight
    weight.loc.assign(np.full((2, 5), 0.5))
    scale = weight.scale().numpy()
    expected = np.sum((scale**2 + 0.25 - 1) / 2 - np.log(scale))
    assert float(layer.kl() - fixed.kl()) == pytest.approx(expected, rel=1e-4)
    means = [layer.draw(tf.ones([1, 2]), layer.noise(), joint=False)[0].numpy() for _ in range(2)]
    assert np.array_equal(*means) == (frequencies == "variational-fixed")


def test_a_deep_gp_learns_digits_on_convolutional_features(digits):
    x, x_test, y, y_test = digits
    images = keras.Input((8, 8, 1))
    features = keras.layers.Conv2D(8, 3, strides=2, activation="relu")(images)
    network = bl.gp.deep_network(
        features, 10, kernel="arc-cosine", num_features=64, posterior="diagonal", initial_scale=0.1
    )
    model = bl.BayesianModel(network, "categorical", samples=4)
    model.compile(keras.optimizers.Adam(0.02))
    model.fit(x.reshape(-1, 8, 8, 1), y, batch_size=64, epochs=12, verbose=0)
    assert np.mean(np.argmax(model.predictive(x_test.reshape(-1, 8, 8, 1)).mean, 1) == y_test) > 0.9


@pytest.mark.parametrize(("feed_forward", "widths"), [(True, [5, 8, 7]), (False, [5, 3, 2])])
def test_feed_forward_shows_the_inputs_to_every_layer(feed_forward, widths):
    network = bl.gp.deep_network((5,), 1, hidden_units=(3, 2), feed_forward=feed_forward, num_features=4)
    assert [
        layer.covariance.width for layer in network.layers if isinstance(layer, bl.gp.DeepGPLayer)
    ] == widths


def test_adapt_takes_fewer_rows_than_points():
    layer = bl.gp.SparseGP(1, num_inducing=6, num_features=8)
    layer.adapt(np.repeat([[1.0], [3.0]], 5, 0))
    assert {1.0, 3.0} <= set(layer.inducing_points.numpy().ravel())
    assert np.isfinite(layer(NEW)).all()
