"""Each algorithm against Bayesian linear regression."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy import stats
from sklearn.linear_model import BayesianRidge

import bayesian_layers as bl
from bayesian_layers import inference


def sample_in_fit(linear, kind, rate, likelihood=None, **options):
    model = linear.model(likelihood, copies=500)
    optimizer = kind(rate, num_examples=linear.rows, prior_scale=linear.prior_scale, **options)
    collector = inference.SampleCollector(burn_in=400, thin=20)
    model.compile(optimizer, steps_per_execution=20, jit_compile=False)
    batches = tf.data.Dataset.from_tensors((linear.x, linear.targets(500))).repeat(600)
    model.fit(batches, callbacks=[collector], shuffle=False, verbose=0)
    return collector.posterior()


def test_nuts_with_the_rows_in_several_batches(linear, recwarn):
    options = {"chains": 2, "warmup": 40, "draws": 150, "prior_scale": linear.prior_scale, "batch_size": 25}
    posterior = inference.hmc(linear.model(copies=4), linear.x, linear.targets(4), **options)
    linear.assert_recovered(posterior, 0.15)
    found = posterior.network.diagnostics
    assert found["r_hat"] < 1.05 and found["effective_samples"] > 80 and 0.7 < found["acceptance"] < 0.95
    assert not [warning for warning in recwarn if "chains" in str(warning.message)]


@pytest.mark.parametrize(("precondition", "rate", "temperature"), [(True, 0.01, 1.0), (False, 0.02, 0.25)])
def test_sgld(linear, precondition, rate, temperature):
    posterior = sample_in_fit(
        linear, inference.SGLD, rate, precondition=precondition, temperature=temperature
    )
    linear.assert_recovered(posterior, 0.12, temperature)


def test_cyclical_sghmc(linear):
    posterior = sample_in_fit(linear, inference.CyclicalSGHMC, 0.02, cycle_steps=600, exploration=0.25)
    linear.assert_recovered(posterior, 0.2)


def test_svgd(linear):
    options = {"particles": 48, "steps": 300, "learning_rate": 0.2, "batch_size": 20, "jitter": 0.2}
    posterior = inference.svgd(linear.model(), linear.x, linear.y, prior_scale=linear.prior_scale, **options)
    linear.assert_recovered(posterior, 0.3)  # Finitely many particles are a little too narrow.


def test_laplace(linear):
    model = linear.model(weights=linear.mean)
    posterior = inference.laplace(
        model, linear.x, linear.y, prior_precision=linear.prior_scale**-2, batch_size=16
    )
    linear.assert_recovered(posterior, 0.08, samples=6000)
    np.testing.assert_allclose(linear.weight_draws(posterior, samples=2).mean(0), linear.mean, atol=1e-5)


def test_laplace_finds_the_prior_and_noise_that_scikit_learn_does(linear):
    ridge = BayesianRidge(fit_intercept=False, tol=1e-12, alpha_1=0, alpha_2=0, lambda_1=0, lambda_2=0)
    ridge.fit(linear.design, np.float64(linear.y))
    model = linear.model(bl.likelihoods.Gaussian(target_mean=100, target_scale=10), ridge.coef_)
    posterior = inference.laplace(model, linear.x, 100 + 10 * linear.y)
    assert posterior.network.diagnostics["prior_precision"] == pytest.approx(ridge.lambda_, rel=1e-3)
    predictive = posterior.predictive(linear.x, samples=4000)
    np.testing.assert_allclose(predictive.aleatoric_variance, 100 / ridge.alpha_, rtol=1e-3)
    deviation = 10 * ridge.predict(linear.design, return_std=True)[1]
    np.testing.assert_allclose(np.sqrt(predictive.variance)[:, 0], deviation, rtol=0.01)
    assert model.likelihood.is_unfitted()


@pytest.mark.filterwarnings("ignore:The chains")
@pytest.mark.parametrize("sampler", ["hmc", "sgld"])
def test_each_sample_has_its_own_noise_from_the_exact_posterior(linear, sampler):
    """Given the noise, the weights integrate out; that leaves one dimension, for quadrature."""
    grid = np.linspace(-1.5, 1.5, 301)
    gram = linear.prior_scale**2 * linear.design @ linear.design.T
    evidence = [
        stats.multivariate_normal(cov=gram + np.exp(2 * g) * np.eye(40)).logpdf(linear.y) for g in grid
    ]
    mass = np.exp(evidence + stats.norm(0, 5).logpdf(grid))
    mean = np.average(grid, weights=mass)
    deviation = np.average((grid - mean) ** 2, weights=mass) ** 0.5

    if sampler == "hmc":
        options = {"chains": 1, "warmup": 100, "leapfrog_steps": 12, "prior_scale": linear.prior_scale}
        posterior = inference.hmc(
            linear.model("gaussian", copies=30), linear.x, linear.targets(30), **options
        )
    else:
        posterior = sample_in_fit(linear, inference.SGLD, 0.008, "gaussian")
    log_noise = np.log(posterior.predictive(linear.x[:1]).parameters.draws[0, ..., 1])
    assert log_noise.mean() == pytest.approx(mean, abs=0.25 * deviation)
    assert log_noise.std() == pytest.approx(deviation, rel=0.2)
    assert log_noise.std(0).min() > 0


def test_swag_draws_have_the_documented_moments(linear):
    model, visited = linear.model(), []
    model.compile(keras.optimizers.SGD(0.1))
    watch = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda *_, **__: visited.append(
            np.r_[*(np.ravel(w) for w in model.network.get_weights())]
        )
    )
    swag = inference.SWAG(burn_in=20, thin=2, rank=5)
    model.fit(linear.x, linear.y, batch_size=4, epochs=8, callbacks=[swag, watch], verbose=0)
    visited = np.float64(visited[21::2])
    deviations = visited[-5:] - visited.mean(0)
    root = np.linalg.cholesky((np.diag(visited.var(0)) + deviations.T @ deviations / 4) / 2)
    white = np.linalg.solve(root, (linear.weight_draws(swag.posterior(samples=4000)) - visited.mean(0)).T)
    np.testing.assert_allclose(white.mean(1), 0, atol=0.06)
    np.testing.assert_allclose(np.cov(white), np.eye(3), atol=0.08)


def test_hmc_runs_on_until_it_converges_or_refuses(linear):
    """A single leapfrog step is a slow random walk, and with tiny steps it gets nowhere."""
    options = {"chains": 2, "draws": 20, "leapfrog_steps": 1, "prior_scale": linear.prior_scale}
    posterior = inference.hmc(linear.model(), linear.x, linear.y, **options)
    found = posterior.network.diagnostics
    assert found["r_hat"] <= 1.1 and found["effective_samples"] >= 50
    assert len(linear.weight_draws(posterior)) == 40
    linear.assert_recovered(posterior, 0.6)
    with pytest.raises(ValueError, match="Expected the chains to converge"):
        inference.hmc(linear.model(), linear.x, linear.y, **options, target_acceptance=0.99999, jitter=5.0)
