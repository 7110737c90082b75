"""How the time and the memory of `predict` grow with the rows and the draws."""

import resource
import sys
import time
from collections.abc import Callable
from typing import Any

import common
from _results import markdown, write_result
from ours import network

import bayesian_layers as bl


def seconds(function: Callable[..., Any], *arguments: Any, **options: Any) -> float:
    start = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - start


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def many_rows(rows: int = 1_000_000) -> str:
    x, _ = common.data("mlp", rows)
    model, before = bl.BayesianModel(network("mlp", "dropout"), "categorical"), peak_megabytes()
    start = time.perf_counter()
    outputs = sum(value.nbytes for value in model.predict(x, verbose=0).values()) / 1e6
    taken, memory = time.perf_counter() - start, peak_megabytes() - before - outputs
    lines = [[f"{rows:,}", "32", f"{taken:.1f}", f"{memory:.0f}"]]
    for part, samples in (rows // 100, 32), (rows // 25, 32), (rows // 100, 128):
        model.predict(x[:1], samples=samples, verbose=0)
        taken = seconds(model.predict, x[:part], samples=samples, verbose=0)
        lines.append([f"{part:,}", str(samples), f"{taken:.1f}", ""])
    return markdown(["Rows", "Draws", "Seconds", "MB beyond input and output"], lines)


if __name__ == "__main__":
    write_result("speed_rows", many_rows())
