"""`--export`: each method's LiteRT and ONNX files, beside its SavedModel."""

import keras

from bayesian_layers.experiments.training.resumable import ResumableJob
from bayesian_layers.export import NotPortable
from bayesian_layers.recipes.training.progress import say

FILES = {"litert": "model.tflite", "onnx": "model.onnx"}
CHECKED_ROWS = 256


def export_for_devices(job: ResumableJob) -> None:
    """Writes the files that are not there yet. Where it cannot, it says why, and the run goes on."""
    paths = {format: job.folder / FILES[format] for format in job.settings.export}
    if all(path.exists() for path in paths.values()):
        return
    model, rows = keras.models.load_model(job.folder / "model.keras"), job.problem.validation
    for format, path in paths.items():
        if path.exists():
            continue
        try:
            report = model.export(path, format, validation_data=rows.dataset(CHECKED_ROWS).take(1))
        except (NotPortable, ModuleNotFoundError) as reason:
            say(f"{job.method}  has no {path.name}. {reason}")
        else:
            size, difference = report["bytes"] / 1e6, report["largest_difference"]
            say(f"{job.method}  wrote {path.name}: {size:.3g} MB, within {difference:.0e} of the model")
