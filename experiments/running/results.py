"""The files that compare a run's methods: `results.json` and `report.html`."""

import dataclasses
import shutil
import textwrap
from typing import Any

import keras
import tensorflow as tf

from bayesian_layers.experiments.config import Settings
from bayesian_layers.experiments.data import Problem, load_problem
from bayesian_layers.experiments.running import folder
from bayesian_layers.experiments.running.jobs import make_jobs
from bayesian_layers.experiments.scoring import describe, latencies
from bayesian_layers.recipes.methods import RECIPES

_PIPE_WIDTH = 110


def write_results(settings: Settings, problem: Problem) -> dict[str, Any]:
    """Writes `results.json` for every method scored in the folder, by this command or an earlier one."""
    paths = {name: settings.folder / name / "scores.json" for name in (*settings.method, *RECIPES.names())}
    methods = {name: folder.read_json(path) for name, path in paths.items() if path.exists()}
    config = dataclasses.asdict(settings) | {"task": problem.task, "out": str(settings.folder)}
    results = {"format": 1, "config": config, "data": describe(problem), "methods": methods}
    folder.write_json(settings.folder / "results.json", results)
    return results


def report(settings: Settings, problem: Problem, results: dict[str, Any]) -> None:
    """Writes `report.html`, and prints the table and the findings. `problem` has the rows as read."""
    from bayesian_layers.experiments.report import comparison_table, write_report  # Loads Matplotlib.
    from bayesian_layers.experiments.report.findings import findings
    from bayesian_layers.experiments.running.mistakes import confident_mistakes

    path, width = settings.folder / "report.html", shutil.get_terminal_size((_PIPE_WIDTH, 0)).columns
    write_report(results, path, confident_mistakes(settings.folder, results["methods"], problem))
    sentences = [
        textwrap.fill(one, min(width, _PIPE_WIDTH), break_on_hyphens=False) for one in findings(results)
    ]
    print("", comparison_table(results, width), "", *sentences, "", f"Report: {path}", sep="\n", flush=True)


def retime(*runs: Settings) -> None:
    """Measures latencies again, side by side, so that they can be compared. The runs are on the same data."""
    problem, strategy = load_problem(runs[0].data, **runs[0].reading), tf.distribute.get_strategy()
    jobs = [job for settings in runs for job in make_jobs(settings, problem, strategy)]
    models = [keras.models.load_model(job.folder / "model.keras") for job in jobs]
    for job, latency in zip(jobs, latencies(models, jobs[0].problem, rows=50), strict=True):
        scores = job.folder / "scores.json"
        folder.write_json(scores, folder.read_json(scores) | {"latency_ms": latency})
        write_results(job.settings, job.problem)
