"""An experiment's figures, gathered from its runs' folders, beside the published ones."""

import json
import statistics
from pathlib import Path
from typing import Any

from bayesian_layers.experiments.provenance import describe_machine
from bayesian_layers.experiments.reproduce.protocol import Experiment
from bayesian_layers.experiments.running.folder import read_json

SECONDS = "cpu_seconds.json"
_SECONDS_A_RUN = "CPU s"  # A table with this column leaves out the total of minutes.


def cpu_seconds(folder: Path) -> float:
    """What a method's training has taken so far. The file holds one number."""
    return json.loads((folder / SECONDS).read_bytes()) if (folder / SECONDS).exists() else 0


def _scores(experiment: Experiment, data_set: str, row: str) -> list[dict[str, Any]]:
    """A row's scores on each split, up to the first split that has not been scored."""
    found = []
    for split in experiment.splits(data_set):
        folder = experiment.folder(data_set, row, split)
        if not (folder / "scores.json").exists():
            break
        found.append(read_json(folder / "scores.json") | {"cpu_seconds": cpu_seconds(folder)})
    return found


def chosen_row(experiment: Experiment, data_set: str) -> str | None:
    """The row with the lowest validation NLL over the splits that all rows share; None until all have run."""
    if not experiment.protocol.get("chooses"):
        return None
    scores = {row: _scores(experiment, data_set, row) for row in experiment.rows(data_set)}
    shared = min(len(experiment.splits(data_set, row)) for row in scores)
    if any(len(found) < shared for found in scores.values()):
        return None
    return min(scores, key=lambda row: sum(entry["validation"]["nll"] for entry in scores[row][:shared]))


def _value(entry: Any, path: str) -> float | None:
    for key in path.split("."):
        if entry is None:
            return None
        by_place = {f"#{place}": value for place, value in enumerate(entry.values())}
        entry = (entry | by_place).get(key)
    return entry


def _figure(values: list[Any]) -> dict[str, float]:
    mean = {"mean": float(f"{statistics.fmean(values):.5g}")}
    if len(values) == 1:
        return mean
    return mean | {"standard_error": float(f"{statistics.stdev(values) / len(values) ** 0.5:.3g}")}


def summarise(experiment: Experiment, name: str) -> dict[str, Any]:
    """Plain JSON, from which `tables` works."""
    protocol, sets = experiment.protocol, {}
    for data_set, entry in protocol["sets"].items():
        rows = {}
        for row in experiment.rows(data_set):
            if scores := _scores(experiment, data_set, row):
                values = {
                    column: [_value(s, path) for s in scores] for column, path in protocol["columns"].items()
                }
                rows[row] = {
                    "runs": len(scores),
                    "cpu_minutes": round(sum(s["cpu_seconds"] for s in scores) / 60, 1),
                    "figures": {key: _figure(each) for key, each in values.items() if None not in each},
                    "published": entry.get("published", {}).get(row, {}),
                }
        if rows:
            sets[data_set] = {"chosen": chosen_row(experiment, data_set), "rows": rows}
    about = {"format": 1, "title": protocol["title"], "full": experiment.full}
    about |= {"command": _command(experiment, name, sets), "machine": describe_machine()}
    return about | {"columns": list(protocol["columns"]), "sets": sets}


def _command(experiment: Experiment, name: str, sets: dict[str, Any]) -> str:
    """The one command that makes these rows, however many it took."""
    made = {"rows": {row for entry in sets.values() for row in entry["rows"]}, "sets": set(sets)}
    only = [
        part
        for kind, parts in made.items()
        if parts != set(experiment.protocol[kind])
        for part in experiment.protocol[kind]
        if part in parts
    ]
    flags = ["--full"] * experiment.full + ["--only", ",".join(only)] * bool(only)
    flags += ["--strategy", experiment.strategy] * (experiment.strategy != "default")
    return " ".join(["bayesian-layers reproduce", name, "--data FOLDER", *flags])


def caption(summary: dict[str, Any]) -> str:
    return f"`{summary['command']}`, on {summary['machine']}."


def _written(column: str, value: float) -> str:
    if "accuracy" in column.lower() or "coverage" in column.lower():
        return f"{100 * value:.1f}%"
    if column == "Parameters":
        return f"{value / 1e6:.1f}M" if value >= 1e6 else f"{value / 1e3:.0f}k"
    return f"{value:.1f}" if "ms" in column or column == _SECONDS_A_RUN else f"{value:.3f}"


def _cell(column: str, row: dict[str, Any]) -> str:
    figure, published = row["figures"].get(column), row["published"].get(column)
    text = "-" if figure is None else _written(column, figure["mean"])
    if figure and "standard_error" in figure and column != _SECONDS_A_RUN:
        text += f" ± {_written(column, figure['standard_error'])}"
    return text if published is None else f"{text} ({_written(column, published)})"


def table(summary: dict[str, Any], data_set: str) -> str:
    """One data set's figures as a Markdown table, with the published ones in brackets."""
    rows, chosen = summary["sets"][data_set]["rows"], summary["sets"][data_set]["chosen"]
    columns = [name for name in summary["columns"] if any(name in row["figures"] for row in rows.values())]
    counts = ["Splits"] * any(row["runs"] > 1 for row in rows.values())
    totals = ["CPU min"] * (_SECONDS_A_RUN not in columns)
    lines = [["Method", *columns, *counts, *totals]]
    for name, row in rows.items():
        cells = [*(_cell(column, row) for column in columns), *(str(row["runs"]) for _ in counts)]
        cells += [f"{row['cpu_minutes']:.1f}" for _ in totals]
        lines.append([name + ", chosen" * (name == chosen), *cells])
    widths = [max(map(len, cells)) for cells in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def tables(summary: dict[str, Any]) -> str:
    parts = [f"{name}\n\n{table(summary, name)}" for name in summary["sets"]]
    key = "Published figures are in brackets; ± is a standard error."
    return "\n\n".join([summary["title"], *parts, f"{key}\n{caption(summary)}"])
