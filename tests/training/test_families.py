"""Which family `auto` takes, and what it then predicts for amounts."""

import keras
import numpy as np
import pandas as pd
import pytest

import bayesian_layers as bl
from bayesian_layers.training.families import better_family, family_for, limits_of

RANDOM, ROWS = np.random.default_rng(0), 1000
NORMAL, EXPONENTIAL, RARE = RANDOM.normal(size=ROWS), RANDOM.exponential(size=ROWS), RANDOM.random(ROWS) < 0.1


@pytest.mark.parametrize(
    ("y", "name"),
    [
        (NORMAL, "heteroscedastic"),
        (100 + 10 * NORMAL, "heteroscedastic"),
        (RANDOM.binomial(4, 0.7, ROWS) + 1, "heteroscedastic"),
        (np.exp(2 * NORMAL), "gamma"),
        (RANDOM.geometric(0.01, ROWS), "heteroscedastic"),
        (RANDOM.poisson(0.02, ROWS), "negative-binomial"),
        (RANDOM.poisson(4, ROWS), "negative-binomial"),
        (RARE * EXPONENTIAL, "hurdle"),
        (np.round(RARE * 300 * EXPONENTIAL), "hurdle"),
        (np.c_[RARE * EXPONENTIAL, RANDOM.poisson(1, ROWS)], "hurdle"),
    ],
)
def test_the_targets_suggest_a_family(y, name):
    assert family_for(y.reshape(ROWS, -1)).likelihood == name


def test_held_out_errors_show_when_the_first_family_is_wrong():
    def second(first, y, centre):
        found = better_family(bl.likelihoods.get(first), y[:, None], (y - centre)[:, None], np.ones(ROWS))
        return found and type(bl.likelihoods.get(found.likelihood)).__name__

    assert second("heteroscedastic", NORMAL, 0) is None
    assert second("heteroscedastic", 0.5 + EXPONENTIAL, 1.25) == "Gamma"
    assert second("heteroscedastic", -EXPONENTIAL, -0.75) == "MixtureNormal"
    assert second("negative-binomial", np.round(9 * EXPONENTIAL), 9 * EXPONENTIAL) == "Heteroscedastic"


def test_limits_cut_the_mean_and_the_bounds_and_are_saved():
    shares = RANDOM.random((ROWS, 1))
    assert [limits_of(y) for y in (shares, shares / 2, shares - 0.1)] == [(0, 1), (0, None), (None, None)]
    likelihood = bl.likelihoods.Gaussian.from_config(bl.likelihoods.Gaussian(0.2, limits=(0, 1)).get_config())
    model = bl.BayesianModel(keras.Sequential([keras.Input((1,)), keras.layers.Identity()]), likelihood)
    found = model.predictive(np.float32([[-0.1], [0.5], [0.9]]))
    expected = [[0, 0.5, 0.9], [0, 0.171, 0.571], [0.229, 0.829, 1]]
    np.testing.assert_allclose(np.squeeze([found.mean, *found.interval(0.9)]), expected, atol=1e-3)


def test_amounts_that_are_mostly_zero_get_their_mean_in_proportion_to_the_exposure(tmp_path):
    """Claims come at a rate of 0.1 a year, and are exponential with a mean of 1,000."""
    frame = pd.DataFrame({"x": NORMAL, "years": RANDOM.uniform(0.5, 1.5, ROWS)})
    y = RANDOM.gamma(RANDOM.poisson(0.1 * frame["years"]), 1000)
    regressor = bl.estimators.BayesianRegressor(exposure="years", epochs=4, random_state=0).fit(frame, y)
    mean, deviation = regressor.predict(frame, return_std=True)
    assert mean.sum() == pytest.approx(y.sum(), rel=0.05)
    assert np.sqrt(np.mean(deviation**2)) == pytest.approx(y.std(), rel=0.3)
    new = pd.DataFrame({"x": 0.3, "years": [0, 1, 2, 30]})
    mean, (lower, upper) = regressor.predict(new), regressor.predict_interval(new)
    np.testing.assert_allclose(mean, mean[1] * new["years"], rtol=1e-4)
    assert (lower[:3] == 0).all() and upper[0] == 0 < upper[2]
    regressor.export(tmp_path / "1")  # It is checked against `predict` as it is written.


@pytest.mark.parametrize("noise", [-EXPONENTIAL, 3 + np.exp(0.5 * NORMAL)], ids=["retrained", "centred"])
def test_the_prediction_is_the_mean_whatever_the_skew(noise):
    x = np.random.default_rng(1).random((ROWS, 1))
    regressor = bl.estimators.BayesianRegressor(epochs=10, random_state=0).fit(x, x[:, 0] + noise)
    assert np.mean(regressor.predict(x) - x[:, 0]) == pytest.approx(noise.mean(), abs=0.07 * noise.std())


@pytest.mark.parametrize(
    ("options", "y", "words"),
    [
        ({"method": "gp"}, EXPONENTIAL, "cannot take an exposure"),
        ({"likelihood": "gaussian"}, EXPONENTIAL, "counts or amounts"),
        ({}, NORMAL, "at least 0"),
    ],
)
def test_an_exposure_that_cannot_be_honoured_is_refused(options, y, words):
    with pytest.raises(ValueError, match=words):
        bl.estimators.BayesianRegressor(exposure=1, **options).fit(np.c_[NORMAL, EXPONENTIAL], y)
