"""Each layer's mathematics, against NumPy or a closed form."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from scipy import linalg, stats
from tensorflow_probability import distributions as tfd

import bayesian_layers as bl

Dense, Conv2D = keras.layers.Dense, keras.layers.Conv2D

DIGIT_NETWORKS = {
    "reparameterization": lambda: [bl.DenseReparameterization(128, "relu"), bl.DenseReparameterization(10)],
    "flipout": lambda: [bl.DenseFlipout(128, "relu"), bl.DenseFlipout(10)],
    "batch ensemble": lambda: [bl.DenseBatchEnsemble(128, "relu"), bl.DenseBatchEnsemble(10)],
    "rank-1": lambda: [bl.DenseRank1(128, "relu"), bl.DenseRank1(10)],
    "cauchy": lambda: [bl.DenseRank1(128, "relu", posterior="cauchy"), bl.DenseRank1(10, posterior="cauchy")],
    "dropout": lambda: [Dense(128, "relu"), bl.MCDropout(), Dense(10)],
    "features": lambda: [bl.RandomFourierFeatures(), Dense(10)],
    "gp": lambda: [bl.RandomFeatureGaussianProcess(10)],
    "sngp": lambda: [bl.SpectralNormalization(Dense(128, "relu")), bl.RandomFeatureGaussianProcess(10)],
    **{
        kind.__name__: lambda kind=kind: [
            keras.layers.Reshape((8, 8, 1)),
            kind(16, 3, activation="relu"),
            keras.layers.Flatten(),
            Dense(10),
        ]
        for kind in (bl.Conv2DReparameterization, bl.Conv2DFlipout, bl.Conv2DBatchEnsemble, bl.Conv2DRank1)
    },
}


@pytest.mark.newest_only
def test_at_their_defaults_the_layers_reach_90_percent_on_digits_in_a_plain_fit(digits):
    """The networks share one `fit` and no weights, so each trains as it would alone."""
    x, x_test, y, y_test = digits
    pixels = tf.keras.Input((64,))
    outputs = {name: tf.keras.Sequential(layers())(pixels) for name, layers in DIGIT_NETWORKS.items()}
    networks = tf.keras.Model(pixels, keras.ops.stack(list(outputs.values()), axis=1))

    def summed_over_networks(labels, logits):
        return keras.ops.sum(keras.ops.sparse_categorical_crossentropy(labels, logits, from_logits=True), 1)

    networks.compile(keras.optimizers.Adam(0.01), summed_over_networks)
    # Keras traces its step again for an optimizer that is not built, and again for a shorter last batch.
    networks.optimizer.build(networks.trainable_variables)
    x, y = x[: 22 * 64], y[: 22 * 64]
    networks.fit(x, np.repeat(y[:, None], len(outputs), 1), batch_size=64, epochs=5, verbose=0)
    accuracies = np.mean(np.argmax(networks(x_test), -1) == y_test[:, None], axis=0)
    assert {name: value for name, value in zip(outputs, accuracies, strict=True) if not value > 0.9} == {}


@pytest.mark.newest_only
def test_conjugate_regression_recovers_the_closed_form():
    random, copies, steps = np.random.default_rng(0), 32, 500
    # Orthogonal columns make the true posterior factorise, so mean-field can match it exactly.
    x = (np.linalg.qr(random.normal(size=(40, 3)))[0] * [1, 2, 5]).astype("float32")
    y = x @ [1.0, -2.0, 0.5] + 0.5 * random.normal(size=40)
    covariance = np.linalg.inv(x.T @ x / 0.25 + np.eye(3) / 0.49)
    # Every output is the same problem. Their mean has less of the optimizer's noise than one output has.
    options = {"use_bias": False, "prior": tfd.Normal(0.0, 0.7)}
    layers = [bl.DenseReparameterization(copies, **options), bl.DenseFlipout(copies, **options)]
    inputs = keras.Input((3,))
    network = keras.Model(inputs, keras.layers.Concatenate()([layer(inputs) for layer in layers]))
    model = bl.BayesianModel(network, bl.likelihoods.Gaussian(0.5))
    rate = keras.optimizers.schedules.CosineDecay(0.1, steps)
    model.compile(keras.optimizers.Adam(rate), steps_per_execution=100)
    bl.set_num_examples(model, 40)
    batches = tf.data.Dataset.from_tensors((x, np.repeat(y[:, None], 2 * copies, 1))).repeat()
    model.fit(batches, steps_per_epoch=steps, verbose=0)
    for layer in layers:
        np.testing.assert_allclose(np.mean(layer.posterior.mean(), 1), covariance @ x.T @ y / 0.25, atol=0.04)
        np.testing.assert_allclose(np.mean(layer.posterior.variance(), 1), np.diag(covariance), rtol=0.15)


@pytest.mark.parametrize(
    "options",
    [
        {"strides": 2, "padding": "same"},
        {"dilation_rate": 2},
        {"groups": 2},
        {"data_format": "channels_first"},
    ],
)
def test_a_convolution_without_noise_is_the_stock_one(options):
    x = np.random.normal(size=(3, 6, 8, 8)).astype("float32")
    stock = Conv2D(4, 3, bias_initializer="random_normal", **options)
    ours = bl.Conv2DFlipout(4, 3, posterior=bl.posteriors.Normal(initial_scale=1e-9), **options)
    try:
        expected = stock(x)
    except tf.errors.UnimplementedError:
        pytest.skip("without oneDNN, the stock layer of an old Keras cannot take channels first on a CPU")
    ours(x)
    ours.kernel.assign(stock.kernel)
    ours.bias.assign(stock.bias)
    np.testing.assert_allclose(ours(x), expected, atol=1e-5)


def test_flipout_gives_each_row_its_own_draw_with_the_right_moments():
    layer = bl.DenseFlipout(2, posterior=bl.posteriors.Normal(initial_scale=0.5))
    x = np.ones((50, 100), "float32")
    outputs = np.stack([layer(x) for _ in range(60)])
    np.testing.assert_allclose(outputs.mean((0, 1)), layer.kernel.numpy().sum(0), atol=0.3)
    np.testing.assert_allclose(outputs.std(1).mean(0), 0.5 * 10, rtol=0.07)


def test_flipout_flips_each_input_and_each_output_by_itself():
    layer = bl.DenseFlipout(2, kernel_initializer="zeros", posterior=bl.posteriors.Normal(initial_scale=1.0))
    # Two signs on each side give 16 patterns, of which opposite pairs coincide.
    assert len(np.unique(layer(np.ones((200, 2), "float32")).numpy().round(4), axis=0)) == 8


@given(rows=st.integers(1, 20), members=st.integers(1, 5))
def test_members_get_contiguous_near_equal_blocks(rows, members):
    layer = bl.DenseBatchEnsemble(2, ensemble_size=members, bias_initializer="random_normal")
    x = np.random.normal(size=(rows, 3)).astype("float32")
    outputs = layer(x).numpy()
    factors, kernel, bias = (v.numpy() for v in (layer.factors, layer.kernel, layer.bias))
    each = np.stack([(x * f[:3]) @ kernel * f[3:] + b for f, b in zip(factors, bias, strict=True)])
    errors = np.abs(each - outputs).max(-1)
    assert errors.min(0).max() < 1e-5
    owners = errors.argmin(0)
    sizes = np.bincount(owners, minlength=members)
    assert (np.diff(owners) >= 0).all() and sizes.max() - sizes.min() <= 1


@pytest.mark.parametrize("kind", [bl.DenseBatchEnsemble, bl.DenseRank1])
def test_members_start_apart_at_the_scale_of_dense(kind):
    x = np.random.normal(size=(32, 200)).astype("float32")
    outputs = kind(200)(np.tile(x, (4, 1))).numpy().reshape(4, -1)
    assert outputs.std() == pytest.approx(Dense(200)(x).numpy().std(), rel=0.1)
    assert np.corrcoef(outputs)[np.triu_indices(4, 1)].max() < 0.85


@pytest.mark.parametrize(("family", "law"), [("normal", stats.norm), ("cauchy", stats.cauchy)])
def test_draws_follow_the_posterior(family, law):
    layer = bl.DenseReparameterization(2000, posterior=family, prior=family)
    model = bl.BayesianModel(keras.Sequential([keras.Input((1,)), layer]), bl.likelihoods.Gaussian(1.0))
    x = np.ones((1, 1), "float32")
    posterior = layer.posterior
    compiled = tf.function(layer, jit_compile=True)
    for draws in (model.predictive(x, samples=4).draws[0], layer(x), compiled(x)):
        noise = ((draws - posterior.loc) / posterior.scale).numpy()
        assert stats.kstest(noise.ravel(), law.cdf).pvalue > 0.001
    ranks = stats.spearmanr(model.predictive(x, samples=4).draws[0] - posterior.loc, axis=1).statistic
    assert np.abs(ranks - np.eye(4)).max() < 0.08


def dropout_draws(x, **options):
    network = keras.Sequential([keras.Input((None, x.shape[-1])), bl.MCDropout(0.25, **options)])
    return bl.BayesianModel(network, bl.likelihoods.Gaussian(1.0), samples=8).predictive(x).draws.numpy()


def test_dropout_masks_have_the_rate_and_ignore_padding():
    long = dropout_draws(np.ones((2, 50, 50), "float32"))
    assert np.unique(long) == pytest.approx([0, 4 / 3])
    assert (long == 0).mean() == pytest.approx(0.25, abs=0.01)
    assert np.abs(np.corrcoef(long[0].transpose(1, 0, 2).reshape(50, -1)) - np.eye(50)).max() < 0.25
    np.testing.assert_array_equal(long[0], long[1])
    np.testing.assert_array_equal(dropout_draws(np.ones((2, 7, 50), "float32")), long[:, :, :7])


def test_dropout_by_channel_drops_whole_channels_for_each_row():
    outputs = bl.MCDropout(0.5, by_channel=True)(np.ones((8, 4, 4, 16), "float32")).numpy()
    assert (outputs == outputs[:, :1, :1]).all() and len(np.unique(outputs, axis=0)) == 8


def test_random_features_approach_the_rbf_kernel():
    x = np.random.normal(size=(10, 4))
    features = bl.RandomFourierFeatures(20000, length_scale=2.0, amplitude=1.5)(x).numpy()
    exact = 1.5**2 * np.exp(-((x[:, None] - x) ** 2).sum(-1) / 8)
    np.testing.assert_allclose(features @ features.T, exact, atol=0.07)


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: Dense(7, use_bias=False), (9,)),
        (
            lambda: Conv2D(3, 3, padding="same", use_bias=False, kernel_initializer="random_uniform"),
            (6, 6, 2),
        ),
        (lambda: Conv2D(3, 3, strides=2, use_bias=False), (7, 7, 2)),
    ],
)
def test_spectral_normalization_bounds_the_true_operator_norm(make, shape):
    basis = np.eye(np.prod(shape), dtype="float32").reshape(-1, *shape)

    def norm(layer):
        return linalg.norm(layer(basis).numpy().reshape(len(basis), -1), 2)

    inner = make()
    free = norm(inner)
    kernel = inner.kernel.numpy()
    assert norm(bl.SpectralNormalization(inner, bound=2 * free)) == pytest.approx(free, rel=1e-5)
    bounded = bl.SpectralNormalization(inner, bound=free / 3)
    assert norm(bounded) == pytest.approx(free / 3, rel=0.01)
    np.testing.assert_array_equal(bounded(basis), bounded(basis))
    for _ in range(3):
        bounded(basis, training=True)
    np.testing.assert_array_equal(inner.kernel.numpy(), kernel)
    inner.kernel.assign(np.random.normal(size=kernel.shape))  # The stored vector is now out of date.
    assert norm(bounded) == pytest.approx(free / 3, rel=0.02)


def test_replicas_draw_different_noise(two_replicas):
    with two_replicas.scope():
        layers = [bl.DenseReparameterization(4), bl.DenseFlipout(4), bl.DenseRank1(4), bl.MCDropout(0.5)]
        for layer in layers:
            layer.build((None, 32))
    outputs = tf.function(lambda: two_replicas.run(lambda: [layer(tf.ones([2, 32])) for layer in layers]))()
    for output in outputs:
        assert not np.array_equal(*output.values)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: bl.DenseRank1(3, ensemble_size=0), "ensemble_size"),
        (lambda: bl.DenseRank1(3, posterior="gamma"), "posterior"),
        (lambda: bl.DenseFlipout(3, prior=3), "prior"),
        (lambda: bl.DenseFlipout(3, num_examples=0), "num_examples"),
        (lambda: bl.DenseBatchEnsemble(3, prior="normal"), "rank-1"),
        (lambda: bl.MCDropout(1.0), "rate"),
        (lambda: bl.SpectralNormalization(keras.layers.ReLU()), "dense, convolutional"),
    ],
)
def test_bad_arguments_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()
