import numpy as np
import pandas as pd
import pytest

import bayesian_layers as bl


def homes(rows, seed, *, start="2023-01-01"):
    """A table of which the price depends on `area` and `town` alone."""
    random = np.random.default_rng(seed)
    sold = pd.Timestamp(start) + pd.to_timedelta(random.integers(0, 365, rows), "D")
    frame = pd.DataFrame(
        {
            "area": random.normal(100, 20, rows),
            "unused": random.lognormal(0, 1, rows),
            "rooms": random.integers(1, 6, rows),
            "floors": np.ones(rows),
            "town": random.choice(["Oslo", "Bergen", "Tromsø"], rows, p=[0.6, 0.3, 0.1]),
            "sold": sold,
            "season": sold.quarter,
            "year": sold.year,
        }
    )
    return frame, (2 * frame["area"] + 30 * (frame["town"] == "Oslo") + random.normal(0, 10, rows)).to_numpy()


@pytest.fixture(name="homes", scope="session")
def homes_fixture():
    return homes


@pytest.fixture(scope="session")
def regressor():
    return bl.estimators.BayesianRegressor("deterministic", epochs=15, random_state=0).fit(*homes(1500, 0))
