"""The default estimator's fit beside CatBoost's 1,000 trees: `fit_time.py PEERS_PYTHON DATA`.

Each fit is the first of a new process, on one thread. Its time and memory leave out the imports.
"""

import json
import os
import resource
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from table_data import load

# Rows, columns and classes of the made-up tables. The last three each have ten times as many as the second.
MADE_UP = {
    "1,000 rows, 8 columns": (1000, 8, 0),
    "the same, 3 classes": (1000, 8, 3),
    "10,000 rows, 3 classes": (10_000, 8, 3),
    "80 columns, 3 classes": (1000, 80, 3),
    "30 classes": (1000, 8, 30),
}
TABLES = (*MADE_UP, "bike", "kin8nm")


def rows_of(table: str, data: Path) -> tuple[pd.DataFrame, np.ndarray]:
    if table not in MADE_UP:
        return (fold := load(data, table, 0)).x, fold.y
    random, (rows, columns, classes) = np.random.default_rng(0), MADE_UP[table]
    x = random.normal(size=(rows, columns))
    y = np.sin(x[:, 0]) + x[:, 1] * x[:, 2] + 0.3 * random.normal(size=rows)
    return pd.DataFrame(x), y.argsort().argsort() * classes // rows if classes else y


def fit(library: str, table: str, data: str) -> None:
    model: Any
    (x, y), has_classes = rows_of(table, Path(data)), "classes" in table
    if library == "ours":
        from bayesian_layers.estimators import BayesianClassifier, BayesianRegressor

        model = (BayesianClassifier if has_classes else BayesianRegressor)(random_state=0, verbose=False)
    else:
        from catboost import CatBoostClassifier, CatBoostRegressor
        from worker import plain_columns, text_columns

        x = plain_columns(x)
        options = {"cat_features": text_columns(x), "thread_count": 1, "verbose": 0}
        options |= {} if has_classes else {"loss_function": "RMSEWithUncertainty"}
        model = (CatBoostClassifier if has_classes else CatBoostRegressor)(
            allow_writing_files=False, **options
        )
    start, memory = time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    model.fit(x, y)
    print(
        json.dumps([time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - memory])
    )


def main(peers_python: str, data: str) -> None:
    from _results import markdown, write_result
    from run import ONE_THREAD

    def measured(python: str, library: str, table: str) -> list[float]:
        printed = subprocess.check_output([python, __file__, "--fit", library, table, data], text=True)
        return json.loads(printed.splitlines()[-1])

    os.environ.update(dict.fromkeys(ONE_THREAD, "1"))
    lines = []
    for table in TABLES:
        (ours, kilobytes), (theirs, _) = (
            measured(sys.executable, "ours", table),
            measured(peers_python, "", table),
        )
        lines.append(
            [table, f"{ours:.1f}", f"{kilobytes / 1000:.0f}", f"{theirs:.1f}", f"{ours / theirs:.1f}"]
        )
    header = ["Table", "Ours, CPU s", "Ours, MB", "CatBoost, CPU s", "Ratio"]
    write_result("speed_fits", markdown(header, lines), "PEERS_PYTHON", Path(data))


if __name__ == "__main__":
    fit(*sys.argv[2:]) if sys.argv[1] == "--fit" else main(*sys.argv[1:])
