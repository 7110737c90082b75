"""How prediction scales: `scale.py [rows | calls]`.

`rows` measures memory, and time with rows and draws; `calls`, retracing and the cost of a Python call.
"""

import argparse
import resource
import sys
import time
from collections.abc import Callable
from typing import Any

import common
import numpy as np
import tensorflow as tf
from _results import markdown, write_result
from ours import network

import bayesian_layers as bl
from bayesian_layers.model.predictor import Request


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


def one_row(method: str) -> list[str]:
    model, (x, _) = bl.BayesianModel(network("mlp", method), "categorical"), common.data("mlp", 300)
    model.predictive(x[:1])
    compiled = model._predictor._compiled._slots
    traces = len(compiled)
    for rows in 2, 7, 128, 300:
        model.predictive(x[:rows])
    graph = next(trace for key, (_, trace) in compiled.items() if isinstance(key[0], Request))
    arguments = (tf.constant(x[:1]), tf.constant(0, tf.int64), model._predictor._kept[1])
    times = [(seconds(model.predictive, x[:1]), seconds(graph, *arguments)) for _ in range(200)]
    whole, inner = 1000 * np.median(times, 0)
    return [method, f"{whole:.1f}", f"{whole - inner:.1f}", str(len(compiled) - traces)]


def calls() -> str:
    header = ["MLP", "One row, ms", "Outside the graph, ms", "New traces for four other batch sizes"]
    return markdown(header, map(one_row, ("dropout", "mean-field", "rank-1")))


GROUPS = {"rows": many_rows, "calls": calls}  # In this order, since the peak of memory only rises.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("group", nargs="?", choices=GROUPS, help="by default, both")
    chosen = parser.parse_args().group
    for group in [chosen] if chosen else GROUPS:
        write_result(f"speed_{group}", GROUPS[group](), group)


if __name__ == "__main__":
    main()
