"""Posteriors and priors against SciPy, quadrature and closed forms."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import integrate, special, stats
from tensorflow_probability import distributions as tfd

import bayesian_layers as bl
from bayesian_layers._draws.noise import FreshNoise
from bayesian_layers.variational import posterior_to_prior

RICH = ["mixture", "low-rank", "full-covariance", "real-nvp"]


def layer_with(posterior="normal", prior="normal", shape=(2, 2), seed=0, **options):
    """A layer whose variables are all away from their initial values."""
    layer = bl.DenseReparameterization(shape[1], use_bias=False, posterior=posterior, prior=prior, **options)
    layer.build((None, shape[0]))
    rng = np.random.default_rng(seed)
    for variable in layer.trainable_weights:
        variable.assign(rng.normal(0, 0.4, variable.shape))
    return layer


def repeated(function, count=4000):
    def once(number):
        return function(FreshNoise(lambda: tf.stack([0, number])))

    return tf.function(lambda: tf.map_fn(once, tf.range(count), fn_output_signature=tf.float32))().numpy()


def normal_kl(mean, covariance, prior_mean, prior_covariance):
    ratio, gap = np.linalg.solve(prior_covariance, covariance), mean - prior_mean
    distance = gap @ np.linalg.solve(prior_covariance, gap)
    return (np.trace(ratio) + distance - len(mean) - np.linalg.slogdet(ratio)[1]) / 2


def moments(layer):
    flat = layer.posterior.distribution
    return flat.mean().numpy().astype("float64"), flat.covariance().numpy().astype("float64")


@pytest.mark.parametrize("posterior", RICH)
def test_draws_density_and_kl_describe_one_distribution(posterior):
    layer = layer_with(posterior, bl.priors.Normal(0.3, 0.8))
    draws = repeated(layer.kernel_weight.sample)
    others = layer.posterior.sample(40_000, seed=(1, 2)).numpy()
    flat, other_flat = draws.reshape(-1, 4), others.reshape(-1, 4)
    np.testing.assert_allclose(flat.mean(0), other_flat.mean(0), atol=0.1)
    np.testing.assert_allclose(flat.std(0), other_flat.std(0), rtol=0.06)
    np.testing.assert_allclose(np.corrcoef(flat.T), np.corrcoef(other_flat.T), atol=0.06)
    log_ratio = layer.posterior.log_prob(others).numpy() - stats.norm(0.3, 0.8).logpdf(other_flat).sum(1)
    assert repeated(layer.kernel_weight.kl).mean() == pytest.approx(log_ratio.mean(), rel=0.05)


@pytest.mark.parametrize("posterior", ["low-rank", "full-covariance"])
@settings(max_examples=8)
@given(seed=st.integers(0, 999), shape=st.sampled_from([(1, 1), (3, 1), (2, 3)]), scale=st.floats(0.1, 5))
def test_a_correlated_kl_is_the_closed_form(posterior, seed, shape, scale):
    layer = layer_with(posterior, bl.priors.Normal(0.3, scale), shape, seed)
    mean, covariance = moments(layer)
    expected = normal_kl(mean, covariance, 0.3, scale**2 * np.eye(len(mean)))
    assert float(layer.kl()) == pytest.approx(expected, rel=1e-4, abs=1e-5)


def test_the_kl_of_a_mixture_is_not_the_mean_of_its_components():
    layer = layer_with("mixture", shape=(1, 1))
    weight = layer.kernel_weight
    weight.assign(0.0, 0.1, where=True)
    weight.offsets.assign([[[-1.0]], [[1.0]]])
    each = normal_kl(np.ones(1), 0.01 * np.eye(1), 0, np.eye(1))
    assert repeated(weight.kl, 1000).mean() == pytest.approx(each - np.log(2), abs=0.05)
    assert np.mean(repeated(weight.sample, 1000) > 0) == pytest.approx(0.5, abs=0.05)


def test_a_mixture_finds_both_modes_of_a_bimodal_posterior():
    x = np.random.default_rng(0).normal(size=(32, 1)).astype("float32")
    layer = bl.DenseReparameterization(1, "linear", False, "zeros", posterior="mixture")
    network = keras.Sequential([keras.Input((1,)), layer, keras.layers.Activation(keras.ops.abs)])
    layer.kernel_weight.offsets.assign([[[-0.2]], [[0.2]]])
    model = bl.BayesianModel(network, bl.likelihoods.Gaussian(0.5))
    model.compile(keras.optimizers.Adam(0.02), steps_per_execution=50)
    bl.set_num_examples(model, 32)
    model.fit(np.tile(x, (600, 1)), np.tile(np.abs(x), (600, 1)), shuffle=False, verbose=0)
    components = layer.posterior.components_distribution
    np.testing.assert_allclose(np.ravel(components.mean()), [-1, 1], atol=0.15)


@pytest.mark.parametrize(
    ("posterior", "prior"),
    [
        *((posterior, "normal") for posterior in RICH),
        *(
            ("normal", prior)
            for prior in ("scale-mixture", "horseshoe", "empirical-bayes", "tied", "previous")
        ),
    ],
)
def test_kl_and_gradients_are_finite_at_any_raw_scale(posterior, prior):
    keras.config.set_dtype_policy("mixed_float16")
    layer = layer_with(posterior, prior)
    layer.kernel.assign([[0.0, 1e-9], [0.3, -50.0]])
    for raw in (-100.0, -10.0, 100.0):
        layer.kernel_weight.raw_scale.assign(np.full(layer.kernel_weight.raw_scale.shape, raw))
        with tf.GradientTape() as tape:
            kl = layer.kl()
        assert all(np.isfinite(value).all() for value in (kl, *tape.gradient(kl, layer.trainable_weights)))


@pytest.mark.parametrize("posterior", RICH)
def test_a_family_takes_a_weight_of_one_entry_and_a_prior_with_no_closed_form(posterior):
    layer = bl.DenseReparameterization(1, posterior=posterior, bias_posterior=posterior, prior="cauchy")
    assert layer(np.ones((2, 3), "float32")).shape == (2, 1)
    assert layer.bias_weight.distribution().sample().shape == (1,)
    assert float(layer.kl()) > 0


@given(w=st.floats(-4, 4))
def test_the_scale_mixture_density(w):
    prior = bl.priors.ScaleMixture(wide=2.0, narrow=0.1, wide_share=0.25).distribution(None)
    assert float(prior.prob(w)) == pytest.approx(
        0.25 * stats.norm.pdf(w, 0, 2) + 0.75 * stats.norm.pdf(w, 0, 0.1), rel=1e-4
    )


@given(w=st.floats(1e-4, 10), sign=st.sampled_from([-1, 1]))
def test_the_horseshoe_density(w, sign):
    half_square = (w / 0.5) ** 2 / 2
    exact = np.exp(half_square) * special.exp1(half_square) / np.sqrt(2 * np.pi**3) / 0.5
    found = bl.priors.Horseshoe(0.5).distribution(None).log_prob(tf.constant(sign * w, tf.float32))
    assert float(found) == pytest.approx(np.log(exact), abs=2e-3)


def test_a_sampled_kl_matches_quadrature():
    layer = layer_with(prior="scale-mixture", shape=(1, 1))
    layer.kernel_weight.assign(0.1, 0.2, where=True)
    q = stats.norm(0.1, 0.2)
    exact, _ = integrate.quad(
        lambda w: q.pdf(w) * np.log(2 * q.pdf(w) / (stats.norm.pdf(w) + stats.norm.pdf(w, 0, 0.05))), -1, 1.2
    )
    assert repeated(layer.kernel_weight.kl).mean() == pytest.approx(exact, abs=0.05)


@pytest.mark.parametrize("posterior", ["normal", "low-rank", "full-covariance"])
def test_empirical_bayes_takes_the_scale_with_the_least_kl(posterior):
    layer = layer_with(posterior, "empirical-bayes")
    scale = float(layer.prior.scale)
    fixed = [float(layer_with(posterior, bl.priors.Normal(0, scale * k)).kl()) for k in (0.97, 1, 1.03)]
    assert float(layer.kl()) == pytest.approx(fixed[1], rel=1e-5)
    assert fixed[1] < min(fixed[0], fixed[2])


def test_a_tied_prior_acts_on_the_scales_alone():
    layer = layer_with(prior=bl.priors.Tied(0.2))
    with tf.GradientTape() as tape:
        kl = layer.kl()
    ratio = layer.posterior.stddev().numpy() / 0.2
    assert float(kl) == pytest.approx(np.sum((ratio**2 - 1) / 2 - np.log(ratio)), rel=1e-5)
    assert not np.any(tape.gradient(kl, layer.kernel))


def test_a_tied_prior_without_a_scale_follows_each_layers_fan_in(tmp_path):
    prior = bl.priors.Tied(None)
    layers = [bl.Conv1DFlipout(8, 2, prior=prior), bl.DenseFlipout(3, prior=prior)]
    keras.Sequential([keras.Input((4, 50)), *layers]).save(tmp_path / "model.keras")
    scales = [float(layer.prior.scale) for layer in keras.models.load_model(tmp_path / "model.keras").layers]
    assert scales == pytest.approx([0.3 / np.sqrt(2 * 50), 0.3 / np.sqrt(8)])


@pytest.mark.parametrize(
    ("options", "of_convolutions"),
    [
        ({}, bl.priors.Tied),
        ({"prior": "cauchy"}, bl.priors.Cauchy),
        ({"posterior": "cauchy"}, bl.priors.Normal),
    ],
)
def test_mfvi_ties_the_priors_under_batch_normalisation_where_it_may(options, of_convolutions):
    network = bl.models.wide_resnet((4, 4, 1), 2, depth=10, width=1, method="mfvi", layer_options=options)
    *convolutions, head = (layer.given_prior for layer in network.layers if hasattr(layer, "given_prior"))
    assert {type(prior) for prior in convolutions} == {of_convolutions}
    assert not isinstance(head, bl.priors.Tied)


@pytest.mark.parametrize("posterior", ["normal", "cauchy", *RICH])
def test_a_previous_posterior_starts_as_given_and_becomes_a_frozen_copy(posterior):
    layer, point = layer_with(posterior, bl.priors.Previous(0.5, 2.0)), np.full((2, 2), 0.7, "float32")
    law = stats.cauchy if posterior == "cauchy" else stats.norm
    assert np.sum(layer.prior.log_prob(point)) == pytest.approx(law(0.5, 2).logpdf(point).sum(), rel=1e-5)
    assert len(layer.trainable_weights) == len(layer_with(posterior).trainable_weights)
    expected, kl = np.sum(layer.posterior.log_prob(point)), tf.function(layer.kl)
    assert float(kl()) != 0
    posterior_to_prior(layer)
    if posterior != "real-nvp":  # A flow's estimate is 0 only on average.
        assert float(kl()) == pytest.approx(0, abs=1e-4)
    layer.kernel.assign_add(np.ones((2, 2)))
    assert np.sum(layer.prior.log_prob(point)) == pytest.approx(expected, rel=1e-5)


def test_the_kl_to_a_previous_full_covariance_is_the_closed_form():
    layer = layer_with("full-covariance", "previous")
    old = moments(layer)
    posterior_to_prior(layer)
    for variable in layer.trainable_weights:
        variable.assign(-variable)
    assert float(layer.kl()) == pytest.approx(normal_kl(*moments(layer), *old), rel=1e-4)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: layer_with("full-covariance", shape=(100, 100)), "low-rank"),
        (lambda: layer_with("cauchy", "empirical-bayes"), "known mean and variance"),
        (lambda: layer_with("real-nvp", "tied"), "known mean and variance"),
        (lambda: layer_with(prior=tfd.Normal(np.zeros((3, 2, 2)), 1)), "broadcasts to the shape"),
        (lambda: posterior_to_prior(layer_with()), "prior='previous'"),
        (lambda: bl.posteriors.LowRank(rank=0), "rank"),
        (lambda: bl.posteriors.Mixture(components=1.5), "components"),
        (lambda: bl.posteriors.RealNVP(couplings=0), "couplings"),
        (lambda: bl.priors.ScaleMixture(wide_share=1), "wide_share"),
        (lambda: bl.priors.Horseshoe(0), "scale"),
    ],
)
def test_bad_arguments_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()
