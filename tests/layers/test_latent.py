"""`LatentGaussian`, against TFP's KL and the closed forms of a linear autoencoder."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from tensorflow_probability import distributions as tfd

import bayesian_layers as bl

X = np.random.default_rng(0).normal(size=(6, 4)).astype("float32")


@settings(max_examples=8)
@given(st.sampled_from(["diagonal", "full"]), st.floats(-2, 2), st.floats(0.25, 4))
def test_the_loss_is_the_mean_of_the_rows_exact_kls(covariance, loc, scale):
    layer = bl.LatentGaussian(3, covariance=covariance, prior=bl.priors.Normal(loc, scale), kl_weight=0.5)
    layer(X)
    kl = layer.distribution(X).kl_divergence(
        tfd.MultivariateNormalDiag(tf.fill([3], loc), tf.fill([3], scale))
    )
    assert float(sum(layer.losses)) == pytest.approx(0.5 * np.mean(kl), rel=1e-4)


def test_codes_follow_the_distribution_and_a_sampled_kl_is_unbiased():
    prior = tfd.MultivariateNormalTriL([0.0, 1.0], [[1.0, 0.0], [0.5, 2.0]])
    layer = bl.LatentGaussian(2, covariance="full", prior=prior)
    codes, posterior = layer(np.repeat(X[:1], 40_000, 0)).numpy(), layer.distribution(X[:1])
    np.testing.assert_allclose(codes.mean(0), posterior.mean()[0], atol=0.02)
    np.testing.assert_allclose(np.cov(codes.T), posterior.covariance()[0], atol=0.03)
    assert float(sum(layer.losses)) == pytest.approx(float(posterior.kl_divergence(prior)[0]), abs=0.02)


def test_padding_pays_no_kl_and_annealing_and_the_switch_apply():
    layer, rows = (
        bl.LatentGaussian(2, prior=tfd.Independent(tfd.Normal([0.0, 0.0], 1.0), 1)),
        X.reshape(2, 3, 4),
    )
    layer(rows[:, :2])
    unpadded = float(sum(layer.losses))
    layer.kl_scale.annealing.assign(0.25)
    bl.set_stochastic(layer, False)
    codes = layer(rows, mask=tf.constant([[True, True, False]] * 2), training=True)
    assert float(sum(layer.losses)) == pytest.approx(0.25 * unpadded, rel=1e-5)
    np.testing.assert_allclose(codes, layer.distribution(rows).mean(), atol=1e-6)


def test_a_linear_autoencoders_loss_reaches_the_datas_own_nll():
    """Probabilistic PCA: the best code is exact there, so the negative ELBO is the NLL of the true law."""
    generator, direction = np.random.default_rng(0), np.array([2.0, -1.0, 1.0])
    x = (generator.normal(size=(2000, 1)) * direction + generator.normal(size=(2000, 3))).astype("float32")
    network = keras.Sequential([keras.Input((3,)), bl.LatentGaussian(1), keras.layers.Dense(3)])
    model = bl.BayesianModel(network, bl.likelihoods.Gaussian(1.0), samples=1)
    model.compile(keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.1, 200)), jit_compile=False)
    losses = model.fit(x, x, batch_size=200, epochs=25, verbose=0).history["loss"]
    nll = -stats.multivariate_normal(cov=np.outer(direction, direction) + np.eye(3)).logpdf(x).mean()
    assert np.mean(losses[-5:]) == pytest.approx(nll, abs=0.05)
    logs = model.evaluate(x, x, verbose=0, return_dict=True)
    kl = network.layers[0].distribution(x).kl_divergence(tfd.MultivariateNormalDiag([0.0]))
    assert logs["loss"] - logs["nll"] == pytest.approx(np.mean(kl), rel=1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"covariance": "tril"}, "covariance"),
        ({"prior": "horseshoe"}, "a TFP distribution"),
        ({"prior": tfd.Normal([0.0, 0.0], 1.0)}, "over all 3"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        bl.LatentGaussian(3, **options)
