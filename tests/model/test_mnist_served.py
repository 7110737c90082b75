"""The road that the library is for: a stock `Sequential`, its own `fit`, and a served mean and variance."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import bayesian_layers as bl

Dense, Flatten = keras.layers.Dense, keras.layers.Flatten
NETWORKS = {
    "reparameterization": lambda: [
        Flatten(),
        bl.DenseReparameterization(64, "relu"),
        bl.DenseReparameterization(10, "softmax"),
    ],
    "rank-1": lambda: [
        Flatten(),
        bl.DenseRank1(64, activation="relu"),
        bl.DenseRank1(10, activation="softmax"),
    ],
    "batch ensemble": lambda: [
        bl.Conv2DBatchEnsemble(16, 5, strides=3, activation="relu"),
        Flatten(),
        bl.DenseBatchEnsemble(10, "softmax"),
    ],
    "gp head": lambda: [
        Flatten(),
        Dense(64, "relu"),
        bl.RandomFeatureGaussianProcess(10, num_features=256),
        keras.layers.Softmax(),
    ],
    "dropout": lambda: [Flatten(), Dense(128, "relu"), bl.MCDropout(0.1), Dense(10, "softmax")],
}


@pytest.fixture(scope="module")
def mnist(shared_data):
    files = [np.load(shared_data / f"mnist_{part}.npz") for part in ("train", "test")]
    return [
        (one["image"][:rows].astype("float32") / 255, one["label"][:rows])
        for one, rows in zip(files, (19_200, 3000), strict=True)
    ]


@pytest.mark.parametrize("name", NETWORKS)
def test_a_stock_network_serves_a_calibrated_mean_and_variance(name, mnist, tmp_path):
    (x, y), (x_test, y_test) = mnist
    network = tf.keras.Sequential([keras.Input((28, 28, 1)), *NETWORKS[name]()])
    network.compile(keras.optimizers.Adam(0.003), "sparse_categorical_crossentropy", steps_per_execution=50)
    network.fit(x, y, batch_size=64, epochs=3, verbose=0)
    model = bl.BayesianModel(network)
    if name == "gp head":
        with pytest.raises(ValueError, match="fit_posterior"):
            model.export(tmp_path / "1")
        model.fit_posterior(x)
    model.export(tmp_path / "1")

    served = tf.saved_model.load(tmp_path / "1")
    answer, again = (served.signatures["serving_default"](tf.constant(x_test)) for _ in range(2))
    mean, is_right = answer["mean"].numpy(), answer["mean"].numpy().argmax(1) == y_test
    np.testing.assert_array_equal(again["mean"], mean)
    np.testing.assert_allclose(answer["variance"], mean * (1 - mean), atol=1e-6)
    assert is_right.mean() > 0.9
    assert bl.metrics.ExpectedCalibrationError()(y_test, mean) < 0.05
    doubt = answer["epistemic_variance"].numpy().sum(1)
    assert doubt[~is_right].mean() > 2 * doubt[is_right].mean() > 0
