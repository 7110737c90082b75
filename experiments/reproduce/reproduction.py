"""Runs an experiment's unfinished rows, and prints its tables."""

import functools
import itertools
import time
from collections.abc import Sequence
from pathlib import Path

from bayesian_layers._files import local_path
from bayesian_layers.experiments.config import RunError
from bayesian_layers.experiments.devices.startup import import_tensorflow_quietly
from bayesian_layers.experiments.reproduce.protocol import Experiment, read_protocol
from bayesian_layers.experiments.reproduce.summary import SECONDS, chosen_row, cpu_seconds, summarise, tables
from bayesian_layers.experiments.running.folder import write_json
from bayesian_layers.experiments.running.run import run


def reproduce(
    name: str,
    *,
    data: Sequence[str] = (),
    full: bool = False,
    only: Sequence[str] = (),
    strategy: str = "default",
    out: str | None = None,
) -> None:
    """Does what `bayesian-layers reproduce` does. The tables hold every row that `out` has scores for."""
    root = local_path(out or f"runs/{name}{'-full' * full}")
    protocol, folders = read_protocol(name), [Path(folder).expanduser() for folder in data]
    for folder in folders:
        if not folder.is_dir():
            raise RunError(f"Expected --data to be a folder of data files; got {str(folder)!r}.")
    known = [*protocol["rows"], *protocol["sets"]]
    if unknown := [part for part in only if part not in known]:
        raise RunError(f"Expected --only to list some of {', '.join(known)}; got {', '.join(unknown)}.")
    if protocol.get("figures_only") and strategy != "default":
        raise RunError(
            f"{name} trains small networks on one device; got --strategy {strategy}. Leave it out."
        )
    experiment = Experiment(protocol, folders, full, strategy, root)
    rows, sets = ([p for p in protocol[kind] if p in only] or [*protocol[kind]] for kind in ("rows", "sets"))
    for data_set in sets:
        experiment.sources(data_set)  # A missing file is reported before anything trains.

    for split, data_set, row in itertools.product(range(protocol.get("splits", 1)), sets, rows):
        if row in experiment.rows(data_set) and split in experiment.splits(data_set, row):
            _run_once(experiment, data_set, row, split)
    for data_set in sets:
        if (chosen := chosen_row(experiment, data_set)) and chosen in rows:
            for split in experiment.splits(data_set)[len(experiment.splits(data_set, chosen)) :]:
                _run_once(experiment, data_set, chosen, split)
        if "latency_ms" in protocol["columns"].values():
            from bayesian_layers.experiments.running.results import retime  # Loads TensorFlow.

            scored = [
                row
                for row in experiment.rows(data_set)
                if (experiment.folder(data_set, row, 0) / "scores.json").exists()
            ]
            retime(*(experiment.settings(data_set, row, 0) for row in scored))
    summary, path = summarise(experiment, name), experiment.out / f"{name}.json"
    write_json(path, summary)
    print(f"\n{tables(summary)}\n\nFigures: {path}", flush=True)


def _run_once(experiment: Experiment, data_set: str, row: str, split: int) -> None:
    folder, settings = experiment.folder(data_set, row, split), experiment.settings(data_set, row, split)
    print(
        f"\n{data_set}: {row}" + f", split {split + 1}" * (len(experiment.splits(data_set)) > 1), flush=True
    )
    work = functools.partial(run, scores_only=True)
    if experiment.protocol.get("figures_only"):
        import_tensorflow_quietly()
        from bayesian_layers.experiments.reproduce.figures_only import run_for_figures

        labels = experiment.protocol["sets"][data_set].get("labels_per_class")
        paths = experiment.protocol["columns"].values()
        validates = experiment.protocol.get("chooses") or any(p.startswith("validation.") for p in paths)
        work = functools.partial(run_for_figures, labels_per_class=labels, validates=validates)
    is_new, start = not (folder / "scores.json").exists(), time.process_time()
    try:
        work(settings)
    finally:
        if is_new and folder.exists():
            write_json(folder / SECONDS, cpu_seconds(folder) + time.process_time() - start)
