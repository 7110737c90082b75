"""CV+ agrees with MAPIE, covers with few rows, and takes our own estimator."""

import numpy as np
import pandas as pd
import pytest
from mapie.regression import CrossConformalRegressor as Oracle
from sklearn.linear_model import BayesianRidge, LinearRegression
from sklearn.model_selection import KFold
from sklearn.neighbors import KNeighborsRegressor

import bayesian_layers as bl

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(2000, 8))
Y = X.sum(1) + RANDOM.standard_t(3, 2000)


class EvenNoise(LinearRegression):
    def predict(self, x, return_std=False):
        return (super().predict(x), np.ones(len(x))) if return_std else super().predict(x)


def test_the_intervals_are_mapies():
    ours = bl.estimators.CrossConformalRegressor(EvenNoise(), random_state=1).fit(X[:104], Y[:104])
    oracle = Oracle(LinearRegression(), 0.9, cv=KFold(5, shuffle=True, random_state=1))
    theirs = oracle.fit_conformalize(X[:104], Y[:104]).predict_interval(X[104:200])[1][..., 0]
    np.testing.assert_allclose(np.transpose(ours.predict_interval(X[104:200])), theirs)


def test_forty_rows_give_the_level_on_average():
    shares = []
    for seed in range(40):
        rows = RANDOM.choice(2000, 40, replace=False)
        regressor = bl.estimators.CrossConformalRegressor(BayesianRidge(), random_state=seed).fit(
            X[rows], Y[rows]
        )
        lower, upper = regressor.predict_interval(X, level=0.8)
        shares.append(np.mean((lower <= Y) & (upper >= Y)))
    assert 0.79 < np.mean(shares) < 0.87
    with pytest.raises(ValueError, match="at least 99 rows"):
        regressor.predict_interval(X, level=0.99)


def test_counts_from_a_frame_get_whole_bounds_from_zero():
    frame, counts = pd.DataFrame(X[:600, :2], columns=["a", "b"]), RANDOM.poisson(np.exp(X[:600, 0] / 2))
    inner = bl.estimators.BayesianRegressor("deterministic", likelihood="poisson", epochs=5, random_state=0)
    regressor = bl.estimators.CrossConformalRegressor(inner, folds=2, random_state=0).fit(
        frame[:300], counts[:300]
    )
    lower, upper = regressor.predict_interval(frame[300:])
    assert lower.min() == 0 and (upper == upper.round()).all()
    assert np.mean((lower <= counts[300:]) & (counts[300:] <= upper)) > 0.85


class Remembers(bl.estimators.BayesianRegressor):
    """Gives the target of the training row that is nearest in column `a`."""

    def fit(self, frame, y):
        self.nearest_ = KNeighborsRegressor(1).fit(frame[["a"]], y)
        return self

    def predict(self, frame, return_std=False):
        return self.nearest_.predict(frame[["a"]]), np.ones(len(frame))


@pytest.mark.parametrize("are_copies", [True, False])
def test_a_fold_is_not_scored_on_copies_or_on_people_that_it_trained_on(are_copies):
    who = np.repeat(np.arange(200), 2)
    frame, y = pd.DataFrame({"a": X[who, 0], "person": who}), Y[who] + (not are_copies) * X[:400, 1] / 100
    regressor = bl.estimators.CrossConformalRegressor(
        Remembers(groups=False if are_copies else "person"), random_state=0
    )
    lower, upper = regressor.fit(frame, y).predict_interval(pd.DataFrame({"a": X[200:, 0]}), level=0.7)
    assert np.mean((lower <= Y[200:]) & (Y[200:] <= upper)) > 0.65
