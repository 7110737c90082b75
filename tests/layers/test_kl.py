"""The loss is mean NLL + KL / N."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, stats
from tensorflow_probability import distributions as tfd

import bayesian_layers as bl

ROWS = 70
X = np.random.default_rng(0).normal(size=(ROWS, 3)).astype("float32")
Y = X[:, :1] * 2
QUIET = bl.posteriors.Normal(initial_scale=1e-5)  # The NLL is then that of the means.


def normal_kl(layer, loc=0.0, scale=1.0):
    mean, deviation = (np.float64(value) for value in (layer.posterior.loc, layer.posterior.scale))
    return np.sum(np.log(scale / deviation) + (deviation**2 + (mean - loc) ** 2) / (2 * scale**2) - 0.5)


def frozen(layers=(), **options):
    """A bare network that `fit` leaves as it is."""
    layer = bl.DenseReparameterization(1, posterior=QUIET, **options)
    network = keras.Sequential([keras.Input((3,)), *layers, layer])
    network.compile(keras.optimizers.SGD(0.0), "mse")
    return network, layer


def counted(network, layer):
    return normal_kl(layer) / float(sum(network.losses))


def stream(batch_size, rows=ROWS):
    return tf.data.Dataset.from_tensor_slices((X[:rows], Y[:rows])).batch(batch_size)


@pytest.mark.parametrize("batch_size", [1, 7, 64])
def test_plain_fit_counts_n(batch_size):
    network, layer = frozen()
    expected = np.mean((X @ layer.kernel.numpy() - Y) ** 2) + normal_kl(layer) / ROWS
    losses = network.fit(
        stream(batch_size), epochs=3, validation_data=stream(5, 20), shuffle=False, verbose=0
    )
    np.testing.assert_allclose(losses.history["loss"][1:], expected, rtol=1e-4)
    network.fit(X[:30], Y[:30], batch_size=batch_size, verbose=0)
    assert counted(network, layer) == pytest.approx(ROWS, rel=1e-4)


def test_n_is_counted_in_one_epoch_and_saved(tmp_path):
    network, layer = frozen()
    network.fit(stream(8), shuffle=False, verbose=0)
    network.save(tmp_path / "network.keras")
    assert counted(keras.models.load_model(tmp_path / "network.keras"), layer) == pytest.approx(
        ROWS, rel=1e-4
    )
    network.fit(stream(7), steps_per_epoch=2, epochs=2, shuffle=False, verbose=0)
    assert counted(network, layer) == pytest.approx(ROWS, rel=1e-4)


def test_n_is_counted_on_two_replicas(two_replicas):
    with two_replicas.scope():
        network, layer = frozen([keras.layers.BatchNormalization()])
    network.fit(stream(10), epochs=2, shuffle=False, verbose=0)
    assert counted(network, layer) == pytest.approx(ROWS, rel=1e-4)


@pytest.mark.parametrize("steps", [3, None])
def test_a_shared_or_time_distributed_layer_counts_once(steps):
    layer, inputs = bl.DenseReparameterization(1), keras.Input((steps, 1))
    network = keras.Model(inputs, layer(keras.layers.TimeDistributed(layer)(layer(inputs))))
    network.compile(keras.optimizers.SGD(0.0), "mse")
    data = tf.data.Dataset.from_tensor_slices((X[..., None], X[..., None])).batch(8)
    network.fit(data, shuffle=False, verbose=0)
    for _ in range(3):
        network(X[..., None], training=True)
    assert counted(network, layer) == pytest.approx(ROWS, rel=1e-4)


def test_a_given_n_overrides_the_count_and_a_regularizer_still_applies():
    network, layer = frozen(num_examples=1000, kernel_regularizer=keras.regularizers.L2(0.1))
    network.fit(X, Y, verbose=0)
    decay = 0.1 * np.sum(layer.kernel.numpy() ** 2)
    assert float(sum(network.losses)) == pytest.approx(normal_kl(layer) / 1000 + decay, rel=1e-5)
    bl.set_num_examples(network, 5)
    assert layer.get_config()["num_examples"] == 5
    assert float(sum(network.losses)) == pytest.approx(normal_kl(layer) / 5 + decay, rel=1e-5)


def test_train_on_batch_is_refused_until_n_is_known():
    network, _ = frozen([bl.DenseFlipout(3), bl.DenseRank1(3)])
    with pytest.raises(ValueError, match="set_num_examples"):
        network.train_on_batch(X, Y)
    network.fit(X, Y, batch_size=ROWS, verbose=0)
    network.train_on_batch(X[:7], Y[:7])
    assert [layer.known_examples.numpy() for layer in network.layers] == [ROWS] * 3


def test_members_kls_are_averaged():
    layer = bl.DenseRank1(2, ensemble_size=3, num_examples=10)
    layer.build((None, 3))
    assert float(sum(layer.losses)) == pytest.approx(normal_kl(layer, 1.0, 0.25) / 3 / 10, rel=1e-5)
    networks, layers = zip(*(frozen(num_examples=10) for _ in range(2)), strict=True)
    expected = np.mean([normal_kl(layer) for layer in layers]) / 10
    assert float(sum(bl.DeepEnsemble(networks).losses)) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("posterior", ["normal", "cauchy"])
@given(raw=st.floats(-100, 100), policy=st.sampled_from(["float32", "mixed_float16", "mixed_bfloat16"]))
def test_kl_and_gradients_are_finite_at_any_raw_scale(posterior, raw, policy):
    layer = bl.DenseRank1(2, posterior=posterior, num_examples=10, dtype=policy)
    layer.build((None, 3))
    (scale,) = layer.weights_by_role()["scale"]
    for value in (raw, -100.0, 100.0):
        scale.assign(np.full(scale.shape, value))
        with tf.GradientTape() as tape:
            kl = sum(layer.losses)
        assert kl >= 0 and np.isfinite(kl)
        assert np.isfinite(tape.gradient(kl, [scale, layer.factors])).all()


def test_a_kl_with_no_closed_form_is_estimated_without_bias():
    posterior = bl.posteriors.Normal(initial_scale=0.5)
    layer = bl.DenseReparameterization(
        200, kernel_initializer="ones", posterior=posterior, prior=tfd.Cauchy(0.0, 2.0)
    )
    layer.build((None, 200))
    q, p = stats.norm(1, 0.5), stats.cauchy(0, 2)
    exact = integrate.quad(lambda w: q.pdf(w) * (q.logpdf(w) - p.logpdf(w)), -5, 7)[0]
    assert float(layer.kl()) / 200**2 == pytest.approx(exact, rel=0.02)


@pytest.mark.parametrize("wrapped", [False, True])
def test_annealing_weights_the_kl_without_retracing(wrapped):
    traces = []

    class Counter(keras.layers.Layer):
        def call(self, inputs):
            traces.append(not tf.executing_eagerly())
            return inputs

    model, layer = frozen([Counter()])
    if wrapped:
        model = bl.BayesianModel(model, bl.likelihoods.Gaussian(1.0))
        model.compile(keras.optimizers.SGD(0.0))
    traces.clear()
    logs = model.fit(X, Y, batch_size=ROWS, epochs=5, callbacks=[bl.KLAnnealing(4)], verbose=0).history
    assert logs["kl_weight"] == [0.25, 0.5, 0.75, 1.0, 1.0] and sum(traces) <= 2
    np.testing.assert_allclose(logs["kl"], normal_kl(layer) / ROWS, rtol=1e-5)
    np.testing.assert_allclose(logs["nll"], logs["nll"][0], rtol=1e-4)
    np.testing.assert_allclose(
        logs["loss"], logs["nll"] + np.multiply(logs["kl_weight"], logs["kl"]), rtol=1e-5
    )


def test_the_models_loss_sums_over_outputs_and_weights_rows():
    layer = bl.DenseReparameterization(2, posterior=QUIET)
    model = bl.BayesianModel(keras.Sequential([keras.Input((3,)), layer]), bl.likelihoods.Gaussian(2.0))
    model.compile(keras.optimizers.SGD(0.0))
    weight = np.linspace(0, 2, ROWS)
    nll = -stats.norm(X @ layer.kernel.numpy(), 2).logpdf(X[:, :2]).sum(1)
    expected = np.mean(weight * nll) + normal_kl(layer) / ROWS
    logs = model.fit(X, X[:, :2], sample_weight=weight, batch_size=16, verbose=0).history
    assert logs["loss"][0] == pytest.approx(expected, rel=1e-4)
    assert model.evaluate(X, X[:, :2], sample_weight=weight, verbose=0) == pytest.approx(expected, rel=1e-4)


def test_the_model_refuses_an_endless_data_set_without_n():
    network, layer = frozen()
    model = bl.BayesianModel(network, "gaussian")
    model.compile(keras.optimizers.SGD(0.0))
    for endless in (stream(8).repeat(), stream(8).repeat().filter(lambda x, y: True)):
        with pytest.raises(ValueError, match="set_num_examples"):
            model.fit(endless, steps_per_epoch=2, verbose=0)
    model.fit(stream(8).filter(lambda x, y: True), verbose=0)
    assert counted(network, layer) == pytest.approx(ROWS, rel=1e-4)
