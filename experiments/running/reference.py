"""Keeps summaries of a run's test rows, with which `bayesian-layers monitor` compares new ones."""

from pathlib import Path
from typing import Any

from bayesian_layers.data import Dataset, Schema
from bayesian_layers.experiments.running import checksums
from bayesian_layers.experiments.running.folder import REFERENCE, TRAINING, whole_json
from bayesian_layers.monitoring import Monitor
from bayesian_layers.monitoring.reference import FEWEST_ROWS


def lacks_reference(folder: Path, dataset: Dataset) -> bool:
    """A head that has trained on the test rows gets none, since it does better on those than on new ones."""
    are_unseen = "test" not in (whole_json(folder / TRAINING) or {}).get("learned_from", ())
    return are_unseen and dataset.test.rows >= FEWEST_ROWS and not (folder / REFERENCE).exists()


def write_reference(folder: Path, model: Any, dataset: Dataset) -> None:
    """`dataset` has the rows as the method had them."""
    watched = dataset.for_scoring(model)
    watched.schema = Schema.load(folder)
    monitor = Monitor(watched, dataset.test.batches(256))
    monitor.save(folder / REFERENCE, overwrite=True)
    checksums.record(folder, REFERENCE)
