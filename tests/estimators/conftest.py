import numpy as np
import pandas as pd
import pytest

import bayesian_layers as bl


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
def regressor():
    frame, prices, *_ = homes(1000, 0)
    return bl.estimators.BayesianRegressor(random_state=0, verbose=False).fit(frame, prices)
