"""An answer follows every setting that it depends on, and a useless one comes with a word."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy import special

import bayesian_layers as bl

Dense = keras.layers.Dense
X = np.random.default_rng(0).normal(size=(12, 4)).astype("float32")
Y = np.arange(12) % 3


def network(*layers):
    return keras.Sequential([keras.Input((4,)), *layers])


def test_compiled_steps_follow_the_seed_the_samples_the_layers_and_the_stages():
    net = network(dropout := bl.MCDropout(0.3), Dense(3))
    model, stage = bl.BayesianModel(net, "categorical", samples=4), bl.calibration.Temperature(2.0)
    model.compile(keras.optimizers.SGD(0.0))
    model.attach(stage)
    seen = [model.evaluate(X, Y, verbose=0)]
    changes = (model, "seed", 1), (model, "samples", 3), (stage, "temperature", 5.0), (dropout, "rate", 0)
    for change in changes:
        setattr(*change)
        seen.append(model.evaluate(X, Y, verbose=0))
        assert seen[-1] == pytest.approx(-np.log(model.predict(X)["mean"][range(12), Y]).mean(), rel=1e-5)
    assert len(set(seen)) == 5
    assert seen[-1] == pytest.approx(-special.log_softmax(net(X) / 5, -1)[range(12), Y].mean(), rel=1e-5)
    model.detach()
    plain = model.train_on_batch(X, Y)
    dropout.rate = 0.9
    assert model.train_on_batch(X, Y) != pytest.approx(plain, rel=1e-3)


def test_nothing_is_traced_again_while_the_settings_stay():
    class Counts(keras.layers.Layer):
        def __init__(self):
            super().__init__()
            self.traces = 0

        def call(self, x):
            self.traces += not tf.executing_eagerly()
            return x

    model = bl.BayesianModel(network(counts := Counts(), bl.DenseFlipout(3)), "categorical", samples=2)
    model.compile()
    traces = []
    for seed in range(3):
        model.fit(X, Y, validation_data=(X, Y), epochs=2, verbose=0)
        model.predict(X[seed:], seed=seed)
        traces.append(counts.traces)
    assert traces[0] == traces[2]


def test_a_model_whose_training_diverged_neither_predicts_nor_exports(tmp_path):
    model = bl.BayesianModel(network(Dense(8, "relu"), bl.DenseFlipout(1)), "gaussian", samples=2)
    model.compile(keras.optimizers.SGD(1e20))
    assert np.isnan(model.fit(X, X[:, 0], epochs=4, verbose=0).history["loss"][-1])
    for act in model.predict, model.predictive, model, lambda _: model.export(tmp_path / "1"):
        with pytest.raises(ValueError, match="diverged"):
            act(X)
    assert not list(tmp_path.iterdir())


def test_int8_quantization_keeps_a_spectral_bound():
    net = network(bl.SpectralNormalization(Dense(16), bound=0.5), Dense(3))
    model = bl.BayesianModel(net, "categorical")
    before = model.predict(X)["mean"]
    net.quantize("int8")
    after = model.predict(X)["mean"]
    assert 0 < np.abs(after - before).max() < 0.01


def wide(family="normal", **options):
    return type(bl.posteriors.base.get(family))(initial_scale=0.5, **options)


def test_turning_the_noise_off_gives_the_network_at_its_posterior_means(tmp_path):
    layers = [bl.DenseFlipout(5, posterior=wide()), bl.DenseReparameterization(3, posterior=wide("mixture"))]
    bl.BayesianModel(network(layers[0], bl.MCDropout(0.5), layers[1]), "categorical").save(
        tmp_path / "a.keras"
    )
    logits = X @ layers[0].kernel.numpy() @ layers[1].kernel.numpy()
    model = keras.models.load_model(tmp_path / "a.keras")
    noisy = model.predict(X)["mean"]
    bl.set_stochastic(model, False)
    model.save(tmp_path / "b.keras")
    np.testing.assert_allclose(model.network(X), logits, atol=1e-5)
    for quiet in model, keras.models.load_model(tmp_path / "b.keras"):
        np.testing.assert_allclose(quiet.predictive(X).draws, special.softmax(logits, -1)[:, None], atol=1e-5)
    bl.set_stochastic(model, True)
    np.testing.assert_array_equal(model.predict(X)["mean"], noisy)


def fitted(*layers):
    model = bl.BayesianModel(network(*layers), "categorical", samples=2)
    model.fit_posterior(X, Y)
    return model


METHODS = {
    "weights": lambda: fitted(bl.DenseFlipout(4, activation="tanh"), bl.MCDropout(), bl.DenseRank1(3)),
    "ensemble": lambda: bl.BayesianModel([network(Dense(3)), network(Dense(3))], "categorical"),
    "sngp": lambda: fitted(
        bl.SpectralNormalization(Dense(4)), bl.RandomFeatureGaussianProcess(3, num_features=8)
    ),
    "exact gp": lambda: bl.gp.classification(X, Y, num_features=8),
    "laplace": lambda: bl.inference.laplace(fitted(Dense(4, "tanh"), Dense(3)), X, Y, layers="all"),
}


@pytest.mark.newest_only
@pytest.mark.parametrize("method", METHODS)
def test_an_eager_tape_gets_the_gradient_and_the_noise_can_be_turned_off(method):
    model, x, step = METHODS[method](), tf.constant(X[:3] + 0.3), np.float32([0.01, 0, 0, 0])
    answers = [lambda x: model.predictive(x, batch_size=2).mean[:, 0]]
    if method == "weights":  # `model(x)` adds only the summary, which is the same for every method.
        answers.append(lambda x: model(x)["mean"][:, 0])
    for answer in answers:
        with tf.GradientTape() as tape:
            tape.watch(x)
            found = answer(x)
        slope = (answer(x + step) - answer(x - step)) / 0.02
        np.testing.assert_allclose(tape.gradient(found, x)[:, 0], slope, rtol=0.02, atol=2e-4)
    bl.set_stochastic(model, False)
    quiet = model.predictive(x)
    assert quiet.draws.shape[1] == {"weights": 4, "ensemble": 2}.get(method, 1)
    assert quiet.parameters.marginals is None
