"""The steps of one method: train and save; then export and score."""

import dataclasses
import math
import shutil
import tempfile
from pathlib import Path
from typing import Any

import keras

from bayesian_layers.data import Dataset
from bayesian_layers.data.schema import FILE_NAME
from bayesian_layers.experiments.config import Settings
from bayesian_layers.experiments.devices.strategies import is_chief, require_agreement, training_scope
from bayesian_layers.experiments.running import checksums, folder, versions
from bayesian_layers.experiments.running.conformal import attach_bound
from bayesian_layers.experiments.running.device_files import export_for_devices
from bayesian_layers.experiments.running.reference import lacks_reference, write_reference
from bayesian_layers.experiments.running.sharing import without_paths
from bayesian_layers.experiments.running.workspace import CHECKPOINTS, MethodFolder
from bayesian_layers.experiments.scoring import score
from bayesian_layers.experiments.scoring.coverage import coverage_figures
from bayesian_layers.experiments.scoring.figures import held_out_figures
from bayesian_layers.models.backbones.heads import backbone_of, head_of
from bayesian_layers.training.few_labels import (
    CrossValidation,
    cross_validate,
    has_few_labels,
    learned_splits,
    train_on_all,
)
from bayesian_layers.training.flag import attach_flag
from bayesian_layers.training.methods import METHODS
from bayesian_layers.training.trainer import train
from bayesian_layers.training.workspace import Workspace

_FIRST_SCORING = {"extra_scores": ["mahalanobis", "odin"]}  # The first release did not store these flags.
_VOTES = "human_cross_entropy"


def train_and_save(place: MethodFolder, dataset: Dataset) -> CrossValidation | None:
    """Trains the method, and saves its model as `model.keras`. With few labels it is cross-validated too."""
    keras.backend.clear_session()
    validated = None
    with training_scope(place.strategy, place.settings.strategy):
        if has_few_labels(place.method, rows := dataset.with_latest_rows(), place.settings):
            trained, validated = train_on_all(place.method, rows, place.settings, place)
        else:
            trained = train(place.method, rows, place.settings, workspace=place)
        training = trained.as_json()
    if dataset.shifted_is_latest:
        training["shift"] = _on_latest_rows(place, dataset)
    if validated:
        training["learned_from"] = learned_splits(trained.dataset)
    model = trained.dataset.for_scoring(trained.model)
    model.schema = trained.dataset.schema
    attach_bound(model, trained.dataset, place.settings)
    if (rate := place.settings.false_alarm_rate) or (rate is None and dataset.pretrained):
        own = METHODS.get(place.method).ood_score if dataset.class_names else "epistemic_variance"
        flag = attach_flag(model, trained.dataset, rate, own_score=own, few_labels=validated is not None)
        training["flag"] = dataclasses.asdict(flag)
    model = trained.dataset.for_saving(model)
    model.schema = trained.dataset.schema
    if is_chief(place.strategy):
        trained.dataset.schema.save(place.path)
        folder.write_json(place.path / folder.TRAINING, without_paths(training, place.settings))
        model.save(place.path / folder.MODEL)
        checksums.record(place.path, FILE_NAME, folder.MODEL)
    else:  # Reading a distributed variable can need every worker, so all of them save.
        with tempfile.TemporaryDirectory() as scratch:
            model.save(Path(scratch, folder.MODEL))
    require_agreement(place.strategy, 0, "the end of training")
    return validated


def _on_latest_rows(place: MethodFolder, dataset: Dataset) -> dict[str, Any]:
    """The figures there of a model that has not seen them."""
    with training_scope(place.strategy, place.settings.strategy):
        scratch = Workspace(strategy=place.strategy, quiet_seconds=place.quiet_seconds)
        model = train(place.method, dataset, place.settings, workspace=scratch).model
    return held_out_figures(model, dataset, place.settings.seed)


def export_and_score(
    place: MethodFolder, dataset: Dataset, validated: CrossValidation | None = None, *, exports: bool
) -> None:
    """Exports and scores the saved file itself, on one device, so that each row counts exactly once.

    `dataset` has the rows as this method had them.
    """
    settings, serving, scores = (
        place.settings,
        place.path / folder.serving(place.path),
        place.path / folder.SCORES,
    )
    shutil.rmtree(place.path / CHECKPOINTS, ignore_errors=True)
    stored = folder.read_json(scores) if scores.exists() else {}
    before = stored.get("scored_with", _FIRST_SCORING) if stored else {}
    lacks_ood = dataset.ood is not None and "ood" not in stored
    scored, exported = bool(stored) and not lacks_ood and _covers(before, settings), serving.exists()
    if exports:
        export_for_devices(place, dataset)
    wants_reference = exports and lacks_reference(place.path, dataset)
    if scored and (exported or not exports) and not wants_reference:
        return
    model = keras.models.load_model(place.path / folder.MODEL)
    if exports and not exported:
        model.export(serving)
        checksums.record(place.path, folder.serving(place.path))
    if not scored:
        entry = _figures(place, dataset, model, _still_wanted(before, settings), validated)
        _keep_unrepeated(entry, stored)
        if answers := entry.pop("answers"):
            folder.write_json(place.path / folder.ANSWERS, answers)
        folder.write_json(scores, without_paths(entry, settings))
    if wants_reference:
        write_reference(place.path, model, dataset)


def _figures(
    place: MethodFolder,
    dataset: Dataset,
    model: Any,
    scoring: dict[str, Any],
    validated: CrossValidation | None,
) -> dict[str, Any]:
    settings, training = place.settings, place.path / folder.TRAINING
    if dataset.shifted_is_latest:  # This model has learned them.
        dataset = dataclasses.replace(dataset, shifted=None)
    record = folder.read_json(training) if training.exists() else {}
    if "test" not in record.get("learned_from", ()):
        validated = None
    elif validated is None:
        validated = cross_validate(place.method, dataset, settings)
    own = METHODS.get(place.method).ood_score
    entry = score(model, dataset, ood_score=own, seed=settings.seed, validated=validated, **scoring)
    if flag := record.get("flag"):
        entry["flagged"] |= _false_alarms(flag, dataset)
    if versions.has_versions(dataset) and (
        last := versions.compare_with_last(place.path, model, dataset, validated)
    ):
        entry["last_version"] = last
    if settings.conformal:
        entry["conformal"] = coverage_figures(dataset.for_scoring(model), dataset, settings.conformal_by)
    if record:  # Version 0.2 wrote none.
        entry["training"] = record
        if "shift" in entry["training"]:
            entry["shift"] = entry["training"].pop("shift")
        if (
            nll := entry["training"]["cross_validated_nll"]
        ) is not None:  # It trained on the validation rows.
            entry["validation"] = {"nll": nll}
    network = (model if backbone_of(model) is None else head_of(model)).network
    if diagnostics := getattr(network, "diagnostics", None):  # JSON has no infinity.
        entry["diagnostics"] = {name: v if math.isfinite(v) else None for name, v in diagnostics.items()}
    return entry | {"scored_with": _as_stored(scoring)}


def _false_alarms(flag: dict[str, Any], dataset: Dataset) -> dict[str, Any]:
    """The stated rate, and what it was measured on. Test rows that have set the threshold cannot test it."""
    if flag["measured"] is None:
        return {"rate": flag["rate"], "rows": int(dataset.test.rows), "cross_validated": False}
    return {"rate": flag["rate"], "rows": flag["rows"], "cross_validated": True, "test": flag["measured"]}


def _as_stored(scoring: dict[str, Any]) -> dict[str, Any]:
    """A file of votes is known by its content, not by its path."""
    votes = scoring["label_counts"]
    return scoring | {"label_counts": votes and checksums.digest(Path(votes))}


def _still_wanted(before: dict[str, Any], settings: Settings) -> dict[str, Any]:
    """The flags to score with. An extra score that the folder has is kept."""
    names = [*before.get("extra_scores", ()), *settings.extra_scores]
    return settings.scoring | {"extra_scores": list(dict.fromkeys(names))}


def _keep_unrepeated(entry: dict[str, Any], stored: dict[str, Any]) -> None:
    """Figures under a shift or against votes stay in the `entry`, though their flag was not given again."""
    before, now = stored.get("scored_with", {}), entry["scored_with"]
    if before.get("shift") and not now["shift"]:
        entry["shift"] = stored["shift"]
        now |= {name: before[name] for name in ("shift", "shift_rows")}
    if before.get("label_counts") and not now["label_counts"] and _VOTES in stored["test"]:
        entry["test"][_VOTES] = stored["test"][_VOTES]
        entry["test"]["intervals"][_VOTES] = stored["test"]["intervals"][_VOTES]
        now["label_counts"] = before["label_counts"]


def _covers(before: dict[str, Any], settings: Settings) -> bool:
    """Whether scores made with the flags `before` include everything that these settings ask for."""
    asked = ["shift", "shift_rows"] * bool(settings.shift) + ["label_counts"] * bool(settings.label_counts)
    has_scores = not settings.ood or set(settings.extra_scores) <= set(before["extra_scores"])
    return has_scores and all(before.get(name) == _as_stored(settings.scoring)[name] for name in asked)
