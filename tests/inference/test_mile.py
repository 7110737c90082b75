import keras
import numpy as np
import pytest
import tensorflow as tf

import bayesian_layers as bl
from bayesian_layers.inference._mile import Microcanonical


def test_chains_tune_themselves_to_a_known_gaussian():
    """Its scales are far from the first step size, and beyond six of them the density is NaN."""
    scales = np.geomspace(0.002, 0.008, 20, dtype=np.float32)

    def log_density(positions):
        white = (positions - 1) / scales
        value = -tf.reduce_sum(white**2, 1) / 2
        return tf.where(tf.reduce_max(abs(white), 1) < 6, value, np.nan), -white / scales

    kept, found = Microcanonical(log_density, 5e-4).sample(tf.ones([100, 20]), 250, 10, 15, seed=0)
    white = (np.concatenate(kept) - 1) / scales
    np.testing.assert_allclose(white.mean(0), 0, atol=0.15)
    np.testing.assert_allclose(np.cov(white.T), np.eye(20), atol=0.25)
    assert white.var() == pytest.approx(1, abs=0.07)
    assert found["energy_variance"] == pytest.approx(5e-4, rel=0.5) and found["divergences"] == 0


def test_chains_from_an_ensemble_find_a_linear_regressions_posterior(linear):
    networks = [linear.model(copies=100).network for _ in range(2)]
    for network, share in zip(networks, (0.8, 1.2), strict=True):  # Roughly trained.
        network.set_weights([np.tile(share * linear.mean[:2, None], 100), np.full(100, linear.mean[2])])
    ensemble = bl.BayesianModel(networks, bl.likelihoods.Gaussian(linear.noise))
    options = {"warmup": 150, "draws": 5, "thin": 30, "prior_scale": linear.prior_scale, "temperature": 0.5}
    posterior = bl.inference.mile(ensemble, linear.x, linear.targets(100), energy_variance=1e-4, **options)
    linear.assert_recovered(posterior, 0.2, temperature=0.5)


def test_members_must_differ_in_trainable_weights_alone(linear):
    def ensemble(*widths, **options):
        hidden = [keras.layers.Dense(width, **options) for width in widths]
        networks = [keras.Sequential([keras.Input((2,)), one, keras.layers.Dense(1)]) for one in hidden]
        return bl.BayesianModel(networks, "gaussian")

    with pytest.raises(ValueError, match="one architecture"):
        bl.inference.mile(ensemble(2, 3), linear.x, linear.y)
    with pytest.raises(ValueError, match="frozen weights"):
        bl.inference.mile(ensemble(2, 2, trainable=False), linear.x, linear.y)
