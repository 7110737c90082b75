"""The files that compare a run's methods: `results.json` and `report.html`."""

import dataclasses
import shutil
import textwrap
from typing import Any

import keras

from bayesian_layers.data import Dataset
from bayesian_layers.data.notes import without_cells
from bayesian_layers.experiments.config import Settings
from bayesian_layers.experiments.running import folder
from bayesian_layers.experiments.running.loading import for_methods, read_dataset
from bayesian_layers.experiments.running.sharing import without_paths
from bayesian_layers.experiments.scoring import describe_dataset, latencies
from bayesian_layers.training.methods import METHODS

_PIPE_WIDTH = 110


def write_results(settings: Settings, dataset: Dataset) -> dict[str, Any]:
    """Writes `results.json` for every method scored in the folder, by this command or an earlier one."""
    paths = {name: settings.folder / name / folder.SCORES for name in (*settings.method, *METHODS.names())}
    methods = {name: folder.read_json(path) for name, path in paths.items() if path.exists()}
    config = dataclasses.asdict(settings) | {"task": dataset.task, "out": settings.folder.resolve().name}
    results: Any = {"format": 1, "config": config, "data": describe_dataset(dataset), "methods": methods}
    if methods and all("out_of_fold" in entry for entry in methods.values()):  # Each row has both roles.
        rows, count = results["data"]["rows"], next(iter(methods.values()))["out_of_fold"]["rows"]
        results["data"]["rows"] = {k: v for k, v in rows.items() if k != "validation"} | {
            "train": count,
            "test": count,
        }
    results = without_paths(results, settings)
    results["data"]["notes"] = [without_cells(note, dataset.schema) for note in results["data"]["notes"]]
    folder.write_json(settings.folder / "results.json", results, reused=False)
    return results


def report(settings: Settings, dataset: Dataset, results: dict[str, Any]) -> None:
    """Writes `report.html`, and prints the table and the findings. `dataset` has the rows as read."""
    from bayesian_layers.experiments.report import comparison_table, write_report  # Loads Matplotlib.
    from bayesian_layers.experiments.report.findings import findings
    from bayesian_layers.experiments.running.confident_errors import confident_mistakes

    path, width = settings.folder / "report.html", shutil.get_terminal_size((_PIPE_WIDTH, 0)).columns
    mistakes = confident_mistakes(settings.folder, results["methods"], dataset, show_rows=settings.show_rows)
    shows_targets = settings.show_rows and dataset.task == "regression"
    write_report(results, path, mistakes, targets=dataset.test.targets() if shows_targets else None)
    sentences = [
        textwrap.fill(one, min(width, _PIPE_WIDTH), break_on_hyphens=False) for one in findings(results)
    ]
    print("", comparison_table(results, width), "", *sentences, "", f"Report: {path}", sep="\n", flush=True)


def retime(*runs: Settings) -> None:
    """Measures latencies again, side by side, so that they can be compared. The runs are on the same data."""
    dataset = read_dataset(runs[0])
    folders = [(settings, settings.folder / method) for settings in runs for method in settings.method]
    models = [keras.models.load_model(path / folder.MODEL) for _, path in folders]
    times = latencies(models, for_methods(runs[0], dataset).raw, rows=50)
    for (settings, path), latency in zip(folders, times, strict=True):
        scores = path / folder.SCORES
        folder.write_json(scores, folder.read_json(scores) | {"latency_ms": latency})
        write_results(settings, for_methods(settings, dataset))
