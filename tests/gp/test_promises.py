"""The GP and distance layers, side by side, are drop-in layers whose draws are functions."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import bayesian_layers as bl

X = np.random.default_rng(0).normal(size=(12, 2, 3)).astype("float32")
SMALL = {"num_features": 8, "num_examples": 50, "kl_weight": 0.5, "seed": 3}


def layers():
    scales = {"length_scale": [1.0, 2.0, 3.0], "amplitude": 1.5}
    nngp = bl.kernels.NNGP(2, activation="erf", weight_variance=1.2, bias_variance=0.2, **scales)
    return [
        bl.gp.SparseGP(
            2, num_inducing=5, kernel=bl.kernels.Matern(1.5, **scales), initial_scale=0.5, **SMALL
        ),
        bl.gp.DeepGPLayer(
            2, kernel=bl.kernels.ArcCosine(2), frequencies="variational", posterior="diagonal", **SMALL
        ),
        bl.gp.DeepGPLayer(
            2, kernel=bl.kernels.RBF(per_input=False), frequencies="variational-fixed", **SMALL
        ),
        bl.RandomFourierFeatures(4, kernel=nngp, orthogonal=False, seed=3),
        bl.RandomFeatureGaussianProcess(2, laplace="multiclass", prediction="sampled", **SMALL),
        bl.distance.DUQ(2, centroid_size=3, length_scale=0.5, momentum=0.9, seed=3),
        bl.distance.DistanceLogits(2),
    ]


def side_by_side(without=()):
    inputs = keras.Input(X.shape[1:])
    outputs = [layer(inputs) for layer in layers() if not isinstance(layer, without)]
    return keras.Model(inputs, keras.layers.Concatenate()(outputs))


@pytest.mark.parametrize("setting", ["xla and half precision", "two replicas"])
def test_every_weight_trains_in_a_plain_fit(setting, two_replicas):
    replicas = setting == "two replicas"
    keras.config.set_dtype_policy("float32" if replicas else "mixed_bfloat16")
    with (two_replicas if replicas else tf.distribute.get_strategy()).scope():
        network = side_by_side(without=bl.distance.DUQ)  # It refuses a plain `fit`.
        network.compile(keras.optimizers.SGD(0.1), "mse", jit_compile=not replicas)
    before = [weight.numpy() for weight in network.trainable_weights]
    network.fit(X, np.ones((12, 2, 14)), batch_size=6, verbose=0)
    for weight, old in zip(network.trainable_weights, before, strict=True):
        assert np.isfinite(weight.numpy()).all() and not np.array_equal(weight.numpy(), old), weight.path


def arguments(config):
    """Without the shapes that nested layers were built for, which come back as lists."""
    if not isinstance(config, dict):
        return config
    return {name: arguments(value) for name, value in config.items() if name != "build_config"}


def variational_model():
    model = bl.BayesianModel(side_by_side(), "bernoulli", samples=3)
    model.fit_posterior(X)
    return model, X


def exact_model():
    x = X.reshape(-1, 3)
    mean = keras.layers.Dense(2)
    return bl.gp.regression(
        x[:15], np.sin(x[:15, :2]), kernel="matern12", mean=mean, capacity=20, num_features=32
    ), x


@pytest.mark.parametrize("make", [variational_model, exact_model])
def test_the_answer_survives_batching_saving_xla_and_export(make, tmp_path):
    model, x = make()
    expected = model.predictive(x)
    np.testing.assert_allclose(model.predictive(x[::-1], batch_size=1).draws[::-1], expected.draws, atol=1e-5)
    assert model.predictive(x[:0]).mean.shape[0] == 0

    model.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras", safe_mode=True)
    for old, new in zip(model.network.layers[-8:], loaded.network.layers[-8:], strict=True):
        assert arguments(old.get_config()) == arguments(new.get_config())
    assert len(loaded.trainable_weights) == len(model.trainable_weights)
    loaded.export(tmp_path / "1")
    exported = tf.saved_model.load(tmp_path / "1")
    served = exported.serve(x)
    for name in ("mean", "variance"):
        np.testing.assert_allclose(served[name], getattr(expected, name), atol=1e-5)
    loaded.compile(jit_compile=True)
    np.testing.assert_allclose(loaded.predictive(x).draws, expected.draws, atol=1e-4)
