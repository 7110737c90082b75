"""Methods, through `train`."""

import functools

import keras
import numpy as np
import pytest

import bayesian_layers as bl
from bayesian_layers.data import read_frame
from bayesian_layers.models import wide_resnet
from bayesian_layers.models.networks.fused_norm import FusedBatchNormalization
from bayesian_layers.training import TrainingOptions, train
from bayesian_layers.training.noise import fit_noise

pytestmark = pytest.mark.filterwarnings("ignore:The chains")


def line(rows, seed):
    random = np.random.default_rng(seed)
    x = random.normal(size=(rows, 2))
    return x, 500 + 100 * x[:, :1] + 30 * random.normal(size=(rows, 1))


@pytest.mark.parametrize("method", ["hmc", "sgld", "csghmc", "svgd", "swag", "laplace", "ivon", "mile"])
def test_a_short_run_beats_the_mean_in_the_targets_units(method, monkeypatch):
    monkeypatch.setattr(bl.models, "mlp", functools.partial(bl.models.mlp, hidden_units=[16]))
    rate = 0.01 if method == "sgld" else None  # Its default is meant for thousands of steps.
    options = TrainingOptions(epochs=4, batch_size=8, samples=8, learning_rate=rate)
    model, (x, y) = train(method, read_frame(*line(320, 0)), options).model, line(80, 1)
    predictive = model.predictive(x)
    assert -np.mean(predictive.log_prob(y)) < np.log(2 * np.pi * np.e * np.var(y)) / 2 - 0.3
    assert np.min(predictive.epistemic_variance) > 0


def test_regression_noise_is_the_validation_error_of_a_plain_network():
    trained = train("deterministic", read_frame(*line(200, 0)), TrainingOptions(epochs=6, batch_size=16))
    x, y = trained.dataset.validation.arrays()
    predicted = trained.model.predict(x, verbose=0)
    mean_square = np.mean((predicted["mean"] - y) ** 2)
    assert mean_square < 60**2
    np.testing.assert_allclose(predicted["variance"], mean_square, rtol=1e-3)


def test_a_gp_heads_posterior_follows_the_held_out_noise(make_job, tmp_path):
    x = np.random.default_rng(0).normal(size=(60, 2))
    np.savez(tmp_path / "rows.npz", x=x, y=np.sin(x[:, 0]))
    job = make_job("sngp", data=[str(tmp_path / "rows.npz")])
    head = bl.RandomFeatureGaussianProcess(1, num_features=16)
    model = job.wrap(keras.Sequential([keras.Input((2,)), head]), "gaussian")
    model.fit_posterior(*job.dataset.train.arrays())
    first = model.predictive(x).epistemic_variance
    fit_noise(model, job.dataset, job.plan)
    found = model.predictive(x).epistemic_variance
    model.fit_posterior(*job.dataset.train.arrays())
    np.testing.assert_allclose(found, model.predictive(x).epistemic_variance, rtol=1e-4)
    assert not np.allclose(found, first, rtol=0.01)


def test_the_commands_wide_resnet_is_fused_and_has_the_stock_ones_weights(make_job):
    def norms(network):
        return {type(one) for one in network.layers if isinstance(one, keras.layers.BatchNormalization)}

    fused = make_job("deterministic", model="wrn-10-1").network()
    stock = wide_resnet((8, 8, 1), 3, depth=10, width=1)
    assert (norms(fused), norms(stock)) == ({FusedBatchNormalization}, {keras.layers.BatchNormalization})
    assert [(w.name, w.shape) for w in fused.variables] == [(w.name, w.shape) for w in stock.variables]
