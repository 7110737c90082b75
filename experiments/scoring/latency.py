"""How long a model takes to answer one row."""

import statistics
import time
from collections.abc import Sequence

from bayesian_layers.data import Dataset
from bayesian_layers.model import BayesianModel


def latencies(models: Sequence[BayesianModel], dataset: Dataset, rows: int = 7) -> list[float]:
    """Each model's median milliseconds for `predict` on one row, with all its draws.

    The models are timed in turn on each row, so that a busy machine slows all of them alike.
    """
    times: list[list[float]] = [[] for _ in models]
    for row in dataset.test.batches(1, seed=0).take(rows + 1):
        for model, own in zip(models, times, strict=True):
            start = time.perf_counter()
            model.predict_on_batch(row[0])
            own.append(1000 * (time.perf_counter() - start))
    return [round(statistics.median(own[1:] or own), 2) for own in times]
