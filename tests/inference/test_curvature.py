"""Laplace's curvature and linearisation, against Jacobians taken by finite differences in float64."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy import special

import bayesian_layers as bl
from bayesian_layers import inference
from bayesian_layers.inference._curvature import curvature
from bayesian_layers.inference._fisher import fisher_roots
from bayesian_layers.inference._linear_calls import linear_layers

X = np.random.default_rng(0).normal(size=(6, 5, 2)).astype("float32")


@pytest.fixture(scope="module")
def network():
    keras.utils.set_random_seed(0)
    options = {"bias_initializer": "random_normal"}
    conv = keras.layers.Conv1D(2, 3, strides=2, activation="tanh", **options)
    return keras.Sequential(
        [keras.Input((5, 2)), conv, keras.layers.Flatten(), keras.layers.Dense(4, **options)]
    )


def outputs_and_jacobian(network, x):
    def forward(flat):
        first, second = flat[:14].reshape(7, 2), flat[14:].reshape(5, 4)
        patches = np.stack([x[:, :3], x[:, 2:]], 1).reshape(-1, 2, 6)
        return np.tanh(patches @ first[:-1] + first[-1]).reshape(-1, 4) @ second[:-1] + second[-1]

    flat = np.concatenate([np.float64(w).ravel() for w in network.get_weights()])
    steps = 1e-6 * np.eye(len(flat))
    return forward(flat), np.stack([(forward(flat + h) - forward(flat - h)) / 2e-6 for h in steps], -1)


def fisher(name, outputs):
    if name == "categorical":
        return np.array([np.diag(p) - np.outer(p, p) for p in special.softmax(outputs, 1)])
    if name == "bernoulli":
        return np.array([np.diag(p * (1 - p)) for p in special.expit(outputs)])
    scale, slope = np.logaddexp(0, outputs[:, 2:]), special.expit(outputs[:, 2:])
    return np.array([np.diag(row) for row in np.c_[scale**-2, 2 * (slope / scale) ** 2]])


def gauss_newton(network, name, x, weights=1.0):
    outputs, jacobian = outputs_and_jacobian(network, x)
    return np.einsum(
        "r,rka,rkl,rlb->ab", weights * np.ones(len(x)), jacobian, fisher(name, outputs), jacobian
    )


def blocks_of(network, name, parts, kronecker):
    model = bl.BayesianModel(network, name)
    model.build(X.shape)
    batches = tf.data.Dataset.from_tensor_slices(parts).batch(3)
    return curvature(model, model.likelihood, linear_layers(network, X), batches, kronecker=kronecker)


@pytest.mark.parametrize("name", ["categorical", "bernoulli", "heteroscedastic"])
def test_the_diagonal_is_exact(network, name):
    weights = np.arange(6, dtype="float32")
    parts = X, np.zeros((6, 2 if name == "heteroscedastic" else 4), "float32"), weights
    found = np.concatenate([b.eigenvalues.ravel() for b in blocks_of(network, name, parts, False)])
    np.testing.assert_allclose(found, np.diag(gauss_newton(network, name, X, weights)), rtol=1e-3, atol=1e-6)


def test_kronecker_factors_are_exact_where_the_rows_and_positions_agree(network):
    x = np.tile(np.float32([0.3, -1.2]), (6, 5, 1))
    exact, (conv, dense) = (
        gauss_newton(network, "categorical", x),
        blocks_of(network, "categorical", (x,), True),
    )
    basis = np.kron(*dense.bases)
    np.testing.assert_allclose(basis * dense.eigenvalues.ravel() @ basis.T, exact[14:, 14:], atol=1e-5)
    # A convolution's block leaves out the terms between positions.
    outputs, _ = outputs_and_jacobian(network, x)
    hidden = np.asarray(network.layers[0](x))[0]
    slopes = (1 - hidden**2)[..., None] * network.layers[2].kernel.numpy().reshape(2, 2, 4)
    right = 6 * np.einsum("pak,kl,pbl->ab", slopes, fisher("categorical", outputs)[0], slopes)
    patch, basis = np.r_[x[0, :3].ravel(), 1], np.kron(*conv.bases)
    expected = np.kron(np.outer(patch, patch), right)
    np.testing.assert_allclose(basis * conv.eigenvalues.ravel() @ basis.T, expected, atol=1e-5)


def test_draws_are_those_of_the_linearised_network(network):
    model = bl.BayesianModel(network, "categorical")
    posterior = inference.laplace(model, X, np.arange(6) % 4, layers="all", structure="diagonal")
    precision = (
        np.diag(gauss_newton(network, "categorical", X)) + posterior.network.diagnostics["prior_precision"]
    )
    outputs, jacobian = outputs_and_jacobian(network, 2 * X)
    logits = np.asarray(posterior.predictive(2 * X, samples=3000).parameters.draws)
    np.testing.assert_allclose(logits.mean(1), outputs, atol=1e-4)
    np.testing.assert_allclose(logits.var(1), (jacobian**2 / precision).sum(-1), rtol=0.12)


@pytest.mark.parametrize("name", ["categorical", "bernoulli"])
def test_many_outputs_share_few_roots_whose_mean_square_is_the_fisher_information(name):
    logits = np.random.default_rng(0).normal(size=100).astype("float32")
    outputs, weight = tf.tile(logits[None], [2000, 1]), tf.fill([2000], 2.0)
    roots = tf.function(lambda o: fisher_roots(bl.likelihoods.get(name), o, weight, [0, 0]))(outputs)
    assert len(roots) == 32
    exact, stacked = 2 * fisher(name, logits[None])[0], np.concatenate(roots)
    scales = np.sqrt(np.outer(np.diag(exact), np.diag(exact)))
    np.testing.assert_allclose(stacked.T @ stacked / 2000 / scales, exact / scales, atol=0.1)


@pytest.mark.parametrize("steps", [5, None])
def test_a_dense_layer_on_a_sequence(steps):
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(1, use_bias=False), keras.layers.GlobalAveragePooling1D()]
    model = bl.BayesianModel(
        keras.Sequential([keras.Input((steps, 2)), *layers]), bl.likelihoods.Gaussian(1.0)
    )
    posterior = inference.laplace(
        model, X, np.zeros(6), structure="diagonal", prior_precision=1.0, batch_size=4
    )
    precision = 1 + np.square(X.mean(1)).sum(0)
    np.testing.assert_allclose(posterior.network.scales[0].numpy()[:, 0], precision**-0.5, rtol=1e-4)
