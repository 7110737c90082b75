"""A later `fit` erases nothing, and counts nothing twice."""

import keras
import numpy as np
import pytest

import bayesian_layers as bl

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(240, 2)).astype("float32")
Y = (X[:, 0] > 0).astype(int)
OLD, NEW = slice(200), slice(200, None)


@pytest.mark.parametrize("wrapped", [False, True])
def test_n_falls_only_when_it_is_told_to(wrapped, tmp_path):
    model = keras.Sequential([keras.Input((2,)), bl.DenseFlipout(2, prior="previous")])
    model = bl.BayesianModel(model, "categorical") if wrapped else model
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    model.fit(X[OLD], Y[OLD], verbose=0)
    model.save(tmp_path / "model.keras")
    model = keras.models.load_model(tmp_path / "model.keras")

    def n_after(rows):
        model.fit(X[rows], Y[rows], batch_size=40, verbose=0)
        return getattr(model, "network", model).layers[0].known_examples.numpy()

    assert n_after(NEW) == 200
    assert n_after(slice(None)) == 240
    bl.variational.posterior_to_prior(model)
    assert n_after(NEW) == 40
    bl.set_num_examples(model, 7)
    assert n_after(NEW) == 7


def sngp(rate):
    hidden = bl.SpectralNormalization(keras.layers.Dense(6), bound=0.9)
    head = bl.RandomFeatureGaussianProcess(2, num_features=16)
    model = bl.BayesianModel(keras.Sequential([keras.Input((2,)), hidden, head]), "categorical")
    model.compile(keras.optimizers.SGD(rate))
    model.fit(X[OLD], Y[OLD], batch_size=40, verbose=0)
    return model


def test_a_gp_head_on_unchanged_features_counts_each_row_once(tmp_path):
    model = sngp(0.0)
    hidden, head = model.network.layers
    features = head.random_features.features(hidden(X)).numpy().astype(float)
    expected = np.eye(16) + features.T @ features
    reordered = RANDOM.permutation(200)
    for number, rows in enumerate([NEW, NEW, reordered, slice(None), NEW]):
        model.fit(X[rows], Y[rows], batch_size=40, verbose=0)
        np.testing.assert_allclose(model.network.layers[1].precision, expected, rtol=5e-3, atol=0.3)
        if number == 0:
            model.save(tmp_path / "model.keras")
            model = keras.models.load_model(tmp_path / "model.keras")
    assert model.predict(X)["mutual_information"].max() > 0


def test_a_small_fit_that_moves_the_features_leaves_the_posterior_out_of_date():
    model = sngp(0.1)
    for _ in range(2):
        model.fit(X[NEW], Y[NEW], batch_size=40, verbose=0)
        with pytest.raises(ValueError, match=r"stale.*posterior_data="):
            model.predict(X)
    model.fit(X[NEW], Y[NEW], batch_size=40, posterior_data=X, verbose=0)
    found = model.predict(X)["mean"]
    model.fit_posterior(X)
    np.testing.assert_allclose(model.predict(X)["mean"], found, atol=1e-6)


@pytest.mark.parametrize(
    "head",
    [
        lambda: keras.layers.Dense(1),
        lambda: bl.RandomFeatureGaussianProcess(1, num_features=128, amplitude=1.0),
    ],
)
def test_an_overfitted_regression_takes_its_noise_from_validation_rows(head):
    x = RANDOM.normal(size=(1040, 30)).astype("float32")
    y = x[:, 0] + RANDOM.normal(size=1040)
    model = bl.BayesianModel(
        keras.Sequential([keras.Input((30,)), keras.layers.Dense(64, "relu"), head()]), "gaussian"
    )
    model.compile(keras.optimizers.Adam(0.02))
    validation = {"validation_data": (x[40:440], y[40:440]), "validation_freq": 1000}
    model.fit(x[:40], y[:40], batch_size=40, epochs=60, verbose=0, **validation)
    assert np.mean((model.predict(x[:40])["mean"][:, 0] - y[:40]) ** 2) < 0.5
    lower, upper = model.predictive(x[440:]).interval(0.9)
    assert np.mean((lower[:, 0] <= y[440:]) & (y[440:] <= upper[:, 0])) == pytest.approx(0.9, abs=0.04)
