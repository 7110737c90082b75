import types

import keras
import numpy as np
import pytest

import bayesian_layers as bl
from tests.export.conftest import assert_exports, runtimes  # noqa: F401


@pytest.fixture(scope="session")
def linear():
    """Bayesian linear regression with correlated inputs, and its posterior over (kernel, bias) in float64."""
    rng = np.random.default_rng(0)
    rows, noise, prior_scale = 40, 0.7, 0.25  # A prior tight enough to move the mean by several deviations.
    x = (rng.normal(size=(rows, 2)) @ [[1, 0.8], [0, 0.6]] + 0.3).astype("float32")
    y = (x @ [1.5, -0.5] + 1 + noise * rng.normal(size=rows)).astype("float32")
    design = np.c_[x, np.ones(rows)]
    covariance = np.linalg.inv(design.T @ design / noise**2 + np.eye(3) / prior_scale**2)
    mean = covariance @ design.T @ y / noise**2

    def model(likelihood=None, weights=None, copies=1):
        """Each of `copies` outputs is the same problem by itself, so one run holds that many chains."""
        network = keras.Sequential([keras.Input((2,)), keras.layers.Dense(copies)])
        if weights is not None:
            network.set_weights([weights[:2, None], weights[2:]])
        return bl.BayesianModel(network, likelihood or bl.likelihoods.Gaussian(noise))

    def targets(copies):
        return np.repeat(y[:, None], copies, 1)

    def weight_draws(posterior, **options):
        """Read back through the predictions at the unit vectors and the origin."""
        draws = np.float64(posterior.predictive(np.eye(3, 2), **options).draws).reshape(3, -1)
        return np.c_[draws[0] - draws[2], draws[1] - draws[2], draws[2]]

    def assert_recovered(posterior, tolerance, temperature=1.0, **options):
        """After whitening by the exact posterior, the draws must have mean 0 and covariance I."""
        root = np.linalg.cholesky(temperature * covariance)
        white = np.linalg.solve(root, (weight_draws(posterior, **options) - mean).T)
        np.testing.assert_allclose(white.mean(1), 0, atol=tolerance)
        np.testing.assert_allclose(np.cov(white), np.eye(3), atol=tolerance)

    return types.SimpleNamespace(**locals())
