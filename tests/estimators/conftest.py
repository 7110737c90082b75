import numpy as np
import pandas as pd
import pytest

import bayesian_layers as bl
from bayesian_layers.predictive import Stage


def homes(rows, seed):
    """A raw frame, and each row's true mean and deviation. `street` has enough values to be embedded."""
    random = np.random.default_rng(seed)
    size, street = random.uniform(0, 1, rows), random.integers(0, 60, rows)
    town, day = random.choice(["Oslo", "Lima", None], rows), random.integers(0, 200, rows)
    garden = np.where(random.random(rows) < 0.2, np.nan, random.normal(size=rows))
    frame = pd.DataFrame(
        {
            "size": size,
            "town": town,
            "street": pd.Categorical([f"street {number}" for number in street]),
            "sold": pd.Timestamp("2024-01-01") + pd.to_timedelta(day, "D"),
            "garden": garden,
        }
    )
    effects = 4 * size + 2 * (size > 0.5) + (town == "Oslo") + street % 2 + (day % 7 > 4) + np.isnan(garden)
    mean, deviation = 1e5 + 1e4 * effects, 2e3 + 8e3 * size
    return frame, mean + deviation * random.normal(size=rows), mean, deviation


@pytest.fixture(scope="session")
def new_homes():
    return homes(2000, 1)


@pytest.fixture(scope="session")
def _regressor():
    frame, prices, *_ = homes(1000, 0)
    return bl.estimators.BayesianRegressor(random_state=0, verbose=False).fit(frame, prices)


def graded(rows, seed):
    """The same frames, with labels whose sorted order is not that of the prices."""
    frame, prices, *_ = homes(rows, seed)
    return frame, np.array(["low", "mid", "high"])[np.digitize(prices, [1.25e5, 1.5e5])]


@pytest.fixture(scope="session")
def new_grades():
    return graded(600, 1)


@pytest.fixture(scope="session")
def _classifier():
    options = {"epochs": 4, "batch_size": 32, "groups": False, "time": False, "random_state": 0}
    return bl.estimators.BayesianClassifier("deterministic", **options).fit(*graded(600, 0))


@pytest.fixture
def classifier(_classifier):
    """It has no stages, before a test or after."""
    yield _classifier
    _classifier.detach(Stage)


@pytest.fixture
def regressor(_regressor):
    stages = _regressor.model_.stages
    yield _regressor
    if _regressor.model_.stages != stages:
        _regressor.model_.detach()
        for stage in stages:
            _regressor.attach(stage)
