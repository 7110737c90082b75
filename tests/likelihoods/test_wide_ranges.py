"""In float32, every likelihood agrees with SciPy in float64, from tiny sizes to counts in the millions."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

import bayesian_layers as bl
from bayesian_layers._registry import LIKELIHOODS
from bayesian_layers.predictive import Parameters
from tests.likelihoods.laws import Hurdle, L, Mixed

seeds = given(st.integers(0, 2**32 - 1))
ROWS = 400


def negative_binomial(mean, spread):
    return stats.nbinom(spread**-2, 1 / (1 + spread**2 * mean))


def normal_mixture(*parameters):
    locations, scales, logits = np.split(np.array(parameters), 3)
    return Mixed(list(map(stats.norm, locations, scales)), special.softmax(logits, 0))


# Each likelihood, the least and the greatest of each of its parameters, and SciPy's distribution for them.
PLACE, SCALE = (1e-3, 1.0), (1e-2, 1e6)
WIDE = {
    "poisson": (L.Poisson(), [(1e-6, 1e9)], stats.poisson),
    "negative-binomial": (L.NegativeBinomial(), [(1e-4, 1e8), (1e-4, 10)], negative_binomial),
    "gamma": (L.Gamma(), [(1e-6, 1e10), (1e-4, 10)], lambda m, s: stats.gamma(s**-2, scale=m * s**2)),
    "log-normal": (L.LogNormal(), [(1e-6, 1e10), (1e-4, 4)], lambda m, s: stats.lognorm(s, scale=m)),
    "hurdle": (L.Hurdle(), [(1e-6, 1e10), (0.1, 3), (1e-5, 30)], Hurdle),
    "student-t": (L.StudentT(), [PLACE, SCALE, (2.05, 1e7)], lambda m, s, df: stats.t(df, m, s)),
    "gaussian": (L.Gaussian(1.0), [PLACE, SCALE], stats.norm),
    "heteroscedastic": (L.Heteroscedastic(), [PLACE, SCALE], stats.norm),
    "multivariate-normal": (L.MultivariateNormal(), [PLACE, SCALE], stats.norm),
    "mixture": (L.MixtureNormal(2), [PLACE, PLACE, SCALE, SCALE, (0.1, 9), (0.1, 9)], normal_mixture),
    "quantiles": (
        L.Quantiles([0.2, 0.8]),
        [PLACE, (2, 1e6)],
        lambda low, high: stats.logistic((low + high) / 2, (high - low) / 2 / special.logit(0.8)),
    ),
}
each_law = pytest.mark.parametrize("name", WIDE)


def predictive_of(name, parameters):
    """For parameters `[rows, draws, some]`, of one target."""
    return bl.Predictive(WIDE[name][0], Parameters(tf.cast(parameters, tf.float32)[:, :, None]))


def as_float32(values):
    return np.float64(np.float32(values))


def cases(name, seed, rows=ROWS):
    """Parameters spread evenly over the decades, and targets from their middle to far in their tails."""
    random, (_, ranges, law) = np.random.default_rng(seed), WIDE[name]
    parameters = as_float32([np.exp(random.uniform(*np.log(ends), rows)) for ends in ranges])
    source = law(*parameters).parts[0] if name == "mixture" else law(*parameters)
    y = source.ppf(stats.norm.cdf(np.clip(2 * random.normal(size=rows), -6, 6)))
    return parameters, as_float32(np.maximum(y, 1e-25) if name == "gamma" else y)


def log_density(law, y):
    if isinstance(law, Mixed):
        return special.logsumexp([part.logpdf(y) for part in law.parts], 0, law.weights)
    return law.logpmf(y) if hasattr(law, "logpmf") else law.logpdf(y)


def test_every_likelihood_for_numbers_has_wide_ranges():
    assert set(LIKELIHOODS.names(for_classes=False)) <= set(WIDE)


@each_law
@settings(max_examples=3)
@seeds
def test_density_cdf_and_moments(name, seed):
    parameters, y = cases(name, seed)
    predictive, law = predictive_of(name, parameters.T[:, None]), WIDE[name][2](*parameters)
    np.testing.assert_allclose(predictive.log_prob(y), log_density(law, y), rtol=2e-5, atol=2e-4)
    np.testing.assert_allclose(predictive.cdf(y)[:, 0], law.cdf(y), rtol=2e-3, atol=2e-7)
    np.testing.assert_allclose(predictive.cdf(y)[:, 0], law.cdf(y), atol=5e-5)
    np.testing.assert_allclose(predictive.variance[:, 0], law.var(), rtol=1e-3)


@each_law
@settings(max_examples=3)
@seeds
def test_gradients_are_scipys_differences(name, seed):
    parameters, y = cases(name, seed)
    variable, law = tf.Variable(parameters.T[:, None], dtype=tf.float32), WIDE[name][2]
    with tf.GradientTape() as tape:
        total = predictive_of(name, variable).log_prob(y)
    found = tape.gradient(total, variable).numpy()[:, 0].T * parameters  # In each parameter's logarithm.
    for place, slopes in enumerate(found):
        # SciPy's own rounding needs long steps at large shapes. A size's is a share of the law's width.
        is_size, length = place == 0 and WIDE[name][0].support.low == 0, 1e-5 if name == "mixture" else 5e-3
        width = np.minimum(law(*parameters).std() / parameters[0], 1) if is_size else 1.0
        step = length * width * (np.arange(len(parameters)) == place)[:, None]
        up, down = (log_density(law(*parameters * np.exp(sign * step)), y) for sign in (1, -1))
        np.testing.assert_allclose(slopes * width, (up - down) / (2 * length), rtol=5e-3, atol=5e-3)


@each_law
def test_quantiles(name):
    parameters, _ = cases(name, 0)
    predictive, law = predictive_of(name, parameters.T[:, None]), WIDE[name][2](*parameters)
    for level in 0.05, 0.999:
        found = np.float64(predictive.quantile(level)[:, 0])
        # Float32's spacing, and where the search ends.
        slack = 3e-7 * abs(found) + (1e-8 * law.var() ** 0.5 if name == "mixture" else 1e-29)
        below = found - slack - predictive.likelihood.support.discrete
        assert (law.cdf(found + slack) > level - 5e-5).all() and (law.cdf(below) < level + 5e-5).all()


def crps_by_sum(laws, y, is_count):
    """The midpoint rule, with 100 steps between each two of some quantiles of the draws, and y."""
    knots = np.sort(np.hstack([y, *(law.ppf(special.expit(np.arange(-20, 21.0))) for law in laws)]))
    z = np.linspace(knots[:-1], knots[1:], 101)
    z = np.unique(np.floor(z) if is_count else z)
    middles = (z[:-1] + z[1:] - is_count) / 2
    return np.diff(z) @ (Mixed(laws).cdf(middles) - (z[:-1] >= y)) ** 2


@pytest.mark.parametrize(
    "name", ["poisson", "negative-binomial", "gamma", "log-normal", "hurdle", "student-t"]
)
def test_crps_in_the_middle_and_far_in_the_tails_of_draws_that_disagree(name):
    parameters, y = cases(name, 1, rows=12)
    draws = np.stack([parameters.T] * 2, 1)
    draws[::2, 1, 0] = as_float32(1.3 * draws[::2, 1, 0])
    y[::3] = as_float32(30 * y[::3])
    predictive = predictive_of(name, draws)
    is_count = predictive.likelihood.support.discrete
    expected = [
        crps_by_sum([WIDE[name][2](*draw) for draw in row], target, is_count)
        for row, target in zip(draws, y, strict=True)
    ]
    found = bl.metrics.ContinuousRankedProbabilityScore().tally(y, predictive).value
    np.testing.assert_allclose(np.ravel(found), expected, rtol=2e-3, atol=1e-9)


@pytest.mark.parametrize("spread", [0.01, 1, 5, 20])
def test_crps_of_a_gamma_is_the_closed_form(spread):
    """Scheuerer and Möller (2015). At a spread of 5 and y = 50 it is 48.13."""
    y, shape = np.array([1e-3, 1, 50, 1e4]), spread**-2.0
    below, beyond = (stats.gamma(a, scale=1 / shape).cdf(y) for a in (shape, shape + 1))
    expected = y * (2 * below - 1) - (2 * beyond - 1) - 1 / (shape * special.beta(0.5, shape))
    predictive = predictive_of("gamma", np.tile([1.0, spread], (4, 1, 1)))
    found = bl.metrics.ContinuousRankedProbabilityScore().tally(y, predictive).value
    np.testing.assert_allclose(np.ravel(found), expected, rtol=1e-3)


def test_a_count_of_thirty_million_is_scored_under_xla_without_float64():
    def scores(parameters, y):
        predictive = predictive_of("poisson", parameters)
        wider = bl.calibration.VarianceScale(1.2).adjust(predictive)  # A negative binomial.
        return predictive.log_prob(y), predictive.cdf(y), wider.variance, wider.cdf(y + 6000)

    specs = tf.TensorSpec([None, 1, 1]), tf.TensorSpec([None])
    compiled = tf.function(scores, specs, jit_compile=True, autograph=False).get_concrete_function()
    assert "DT_DOUBLE" not in str(compiled.graph.as_graph_def())
    assert compiled.structured_outputs[-1].shape.as_list() == [None, 1]
    found = np.concatenate(compiled(tf.fill([1, 1, 1], 3e7), tf.constant([3e7])), None)
    expected = stats.poisson(3e7).logpmf(3e7), 0.5, 3.6e7, stats.norm.cdf(1)
    np.testing.assert_allclose(found, expected, rtol=2e-4)


@pytest.mark.parametrize(
    ("name", "level", "unit"), [("log-normal", 1.7e9, 100), ("gamma", 90, 1), ("negative-binomial", 3e7, 1e5)]
)
def test_a_first_fit_learns_amounts_and_counts_that_vary_little_for_their_size(name, level, unit):
    x, noise = np.random.default_rng(0).normal(size=(2, 256, 1))
    y = level + unit * (x + 0.1 * noise)
    y = y.round() if name == "negative-binomial" else y
    model = bl.BayesianModel(keras.Sequential([keras.Input((1,)), keras.layers.Dense(2)]), name)
    model.compile(
        keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.1, 320)), steps_per_execution=8
    )
    model.fit(x, y, epochs=40, verbose=0)
    found = model.predictive(x)
    assert np.sqrt(np.mean((found.mean - y) ** 2)) < 0.12 * unit
    assert np.mean(found.log_prob(y)) == pytest.approx(-stats.norm(0, 0.1 * unit).entropy(), abs=0.15)
    np.testing.assert_allclose(found.distribution.log_prob(y), found.log_prob(y), atol=0.02)


def one_vs_all(log_scores, log_complements):
    return lambda z: (log_scores(z), log_complements(z))


def of_distances(log_scores):
    return one_vs_all(log_scores, lambda z: np.log(-np.expm1(log_scores(z))))


# For the one-vs-all likelihoods, the logarithms of each class's score and of 1 less that.
SCORES = {
    "one-vs-all": one_vs_all(special.log_expit, lambda z: special.log_expit(-z)),
    "one-vs-all-distance": of_distances(lambda z: np.log(2) + special.log_expit(-abs(z))),
    "duq": of_distances(lambda z: -abs(z)),
}


@pytest.mark.parametrize("name", LIKELIHOODS.names(for_classes=True))
@settings(max_examples=4)
@given(st.integers(0, 1000), st.sampled_from([1.0, 100.0, 1e6]))
def test_huge_and_masked_logits_give_the_right_loss_and_a_finite_gradient(name, seed, size):
    random, likelihood = np.random.default_rng(seed), L.get(name)
    z, y = as_float32(size * random.normal(size=(20, 3))), np.eye(3)[random.integers(2, size=20)]
    z[:, 2] = -np.inf
    no_noise = np.repeat([[-50.0] * 3 + [0.0] * likelihood.units(3)], 20, 0)[:, : likelihood.units(3) - 3]
    outputs = tf.Variable(np.hstack([z, no_noise])[:, None], dtype=tf.float32)
    with tf.GradientTape() as tape:
        parameters = likelihood.parameters(outputs)
        trained = likelihood.log_prob(parameters, tf.constant(y, tf.float32))[:, 0]
    yes, no = SCORES.get(name, SCORES["one-vs-all"])(z)
    binary, chosen = (
        np.where(y > 0, yes, no).sum(1),
        special.log_softmax(yes if name in SCORES else z, 1)[y > 0],
    )
    close = {"rtol": 1e-5, "atol": 1e-4 + 3e-7 * size}
    np.testing.assert_allclose(trained, binary if name in (*SCORES, "bernoulli") else chosen, **close)
    predictive = bl.Predictive(likelihood, Parameters(parameters))
    np.testing.assert_allclose(predictive.log_prob(y), binary if name == "bernoulli" else chosen, **close)
    assert all(np.isfinite(part).all() for part in predictive.summary().values())
    assert np.isfinite(tape.gradient(trained, outputs)).all()
