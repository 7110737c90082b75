"""A regression's noise, from the validation rows."""

import dataclasses

import keras
import numpy as np
import pytest
from scipy import stats

import bayesian_layers as bl
from bayesian_layers.data import ArrayRows, read_frame
from bayesian_layers.training import TrainingOptions, train
from bayesian_layers.training.noise import fit_noise
from bayesian_layers.training.plan import Plan


def line(rows, seed, noise=1.0):
    random = np.random.default_rng(seed)
    x = random.normal(size=(rows, 2)).astype("float32")
    return x, np.float32(3 * x[:, :1] + noise * random.normal(size=(rows, 1)))


def with_validation(x, y):
    return dataclasses.replace(read_frame(*line(400, 0)), validation=ArrayRows(x, y))


def test_the_noise_is_the_error_of_many_validation_rows():
    x, y = line(500, 1, noise=0.7)
    options = TrainingOptions(epochs=6, batch_size=16)
    predicted = train("deterministic", with_validation(x, y), options).model.predict(x, verbose=0)
    mean_square = np.mean((predicted["mean"] - y) ** 2)
    assert mean_square < 1
    np.testing.assert_allclose(predicted["variance"], mean_square, rtol=1e-3)


@pytest.mark.parametrize("method", ["deterministic", "temperature", "laplace"])
def test_a_few_easy_validation_rows_do_not_narrow_the_intervals(method):
    options = TrainingOptions(epochs=6, batch_size=16)
    model = train(method, with_validation(*line(38, 1, noise=0.75)), options).model
    x, y = line(2000, 2)
    lower, upper = model.predictive(x).interval(0.9)
    assert 0.85 < np.mean((lower <= y) & (y <= upper)) < 0.94


def test_the_allowance_for_few_rows_lifts_the_worst_coverage_and_keeps_the_usual_one():
    network = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    network.set_weights([np.array([[3.0], [0.0]]), np.zeros(1)])
    model, dataset = bl.BayesianModel(network, "gaussian"), with_validation(*line(1, 0))
    model.fit_posterior(*dataset.train.arrays())
    found = []
    for seed in range(1, 16):
        x, y = line(20, seed)
        fit_noise(
            model, dataclasses.replace(dataset, validation=ArrayRows(x, y)), Plan(likelihood="gaussian")
        )
        found.append([np.sqrt(np.mean((y - 3 * x[:, :1]) ** 2)), float(model.likelihood.scale[0])])
    plain, allowed = 2 * stats.norm.cdf(stats.norm.ppf(0.95) * np.transpose(found)) - 1
    assert plain.min() < 0.8 and allowed.min() > 0.85
    assert np.median(allowed) < 0.94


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
