import keras
import numpy as np

import bayesian_layers as bl


def test_a_gp_heads_posterior_follows_the_held_out_noise(make_job, tmp_path):
    x = np.random.default_rng(0).normal(size=(60, 2))
    np.savez(tmp_path / "rows.npz", x=x, y=np.sin(x[:, 0]))
    job = make_job("sngp", data=[str(tmp_path / "rows.npz")])
    head = bl.RandomFeatureGaussianProcess(1, num_features=16)
    model = job.wrap(keras.Sequential([keras.Input((2,)), head]), "gaussian")
    model.fit_posterior(*job.arrays("train"))
    first = model.predictive(x).epistemic_variance
    found = job.with_held_out_noise(model).predictive(x).epistemic_variance
    model.fit_posterior(*job.arrays("train"))
    np.testing.assert_allclose(found, model.predictive(x).epistemic_variance, rtol=1e-4)
    assert not np.allclose(found, first, rtol=0.01)
