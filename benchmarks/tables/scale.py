"""The cost of the default regressor on large made-up tables of 20 columns, and of a batched ensemble's step.

The figures also go to `docs/results/tables/scale.json`. For one thread, set TF_NUM_INTRAOP_THREADS,
TF_NUM_INTEROP_THREADS and OMP_NUM_THREADS to 1. It needs Linux, whose peak memory is in KiB.
"""

import resource
import time
from typing import Any

import keras
import numpy as np
import pandas as pd
from _results import DOCS, markdown, write_figures, write_result

import bayesian_layers as bl

RESULT = DOCS / "results/tables/scale.json"


def table(rows: int, seed: int) -> tuple[pd.DataFrame, np.ndarray]:
    """Sixteen numbers, one with gaps, and four categories, one of 500 values. The noise's deviation is 1."""
    random = np.random.default_rng(seed)
    x, codes = random.normal(size=(rows, 16)), random.integers(0, [3, 10, 30, 500], (rows, 4))
    effects = np.random.default_rng(0).normal(size=500)
    y = 3 * np.sin(x[:, 0] * x[:, 1]) + 2 * np.abs(x[:, 2]) + x[:, 3] * codes[:, 0] + effects[codes[:, 3]]
    x[random.random(rows) < 0.1, 15] = np.nan
    frame = pd.DataFrame(x).add_prefix("number")
    names = np.array(
        [f"value {letter}{other}" for letter in "abcdefghijklmnopqrstuvwxyz" for other in range(20)], object
    )
    for column, values in enumerate(codes.T):
        frame[f"category{column}"] = names[values]
    return frame, y + random.normal(size=rows)


def measure_fit(rows: int) -> dict[str, float]:
    (frame, y), (new, truth), started = table(rows, 1), table(5000, 2), time.process_time()
    regressor = bl.estimators.BayesianRegressor(random_state=0, verbose=False).fit(frame, y)
    return {
        "rows": rows,
        "seconds": round(time.process_time() - started, 1),
        "peak_gb": round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9, 2),
        "rmse": round(float(np.sqrt(np.mean((regressor.predict(new) - truth) ** 2))), 3),
    }


def measure_steps(steps: int = 2000) -> dict[str, float]:
    """Milliseconds for a training step of MLPs with 8 inputs and 50 hidden units, on batches of 32."""

    def mlp(**options: object) -> keras.Model:
        return bl.models.mlp((8,), 1, hidden_units=(50,), **options)

    x = np.random.default_rng(0).normal(size=(32 * steps, 8)).astype("float32")
    networks = {
        "one": mlp(),
        "five in a list": [mlp() for _ in range(5)],
        "five batched": mlp(method="ensemble", ensemble_size=5),
    }
    found = {}
    for name, network in networks.items():
        model, times = bl.BayesianModel(network, "gaussian"), []
        model.compile("adam", jit_compile=True, steps_per_execution=steps)
        for _ in range(4):
            started = time.process_time()
            model.fit(x, x[:, 0], verbose=0)
            times.append(time.process_time() - started)
        found[name] = round(1000 * float(np.median(times[1:])) / steps, 3)
    return found


def tables(results: dict[str, Any]) -> dict[str, str]:
    cells = {
        "Rows": "{rows:,}",
        "CPU seconds": "{seconds:.0f}",
        "Peak memory": "{peak_gb:.1f} GB",
        "RMSE": "{rmse:.2f}",
    }
    fits = ([cell.format(**fit) for cell in cells.values()] for fit in results["fits"])
    steps = ([name, f"{value:.2f}"] for name, value in results["step_ms"].items())
    return {
        "large_tables": markdown(cells, fits),
        "batched_ensemble": markdown(["Networks", "CPU ms a step"], steps),
    }


if __name__ == "__main__":
    results = {"step_ms": measure_steps(), "fits": [measure_fit(rows) for rows in (50_000, 1_000_000)]}
    write_figures(RESULT, results)
    for name, text in tables(results).items():
        write_result(name, text)
