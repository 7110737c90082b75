"""How prediction scales: memory, time with rows and draws, retracing, and the cost of a Python call."""

import resource
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import common
import numpy as np
import tensorflow as tf
from ours import network

import bayesian_layers as bl
from bayesian_layers.model.predictor import Request


def seconds(function: Callable[..., Any], *arguments: Any, repeats: int = 1, **options: Any) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        function(*arguments, **options)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def many_rows(rows: int) -> None:
    x, _ = common.data("mlp", rows)
    model, before = bl.BayesianModel(network("mlp", "dropout"), "categorical"), peak_megabytes()
    start = time.perf_counter()
    outputs = sum(value.nbytes for value in model.predict(x, verbose=0).values()) / 1e6
    print(
        f"predict, {rows:,} rows, 32 draws, dropout: {time.perf_counter() - start:.1f} s, "
        f"{peak_megabytes() - before - outputs:.0f} MB beyond input and output",
        flush=True,
    )
    for part, samples in (rows // 100, 32), (rows // 25, 32), (rows // 100, 128):
        model.predict(x[:1], samples=samples, verbose=0)
        taken = seconds(model.predict, x[:part], samples=samples, verbose=0)
        print(f"  {part:,} rows, {samples} draws: {taken:.2f} s")


def one_row(method: str) -> None:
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
    print(
        f"predictive, batch 1, {method}: {whole:.2f} ms, {whole - inner:.2f} ms over its graph; "
        f"{len(compiled) - traces} new traces for four other batch sizes"
    )


if __name__ == "__main__":
    many_rows(int(sys.argv[1]) if len(sys.argv) > 1 else 1_000_000)  # First: the peak of memory only rises.
    for name in "dropout", "mean-field", "rank-1":
        one_row(name)
