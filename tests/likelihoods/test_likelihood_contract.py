"""Every likelihood for numbers agrees with SciPy, for the average over draws."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from tensorflow_probability import distributions as tfd

import bayesian_layers as bl
from bayesian_layers._registry import LIKELIHOODS
from bayesian_layers.likelihoods.stretched import stretched
from bayesian_layers.predictive import Parameters
from tests.likelihoods.laws import COUNTS, LAWS, L, Mixed

each_law = pytest.mark.parametrize("name", LAWS)


def predictive_of(likelihood, outputs):
    return bl.Predictive(likelihood, Parameters(likelihood.parameters(tf.constant(outputs, tf.float32))))


@functools.cache
def case(name):
    """A predictive of 5 rows and 3 draws, SciPy's mixture for each row, and targets from middle to tails."""
    likelihood, law = LAWS[name][0](), LAWS[name][1]
    outputs = np.random.default_rng(0).normal(0, 0.7, (5, 3, likelihood.units(1))).astype("float32")
    predictive = predictive_of(likelihood, outputs)
    y = [np.ravel(predictive.quantile(p))[row] for row, p in enumerate([0.01, 0.3, 0.5, 0.8, 0.999])]
    return predictive, [Mixed([law(draw) for draw in row]) for row in np.float64(outputs)], np.float64(y)


def by_row(function, *columns):
    return [function(*row) for row in zip(*columns, strict=True)]


def test_every_named_likelihood_for_numbers_has_a_law():
    assert set(LIKELIHOODS.names(for_classes=False)) <= set(LAWS)


@pytest.mark.parametrize("name", LIKELIHOODS.names())
def test_units_gives_a_width_that_the_model_takes(name):
    likelihood = L.get(name)
    network = keras.Sequential([keras.Input((2,)), keras.layers.Dense(likelihood.units(3))])
    bl.BayesianModel(network, likelihood)
    assert likelihood.mean(likelihood.parameters(network(np.ones((4, 2))))).shape == (4, 3)


@each_law
def test_moments_density_and_cdf(name):
    predictive, laws, y = case(name)
    np.testing.assert_allclose(np.ravel(predictive.mean), [law.mean() for law in laws], 1e-4)
    np.testing.assert_allclose(np.ravel(predictive.variance), [law.var() for law in laws], 1e-3)
    density = np.log(by_row(Mixed.pdf, laws, y))
    np.testing.assert_allclose(predictive.log_prob(y), density, atol=1e-3)
    as_tfp = predictive.distribution.log_prob(np.float32(y).reshape(predictive.mean.shape))
    np.testing.assert_allclose(as_tfp, density, atol=1e-3)
    for points in y, y + 0.4, y - 1e4:
        np.testing.assert_allclose(
            np.ravel(predictive.cdf(points)), by_row(Mixed.cdf, laws, points), atol=1e-4
        )


@each_law
def test_quantiles_are_the_mixtures_own(name):
    predictive, laws, _ = case(name)
    for probability, bound in zip([0.05, 0.95], predictive.interval(0.9), strict=True):
        bound = np.float64(np.ravel(bound))
        reached = np.array(by_row(Mixed.cdf, laws, bound))
        if name in COUNTS:
            assert (bound == bound.round()).all() and (bound >= 0).all()
            assert (reached >= probability).all() and max(by_row(Mixed.cdf, laws, bound - 1)) < probability
        elif "hurdle" in name and probability < 0.5:
            assert (bound == 0).all() and (reached > probability).all()
        else:
            np.testing.assert_allclose(reached, probability, atol=1e-4)


@each_law
def test_crps_is_the_integral(name):
    predictive, laws, y = case(name)

    def integral(law, target):
        reach = 60 * law.var() ** 0.5
        step = 1 if name in COUNTS else reach / 50_000
        z = target + step * (np.arange(-int(reach / step), int(reach / step)) + 0.5)
        return step * np.sum((law.cdf(z) - (z >= target)) ** 2)

    found = bl.metrics.ContinuousRankedProbabilityScore().tally(y, predictive).value
    np.testing.assert_allclose(np.ravel(found), by_row(integral, laws, y), 2e-3)


@each_law
def test_targets_from_the_model_itself_are_calibrated_and_covered(name):
    predictive = case(name)[0][np.arange(4000) % 5]
    y = predictive.distribution.sample(seed=[1, 2]).numpy()
    lower, upper = (np.tile(np.ravel(bound), 800) for bound in case(name)[0].interval(0.8))
    inside = np.mean((lower <= y.ravel()) & (y.ravel() <= upper))
    assert float(bl.metrics.IntervalCoverage(0.8)(y, predictive)) == pytest.approx(inside, abs=1e-3)
    assert 0.78 < inside < (1 if name in COUNTS or "hurdle" in name else 0.82)
    assert bl.metrics.RegressionCalibrationError()(y, predictive) < 0.012


@pytest.mark.parametrize("name", [name for name in LAWS if name not in ("user's beta", "user's geometric")])
def test_variance_scaling_keeps_the_mean_and_the_support(name):
    predictive, _, y = case(name)
    wider = bl.calibration.VarianceScale(2.25).adjust(predictive)
    np.testing.assert_allclose(wider.mean, predictive.mean, 1e-4, 1e-5)
    np.testing.assert_allclose(wider.aleatoric_variance, 2.25 * predictive.aleatoric_variance, 1e-3)
    assert (wider.epistemic_variance > 1.3 * predictive.epistemic_variance).numpy().all()
    if predictive.likelihood.support.is_real_line:
        moved = predictive.mean + 1.5 * (predictive.quantile(0.9) - predictive.mean)
        np.testing.assert_allclose(wider.quantile(0.9), moved, 1e-4)
        mean = np.ravel(predictive.mean)
        expected = predictive.log_prob(y) - np.log(1.5)
        np.testing.assert_allclose(wider.log_prob(mean + 1.5 * (y - mean)), expected, atol=1e-3)
    else:
        assert wider.likelihood.support == predictive.likelihood.support


@pytest.mark.parametrize("name", [name for name in LAWS if name not in ("user's beta", "user's geometric")])
def test_each_row_can_be_widened_by_its_own_factor(name):
    predictive, factor = case(name)[0], np.float32([1, 1.5, 2, 3, 4])[:, None, None]
    likelihood = predictive.likelihood
    wider, widen = likelihood.widened(tf.constant(factor)) or stretched(likelihood, tf.constant(factor))
    found = bl.Predictive(wider, Parameters(widen(predictive.parameters.draws, predictive.mean[:, None])))
    np.testing.assert_allclose(found.mean, predictive.mean, 1e-4, 1e-5)
    np.testing.assert_allclose(found.aleatoric_variance, factor[:, 0] * predictive.aleatoric_variance, 2e-2)


@pytest.mark.parametrize("name", [name for name in LAWS if not name.startswith("user")])
def test_blurring_adds_a_noise_to_the_location(name):
    likelihood, draws = case(name)[0].likelihood, case(name)[0].parameters.draws
    mean, variance = likelihood.mean(draws).numpy(), likelihood.variance(draws).numpy()
    wider, blurred = likelihood.blurred(draws, tf.constant(0.2), tf.constant(0.3))
    if likelihood.support.is_real_line:
        expected = mean + 0.2, variance + 0.3
    else:  # The law of total variance, for a factor that is log-normal.
        factor, counted = stats.lognorm(0.3**0.5, scale=np.exp(0.2 - 0.15)), mean * (name in COUNTS)
        scaled = (variance - counted) * factor.moment(2) + counted * factor.mean()
        expected = mean * factor.mean(), scaled + mean**2 * factor.var()
    np.testing.assert_allclose([wider.mean(blurred), wider.variance(blurred)], expected, 1e-3)


def test_variance_scaling_of_a_users_bounded_likelihood_names_what_works():
    with pytest.raises(ValueError, match="fit_conformal"):
        bl.calibration.VarianceScale(2.0).adjust(case("user's beta")[0])


@pytest.mark.parametrize(
    ("name", "target", "words"),
    [
        ("poisson", 1.5, "whole numbers and at least 0"),
        ("negative-binomial", -1, "whole numbers and at least 0"),
        ("hurdle", -1, "at least 0"),
        ("gamma", 0, "above 0"),
        ("log-normal", -2, "above 0"),
        ("user's geometric", 0.5, "whole numbers and at least 0"),
        ("user's beta", 1.2, "above 0 and below 1"),
    ],
)
def test_a_target_outside_the_support_is_named_unless_its_weight_is_zero(name, target, words):
    predictive, _, y = case(name)
    spoiled = np.r_[y[:4], target]
    with pytest.raises(ValueError, match=f"{words} .* Received: {target}"):
        predictive.log_prob(spoiled)
    found = predictive.log_prob(spoiled, sample_weight=[1, 1, 1, 1, 0])
    np.testing.assert_allclose(found, np.r_[predictive.log_prob(y)[:4], 0], 1e-6)


class UsersCauchy(L.Likelihood):
    def distribution(self, parameters):
        return tfd.Cauchy(parameters[..., 0], tf.nn.softplus(parameters[..., 1]))


@pytest.mark.parametrize("likelihood", [L.StudentT(df=1), UsersCauchy()], ids=["df=1", "subclass"])
def test_without_a_finite_variance_the_quartiles_stand_in_and_a_warning_says_so(likelihood):
    likelihood.build((None, 2))
    predictive = predictive_of(likelihood, [[[3.0, 30.0]]])
    with pytest.warns(UserWarning, match="same quartiles"):
        variance = predictive.variance
    assert np.ravel(predictive.mean) == pytest.approx([3], abs=1e-3)
    assert np.ravel(variance) == pytest.approx([(30 / stats.norm.ppf(0.75)) ** 2], rel=1e-3)
    assert np.ravel(predictive.quantile(0.999)) == pytest.approx([stats.cauchy(3, 30).ppf(0.999)], rel=1e-3)


def test_the_multivariate_normal_is_joint():
    likelihood = L.MultivariateNormal(target_mean=[1, 2], target_scale=[3, 10])
    predictive = predictive_of(likelihood, [[[0.5, -0.5, 0.1, 0.7, -0.3]]])
    root = np.array([[3], [10]]) * [[np.logaddexp(0, -0.3), 0], [0.7, np.logaddexp(0, 0.1)]]
    law = stats.multivariate_normal([2.5, -3], root @ root.T)
    assert predictive.log_prob([[4.0, 1.0]]).numpy() == pytest.approx([law.logpdf([4, 1])], rel=1e-4)
    np.testing.assert_allclose(predictive.variance[0], np.diag(law.cov), 1e-4)
    np.testing.assert_allclose(predictive.cdf([[2.5, -3.0]]), 0.5, 1e-5)


@settings(max_examples=15)
@given(st.lists(st.floats(-8, 8), min_size=5, max_size=5))
def test_quantiles_never_cross_and_their_distribution_passes_through_them(outputs):
    likelihood = L.Quantiles([0.1, 0.25, 0.5, 0.6, 0.95])
    quantiles = likelihood.parameters(tf.constant([outputs]))
    distribution, levels = likelihood.distribution(quantiles), np.float32(likelihood.levels)
    assert (np.diff(quantiles) > 0).all()
    np.testing.assert_allclose(np.ravel(distribution.cdf(quantiles[0, 0, :, None, None])), levels, atol=2e-3)
    grid = np.ravel(distribution.quantile(np.float32(np.arange(0.5, 1e5) / 1e5)[:, None, None]))
    assert np.ravel(distribution.mean()) == pytest.approx([grid.mean()], abs=2e-3 * float(grid.std()) + 1e-5)
    assert np.ravel(distribution.stddev()) == pytest.approx([grid.std()], rel=5e-3)
    errors = 0.3 - quantiles.numpy().ravel()
    pinball = np.where(errors > 0, levels * errors, (levels - 1) * errors).sum()
    assert -float(likelihood.log_prob(quantiles[:, None], tf.constant([0.3]))[0, 0]) == pytest.approx(
        pinball, 1e-4
    )


@pytest.mark.parametrize(
    ("mean", "raw_spread"), [(0.02, None), (2e4, None), (0.02, -9.0), (3e3, -9.0), (1e6, -3.0), (1e6, 0.0)]
)
def test_counts_of_any_size_get_scipys_quantiles(mean, raw_spread):
    spread = raw_spread is not None and np.logaddexp(0, raw_spread) + 3e-3
    law = stats.nbinom(spread**-2, 1 / (1 + spread**2 * mean)) if spread else stats.poisson(mean)
    likelihood = (L.NegativeBinomial if spread else L.Poisson)(target_scale=mean)
    predictive = predictive_of(likelihood, [[[0.0, raw_spread] if spread else [0.0]]])
    np.testing.assert_allclose(np.ravel(predictive.interval(0.9)), law.interval(0.9), atol=0.02 * law.std())
    middle = law.median()
    assert float(predictive.log_prob([middle])[0]) == pytest.approx(law.logpmf(middle), abs=0.02)
