"""Finds the files of a run that a failing disk or an unfinished copy has damaged, and sets them aside."""

import itertools
import json
import zipfile
import zlib
from pathlib import Path

from bayesian_layers.data.schema import FILE_NAME, Schema
from bayesian_layers.experiments.config import RunError

_UNREADABLE = (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError)


def model_damage(path: Path) -> str | None:
    """What is wrong with a `.keras` file, going by its own checksums. None if it is whole."""
    with path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                if not {"config.json", "model.weights.h5"} <= set(archive.namelist()):
                    return "a part is missing"
                part = archive.testzip()
        except _UNREADABLE:
            return "it is cut short or overwritten"
    return part and f"its {part} fails the checksum"


def is_trained(folder: Path) -> bool:
    model = folder / "model.keras"
    return model.exists() and not model_damage(model)


def refuse_damaged(out: Path, methods: list[str]) -> None:
    """For the methods that this command does not train. It reports on them, and may start from one."""
    for method in methods:
        if (model := out / method / "model.keras").exists() and (damage := model_damage(model)):
            raise RunError(f"{model} is damaged: {damage}. Add {method} to --method, which trains it again.")


def _is_json(path: Path) -> bool:
    try:
        return isinstance(json.loads(path.read_bytes()), dict)
    except (FileNotFoundError, ValueError):
        return False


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


def _set_aside(path: Path, cause: str, beside: Path) -> None:
    names = (beside.with_name(f"{beside.name}.damaged-{n}") for n in itertools.count(1))
    target = path.rename(next(name for name in names if not name.exists()))
    print(f"{cause}. {path} is made again; the old one is now {target}.", flush=True)


def repair(folder: Path, schema: Schema) -> None:
    """Clears the way for the run to make again whatever is damaged in one method's folder."""
    model, scores, serving = folder / "model.keras", folder / "scores.json", folder / "serving"
    if not model.exists():
        if scores.exists() or serving.exists():  # They are of the lost model, and must not pass for the new.
            _set_aside(folder, f"{model} is missing", folder)
    elif damage := model_damage(model):
        _set_aside(folder, f"{model} is damaged: {damage}", folder)
    else:
        if not _is_json(folder / FILE_NAME):
            schema.save(folder)
            print(f"{folder / FILE_NAME} was damaged or missing, and is written again.", flush=True)
        if scores.exists() and not _is_json(scores):
            _set_aside(scores, "The scores are damaged", scores)
        if (serving / "1").exists() and not _is_saved_model(serving / "1"):
            _set_aside(serving / "1", "The export is damaged", serving)
