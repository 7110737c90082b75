"""The steps of one method: train and save; then export and score."""

import dataclasses
import math
import shutil
import tempfile
from pathlib import Path
from typing import Any

import keras

from bayesian_layers.experiments.config import Settings
from bayesian_layers.experiments.devices.strategies import is_chief, require_agreement, training_scope
from bayesian_layers.experiments.running import folder
from bayesian_layers.experiments.running.conformal import attach_bound
from bayesian_layers.experiments.running.device_files import export_for_devices
from bayesian_layers.experiments.scoring import score
from bayesian_layers.experiments.scoring.coverage import coverage_figures
from bayesian_layers.experiments.training.resumable import CHECKPOINTS, ResumableJob
from bayesian_layers.models.backbones.heads import backbone_of, head_of
from bayesian_layers.recipes.methods import RECIPES
from bayesian_layers.recipes.training.finishing import without_optimizer
from bayesian_layers.recipes.training.progress import Progress

_FIRST_SCORING = {"extra_scores": ["mahalanobis", "odin"]}  # The first release did not store these flags.


def train_and_save(job: ResumableJob) -> None:
    """Runs the recipe and saves its model, without the optimiser, as `model.keras`."""
    keras.backend.clear_session()
    keras.utils.set_random_seed(job.seed)
    progress = Progress(job.method, quiet_seconds=0 if is_chief(job.strategy) else math.inf)
    with progress, training_scope(job.strategy, job.settings.strategy):
        model = without_optimizer(RECIPES.get(job.method).train(dataclasses.replace(job, progress=progress)))
    attach_bound(model, job.problem, job.settings)
    model = job.problem.for_saving(model)
    if is_chief(job.strategy):
        job.problem.schema.save(job.folder)
        model.save(job.folder / "model.keras")
    else:  # Reading a distributed variable can need every worker, so all of them save.
        with tempfile.TemporaryDirectory() as scratch:
            model.save(Path(scratch, "model.keras"))
    require_agreement(job.strategy, 0, "the end of training")


def export_and_score(job: ResumableJob, *, exports: bool) -> None:
    """Exports and scores the saved file itself, on one device, so that each row counts exactly once."""
    settings, serving, scores = job.settings, job.folder / "serving" / "1", job.folder / "scores.json"
    shutil.rmtree(job.folder / CHECKPOINTS, ignore_errors=True)
    stored = folder.read_json(scores) if scores.exists() else {}
    before = stored.get("scored_with", _FIRST_SCORING) if stored else {}
    lacks_ood = job.problem.ood is not None and "ood" not in stored
    scored, exported = bool(stored) and not lacks_ood and _covers(before, settings), serving.exists()
    if exports:
        export_for_devices(job)
    if scored and (exported or not exports):
        return
    model = keras.models.load_model(job.folder / "model.keras")
    if exports and not exported:
        model.export(serving, preprocessors=job.pretrained.preprocessors if job.pretrained else None)
    if not scored:
        entry = _entry(job, model, _still_wanted(before, settings))
        if answers := entry.pop("answers"):
            folder.write_json(job.folder / folder.ANSWERS, answers)
        folder.write_json(scores, entry)


def _entry(job: ResumableJob, model: Any, scoring: dict[str, Any]) -> dict[str, Any]:
    settings, problem = job.settings, job.problem
    entry = score(model, problem, ood_score=RECIPES.get(job.method).ood_score, seed=settings.seed, **scoring)
    if settings.conformal:
        entry["conformal"] = coverage_figures(problem.for_scoring(model), problem, settings.conformal_by)
    schedule = ("epochs", "steps_per_epoch", "batch_size", "learning_rate")
    entry["training"] = {name: getattr(job.plan, name) for name in schedule}
    network = (model if backbone_of(model) is None else head_of(model)).network
    if diagnostics := getattr(network, "diagnostics", None):  # JSON has no infinity.
        entry["diagnostics"] = {name: v if math.isfinite(v) else None for name, v in diagnostics.items()}
    return entry | {"scored_with": scoring}


def _still_wanted(before: dict[str, Any], settings: Settings) -> dict[str, Any]:
    """The flags to score with. An extra score that the folder has is kept."""
    names = [*before.get("extra_scores", ()), *settings.extra_scores]
    return settings.scoring | {"extra_scores": list(dict.fromkeys(names))}


def _covers(before: dict[str, Any], settings: Settings) -> bool:
    """Whether scores made with the flags `before` include everything that these settings ask for."""
    asked = ["shift", "shift_rows"] * bool(settings.shift) + ["label_counts"] * bool(settings.label_counts)
    has_scores = not settings.ood or set(settings.extra_scores) <= set(before["extra_scores"])
    return has_scores and all(before.get(name) == settings.scoring[name] for name in asked)
