"""`--export`: each method's LiteRT and ONNX files, beside its SavedModel."""

import keras

from bayesian_layers.data import Dataset
from bayesian_layers.experiments.running import checksums
from bayesian_layers.experiments.running.damage import was_set_aside
from bayesian_layers.experiments.running.folder import DEVICE_FILES, MODEL
from bayesian_layers.experiments.running.workspace import MethodFolder
from bayesian_layers.export import NotPortable
from bayesian_layers.training.loop.progress import say

CHECKED_ROWS, _THROUGH_A_BACKBONE = 256, 8


def export_for_devices(place: MethodFolder, dataset: Dataset) -> None:
    """Writes the files that are not there yet. Where it cannot, it says why, and the run goes on."""
    paths = {
        format: place.path / name
        for format, name in DEVICE_FILES.items()
        if format in place.settings.export or was_set_aside(place.path / name)
    }
    if all(path.exists() for path in paths.values()):
        return
    model, held_out = keras.models.load_model(place.path / MODEL), dataset.raw.validation
    rows = held_out.inputs(_THROUGH_A_BACKBONE) if dataset.pretrained else held_out.batches(CHECKED_ROWS)
    for format, path in paths.items():
        if path.exists():
            continue
        try:
            report = model.export(path, format, validation_data=rows.take(1))
        except (NotPortable, ModuleNotFoundError) as reason:
            say(f"{place.method}  has no {path.name}. {reason}")
        else:
            checksums.record(place.path, path.name)
            size, difference = report["bytes"] / 1e6, report["largest_difference"]
            say(f"{place.method}  wrote {path.name}: {size:.3g} MB, within {difference:.0e} of the model")
