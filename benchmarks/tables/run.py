"""The estimators' defaults beside CatBoost, NGBoost and a linear model: `run.py PEERS_PYTHON DATA`.

Each fit runs on one thread, and its scores are cached under `runs/bench-tables`; delete a file there to
measure it again. It writes the manual's table, and the figures in full to `docs/results/tables/`.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
from _results import DOCS, ROOT, markdown, write_figures, write_result
from table_data import SPLITS
from worker import LIBRARIES, cached

CACHE, RESULT = ROOT / "runs/bench-tables", DOCS / "results/tables/comparison.json"
ONE_THREAD = ("TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS")
TITLES = {"ours": "ours", "catboost": "CatBoost", "ngboost": "NGBoost", "linear": "linear"}
Results = dict[str, dict[str, dict[str, float]]]


def mean_over_splits(library: str, table: str) -> dict[str, float]:
    rows = [json.loads(cached(CACHE, library, table, split).read_text()) for split in range(SPLITS[table])]
    return {name: float(f"{np.mean([row[name] for row in rows]):.6g}") for name in rows[0]}


def tables(results: Results) -> dict[str, str]:
    def figure(value: float) -> str:
        return f"{value:,.0f}" if value >= 1000 else f"{value:#.3g}".rstrip(".")

    lines = []
    for table, libraries in results.items():
        for library, row in libraries.items():
            cells = [
                f"{table}, {row['rows']:,.0f} rows" if library == "ours" else "",
                TITLES[library],
                figure(row["rmse"]) if "rmse" in row else f"{row['accuracy']:.1%}",
                f"{row['nll']:.3f}",
                figure(row["crps"]) if "crps" in row else "",
                f"{row['coverage']:.1%}" if "coverage" in row else "",
                f"{row['seconds']:.1f}",
            ]
            lines.append(cells)
    header = ["Table", "Model", "RMSE or accuracy", "NLL", "CRPS", "90% coverage", "CPU seconds"]
    return {"tables": markdown(header, lines)}


def main(peers_python: str, data: str) -> None:
    CACHE.mkdir(parents=True, exist_ok=True)
    os.environ.update(dict.fromkeys(ONE_THREAD, "1"))
    for library in LIBRARIES:
        python = sys.executable if library == "ours" else peers_python
        command = [python, str(Path(__file__).with_name("worker.py")), library, data, str(CACHE)]
        subprocess.run(command, check=True)
    results = {
        table: {library: mean_over_splits(library, table) for library in LIBRARIES} for table in SPLITS
    }
    write_figures(RESULT, results)
    for name, text in tables(results).items():
        write_result(name, text, "PEERS_PYTHON", Path(data))


if __name__ == "__main__":
    main(*sys.argv[1:])
