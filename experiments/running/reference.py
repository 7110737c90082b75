"""Keeps summaries of a run's test rows, with which `bayesian-layers monitor` compares new ones."""

from pathlib import Path
from typing import Any

from bayesian_layers.data import Dataset, Schema
from bayesian_layers.experiments.running import checksums
from bayesian_layers.models.backbones.heads import Precomputed, backbone_of, mount
from bayesian_layers.monitoring import Monitor
from bayesian_layers.monitoring.reference import FEWEST_ROWS

FILE_NAME = "reference.npz"


def watched_part(model: Any, schema: Schema) -> Any:
    """The saved model; under a frozen backbone its head, so that the run's cached features serve."""
    if (backbone := backbone_of(model)) is not None:
        model = mount(Precomputed(backbone.width), model)
    model.schema = schema  # An earlier release's model has none.
    return model


def lacks_reference(folder: Path, dataset: Dataset) -> bool:
    is_whole = (folder / FILE_NAME).exists() and not checksums.differs(folder, FILE_NAME)
    return dataset.test.rows >= FEWEST_ROWS and not is_whole


def write_reference(folder: Path, model: Any, dataset: Dataset) -> None:
    """`dataset` has the rows as the method had them."""
    monitor = Monitor(watched_part(model, Schema.load(folder)), dataset.test.batches(256))
    monitor.save(folder / FILE_NAME, overwrite=True)
    checksums.record(folder, FILE_NAME)
