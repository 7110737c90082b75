"""Acquisition functions against quadrature, and the ask/tell loop on known optima."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, stats

import bayesian_layers as bl
from bayesian_layers.decisions import (
    BayesianOptimizer,
    expected_improvement,
    thompson_sample,
    upper_confidence_bound,
)


@given(st.floats(-3, 3), st.floats(0.1, 3))
def test_scores_use_the_functions_uncertainty_without_the_noise(values, mean, deviation):
    predictive = values([[mean - deviation, mean + deviation]])
    density = stats.norm(mean, deviation)
    exact, _ = integrate.fixed_quad(
        lambda f: (f - 1) * density.pdf(f), 1, max(1, mean + 9 * deviation), n=200
    )
    assert expected_improvement(predictive, 1).item() == pytest.approx(exact, abs=1e-5)
    assert upper_confidence_bound(predictive).item() == pytest.approx(mean + 2 * deviation, abs=1e-5)


def test_a_certain_improvement_is_the_gap(values):
    assert expected_improvement(values([[2.0], [1.0], [0.0]]), 1).ravel().tolist() == [1, 0, 0]


def test_thompson_samples_are_whole_functions_or_one_for_each_row(values):
    predictive = values(np.tile(np.arange(4.0), (4000, 1)))
    assert {np.unique(thompson_sample(predictive, seed=seed)).item() for seed in range(30)} == {0, 1, 2, 3}
    counts = np.unique(thompson_sample(predictive, by_row=True, seed=0), return_counts=True)[1]
    np.testing.assert_allclose(counts, [1000] * 4, rtol=0.1)


@pytest.fixture(scope="module")
def fixed_gp():
    """A surrogate that is traced once and never tuned, for tests of the acquisition alone."""
    kernel = bl.kernels.RBF(length_scale=0.5, amplitude=3.0, fixed=True)
    x = np.float32([[0], [1]])
    model = bl.gp.regression(x, x, kernel=kernel, noise=1e-3, capacity=10, num_features=256)

    def surrogate(x, y):
        model.fit_posterior(x, y)
        return model

    return surrogate


@pytest.mark.parametrize(("acquisition", "sign"), [("ei", 1), ("ucb", -1), ("thompson", 1)])
def test_the_loop_finds_a_known_optimum(acquisition, sign, fixed_gp):
    """The default surrogate has its test among the examples, on Branin's function."""
    optimizer = BayesianOptimizer([(10, 30)], surrogate=fixed_gp, acquisition=acquisition, maximize=sign < 0)
    for _ in range(10):
        x = optimizer.ask()
        optimizer.tell(x, sign * (x[0] - 23.3) ** 2)
    assert optimizer.best[0][0] == pytest.approx(23.3, abs=0.1)


def test_a_bayesian_network_can_be_the_surrogate():
    model = bl.BayesianModel(
        keras.Sequential([keras.Input((2,)), bl.DenseFlipout(1)]), bl.likelihoods.Gaussian(0.3)
    )
    model.compile(keras.optimizers.Adam(0.2))
    bl.set_num_examples(model, 20)

    def surrogate(x, y):
        model.fit(tf.data.Dataset.from_tensors((x, y)).repeat(40), verbose=0)
        return model

    optimizer = BayesianOptimizer([(0, 1), (-2, 2)], surrogate=surrogate, acquisition="ucb")
    x = np.random.default_rng(0).uniform([0, -2], [1, 2], (20, 2))
    optimizer.tell(x, 4 * x[:, 0] - x[:, 1])
    np.testing.assert_allclose(optimizer.ask(), [0, 2], atol=0.01)


def test_the_history_survives_errors_and_resuming_repeats_no_point():
    def broken(x, y):
        raise RuntimeError("no fit")

    optimizer = BayesianOptimizer([(0, 1)], surrogate=broken, initial_points=2)
    with pytest.raises(ValueError, match="Nothing has been observed"):
        optimizer.best  # noqa: B018
    points = [optimizer.ask(), optimizer.ask()]
    optimizer.tell(points, [3, 1])
    for message, x, y in [
        ("finite", [[0.1], [0.2]], [1, np.nan]),
        ("within", [2], 1),
        ("each point", [0, 1], 1),
    ]:
        with pytest.raises(ValueError, match=message):
            optimizer.tell(x, y)
    with pytest.raises(RuntimeError, match="no fit"):
        optimizer.ask()
    np.testing.assert_array_equal(np.c_[optimizer.x, optimizer.y], np.c_[points, [3, 1]])
    resumed = BayesianOptimizer([(0, 1)])
    resumed.tell(optimizer.x, optimizer.y)
    assert resumed.ask() not in optimizer.x


@pytest.mark.parametrize("bounds", [[(0, 1), (2, 1)], [(1, 1)], [0, 1], [(0, np.inf)], []])
def test_bad_bounds(bounds):
    with pytest.raises(ValueError, match="`bounds`"):
        BayesianOptimizer(bounds)
