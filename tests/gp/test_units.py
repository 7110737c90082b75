"""GPs take inputs in any units, and give each target its own noise."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF

import bayesian_layers as bl
from bayesian_layers._registry import KERNELS
from bayesian_layers.gp import closed_form
from bayesian_layers.gp.solutions import Levels, Observations, Solution

_generator = np.random.default_rng(0)
X, NEW = np.split(_generator.uniform(-2, 2, (160, 2)), [120])
NOISE = _generator.normal(size=(120, 2))
UNITS, ORIGINS = np.array([1e-4, 100.0]), np.array([0.0, 1.7e9])


def signal(x):
    return np.sin(2 * x[:, :1]) + 0.5 * x[:, 1:]


def rmse(model, x, y):
    return np.sqrt(np.mean((np.asarray(model.predictive(x).mean) - y) ** 2))


def test_unix_times_ten_seconds_apart(tmp_path):
    seconds = 10.0 * np.arange(60)[:, None]
    model = bl.gp.regression(1.7e9 + seconds, np.sin(seconds / 50), num_features=8)
    model.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    assert rmse(loaded, 1.7e9 + seconds[:-1] + 5, np.sin((seconds[:-1] + 5) / 50)) < 1e-4
    draws = bl.gp.prior_draws(bl.kernels.RBF(length_scale=10.0), 1.7e9 + seconds[:2], samples=2000)
    assert np.corrcoef(draws)[0, 1] == pytest.approx(np.exp(-0.5), abs=0.06)


@pytest.mark.parametrize("kernel", KERNELS.names())
def test_an_exact_gp_does_as_well_in_any_units(kernel):
    x, y = X[:40], signal(X[:40]) + 0.1 * NOISE[:40, :1]
    plain = rmse(bl.gp.regression(x, y, kernel=kernel, num_features=8), NEW, signal(NEW))
    moved = bl.gp.regression(x * UNITS + ORIGINS, y, kernel=kernel, num_features=8)
    assert rmse(moved, NEW * UNITS + ORIGINS, signal(NEW)) < 1.3 * plain


@pytest.mark.parametrize("sizes", [(1, 1000), (300, 300)], ids=["other units", "other noise"])
def test_each_target_has_its_own_noise(sizes):
    model = bl.gp.regression(X, signal(X) * sizes + NOISE * [0.1, 100], num_features=8)
    np.testing.assert_allclose(model.likelihood.scale, [0.1, 100], rtol=0.2)
    found = model.predictive(NEW)
    scores = (signal(NEW) * sizes - found.mean) / np.sqrt(found.epistemic_variance)
    assert (abs(np.log(np.std(scores, 0))) < np.log(2.5)).all()


def test_targets_with_their_own_noises_match_scikit_learn_one_by_one():
    y, weight = signal(X) + NOISE * [0.05, 1.0], np.linspace(0.5, 2, 120)
    model = bl.gp.regression(X, y, kernel=bl.kernels.RBF(length_scale=1.0, fixed=True), mean="zero")
    model.fit_posterior(X, y, sample_weight=weight)
    found, evidence = model.predictive(NEW, samples=1500), 0.0
    for unit, noise in enumerate(model.likelihood.scale.numpy()):
        expected = GaussianProcessRegressor(RBF(), alpha=noise**2 / weight, optimizer=None).fit(X, y[:, unit])
        mean, covariance = expected.predict(NEW, return_cov=True)
        deviation, evidence = np.sqrt(np.diag(covariance)), evidence + expected.log_marginal_likelihood_value_
        np.testing.assert_allclose(found.mean[:, unit], mean, atol=1e-4)
        np.testing.assert_allclose(np.sqrt(found.epistemic_variance[:, unit]), deviation, rtol=1e-3)
        drawn = np.cov(found.draws[..., unit])
        assert np.abs((drawn - covariance) / np.outer(deviation, deviation)).mean() < 0.04
    assert model.network.layers[-1].log_evidence.numpy() == pytest.approx(evidence, abs=1e-2)


@pytest.mark.parametrize("groups", [1, 2])
def test_the_slopes_of_the_evidence_are_its_differences(groups):
    gram, data = RBF()(X[:20]), Observations(X[:20], NOISE[:20], np.linspace(0.5, 2, 20), np.ones((20, 1)))
    logs = np.log([[0.3, 0.8], [1.5, 0.7]])[:, :groups]

    def solved(gram, logs):
        return Solution(gram, data, Levels(*np.exp(logs)))

    (of_gram, of_levels), base = solved(gram, logs).slopes(), solved(gram, logs).log_evidence
    steps = 1e-7 * np.eye(logs.size).reshape(-1, *logs.shape)
    differences = [(solved(gram, logs + step).log_evidence - base) / 1e-7 for step in steps]
    np.testing.assert_allclose(np.ravel(of_levels), differences, rtol=1e-4)
    change = solved(gram + 1e-7 * gram**2, logs).log_evidence - base
    assert np.sum(of_gram * gram**2) == pytest.approx(change / 1e-7, rel=1e-4)


def test_the_sparse_closed_form_scales_its_inputs_and_gives_each_target_its_noise():
    layer = bl.gp.SparseGP(2, num_inducing=60, num_features=8)
    layer.build((None, 2))
    y = signal(X) + NOISE * [0.03, 0.5]
    rows = Observations(X * UNITS + ORIGINS, y, np.ones(120), np.zeros((120, 1)))
    np.testing.assert_allclose(closed_form.fit_regression(layer, rows, [rows], None), [0.03, 0.5], rtol=0.2)
    mean = layer.draw(NEW * UNITS + ORIGINS, layer.noise(), joint=False)[0]
    assert (np.sqrt(np.mean((mean - signal(NEW)) ** 2, 0)) < [0.03, 0.3]).all()


@pytest.mark.parametrize(("origin", "unit"), [(1.7e9, 100.0), (0.0, 1e-8)])
def test_targets_that_float32_cannot_hold_or_that_are_tiny(origin, unit):
    model = bl.gp.regression(X, origin + unit * (signal(X) + 0.1 * NOISE[:, :1]), num_features=8)
    assert rmse(model, NEW, origin + unit * signal(NEW)) < 0.07 * unit
    assert model.likelihood.scale.numpy() == pytest.approx([0.1 * unit], rel=0.2, abs=0)


def sparse(inputs):
    return keras.Model(inputs, bl.gp.SparseGP(1, num_inducing=24, num_features=8)(inputs))


def deep(inputs):
    return bl.gp.deep_network(inputs, 1, hidden_units=(2,), num_features=48)


@pytest.mark.parametrize(
    ("network", "units", "origins", "dtype"),
    [(sparse, 15, 50, "float32"), (deep, UNITS, ORIGINS, "float64")],
)
def test_a_first_fit_scales_the_inputs_once(network, units, origins, dtype):
    model = bl.BayesianModel(network(keras.Input((2,), dtype=dtype)), "gaussian")
    model.compile(
        keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.05, 400)), steps_per_execution=4
    )
    model.fit(X * units + origins, signal(X) + 0.1 * NOISE[:, :1], epochs=100, verbose=0)
    assert rmse(model, NEW * units + origins, signal(NEW)) < 0.2  # The signal's deviation is 0.9.
    assert not any(getattr(layer, "needs_adapting", False) for layer in model.network.layers)


def in_seconds(layer, epochs):
    """A model of Unix times on both sides, its inputs, and its error as a share of the signal's size."""
    seconds = np.linspace(0, 600, 120)[:, None]
    x, y = 1.7e9 + seconds, 1.7e9 + 100 * np.sin(seconds / 50)
    model = bl.BayesianModel(keras.Sequential([keras.Input((1,)), layer]), "gaussian", samples=2)
    if epochs:
        model.compile(keras.optimizers.Adam(0.05), steps_per_execution=4)
        model.fit(x, y + 5 * NOISE[:, :1], epochs=epochs, verbose=0)
    else:
        model.fit_posterior(x, y + 5 * NOISE[:, :1])
    return model, x, rmse(model, x, y) / 100


@pytest.mark.parametrize(
    ("layer", "epochs"),
    [
        (lambda: bl.gp.ExactGP(capacity=120, kernel=bl.kernels.RBF(length_scale=80.0), num_features=8), 0),
        (
            lambda: bl.gp.SparseGP(1, num_inducing=12, kernel=bl.kernels.RBF(length_scale=80.0, fixed=True)),
            50,
        ),
        (lambda: bl.RandomFeatureGaussianProcess(1, num_features=64, length_scale=80.0), 30),
    ],
    ids=["exact", "sparse", "head"],
)
def test_under_an_origin_a_given_length_scale_stays_in_the_users_units(layer, epochs):
    assert in_seconds(layer(), epochs)[2] < 0.15  # The signal's deviation is 0.7.


def test_an_exact_gp_in_ones_own_network_takes_origins_and_serves_them(tmp_path):
    model, x, error = in_seconds(bl.gp.ExactGP(capacity=120, num_features=8), 0)
    assert error < 0.03
    model.save(tmp_path / "model.keras")
    model.export(tmp_path / "1")
    served = tf.saved_model.load(tmp_path / "1").signatures["serving_default"](tf.constant(x))
    for other in served, keras.models.load_model(tmp_path / "model.keras").predict(x):
        np.testing.assert_allclose(other["mean"], model.predict(x)["mean"], rtol=0, atol=1e-2)


def test_a_head_on_the_raw_inputs_takes_their_units_once():
    units, head = np.array([1e-3, 400.0]), bl.RandomFeatureGaussianProcess(1, num_features=128)
    model = bl.BayesianModel(keras.Sequential([keras.Input((2,)), head]), "gaussian")
    model.compile(keras.optimizers.Adam(0.05), steps_per_execution=4)
    model.fit(X * units, signal(X) + 0.1 * NOISE[:, :1], epochs=60, verbose=0)
    assert rmse(model, NEW * units, signal(NEW)) < 0.25 and not head.needs_adapting


@pytest.mark.parametrize("use_bias", [True, False])
def test_a_head_that_is_given_its_number_of_rows_keeps_its_units_in_a_second_fit(use_bias, tmp_path):
    head = bl.RandomFeatureGaussianProcess(1, num_features=8, use_bias=use_bias, num_examples=len(X), seed=0)
    network = keras.Sequential([keras.Input((2,)), head])
    network.compile("sgd", "mse", run_eagerly=True)
    expected = head.random_features.frequencies.numpy() / np.sqrt((100 * X).var(0).mean())
    for _ in range(2):
        network.fit(100 * X, signal(X), batch_size=len(X), verbose=0)
        np.testing.assert_allclose(head.random_features.frequencies, expected, rtol=1e-5)
    network.save(tmp_path / "network.keras")
    keras.models.load_model(tmp_path / "network.keras").save(tmp_path / "network.keras")
    loaded = keras.models.load_model(tmp_path / "network.keras")
    loaded.fit(100 * X, signal(X), batch_size=len(X), verbose=0)
    np.testing.assert_allclose(loaded.layers[-1].random_features.frequencies, expected, rtol=1e-5)


def test_a_head_that_was_saved_untrained_still_takes_its_units(tmp_path):
    head = bl.RandomFeatureGaussianProcess(1, num_features=8, use_bias=False, num_examples=len(X), seed=0)
    keras.Sequential([keras.Input((2,)), head]).save(tmp_path / "network.keras")
    assert keras.models.load_model(tmp_path / "network.keras").layers[-1].needs_adapting


def test_what_was_set_by_hand_is_left_alone():
    x, (placed, adapted, fresh) = (
        50 + 15 * X,
        (bl.gp.SparseGP(1, num_inducing=4, num_features=8) for _ in "abc"),
    )
    for layer in placed, fresh:
        layer.build(x.shape)
    placed.inducing_points.assign(x[:4])
    adapted.adapt(x)
    assert [layer.needs_adapting for layer in (placed, adapted, fresh)] == [False, False, True]
    given = bl.gp.SparseGP(1, num_inducing=4, kernel=bl.kernels.RBF(length_scale=10.0), num_features=8)
    given.adapt(x)
    np.testing.assert_allclose(np.diff(given.scaled(x), axis=0), np.diff(x, axis=0), atol=1e-4)


def test_features_that_training_will_move_are_not_stretched():
    inputs, layer = keras.Input((1,)), bl.gp.DeepGPLayer(1, num_features=8)
    layer(keras.layers.Concatenate()([keras.layers.Dense(1)(inputs), inputs]))
    layer.adapt_to_inputs(1e-3 * X)
    np.testing.assert_allclose(layer.scaled(1e-3 * X).std(0), [1e-3 * X[:, 0].std(), 1], rtol=1e-3)


@pytest.mark.parametrize("is_stream", [False, True])
def test_keras_own_fit_adapts_a_sparse_gp_too(is_stream):
    layer, x = bl.gp.SparseGP(1, num_inducing=4, num_features=8), np.float32(50 + 15 * X)
    network = keras.Sequential([layer] if is_stream else [keras.Input((2,)), layer])
    network.compile(keras.optimizers.SGD(0.0), "mse", run_eagerly=True)
    rows = [tf.data.Dataset.from_tensor_slices((x, signal(X))).batch(60)] if is_stream else [x, signal(X)]
    network.fit(*rows, verbose=0)
    np.testing.assert_allclose(layer.scaled(x), (X - X.mean(0)) / X.std(0), atol=1e-3)
