"""The CPU time of a last-layer Laplace approximation as the classes grow in number."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
from _results import DOCS, formatted, run, write_result

import bayesian_layers as bl

FEATURES, TRAINING_ROWS, ROWS = 384, 2048, 256


def timed(function: Callable[[], Any]) -> tuple[Any, float]:
    start = time.process_time()
    return function(), time.process_time() - start


def measure(classes: int) -> dict[str, float]:
    """A linear head on random features. It is not trained, as the cost does not depend on the weights."""
    keras.utils.set_random_seed(0)
    x = np.random.normal(size=(TRAINING_ROWS, FEATURES)).astype("float32")
    model = bl.BayesianModel(bl.models.mlp((FEATURES,), classes, hidden_units=()), "categorical", samples=32)
    posterior, fit = timed(lambda: bl.inference.laplace(model, x, np.arange(len(x)) % classes))
    first, later = (timed(lambda: posterior.predictive(x[:ROWS]).mean)[1] for _ in range(2))
    return {"`laplace`, CPU seconds": fit, "First `predictive`": first, "Next `predictive`": later}


def main(out: Path = DOCS) -> None:
    results = {f"{classes:,}": measure(classes) for classes in (10, 100, 1000)}
    write_result(
        "laplace_classes", formatted("Classes", results, dict.fromkeys(results["10"], ".2f")), out=out
    )


if __name__ == "__main__":
    run(main)
