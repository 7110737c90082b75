"""Runs an experiment's unfinished rows, and prints its tables."""

import dataclasses
import time
from collections.abc import Sequence
from pathlib import Path

from bayesian_layers.experiments.config import RunError, require_local_folder
from bayesian_layers.experiments.reproduce.protocol import Experiment, read_protocol
from bayesian_layers.experiments.reproduce.summary import SECONDS, chosen_row, summarise, tables
from bayesian_layers.experiments.running.folder import read_json, write_json
from bayesian_layers.experiments.running.sequence import run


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
    require_local_folder(out)
    protocol, folders = read_protocol(name), [Path(folder).expanduser() for folder in data]
    for folder in folders:
        if not folder.is_dir():
            raise RunError(f"Expected --data to be a folder of data files; got {str(folder)!r}.")
    known = [*protocol["rows"], *protocol["sets"]]
    if unknown := [part for part in only if part not in known]:
        raise RunError(f"Expected --only to list some of {', '.join(known)}; got {', '.join(unknown)}.")
    experiment = Experiment(protocol, folders, full, strategy, Path(out or f"runs/{name}{'-full' * full}"))
    rows, sets = ([p for p in protocol[kind] if p in only] or [*protocol[kind]] for kind in ("rows", "sets"))
    for data_set in sets:
        experiment.sources(data_set)  # A missing file is reported before anything trains.

    for data_set in sets:
        for row in rows:
            _run_row(experiment, data_set, row, experiment.splits(data_set, row))
        if (chosen := chosen_row(experiment, data_set)) and chosen in rows:
            _run_row(experiment, data_set, chosen, experiment.splits(data_set))
        if "latency_ms" in protocol["columns"].values() and not only:
            from bayesian_layers.experiments.running.results import retime  # Loads TensorFlow.

            each = [experiment.settings(data_set, row, 0) for row in rows]
            retime(dataclasses.replace(each[0], method=[settings.method[0] for settings in each]))
    summary, path = summarise(experiment), experiment.out / f"{name}.json"
    write_json(path, summary)
    print(f"\n{tables(summary)}\n\nFigures: {path}", flush=True)


def _run_row(experiment: Experiment, data_set: str, row: str, splits: range) -> None:
    for split in splits:
        folder, start = experiment.folder(data_set, row, split), time.process_time()
        settings, is_new = experiment.settings(data_set, row, split), not (folder / "scores.json").exists()
        print(
            f"\n{data_set}: {row}" + f", split {split + 1} of {len(splits)}" * (len(splits) > 1), flush=True
        )
        try:
            run(settings, scores_only=True)
        finally:
            if is_new and folder.exists():
                before = read_json(folder / SECONDS) if (folder / SECONDS).exists() else 0
                write_json(folder / SECONDS, before + time.process_time() - start)
