"""Drawn weights are kept between calls. That must change no answer, and never outlive the weights."""

import concurrent.futures
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf

import bayesian_layers as bl
from bayesian_layers._draws import sampling
from bayesian_layers._draws.noise import Draw, FreshNoise

X = np.random.default_rng(0).normal(size=(9, 5)).astype("float32")


@pytest.fixture
def model():
    hidden = bl.SpectralNormalization(keras.layers.Dense(8, activation="relu"), bound=0.5)
    spread = bl.posteriors.Normal(initial_scale=0.3)
    random = [bl.DenseReparameterization(8, posterior=spread), bl.MCDropout(0.3), bl.DenseRank1(3)]
    return bl.BayesianModel(keras.Sequential([keras.Input((5,)), hidden, *random]), "categorical", samples=4)


def plain_draws(model, seed=0):
    """Each draw by an eager call of the network, with no graph and nothing kept."""
    draws = []
    for index in range(model.samples):
        with Draw(tf.constant(seed), tf.constant(index)).active():
            draws.append(tf.nn.softmax(model.network(X)))
    return np.stack(draws, 1)


def test_kept_draws_follow_the_seed_and_every_single_weight(model):
    for seed in 0, 1, 0:
        np.testing.assert_allclose(model.predictive(X, seed=seed).draws, plain_draws(model, seed), atol=1e-5)
    for weight in model.trainable_weights:
        values = weight.numpy()
        values.flat[-1] += 1
        weight.assign(values)
        np.testing.assert_allclose(model.predictive(X).draws, plain_draws(model), atol=1e-5)


@pytest.mark.parametrize(("activation", "at_once"), [("relu", True), ("gelu", False)])
def test_one_row_may_take_all_its_draws_at_once_and_gets_the_same(activation, at_once, model):
    layers = [*model.network.layers, keras.layers.Activation(activation), bl.DenseBatchEnsemble(3)]
    model = bl.BayesianModel(keras.Sequential([keras.Input((5,)), *layers]), "categorical", samples=16)
    with mock.patch.object(tf, "vectorized_map", wraps=tf.vectorized_map) as vectorized:
        np.testing.assert_allclose(model.predictive(X[:1]).draws, plain_draws(model)[:1], atol=1e-5)
    assert vectorized.called == at_once


def test_draws_are_made_once_while_they_are_current(model):
    model.predictive(X)
    first = model._predictor._kept[1]
    model.predict(X, batch_size=2, verbose=0)
    assert model._predictor._kept[1] is first
    assert (4, 8, 8) in [tuple(value.shape) for value in first[0].values()]


def test_what_exceeds_the_budget_is_drawn_for_each_batch(model, monkeypatch):
    monkeypatch.setattr(sampling, "REUSE_BYTES", 500)
    np.testing.assert_allclose(model.predictive(X).draws, plain_draws(model), atol=1e-5)
    assert 0 < sum(value.numpy().nbytes for value in model._predictor._kept[1][0].values()) <= 500


def test_a_tape_sees_the_drawn_weights(model):
    model.predictive(X)
    raw_scale = model.network.layers[1].kernel_weight.raw_scale
    with tf.GradientTape() as tape:
        first = model.predictive(X).mean[0, 0]
    assert np.abs(tape.gradient(first, raw_scale.value)).max() > 0


def test_threads_with_different_seeds_do_not_mix_their_draws(model):
    expected = [model.predictive(X, seed=seed).draws for seed in range(3)]
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        found = list(pool.map(lambda call: model.predictive(X, seed=call % 3).draws, range(30)))
    np.testing.assert_array_equal(found, expected * 10)


def test_the_export_draws_as_it_loads_and_stores_no_draw(tmp_path):
    network = keras.Sequential([keras.Input((5,)), bl.DenseReparameterization(400)])
    model = bl.BayesianModel(network, "categorical")
    model.export(tmp_path / "1")
    loaded = tf.saved_model.load(str(tmp_path / "1"))
    mean = loaded.signatures["serving_default"](tf.constant(X))["mean"]
    np.testing.assert_allclose(mean, plain_draws(model).mean(1), atol=1e-6)
    assert [variable.numpy().shape for _, variable in loaded.drawn[:-1]] == [(32, 5, 400)]
    stored = sum(file.stat().st_size for file in (tmp_path / "1/variables").iterdir())
    assert stored < 2 * 4 * network.count_params()


def test_training_noise_under_xla_is_independent_and_standard():
    draw = tf.function(lambda state: FreshNoise(lambda: state).normal([200, 500]), jit_compile=True)
    values = np.array([draw(tf.constant(state)) for state in ([1, 0], [1, 1], [2, 0])]).reshape(3, -1)
    np.testing.assert_allclose([values.mean(), values.std(), (values**4).mean() / 3], [0, 1, 1], atol=0.02)
    np.testing.assert_allclose(np.corrcoef([*values, np.roll(values[0], 1)]), np.eye(4), atol=0.015)


def test_one_image_has_the_same_answer_when_it_is_doubled_for_onednn(monkeypatch):
    layers = [keras.Input((4, 4, 1)), bl.Conv2DFlipout(2, 4), keras.layers.Flatten()]
    model, images = bl.BayesianModel(keras.Sequential(layers), "categorical"), np.random.rand(3, 4, 4, 1)
    monkeypatch.setenv("TF_ENABLE_ONEDNN_OPTS", "1")
    np.testing.assert_allclose(
        model.predictive(images, batch_size=1).draws, model.predictive(images).draws, 1e-5
    )


def test_a_split_may_send_one_part_into_the_draws_and_the_other_round_them():
    class Gated(bl.DenseReparameterization):
        def affine(self, inputs, noise):
            values, gates = tf.split(inputs, 2, 1)
            return (values * noise.normal([2]) * (tf.exp(gates) + 1)) @ self.kernel[:2]

    layer = Gated(1, use_bias=False, kernel_initializer="ones")
    model = bl.BayesianModel(keras.Sequential([keras.Input((4,)), layer]), bl.likelihoods.Gaussian(1.0))
    draws = model.predictive(np.array([[1, 0, 0, 0], [1, 0, np.log(3), 0]])).draws
    np.testing.assert_allclose(draws[1], 2 * draws[0], 1e-5)


def test_one_part_of_a_split_may_be_kept_while_there_is_no_room_for_the_other(monkeypatch):
    class Splits(bl.DenseReparameterization):
        def affine(self, inputs, noise):
            small, large = tf.split(self.kernel_weight.sample(noise), [1, -1], 1)
            return tf.concat([inputs @ small, inputs @ large], 1)

    x, network = np.ones((2, 3)), keras.Sequential([keras.Input((3,)), Splits(50)])
    expected = bl.BayesianModel(network, "categorical", samples=4).predictive(x).draws
    monkeypatch.setattr("bayesian_layers._draws.sampling.REUSE_BYTES", 100)
    found = bl.BayesianModel(network, "categorical", samples=4).predictive(x).draws
    np.testing.assert_allclose(found, expected, 1e-5)
