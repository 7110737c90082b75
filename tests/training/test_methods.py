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


def test_the_commands_wide_resnet_is_fused_and_has_the_stock_ones_weights(make_job):
    def norms(network):
        return {type(one) for one in network.layers if isinstance(one, keras.layers.BatchNormalization)}

    fused = make_job("deterministic", model="wrn-10-1").network()
    stock = wide_resnet((8, 8, 1), 3, depth=10, width=1)
    assert (norms(fused), norms(stock)) == ({FusedBatchNormalization}, {keras.layers.BatchNormalization})
    assert [(w.name, w.shape) for w in fused.variables] == [(w.name, w.shape) for w in stock.variables]


def test_ivon_overfits_a_small_noisy_regression_no_more_than_the_plain_network():
    """Under the optimizer's own prior, its error here is a fifth larger."""
    random = np.random.default_rng(0)
    x = random.normal(size=(2100, 10))
    y = x[:, :4].sum(1) / 2 + random.normal(size=2100)

    def error(method):
        regressor = bl.estimators.BayesianRegressor(method, random_state=0).fit(x[:100], y[:100])
        return np.sqrt(np.mean((regressor.predict(x[100:]) - y[100:]) ** 2))

    assert error("ivon") < 1.05 * error("deterministic")
