"""What one row costs from Python: through each kind of MLP, and for an interval under each likelihood."""

import functools
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import common
import keras
import numpy as np
from _results import markdown, write_result
from ours import network

import bayesian_layers as bl

TURNS, CALLS = 15, 20
LIKELIHOODS = ("heteroscedastic", "student-t", "mixture", "quantiles", "gamma", "log-normal", "hurdle")
COUNTS = ("poisson", "negative-binomial")


def milliseconds(*functions: Callable[[], Any]) -> list[float]:
    """The median time of each, taking turns."""

    def turn(function: Callable[[], Any]) -> float:
        function()
        start = time.perf_counter()
        for _ in range(CALLS):
            function()
        return 1000 * (time.perf_counter() - start) / CALLS

    turns = [list(map(turn, functions)) for _ in range(TURNS)]
    return [statistics.median(times) for times in zip(*turns, strict=True)]


def networks() -> str:
    row, plain = common.data("mlp", 1)[0], network("mlp", "plain")
    random = {"rank-1 head": common.build(keras, "mlp", head=bl.DenseRank1(10))}
    random |= {method: network("mlp", method) for method in ("dropout", "rank-1", "mean-field")}
    models = [plain, *(bl.BayesianModel(one, "categorical") for one in random.values())]
    times = milliseconds(*(functools.partial(model.predict_on_batch, row) for model in models))
    pairs = zip(["plain Keras", *random], times, strict=True)
    lines = [[name, f"{taken:.2f}", f"{taken / times[0]:.1f}"] for name, taken in pairs]
    return markdown(["MLP", "`predict_on_batch`, ms", "Times plain"], lines)


def interval(likelihood: str, folder: Path) -> list[str]:
    random = np.random.default_rng(0)
    x = random.normal(size=(400, 8))
    y = np.exp(2 + x[:, 0] / 2) * random.gamma(5, 0.2, len(x))
    y = random.poisson(y) if likelihood in COUNTS else y * ((x[:, 1] < 1) | (likelihood != "hurdle"))
    regressor = bl.estimators.BayesianRegressor(
        likelihood=likelihood, epochs=20, random_state=0, verbose=False
    )
    regressor.fit(x[:300], y[:300])
    calls = (regressor.predict, regressor.predict_interval)
    point, bounds = milliseconds(*(functools.partial(call, x[:1]) for call in calls))
    regressor.calibrate(x[300:], y[300:], score="quantile")
    start = time.perf_counter()
    regressor.export(folder / likelihood, "litert")
    taken = time.perf_counter() - start
    return [likelihood, f"{point:.1f}", f"{bounds:.1f}", f"{bounds / point:.1f}", f"{taken:.0f}"]


if __name__ == "__main__":
    write_result("speed_calls", networks())
    with tempfile.TemporaryDirectory() as scratch:
        lines = [interval(name, Path(scratch)) for name in (*LIKELIHOODS, *COUNTS)]
    header = ["Likelihood", "`predict`, ms", "`predict_interval`, ms", "Ratio", "LiteRT export, s"]
    write_result("speed_intervals", markdown(header, lines))
