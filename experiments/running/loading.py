"""The run's `Dataset`: read, checked against the flags, and as a resumed run had it."""

import contextlib
import dataclasses
from typing import Any

from bayesian_layers.data import Dataset, Schema, read_files
from bayesian_layers.data.errors import DataError
from bayesian_layers.data.schema import FILE_NAME
from bayesian_layers.experiments.config import Settings
from bayesian_layers.experiments.running import folder

_EARLIER_MAX_LENGTH = 128


def read_dataset(settings: Settings) -> Dataset:
    """Reads the files. A run that an earlier version began goes on with its columns and its split."""

    def backbone_size() -> tuple[int, int]:
        from bayesian_layers.training.pretrained.backbone import backbone_for  # Loads TensorFlow.

        return backbone_for(settings, "image").size

    reading: dict[str, Any] = settings.reading | {"as_before": folder.predates_splitters(settings.folder)}
    reading["fills_merged"] = not reading["as_before"]
    if settings.names_backbone:
        reading["backbone_size"] = backbone_size
    dataset = read_files(settings.data, **reading)
    before = folder.stored_fingerprint(settings.folder)
    stored = next(filter(folder.whole_json, sorted(settings.folder.glob(f"*/{FILE_NAME}"))), None)
    if before not in (None, dataset.fingerprint) and dataset.kind == "table":
        with contextlib.suppress(DataError):
            if (earlier := read_files(settings.data, without_roles=True, **reading)).fingerprint == before:
                return earlier
    if stored and before not in (None, dataset.fingerprint):
        with contextlib.suppress(DataError):  # It is other data, which `folder.claimed` will say.
            schema = Schema.load(stored.parent)
            if schema.columns and (reading["as_before"] or not schema.header):
                return read_files(settings.data, schema=schema, **reading)
    return dataset


def for_methods(settings: Settings, dataset: Dataset, replicas: int = 1) -> Dataset:
    """The dataset that the run's methods are given. Raises if a flag does not suit it, or one of them."""
    from bayesian_layers.experiments.running.conformal import set_aside  # These load TensorFlow.
    from bayesian_layers.experiments.scoring import check_scoring
    from bayesian_layers.training.few_labels import has_few_labels, note_on_few_labels
    from bayesian_layers.training.flag import require_rows
    from bayesian_layers.training.pretrained import with_pretrained
    from bayesian_layers.training.suitability import check_method
    from bayesian_layers.training.trainer import dataset_for

    raw = set_aside(dataset, settings)
    if settings.false_alarm_rate and raw.can_train_on_validation:  # They are to set the threshold.
        raw = dataclasses.replace(raw, validation_is_given=True)
    dataset = with_pretrained(raw, settings)
    is_earlier_text = raw.kind == "text" and folder.predates_splitters(settings.folder)
    if is_earlier_text and dataset.fingerprint != folder.stored_fingerprint(settings.folder):
        earlier = dataclasses.replace(settings, max_length=settings.max_length or _EARLIER_MAX_LENGTH)
        dataset = with_pretrained(raw, earlier)
    check_scoring(dataset, shift=settings.shift, label_counts=settings.label_counts)
    for method in settings.method:
        check_method(method, dataset, settings, replicas)
        if settings.false_alarm_rate:
            require_rows(
                dataset_for(method, dataset),
                settings.false_alarm_rate,
                has_few_labels(method, dataset, settings),
            )
    if any(has_few_labels(method, dataset, settings) for method in settings.method):
        dataset = dataset.with_notes(note_on_few_labels(dataset))
    return dataset
