"""`bayesian-layers monitor`: checks files of new rows, in order, against the run's test rows."""

import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bayesian_layers._files import exists
from bayesian_layers.data import Schema
from bayesian_layers.data.columns.spelling import match_spelling
from bayesian_layers.data.files.arrays import ArraySource
from bayesian_layers.data.files.images import ImageSource
from bayesian_layers.data.files.source import Source
from bayesian_layers.data.files.tables import TableSource
from bayesian_layers.data.rows import count_rows, take_rows
from bayesian_layers.data.targets import encode_target
from bayesian_layers.experiments.cli import prediction
from bayesian_layers.experiments.config import RunError
from bayesian_layers.experiments.report.monitor_page import is_monitor_page, verdict, write_monitor_page
from bayesian_layers.experiments.running import checksums
from bayesian_layers.experiments.running.folder import REFERENCE, TRAINING, whole_json
from bayesian_layers.models.backbones.heads import Precomputed, backbone_of, mount
from bayesian_layers.monitoring import Check, Monitor
from bayesian_layers.monitoring.reference import FEWEST_ROWS

ALARM_STATUS = 3  # 1 is an error, and 2 a wrong flag.
_BATCH_SIZE = 1024
_PHOTOS_AT_ONCE = 32


def monitor(
    folder: str,
    files: Sequence[str],
    *,
    title: str,
    false_alarm_rate: float = 0.01,
    out: str | None = None,
    **notation: Any,
) -> int:
    """Prints a line for each file, writes the page, and returns the exit status. It keeps no state."""
    place, page = Path(folder), out or os.path.join(folder, "monitor.html")
    schema = prediction.load_schema(place)
    _require_reference(place)
    if exists(page) and not is_monitor_page(page):
        raise RunError(f"{page} exists, and is not a page of this command. Choose another --out.")
    if len(set(map(os.path.realpath, files))) < len(files):
        raise RunError("Expected each file once, since its rows would count twice; got one of them again.")
    model = prediction.load_model(place)
    try:
        watcher = Monitor.load(place / REFERENCE, _watched_part(model, schema))
    except ValueError as error:
        raise RunError(
            f"{place / REFERENCE} is damaged, or of another model. Delete it, and repeat the `run` command."
        ) from error
    watcher.reset(false_alarm_rate=false_alarm_rate)

    checks: list[tuple[str, Check]] = []
    for file in files:
        source = prediction.open_rows(file, schema, **notation)
        x, y = source.features(schema), _targets(source, schema)
        for note in source.options.notes:
            print(note, file=sys.stderr)
        check = watcher.update(_batches(model, x, y))
        checks.append((os.path.basename(os.path.normpath(file)), check))
        print(f"{file}: {check}", flush=True)
    write_monitor_page(page, title, watcher, checks, false_alarm_rate)
    print(f"{verdict(checks)[0]} See {page}", file=sys.stderr)
    return ALARM_STATUS if any(check.alarms for _, check in checks) else 0


def _watched_part(model: Any, schema: Schema) -> Any:
    """Under a frozen backbone that is the head, since the run made its reference from cached features."""
    if (backbone := backbone_of(model)) is not None:
        model = mount(Precomputed(backbone.width), model)
    model.schema = schema  # An earlier release's model has none.
    return model


def _require_reference(place: Path) -> None:
    fix = "Repeat the `run` command, which makes it from the run's test rows and trains nothing"
    if "test" in (whole_json(place / TRAINING) or {}).get("learned_from", ()):
        raise RunError(
            f"{place} has no reference to compare with: labels were few, so it trained on all the rows. "
            f"Train again in a new --out, with at least {FEWEST_ROWS} other rows as --test."
        )
    if not (place / REFERENCE).exists():
        raise RunError(
            f"{place} has no reference to compare with ({REFERENCE}); an earlier release kept none. {fix}. "
            f"It needs at least {FEWEST_ROWS} test rows."
        )
    if checksums.differs(place, REFERENCE):
        raise RunError(f"{place / REFERENCE} is damaged. {fix}.")


def _has_labels(source: Source, schema: Schema) -> bool:
    if isinstance(source, TableSource):
        return bool(match_spelling([schema.target], source.table.cells))
    if isinstance(source, ImageSource):  # Its sub-folders may be for days, and not for classes.
        return bool(
            match_spelling({f.relative_to(source.root).parts[0] for f in source.files}, schema.class_names)
        )
    return not isinstance(source, ArraySource) or source.y is not None


def _targets(source: Source, schema: Schema) -> tuple[np.ndarray, np.ndarray] | None:
    """Which rows have a label, and those labels. None if the source has none."""
    if not _has_labels(source, schema):
        source.options.note(f"{source.name} has no {schema.target!r}, so only its inputs are checked.")
        return None
    labels = source.labels(schema)
    return (labels.present, encode_target(labels.without_missing(), schema)) if labels.present.any() else None


def _batches(model: Any, x: Any, targets: Any) -> Iterator[Any]:
    """The rows with a label, and then the others."""
    if (backbone := backbone_of(model)) is not None:
        x = backbone.features(x, cache=False)
    has_label, y = targets or (np.zeros(count_rows(x), bool), None)
    size = _BATCH_SIZE if isinstance(x, np.ndarray | dict) else _PHOTOS_AT_ONCE
    for rows, labels in (has_label, y), (~has_label, None):
        if rows.any():
            chosen = x if rows.all() else take_rows(x, np.flatnonzero(rows))
            for number, batch in enumerate(prediction.batches(chosen, size)):
                yield (batch,) if labels is None else (batch, labels[number * size : (number + 1) * size])
