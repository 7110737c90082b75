"""Every algorithm answers in the user's units, and takes a stock network as it is."""

import keras
import numpy as np
import pytest
import scipy.special
import tensorflow as tf
from sklearn.linear_model import LogisticRegression

import bayesian_layers as bl
from bayesian_layers import inference
from bayesian_layers.inference._networks import WeightSamples
from bayesian_layers.model.outputs import output_mask

pytestmark = pytest.mark.filterwarnings("ignore:The chains")
RNG = np.random.default_rng(0)
X = RNG.normal(size=(200, 1)).astype("float32")
LINE = np.float64(X) + 0.2 * RNG.normal(size=X.shape)
LABELS = (RNG.random(200) < scipy.special.expit(2 * X[:, 0])).astype(int)
PROBABILITIES = LogisticRegression(C=100).fit(X, LABELS).predict_proba(X)[:, 1]


def fit(model, optimizer, y, callbacks=()):
    is_stock = not isinstance(model, bl.BayesianModel)
    model.compile(optimizer, model.loss if is_stock else None, steps_per_execution=10)
    model.fit(np.tile(X, (100, 1)), np.concatenate([y] * 100), 50, verbose=0, callbacks=list(callbacks))
    return model


def wrapped(model):
    return model if isinstance(model, bl.BayesianModel) else bl.BayesianModel(model)


def laplace(model, y):
    return inference.laplace(wrapped(fit(model, keras.optimizers.Adam(0.02), y)), X, y)


def ivon(model, y):
    optimizer = inference.IVON(num_examples=len(X))
    return optimizer.posterior(fit(model, optimizer, y))


def collected(optimizer, callback, model, y):
    fit(model, optimizer, y, [callback])
    return callback.posterior()


ALGORITHMS = {
    "laplace": laplace,
    "ivon": ivon,
    "swag": lambda *args: collected(keras.optimizers.Adam(0.02), inference.SWAG(burn_in=250, thin=10), *args),
    "sgld": lambda *args: collected(
        inference.SGLD(0.02, num_examples=len(X)), inference.SampleCollector(burn_in=250, thin=10), *args
    ),
    "hmc": lambda model, y: inference.hmc(
        wrapped(model), X, y, chains=1, warmup=40, draws=20, leapfrog_steps=8
    ),
    "mile": lambda model, y: inference.mile(
        wrapped(model), X, y, chains=2, start_steps=200, warmup=30, thin=5
    ),
    "svgd": lambda model, y: inference.svgd(wrapped(model), X, y, particles=4, steps=200),
}


@pytest.mark.parametrize(
    ("name", "mean", "scale"),
    [(name, 1.7e9, 50) for name in ALGORITHMS] + [("laplace", 90, 1), ("svgd", 3e5, 5e4)],
)
def test_targets_of_any_size(name, mean, scale):
    keras.utils.set_random_seed(0)
    model = bl.BayesianModel(keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)]), "gaussian")
    y = mean + scale * LINE
    predictive = ALGORITHMS[name](model, y).predictive(X)
    np.testing.assert_allclose((np.asarray(predictive.mean) - mean) / scale, X, atol=0.15)
    np.testing.assert_allclose(np.sqrt(predictive.aleatoric_variance), 0.2 * scale, rtol=0.25)
    assert -np.mean(predictive.log_prob(y)) == pytest.approx(np.log(0.2 * scale) + 1.419, abs=0.12)
    if name in ("hmc", "mile", "svgd"):
        assert not model.likelihood.is_scaled


@pytest.mark.parametrize(
    ("name", "is_keras_softmax"), [("laplace", True), ("laplace", False), ("ivon", True), ("svgd", False)]
)
def test_a_stock_network_that_ends_in_a_softmax(name, is_keras_softmax, tmp_path):
    keras.utils.set_random_seed(0)
    end = [] if is_keras_softmax else [keras.layers.Rescaling(1.0)]  # It hides the logits.
    network = keras.Sequential([keras.Input((1,)), keras.layers.Dense(2, "softmax"), *end])
    network.compile("adam", "sparse_categorical_crossentropy")
    ALGORITHMS[name](network, LABELS).save(tmp_path / "model.keras")
    predictive = keras.models.load_model(tmp_path / "model.keras").predictive(X)
    np.testing.assert_allclose(predictive.mean[:, 1], PROBABILITIES, atol=0.05)
    np.testing.assert_allclose(predictive.draws, scipy.special.softmax(predictive.parameters.draws, -1), 1e-4)
    assert np.min(predictive.epistemic_variance) > 0


def test_a_posterior_keeps_the_mask_of_a_padded_sequence():
    keras.utils.set_random_seed(0)
    ids = np.array([[1, 2, 0, 0], [3, 1, 2, 0]])
    layers = [keras.layers.Embedding(4, 3, mask_zero=True), keras.layers.Dense(1)]
    model = bl.BayesianModel(keras.Sequential([keras.Input((4,), dtype="int32"), *layers]), "gaussian")
    posterior = inference.laplace(model, ids, np.float32(ids)[..., None])
    np.testing.assert_array_equal(posterior.predictive(ids).mask, ids > 0)
    stored = WeightSamples(
        model.network, shapes=[[2, *w.shape] for w in model.network.weights], dtypes=["float32"] * 3
    )
    with stored.open_for_update():
        np.testing.assert_array_equal(output_mask(stored(tf.constant(ids), training=True)), ids > 0)


def test_sampling_leaves_a_model_the_origins_that_its_network_was_trained_with():
    keras.utils.set_random_seed(0)
    network, times = keras.Sequential([keras.Input((1,)), keras.layers.Dense(2)]), 1.7e9 + 50 * LINE
    trained = bl.BayesianModel(network, "categorical")
    trained.compile()
    trained.fit(times, LABELS, verbose=0)
    model = bl.BayesianModel(network, "categorical")
    inference.svgd(model, times, LABELS, particles=2, steps=1)
    np.testing.assert_allclose(model.predict(times)["mean"], trained.predict(times)["mean"], atol=1e-6)
