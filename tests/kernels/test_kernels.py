import keras
import numpy as np
import pytest
import scipy.special
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from sklearn.gaussian_process import kernels as reference

import bayesian_layers as bl
from bayesian_layers import gp, kernels

X = np.random.default_rng(0).normal(size=(12, 3))
SCALES = [0.7, 1.5, 3.0]
KINDS = {
    "rbf": kernels.RBF,
    **{f"matern-{nu}": lambda nu=nu, **k: kernels.Matern(nu, **k) for nu in (0.5, 1.5, 2.5)},
    **{f"arc-cosine-{n}": lambda n=n, **k: kernels.ArcCosine(n, **k) for n in (0, 1, 2)},
    "brownian": kernels.Brownian,
}
NETWORKS = {
    f"{kind.__name__}-{a}": lambda kind=kind, a=a: kind(2, activation=a)
    for kind in (kernels.NNGP, kernels.NTK)
    for a in ("relu", "erf")
}
EVERY = KINDS | NETWORKS


def feature_error(kernel, count, seed=0, **options):
    features = bl.RandomFourierFeatures(count, kernel=kernel, seed=seed, **options)(X).numpy()
    exact = kernel.matrix(X).numpy()
    return np.linalg.norm(features @ features.T - exact) / np.linalg.norm(exact)


@pytest.mark.parametrize("nu", [0.5, 1.5, 2.5, np.inf])
def test_stationary_kernels_match_scikit_learn_far_from_the_origin(nu):
    kernel = KINDS["rbf" if nu == np.inf else f"matern-{nu}"](length_scale=SCALES, amplitude=2.0)
    expected = 4 * reference.Matern(SCALES, nu=nu)(X, X[:5])
    np.testing.assert_allclose(kernel.matrix(X + 1e6, X[:5] + 1e6), expected, atol=1e-6)


@pytest.mark.parametrize("name", KINDS)
def test_inner_products_of_features_converge_to_the_kernel(name):
    kernel = KINDS[name](length_scale=SCALES, amplitude=1.5)
    few, many = (feature_error(kernel, count, orthogonal=False) for count in (100, 200_000))
    assert many < 0.02 and many < few / 5
    assert feature_error(kernel, 6000) < 0.1


def test_orthogonal_features_are_closer_than_independent_ones():
    kernel = kernels.ArcCosine(1)
    plain, orthogonal = (
        np.mean([feature_error(kernel, 30, seed, orthogonal=flag) ** 2 for seed in range(60)])
        for flag in (False, True)
    )
    assert orthogonal < plain


@pytest.mark.parametrize("activation", ["relu", "erf"])
def test_nngp_is_the_covariance_of_wide_random_networks(activation):
    generator, width = np.random.default_rng(1), 300
    function = scipy.special.erf if activation == "erf" else lambda z: np.maximum(z, 0)
    outputs = []
    for _ in range(100):
        hidden = X
        for _ in range(4):
            weights = generator.normal(size=(hidden.shape[1], width)) * (1.6 / hidden.shape[1]) ** 0.5
            values = hidden @ weights + generator.normal(size=width) * 0.3**0.5
            hidden = function(values)
        outputs.append(values)
    outputs = np.hstack(outputs)
    kernel = kernels.NNGP(3, activation=activation, weight_variance=1.6, bias_variance=0.3)
    np.testing.assert_allclose(kernel.matrix(X), outputs @ outputs.T / outputs.shape[1], rtol=0.05, atol=0.02)
    assert feature_error(kernel, 1500, orthogonal=False) < 0.1


@pytest.mark.parametrize("activation", ["relu", "erf"])
def test_ntk_is_the_inner_product_of_wide_networks_gradients(activation):
    generator, function = np.random.default_rng(1), {"relu": tf.nn.relu, "erf": tf.math.erf}[activation]
    found = np.zeros((12, 12))
    for _ in range(20):
        inputs, outputs = [tf.constant(X)], []
        with tf.GradientTape() as tape:
            tape.watch(inputs[0])
            for width in (500, 500, 1):
                inputs[-1] *= (1.6 / inputs[-1].shape[1]) ** 0.5
                weights, bias = (
                    generator.normal(size=(inputs[-1].shape[1], width)),
                    generator.normal(size=width),
                )
                outputs.append(inputs[-1] @ weights + 0.3**0.5 * bias)
                inputs.append(function(outputs[-1]))
        # A row's gradient in a kernel is the outer product of its input and its gradient in the output.
        for below, slope in zip(inputs, tape.gradient(outputs[-1], outputs), strict=False):
            found += (np.inner(below, below) + 0.3) * np.inner(slope, slope) / 20
    kernel = kernels.NTK(2, activation=activation, weight_variance=1.6, bias_variance=0.3)
    np.testing.assert_allclose(kernel.matrix(X), found, rtol=0.06, atol=0.05)
    features = [bl.RandomFourierFeatures(500, kernel=kernel, seed=seed)(X).numpy() for seed in range(12)]
    average = np.mean([one @ one.T for one in features], 0)
    assert np.linalg.norm(average - found) < 0.1 * np.linalg.norm(found)


def test_brownian_motion_is_the_earlier_time_and_interpolates_as_a_bridge():
    times = np.array([[0.0], [0.5], [2.0], [7.0]])
    kernel = kernels.Brownian(fixed=True)
    np.testing.assert_allclose(kernel.matrix(times), np.minimum(times, times.T), atol=1e-7)
    np.testing.assert_allclose(kernel.matrix(times, -times), 0, atol=1e-7)
    model = gp.regression([[1.0], [3.0]], [2.0, 6.0], noise=1e-3, kernel=kernel, mean="zero", num_features=8)
    found = model.predictive(np.array([[1.5], [8.0]]), samples=2)
    np.testing.assert_allclose(found.mean[:, 0], [3, 6], rtol=1e-4)
    np.testing.assert_allclose(found.epistemic_variance[:, 0], [0.5 * 1.5 / 2, 5], rtol=1e-4)


def test_features_and_their_gradients_are_the_same_under_xla():
    layer, x = bl.RandomFourierFeatures(200, length_scale=0.3, seed=0), tf.constant(X, tf.float32)

    def both(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            features = layer(x)
        return features, tape.gradient(features, x)

    expected, found = both(x), tf.function(both, jit_compile=True, autograph=False)(x)
    np.testing.assert_allclose(found[0], expected[0], atol=1e-6)
    np.testing.assert_allclose(found[1], expected[1], atol=1e-4)


@pytest.mark.parametrize("name", EVERY)
@settings(max_examples=8)
@given(arrays(np.float64, (6, 2), elements=st.floats(-30, 30, width=16)))
def test_matrices_are_covariances_with_finite_gradients(name, x):
    kernel, x = EVERY[name](), tf.constant(x)
    with tf.GradientTape() as tape:
        tape.watch(x)
        matrix = kernel.matrix(x)
    assert all(np.isfinite(g).all() for g in tape.gradient(matrix, [x, *kernel.trainable_weights]))
    np.testing.assert_allclose(np.diag(matrix), kernel.diagonal(x), rtol=1e-5)
    assert np.linalg.eigvalsh(matrix).min() >= -1e-5 * np.max(matrix)


def test_training_lengthens_the_scale_of_an_input_that_does_not_matter():
    x = np.random.default_rng(0).normal(size=(256, 2)).astype("float32")
    kernel = kernels.RBF()
    network = keras.Sequential([bl.RandomFourierFeatures(64, kernel=kernel), keras.layers.Dense(1)])
    network.compile(keras.optimizers.Adam(0.03), "mse")
    network.fit(x, np.sin(3 * x[:, 0]), batch_size=16, epochs=10, verbose=0)
    assert kernel.length_scale[1] > 3 * kernel.length_scale[0] and kernel.amplitude != 1


def test_prior_draws_have_the_kernel_as_covariance_and_are_functions():
    kernel = kernels.Matern(1.5, amplitude=2.0)
    draws = gp.prior_draws(kernel, X, samples=4000)
    np.testing.assert_allclose(np.cov(draws), kernel.matrix(X), atol=0.5)
    np.testing.assert_allclose(gp.prior_draws(kernel, X[3:5], samples=2), draws[3:5, :2], atol=1e-4)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: kernels.Matern(2), "0.5, 1.5 or 2.5"),
        (lambda: kernels.ArcCosine(3), "0, 1 or 2"),
        (lambda: kernels.NNGP(activation="tanh"), "'relu' or 'erf'"),
        (lambda: kernels.RBF(length_scale=[1, -1]), "positive"),
        (lambda: kernels.RBF(length_scale=[1, 1]).matrix(X), "each of 3 inputs"),
        (lambda: kernels.RBF().matrix(X, X[:, :1]), "width 3"),
        (lambda: kernels.RBF().matrix(X[0]), "rows, width"),
        (lambda: bl.RandomFourierFeatures(kernel="rbf", length_scale=2.0), "Received both"),
        (lambda: bl.RandomFourierFeatures(kernel="cubic"), "matern52"),
    ],
)
def test_bad_arguments_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()
