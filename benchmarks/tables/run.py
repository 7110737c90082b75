"""The estimators' defaults beside their peers: `run.py PEERS_PYTHON DATA [--cached]`.

Each fit runs on one thread, and its scores are cached under `runs/bench-tables`, so a stopped run resumes.
Delete a file there to measure it again. `--cached` fits nothing, and writes what the cache holds.
It writes the manual's tables, and the figures in full to `docs/results/tables/`.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
from _results import DOCS, ROOT, markdown, write_figures, write_result
from table_data import AMOUNTS, NEW_ROWS, SPLITS, TIDY
from worker import LIBRARIES, cached

CACHE, RESULT = ROOT / "runs/bench-tables", DOCS / "results/tables/comparison.json"
ONE_THREAD = ("TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS")
TITLES = {
    "catboost": "CatBoost",
    "realmlp": "RealMLP",
    "ngboost": "NGBoost",
    "boosting": "boosting, conformal",
}
HEADINGS = {
    "rmse": "RMSE or accuracy",
    "nll": "NLL",
    "crps": "CRPS",
    "deviance": "Deviance",
    "interval_score": "Interval score",
    "training_total": "Total, training rows",
    "total": "Total",
    "coverage": "90% coverage",
    "coverage_99": "99% coverage",
    "blank_coverage": "90%, worst blank",
    "seconds": "CPU seconds",
}
_SHARED = ("total", "coverage", "coverage_99", "blank_coverage", "seconds")
# Each result file, with its tables and its figures.
FILES = {
    "tables": (TIDY, ("rmse", "nll", "crps", *_SHARED)),
    "tables_amounts": (AMOUNTS, ("deviance", "training_total", *_SHARED)),
    "tables_new_rows": (NEW_ROWS, ("rmse", "interval_score", *_SHARED)),
}
Results = dict[str, dict[str, dict[str, float]]]


def mean_over_splits(library: str, table: str) -> dict[str, float]:
    rows = [json.loads(cached(CACHE, library, table, split).read_text()) for split in range(SPLITS[table])]
    return {name: float(f"{np.mean([row[name] for row in rows]):.6g}") for name in rows[0]}


def measured(table: str) -> dict[str, dict[str, float]]:
    done = [library for library in LIBRARIES if cached(CACHE, library, table, SPLITS[table] - 1).exists()]
    return {library: mean_over_splits(library, table) for library in done}


def cell(row: dict[str, float], name: str) -> str:
    name = "accuracy" if name == "rmse" and "accuracy" in row else name
    if (value := row.get(name)) is None:
        return ""
    if name in ("nll", "seconds"):
        return f"{value:.3f}" if name == "nll" else f"{value:.1f}"
    if name == "accuracy" or "coverage" in name or "total" in name:
        return f"{value:.1%}"
    return f"{value:,.0f}" if value >= 1000 else f"{value:#.{4 if name == 'deviance' else 3}g}".rstrip(".")


def tables(results: Results) -> dict[str, str]:
    found = {}
    for file, (own, wanted) in FILES.items():
        if not own.keys() <= results.keys():
            continue
        names = [name for name in wanted if any(name in results[table]["ours"] for table in own)]
        lines = [
            [
                f"{table}, {row['rows']:,.0f} rows" if library == "ours" else "",
                TITLES.get(library, library),
                *(cell(row, name) for name in names),
            ]
            for table in own
            for library, row in results[table].items()
        ]
        headings = [HEADINGS[name] if file == "tables" or name != "rmse" else "RMSE" for name in names]
        found[file] = markdown(["Table", "Model", *headings], lines)
    return found


def main(peers_python: str, data: str, *flags: str) -> None:
    CACHE.mkdir(parents=True, exist_ok=True)
    os.environ.update(dict.fromkeys(ONE_THREAD, "1"))
    for library in () if "--cached" in flags else LIBRARIES:
        python = sys.executable if library == "ours" else peers_python
        command = [python, str(Path(__file__).with_name("worker.py")), library, data, str(CACHE)]
        subprocess.run(command, check=True)
    results = json.loads(RESULT.read_text(encoding="utf-8"))
    for file, (own, _) in FILES.items():
        libraries = {table: measured(table) for table in own}
        if not all("ours" in found for found in libraries.values()):
            continue
        results |= libraries
        write_figures(RESULT, results)
        write_result(file, tables(results)[file], "PEERS_PYTHON", Path(data), *flags)


if __name__ == "__main__":
    main(*sys.argv[1:])
