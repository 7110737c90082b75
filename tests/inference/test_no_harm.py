"""At their defaults, Laplace and IVON predict new rows no worse than the plain network."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import bayesian_layers as bl
from bayesian_layers import inference


def nll(model, x, y):
    return -np.mean(model.predictive(x).log_prob(y))


def trained(network, likelihood, optimizer, x, y, steps):
    model = bl.BayesianModel(network, likelihood)
    model.compile(optimizer, steps_per_execution=100)
    rows = np.resize(np.arange(len(x)), 32 * steps)
    model.fit(x[rows], y[rows], shuffle=False, verbose=0)
    return model


@pytest.fixture(scope="module")
def perfect(digits):
    """A classifier that fits its 300 training rows almost perfectly."""
    x, _, y, _ = digits
    keras.utils.set_random_seed(0)
    network = bl.models.mlp((64,), 10, hidden_units=(32,))
    return trained(network, "categorical", keras.optimizers.Adam(0.02), x[:300], y[:300], 400)


@pytest.mark.parametrize(("layers", "validates"), [("last", False), ("all", False), ("last", True)])
def test_laplace_of_a_network_that_fits_perfectly(digits, perfect, layers, validates):
    x, x_new, y, y_new = digits
    validation = (x[300:600], y[300:600]) if validates else None
    posterior = inference.laplace(perfect, x[:300], y[:300], layers=layers, validation_data=validation)
    assert nll(posterior, x_new, y_new) < nll(perfect, x_new, y_new)


def test_laplace_keeps_a_noise_that_held_out_rows_set_or_sets_it_from_its_own():
    random = np.random.default_rng(0)
    x = random.normal(size=(400, 1)).astype("float32")
    y = x + np.where(np.arange(400) < 200, 0.1, 2.0)[:, None] * random.normal(size=(400, 1))
    network = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, kernel_initializer="ones")])
    model, held_out = bl.BayesianModel(network, "gaussian"), np.mean((y - x)[200:] ** 2)
    validated = inference.laplace(model, x[:200], y[:200], validation_data=(x[200:], y[200:]))
    model.likelihood.fit_noise([held_out])
    for posterior in validated, inference.laplace(model, x[:200], y[:200]):
        np.testing.assert_allclose(posterior.predictive(x).aleatoric_variance, held_out, rtol=0.01)


class OwnProduct(keras.layers.Dense):
    def call(self, inputs):
        return tf.reduce_sum(inputs[:, :, None] * self.kernel, 1)


@pytest.mark.parametrize(
    "make_last",
    [
        lambda: [OwnProduct(3)],
        lambda: [keras.layers.EinsumDense("ab,bc->ac", 3)],
        lambda: [keras.layers.Dense(3, lora_rank=1)],
        lambda: [keras.layers.Reshape((2, 2)), keras.layers.GRU(3)],
    ],
)
def test_laplace_takes_no_earlier_layer_for_a_last_one_that_it_does_not_recognise(make_last):
    network = keras.Sequential([keras.Input((2,)), keras.layers.Dense(4, name="hidden"), *make_last()])
    with pytest.raises(ValueError, match=r"last trainable layer .* after 'hidden'"):
        inference.laplace(bl.BayesianModel(network, "categorical"), np.ones((6, 2)), np.arange(6) % 3)


@pytest.mark.parametrize("kind", ["mlp", "wide_resnet"])
def test_ivon_is_no_worse_than_adam(digits, kind):
    x, x_new, y, y_new = digits
    x_new, y_new = np.r_[x_new, x[700:]], np.r_[y_new, y[700:]]
    x, y, options, steps = x[:700], y[:700], {}, 600
    if kind == "wide_resnet":
        x, x_new, options, steps = (
            x.reshape(-1, 8, 8, 1),
            x_new.reshape(-1, 8, 8, 1),
            {"depth": 10, "width": 1},
            200,
        )
    models, optimizer = [], inference.IVON(num_examples=700)
    for one in keras.optimizers.Adam(), optimizer:
        keras.utils.set_random_seed(0)
        models.append(
            trained(getattr(bl.models, kind)(x.shape[1:], 10, **options), "categorical", one, x, y, steps)
        )
    posterior = optimizer.posterior(models[1])
    posterior.samples = 8
    assert nll(posterior, x_new, y_new) < 1.05 * nll(models[0], x_new, y_new)
