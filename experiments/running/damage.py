"""Finds the files of a run that a failing disk or an unfinished copy has damaged, and sets them aside."""

import itertools
import zipfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

from bayesian_layers.data.files.archives import UNREADABLE
from bayesian_layers.data.schema import FILE_NAME, Schema
from bayesian_layers.experiments.config import RunError
from bayesian_layers.experiments.running import checksums
from bayesian_layers.experiments.running.folder import (
    ANSWERS,
    DEVICE_FILES,
    HELD_OUT,
    MODEL,
    REFERENCE,
    SCORES,
    TRAINING,
    serving,
    was_written,
    whole_json,
    write_json,
)


def archive_damage(path: Path, parts: Collection[str]) -> str | None:
    """What is wrong with a `.keras` or `.npz` file, going by its own checksums. None if it is whole."""
    with path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                # We write no comments. One whose length is damaged hides the entries that follow it.
                if not set(parts) <= set(archive.namelist()) or any(e.comment for e in archive.infolist()):
                    return "a part is missing"
                part = archive.testzip()
        except UNREADABLE:
            return "it is cut short or overwritten"
    return part and f"its {part} fails the checksum"


def model_damage(path: Path) -> str | None:
    return archive_damage(path, ["config.json", "model.weights.h5"])


def _is_damaged_json(path: Path) -> bool:
    """Whether it has changed, or was written and is gone."""
    return whole_json(path) is None and (path.exists() or checksums.differs(path.parent, path.name))


def _copy_of_training(folder: Path) -> Any:
    """The content of `training.json`, if the scores hold all of it."""
    copy = (whole_json(folder / SCORES) or {}).get("training")
    return copy if was_written(folder / TRAINING, copy) else None


def _why_to_train(folder: Path) -> str | None:
    """What only training can replace."""
    if not (folder / MODEL).exists():
        return f"{folder / MODEL} is missing"
    if damage := model_damage(folder / MODEL):
        return f"{folder / MODEL} is damaged: {damage}"
    if _is_damaged_json(folder / TRAINING) and _copy_of_training(folder) is None:
        return f"{folder / TRAINING} is damaged"
    return None


def is_trained(folder: Path) -> bool:
    return not _why_to_train(folder)


def refuse_damaged(out: Path, methods: list[str]) -> None:
    """For the methods that this command does not train. It reports on them, and may start from one."""
    for method in methods:
        if (model := out / method / MODEL).exists() and (damage := model_damage(model)):
            raise RunError(f"{model} is damaged: {damage}. Add {method} to --method, which trains it again.")
        for path in out / method / SCORES, out / method / ANSWERS:
            if path.exists() and whole_json(path) is None:
                raise RunError(f"{path} is damaged. Add {method} to --method, which makes it again.")
        if model.exists() and checksums.differs(model.parent, MODEL):
            raise RunError(f"{model} has been replaced. Add {method} to --method, which scores it again.")


def _is_saved_model(folder: Path) -> bool:
    import tensorflow as tf
    from google.protobuf.message import DecodeError
    from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

    try:
        variables = tf.train.load_checkpoint(str(folder / "variables" / "variables"))
        for name in variables.get_variable_to_shape_map():
            variables.get_tensor(name)  # Compares its checksum.
        return bool(SavedModel.FromString((folder / "saved_model.pb").read_bytes()).meta_graphs)
    except (tf.errors.OpError, DecodeError, FileNotFoundError, IndexError, RuntimeError, ValueError):
        return False


def set_aside(path: Path, cause: str, beside: Path | None = None) -> None:
    """Renames what is at `path`, if anything. Nothing is deleted, since the user may have put it there."""
    if path.exists():
        beside = beside or path
        names = (beside.with_name(f"{beside.name}.damaged-{n}") for n in itertools.count(1))
        target = path.rename(next(name for name in names if not name.exists()))
        print(f"{cause}. {path} is made again; the old one is now {target}.", flush=True)


def was_set_aside(path: Path) -> bool:
    return any(path.parent.glob(f"{path.name}.damaged-*"))


def repair(folder: Path, schema: Schema, formats: Collection[str] = ()) -> None:
    """Clears the way for the run to make again whatever is damaged in one method's folder.

    Args:
        formats: those of `--export`. Such a file with no checksum cannot be vouched for, and is made again.
    """
    if cause := _why_to_train(folder):
        # These are of the lost model, and must not pass for the new.
        if any((folder / name).exists() for name in (MODEL, SCORES, serving(folder), *DEVICE_FILES.values())):
            set_aside(folder, cause)
        return
    if whole_json(folder / FILE_NAME) is None:
        schema.save(folder)
        print(f"{folder / FILE_NAME} was damaged or missing, and is written again.", flush=True)
    if _is_damaged_json(folder / TRAINING):
        write_json(folder / TRAINING, _copy_of_training(folder))
        print(f"{folder / TRAINING} was damaged or missing, and is written again.", flush=True)
    replaced = f"{folder / MODEL} has been replaced" if checksums.differs(folder, MODEL) else None
    for name in (lacks_answers := [name for name in (ANSWERS, HELD_OUT) if _is_damaged_json(folder / name)]):
        set_aside(folder / name, "The answers are damaged")
    if replaced or lacks_answers or whole_json(folder / SCORES) is None:
        set_aside(folder / SCORES, replaced or "The scores are damaged")
    if replaced or checksums.differs(folder, REFERENCE):
        set_aside(folder / REFERENCE, replaced or "The monitor's reference is damaged")
    if (folder / serving(folder)).exists() and (replaced or not _is_whole_export(folder)):
        set_aside(
            folder / serving(folder), replaced or "The export is damaged", (folder / serving(folder)).parent
        )
    for format, name in DEVICE_FILES.items():
        if replaced or checksums.differs(folder, name):
            set_aside(folder / name, replaced or "The export is damaged")
        elif format in formats and not checksums.recorded(folder, name):
            set_aside(folder / name, "The export has no checksum")
    vouched = [name for name in DEVICE_FILES.values() if checksums.recorded(folder, name)]
    checksums.record(folder, MODEL, FILE_NAME, TRAINING, SCORES, ANSWERS, serving(folder), *vouched)


def _is_whole_export(folder: Path) -> bool:
    if checksums.recorded(folder, serving(folder)):
        return not checksums.differs(folder, serving(folder))
    return _is_saved_model(folder / serving(folder))
