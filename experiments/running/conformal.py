"""`--conformal`: sets rows aside before training, and fits the bound on them afterwards."""

import dataclasses
import warnings
from typing import Any

from bayesian_layers.calibration import fit_conformal
from bayesian_layers.calibration.conformal.quantile import rows_needed
from bayesian_layers.data import ArrayRows, Dataset
from bayesian_layers.data.splitters import RandomSplitter
from bayesian_layers.experiments.config import RunError, Settings
from bayesian_layers.model import BayesianModel


def set_aside(dataset: Dataset, settings: Settings) -> Dataset:
    """Under `--conformal`, keeps half of the validation rows for the bound."""
    if settings.conformal is None:
        return dataset
    _by(dataset, settings)
    validation: Any = dataset.validation
    if (count := validation.rows // 2) < (needed := rows_needed(settings.conformal)):
        raise RunError(
            f"--conformal {settings.conformal:g} takes half of the validation rows, and needs {needed}; got "
            f"{count}. Lower the level, or give more rows with --validation."
        )
    note = f"Of those validation rows, {count:,} are kept for the conformal bound, and choose nothing else."
    rest, kept = RandomSplitter(settings.seed).split(validation, [count])
    if getattr(kept, "weight", None) is not None:  # The guarantee counts a row and its copies once.
        kept = ArrayRows(kept.x, kept.y, subjects=kept.subjects)
    return dataclasses.replace(dataset.with_notes(note), validation=rest, calibration=kept)


def attach_bound(model: BayesianModel, dataset: Any, settings: Settings) -> None:
    """Prints what the fit warns of, such as a class with too few rows."""
    if settings.conformal is None:
        return
    score = None if dataset.task == "classification" else "quantile"
    with warnings.catch_warnings(record=True) as caught:
        rows = dataset.calibration.batches(256)
        fit_conformal(model, rows, level=settings.conformal, score=score, by=_by(dataset, settings))
    for warning in caught:
        print(warning.message, flush=True)


def _by(dataset: Dataset, settings: Settings) -> Any:
    """`--conformal-by` as `fit_conformal` takes it."""
    columns, by = dataset.schema.named("category"), settings.conformal_by
    if by is None or (by == "class" and dataset.task == "classification"):
        return by
    if by not in columns:
        choices = ["class"] * (dataset.task == "classification") + list(columns)
        raise RunError(f"Expected --conformal-by to be one of {choices}; got {by!r}. See --categorical.")
    return "categories", list(columns).index(by)
