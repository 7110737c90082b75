"""Any units: a model answers in the user's own on every route, whatever their location and scale."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import bayesian_layers as bl
from bayesian_layers._inputs.origins import less_origin, origin_for
from bayesian_layers._registry import LIKELIHOODS

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(256, 2)).astype("float32")
Z = X[:, 0] + 0.1 * RANDOM.normal(size=256)
UNIX = 1.7e9 + 200 + 50 * Z


def linear(units=1, activation=None):
    start = keras.initializers.RandomNormal(seed=1)
    return keras.Sequential(
        [keras.Input((2,)), keras.layers.Dense(units, activation, kernel_initializer=start)]
    )


def trained(y, likelihood="gaussian", network=None, x=X, epochs=10, **options):
    likelihood = bl.likelihoods.get(likelihood)
    model = bl.BayesianModel(network or linear(likelihood.units(np.size(y[0]))), likelihood)
    model.compile(keras.optimizers.Adam(0.05), steps_per_execution=8, **options)
    model.history_ = model.fit(x, y, epochs=epochs, shuffle=False, verbose=0).history
    return model


def rmse(model, y, x=X):
    return np.sqrt(np.mean((model.predict(x)["mean"] - np.reshape(y, (len(y), -1))) ** 2, 0))


@pytest.fixture(scope="module")
def of_times():
    return trained(UNIX, metrics=["mae"])


def test_each_target_gets_its_own_location_and_scale():
    shift, factor = np.array([0, 90, 3e5, 0, 1.7e9]), np.array([1, 1, 5e4, 1e-6, 50])
    found = trained(shift + factor * Z[:, None]).predictive(X)
    standard = (found.mean - shift) / factor
    assert np.sqrt(np.mean((standard - Z[:, None]) ** 2, 0)) == pytest.approx(0.1, abs=0.03)
    assert np.sqrt(found.variance[0]) / factor == pytest.approx(0.1, abs=0.04)


@pytest.mark.parametrize("name", [n for n in LIKELIHOODS.names(for_classes=False) if n != "gaussian"])
def test_every_likelihood_fits_large_targets_and_takes_its_noise_from_validation_rows(name):
    likelihood = bl.likelihoods.get(name)
    y = np.round(3e5 * np.exp(0.4 * Z)) if likelihood.support.low == 0 else UNIX
    model = bl.BayesianModel(linear(likelihood.units(1)), likelihood)
    model.compile(keras.optimizers.Adam(0.03), steps_per_execution=8)
    noisier = np.round(y * np.exp(0.15 * X[::-1, 1])) if likelihood.support.low == 0 else y + 20 * X[::-1, 1]
    model.fit(X, y, epochs=25, validation_data=(X, noisier), validation_freq=100, verbose=0)
    found = model.predictive(X)
    assert np.sqrt(np.mean((found.mean[:, 0] - y) ** 2)) < 0.25 * y.std()
    if name != "poisson":  # It has no noise of its own.
        lower, upper = found.interval(0.9)
        assert np.mean((lower[:, 0] <= noisier) & (noisier <= upper[:, 0])) == pytest.approx(0.9, abs=0.06)


def test_a_target_too_fine_for_float32_is_answered_in_its_own_units(of_times):
    found = of_times.predictive(X)
    normal = stats.norm(found.mean[:, 0].numpy(), np.sqrt(found.variance[:, 0]))
    assert rmse(of_times, UNIX) < 7
    np.testing.assert_allclose(found.log_prob(UNIX), normal.logpdf(UNIX), atol=1e-3)
    np.testing.assert_allclose(found.distribution.log_prob(UNIX[:, None]), normal.logpdf(UNIX), atol=1e-3)
    np.testing.assert_allclose(found.cdf(UNIX)[:, 0], normal.cdf(UNIX), atol=1e-4)
    np.testing.assert_allclose(found[:9].quantile(0.9)[:, 0], normal.ppf(0.9)[:9], rtol=0, atol=1e-2)
    logs = of_times.evaluate(X, UNIX, verbose=0, return_dict=True)
    assert logs["mae"] == pytest.approx(np.abs(normal.mean() - UNIX).mean(), rel=1e-3)
    assert logs["nll"] == pytest.approx(-normal.logpdf(UNIX).mean(), rel=1e-3)
    scores = bl.evaluation.evaluate(of_times, X, UNIX, resamples=2).test
    assert scores["rmse"].value == pytest.approx(rmse(of_times, UNIX)[0], rel=1e-3)


def test_every_route_keeps_the_units(of_times, tmp_path):
    bl.calibration.fit_variance_scale(of_times, X, UNIX)
    bl.calibration.fit_conformal(of_times, X, UNIX)
    answer = of_times.predict(X)
    assert np.mean((answer["lower"][:, 0] <= UNIX) & (answer["upper"][:, 0] >= UNIX)) == pytest.approx(
        0.9, abs=0.01
    )
    of_times.save(tmp_path / "model.keras")
    of_times.export(tmp_path / "1")
    served = tf.saved_model.load(tmp_path / "1").signatures["serving_default"](tf.constant(X))
    for other in served, keras.models.load_model(tmp_path / "model.keras").predict(X):
        for key in "mean", "lower", "upper", "variance":
            np.testing.assert_allclose(other[key], answer[key], rtol=0, atol=1e-2)
    of_times.detach()


def test_the_units_go_wherever_the_weights_do(of_times, tmp_path):
    of_times.save_weights(tmp_path / "model.weights.h5")
    loaded, copied = (bl.BayesianModel(linear(), "gaussian") for _ in range(2))
    loaded.load_weights(tmp_path / "model.weights.h5")
    copied.set_weights(of_times.get_weights())
    rewrapped = bl.BayesianModel([of_times.network, copied.network], "gaussian")
    rewrapped.fit_posterior(X, UNIX)
    converted = bl.models.convert(of_times.network, "batch-ensemble").network
    converted = bl.BayesianModel(converted, bl.likelihoods.Gaussian(5.0))
    for other in loaded, copied, rewrapped, converted:
        np.testing.assert_allclose(other.predict(X)["mean"], of_times.predict(X)["mean"], rtol=0, atol=1e-2)


def test_a_checkpoint_from_before_the_noise_was_corrected_keeps_a_given_scaling(tmp_path):
    likelihood = bl.likelihoods.Heteroscedastic().scaled_to(90 + Z)
    model = trained(90 + Z, likelihood, epochs=0)
    model.save_weights(tmp_path / "model.weights.h5")
    before = model.predict(X)
    model.fit(X, 90 + Z, epochs=0, validation_data=(X, 90 + 3 * Z), verbose=0)
    assert model.predict(X)["variance"].mean() > 4 * before["variance"].mean()
    model.load_weights(tmp_path / "model.weights.h5")
    for key, values in model.predict(X).items():
        np.testing.assert_array_equal(values, before[key])


def test_the_step_is_float32(of_times):
    element = of_times._reader.read(X, UNIX).first
    graph = tf.function(of_times.train_step, autograph=False).get_concrete_function(element).graph
    assert tf.float64 not in {t.dtype for op in graph.get_operations() for t in op.outputs}


def test_a_metric_that_would_see_the_origin_is_refused():
    with pytest.raises(ValueError, match="errors alone"):
        trained(UNIX, metrics=["mape"])


def test_a_stream_and_masked_targets_are_scaled_by_the_rows_that_count():
    y, weight = np.where(np.arange(256) % 2, 90 + Z, 0), np.arange(256) % 2
    model = bl.BayesianModel(linear(), "gaussian")
    model.compile("sgd")
    batches, steps = ((X[i : i + 32], y[i : i + 32], weight[i : i + 32]) for i in range(0, 256, 32)), []
    counter = keras.callbacks.LambdaCallback(on_train_batch_end=lambda step, logs: steps.append(step))
    model.fit(batches, callbacks=[counter], verbose=0)
    assert model.likelihood.target_mean == pytest.approx(y[1::2].mean())
    assert model.likelihood.target_scale == pytest.approx(y[1::2].std())
    assert len(steps) == 8  # None was lost to the scaling.


def test_a_later_fit_keeps_the_first_ones_units():
    model = trained(90 + Z, epochs=1)
    model.fit(X[:20], 95 + Z[:20], verbose=0)
    assert model.likelihood.target_mean == pytest.approx(90 + Z.mean())


def knowing():
    network = linear()
    network.set_weights([np.array([[1.0], [0.0]]), np.array([92.0])])
    return network


@pytest.mark.parametrize(
    ("network", "likelihood"),
    [
        (knowing, "gaussian"),
        (linear, lambda: bl.likelihoods.Gaussian(0.1)),
        (linear, lambda: bl.likelihoods.Gaussian(target_scale=1.0)),
        (
            lambda: keras.Sequential([keras.Input((2,)), bl.DenseFlipout(1, prior=bl.priors.Normal())]),
            "gaussian",
        ),
    ],
    ids=["already predicts", "noise", "scale", "prior"],
)
def test_what_the_user_has_fixed_is_left_alone(network, likelihood):
    model = trained(90 + Z, likelihood() if callable(likelihood) else likelihood, network(), epochs=0)
    assert (model.likelihood.target_mean, model.likelihood.target_scale) == (0, 1)


def test_a_network_that_cannot_go_below_zero_is_not_centred():
    y = 3e5 * np.logaddexp(0, Z)
    assert rmse(trained(y, network=linear(1, "softplus"), epochs=20), y) < 0.25 * y.std()


def test_after_the_networks_own_fit_its_outputs_are_the_targets():
    model = trained(5 + 2 * Z)
    model.network.compile(keras.optimizers.SGD(0.2), "mse", steps_per_execution=8)
    model.network.fit(X, 5 + 2 * Z, epochs=5, verbose=0)
    answer = model.predict(X)
    np.testing.assert_allclose(answer["mean"], model.network(X), atol=1e-5)
    assert np.sqrt(answer["variance"]) == pytest.approx(0.2, abs=0.08)


@pytest.mark.parametrize("normalized", [False, True])
def test_an_input_too_fine_for_float32_gets_an_origin(normalized, tmp_path):
    x, front = np.stack([1.7e9 + 100 * X[:, 0].astype(float), X[:, 1]], 1), []
    if normalized:
        front = [keras.layers.Normalization()]
        front[0].adapt(x)
    model = trained(Z, network=keras.Sequential([keras.Input((2,)), *front, keras.layers.Dense(1)]), x=x)
    assert rmse(model, Z, x) < 0.13
    assert bl.evaluation.evaluate(model, x, Z, resamples=2).test["rmse"].value < 0.13
    model.save(tmp_path / "model.keras")
    model.export(tmp_path / "1")
    served = tf.saved_model.load(tmp_path / "1").signatures["serving_default"](tf.constant(x))
    for other in served, keras.models.load_model(tmp_path / "model.keras").predict(x):
        np.testing.assert_allclose(other["mean"], model.predict(x)["mean"], atol=1e-5)


def test_what_float32_would_blur_and_cannot_get_an_origin_is_refused():
    own_offset = keras.Sequential(
        [keras.Input((2,)), keras.layers.Rescaling(1, -1.7e9), keras.layers.Dense(1)]
    )
    with pytest.raises(ValueError, match="inputs that float32 can tell apart"):
        trained(Z, network=own_offset, x=1.7e9 + 100 * X.astype(float))
    with pytest.raises(ValueError, match="targets that float32 can tell apart"):
        trained(UNIX, bl.likelihoods.Gaussian(5.0))


@given(st.floats(-12, 15), st.floats(-11, 1), st.booleans())
def test_values_less_their_origin_keep_their_differences(log_size, log_spread, negative):
    values = (-1) ** negative * 10**log_size * (1 + 10**log_spread * Z)
    origin = origin_for(values.mean(), values.std())
    shifted = less_origin(values, origin)
    np.testing.assert_allclose(
        shifted.numpy().astype(float) + origin, values, rtol=0, atol=2e-3 * values.std()
    )
    np.testing.assert_array_equal(less_origin(shifted, origin), shifted)


@pytest.mark.parametrize(("origin", "unit"), [(1.7e9, 50.0), (0.0, 1e-5)])
def test_a_first_train_on_batch_scales_targets_that_are_far_from_one(origin, unit):
    x, noise = np.random.default_rng(0).normal(size=(2, 64, 1))
    model = bl.BayesianModel(keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)]), "gaussian")
    model.compile(keras.optimizers.Adam(0.1))
    for _ in range(80):
        model.train_on_batch(x, origin + unit * (x + 0.3 * noise))
    np.testing.assert_allclose((model.predict(x, verbose=0)["mean"] - origin) / unit, x, atol=0.3)


@pytest.mark.parametrize("unit", [300.0, 0.01])
def test_fine_tuning_a_trained_network_starts_its_noise_from_its_errors(unit):
    network = linear()
    network.set_weights([np.array([[unit], [0]]), np.zeros(1)])
    model = bl.BayesianModel(network, "gaussian")
    model.compile(keras.optimizers.Adam(1e-5))
    x, errors = np.tile(X, (8, 1)), np.tile(Z - X[:, 0], 8)
    errors = errors[np.argsort(np.abs(errors))]  # The first rows alone would give far too small a noise.
    model.fit(x, unit * (x[:, 0] + errors), batch_size=512, verbose=0)
    assert model.likelihood.scale.numpy() == pytest.approx(0.1 * unit, rel=0.1)
