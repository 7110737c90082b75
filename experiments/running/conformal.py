"""`--conformal`: sets rows aside before training, and fits the bound on them afterwards."""

import dataclasses
import warnings
from typing import Any

from bayesian_layers.calibration import fit_conformal
from bayesian_layers.calibration.conformal.quantile import rows_needed
from bayesian_layers.experiments.config import RunError, Settings
from bayesian_layers.experiments.data import Problem
from bayesian_layers.model import BayesianModel


def set_aside(problem: Problem, settings: Settings) -> Problem:
    """Under `--conformal`, keeps half of the validation rows for the bound."""
    if settings.conformal is None:
        return problem
    _by(problem, settings)
    validation: Any = problem.validation
    if (count := validation.rows // 2) < (needed := rows_needed(settings.conformal)):
        raise RunError(
            f"--conformal {settings.conformal:g} takes half of the validation rows, and needs {needed}; got "
            f"{count}. Lower the level, or give more rows with --validation."
        )
    note = f"Of those validation rows, {count:,} are kept for the conformal bound, and choose nothing else."
    rest, kept = validation.partition([count], settings.seed, stratify=False)
    return dataclasses.replace(problem, validation=rest, calibration=kept, notes=(*problem.notes, note))


def attach_bound(model: BayesianModel, problem: Any, settings: Settings) -> None:
    """Prints what the fit warns of, such as a class with too few rows."""
    if settings.conformal is None:
        return
    score = None if problem.task == "classification" else "quantile"
    with warnings.catch_warnings(record=True) as caught:
        rows = problem.calibration.dataset(256)
        fit_conformal(model, rows, level=settings.conformal, score=score, by=_by(problem, settings))
    for warning in caught:
        print(warning.message, flush=True)


def _by(problem: Problem, settings: Settings) -> Any:
    """`--conformal-by` as `fit_conformal` takes it."""
    columns, by = problem.schema.named("category"), settings.conformal_by
    if by is None or (by == "class" and problem.task == "classification"):
        return by
    if by not in columns:
        choices = ["class"] * (problem.task == "classification") + list(columns)
        raise RunError(f"Expected --conformal-by to be one of {choices}; got {by!r}. See --categorical.")
    return "categories", list(columns).index(by)
