"""On data from a known law, each likelihood trains to within 0.05 nats of the true NLL."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy import stats

import bayesian_layers as bl
from tests.likelihoods.laws import UsersLaplace, negative_binomial

ROWS = 2000
RANDOM = np.random.default_rng(0)
X = RANDOM.uniform(-1, 1, 2 * ROWS)
ROOT = np.array([[1, 0], [0.9, 0.3]])


def drawn(law):
    y = law.rvs(random_state=RANDOM)
    return y, law.logpmf(y) if hasattr(law, "pmf") else law.logpdf(y)


def two_modes():
    y = RANDOM.normal(X + np.where(RANDOM.random(len(X)) < 0.3, -3, 3), 0.5)
    return y, np.log(0.3 * stats.norm(X - 3, 0.5).pdf(y) + 0.7 * stats.norm(X + 3, 0.5).pdf(y))


def correlated():
    errors = RANDOM.normal(size=(len(X), 2)) @ ROOT.T
    return errors + np.c_[X, -X], stats.multivariate_normal(cov=ROOT @ ROOT.T).logpdf(errors)


DATA = {
    "gaussian": drawn(stats.norm(500 + 100 * X, 30)),
    "heteroscedastic": drawn(stats.norm(X, 1 + 0.5 * X)),
    "student-t": drawn(stats.t(3, 2 * X, 0.5)),
    "mixture": two_modes(),
    "quantiles": drawn(stats.gumbel_r(X, 1)),
    "multivariate-normal": correlated(),
    "poisson": drawn(stats.poisson(np.exp(X))),
    "negative-binomial": drawn(negative_binomial(200 * np.exp(X), 0.5)),
    "gamma": drawn(stats.gamma(3, scale=np.exp(X))),
    "log-normal": drawn(stats.lognorm(0.8, scale=1000 * np.exp(X))),
    "subclass": drawn(stats.laplace(X, 0.5)),
}


@pytest.fixture(scope="module")
def trained():
    """One network with a linear head for each, so that one trace trains them all."""
    keras.utils.set_random_seed(0)
    y = {name: values[:ROWS] for name, (values, _) in DATA.items()}
    likelihoods = {
        name: UsersLaplace() if name == "subclass" else bl.likelihoods.get(name).scaled_to(y[name])
        for name in y
    }
    x = keras.Input((1,))
    widths = {name: one.units(y[name][0].size) for name, one in likelihoods.items()}
    heads = {name: keras.layers.Dense(width, kernel_initializer="zeros")(x) for name, width in widths.items()}
    model = bl.BayesianModel(keras.Model(x, heads), likelihoods)
    model.compile(
        keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.05, 400)), steps_per_execution=50
    )
    model.fit(tf.data.Dataset.from_tensor_slices((X[:ROWS], y)).batch(250).cache().repeat(50), verbose=0)
    return model, model.predictive(X[ROWS:], batch_size=ROWS)


@pytest.mark.parametrize("name", DATA)
def test_the_true_nll_is_reached(trained, name):
    y, log_probs = (values[ROWS:] for values in DATA[name])
    assert np.mean(trained[1][name].log_prob(y)) > log_probs.mean() - 0.05


def test_they_all_save_and_export(trained, tmp_path):
    model, predictives = trained
    model.save(tmp_path / "a.keras")
    loaded = keras.models.load_model(tmp_path / "a.keras", {"UsersLaplace": UsersLaplace}, compile=False)
    loaded.export(tmp_path / "1")
    served = tf.saved_model.load(tmp_path / "1").signatures["serving_default"](
        tf.constant(np.float32(X[ROWS:, None]))
    )
    for name, predictive in predictives.items():
        np.testing.assert_allclose(served[f"{name}_mean"], predictive.mean, 1e-4, 1e-5)
        np.testing.assert_allclose(served[f"{name}_variance"], predictive.variance, 1e-4)


def test_evaluate_and_the_interval_agree_on_counts_with_many_zeros():
    y = RANDOM.poisson(0.9, 1000)
    network = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, kernel_initializer="zeros")])
    model = bl.BayesianModel(network, bl.likelihoods.Poisson(target_scale=0.9))
    assert np.ravel(model.predictive(X[:1]).interval(0.9)).tolist() == [0, 3]
    found = bl.evaluation.evaluate(model, X[:1000], y, batch_size=1000)
    assert found.test["coverage_90"].value == pytest.approx(np.mean(y <= 3))
    assert stats.kstest(found.rows["cdf"], "uniform").pvalue > 0.05
    model.compile(metrics=[bl.metrics.ContinuousRankedProbabilityScore(name="crps")], jit_compile=True)
    expected = np.mean(((stats.poisson(0.9).cdf(k := np.arange(30)) - (k >= y[:, None])) ** 2).sum(1))
    assert model.evaluate(X[:1000], y, 1000, verbose=0, return_dict=True)["crps"] == pytest.approx(
        expected, 1e-4
    )


@pytest.mark.parametrize("name", ["poisson", "negative-binomial"])
def test_laplace_finds_a_rates_uncertainty_with_or_without_a_formula_for_the_kl(name):
    """The log of a mean count from n rows has the variance (1 / mean + spread²) / n."""
    likelihood = bl.likelihoods.get(name)
    head = keras.layers.Dense(likelihood.units(1), kernel_initializer="zeros", use_bias=False)
    model = bl.BayesianModel(keras.Sequential([keras.Input((1,)), head]), likelihood, samples=2000)
    x = np.ones((500, 1))
    posterior = bl.inference.laplace(model, x, x, prior_precision=1e-3)
    expected = (1 + (np.log(2) ** 2 if name != "poisson" else 0)) / 500
    assert np.var(np.log(posterior.predictive(x[:1]).draws)) == pytest.approx(expected, rel=0.15)
