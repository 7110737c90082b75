"""The examples on real data, cut short, still beat their baselines."""

import importlib
from pathlib import Path

import numpy as np
import pytest


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).absolute().parents[2] / "examples")
    return importlib.import_module


def test_a_negative_binomial_suits_bike_counts(example, shared_data, tmp_path):
    header, *rows = (shared_data / "tables/bike_hour.csv").read_text().splitlines()
    (tmp_path / "some.csv").write_text("\n".join([header, *rows[::37]]))
    gaussian, poisson, ours = example("bike_counts").main(tmp_path / "some.csv", tmp_path, epochs=20).values()
    assert ours["NLL"] < min(gaussian["NLL"], poisson["NLL"])
    assert ours["Negative lower bounds"] == 0 < gaussian["Negative lower bounds"]


def test_quantiles_forecast_better_than_the_last_day(example, shared_data):
    forecast = example("forecast")
    with np.load(shared_data / "m4_hourly.npz") as file:
        history, future = file["history"], file["future"][::10]
    found = forecast.score(forecast.forecast(forecast.train(history, 300), history[::10]), future)
    naive = np.abs(np.tile(history[::10, -24:], 2) - future).sum() / future.sum()
    assert found["Weighted quantile loss"] < 0.9 * naive
    assert 0.7 < found["80% coverage"] < 0.9


def test_the_forecasts_baseline_scores_as_in_gift_eval(example, shared_data):
    forecast = example("forecast")
    with np.load(shared_data / "m4_hourly.npz") as file:
        found = forecast.score(forecast.seasonal_naive(file["history"]), file["future"])
    assert round(found["Weighted quantile loss"], 4) == 0.0376
