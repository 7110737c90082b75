"""The latency of one row, and the file's size, in each runtime.

Each model stands beside its plain network, which is exported in the same way and so returns the same keys.
All run on one thread, are called from Python, and take turns.
"""

import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import common
import keras
import numpy as np
import onnxruntime
import tensorflow as tf
from _results import markdown, write_result
from ai_edge_litert.interpreter import Interpreter
from ours import network

import bayesian_layers as bl

ROUNDS, CALLS = 15, 20
FORMATS = {
    "SavedModel": ("tf_saved_model", None),
    "LiteRT": ("litert", None),
    "LiteRT, float16": ("litert", "float16"),
    "LiteRT, int8": ("litert", "int8"),
    "ONNX Runtime": ("onnx", None),
}


def plain(name: str) -> Any:
    return bl.BayesianModel(network(name, "plain"), "categorical")


def sngp_lenet(features: int) -> Any:
    def bounded(kind: Any) -> Any:
        return lambda *args, **options: bl.SpectralNormalization(kind(*args, **options))

    head = bl.RandomFeatureGaussianProcess(10, num_features=features)
    layers = {"dense": bounded(keras.layers.Dense), "conv": bounded(keras.layers.Conv2D), "head": head}
    return bl.BayesianModel(common.build(keras, "lenet", **layers), "categorical", samples=common.DRAWS)


def distilled_mlp() -> Any:
    """Trained only briefly, which changes no cost."""
    teacher, whole = bl.BayesianModel(network("mlp", "mean-field"), "categorical"), network("mlp", "plain")
    body = keras.Model(whole.input, whole.layers[-1].input)
    return bl.inference.distill(teacher, body, common.data("mlp", 128)[0], epochs=1, perturbed_rows=0)


GROUPS = {
    "mlp": {
        "plain MLP": lambda: plain("mlp"),
        "rank-1 MLP, 32 draws": lambda: bl.BayesianModel(network("mlp", "rank-1"), "categorical"),
        "distilled mean-field MLP": distilled_mlp,
    },
    "lenet": {
        "plain LeNet": lambda: plain("lenet"),
        "SNGP LeNet, 1,024 features": lambda: sngp_lenet(1024),
        "SNGP LeNet, 128 features": lambda: sngp_lenet(128),
    },
}


def loaded(format: str, path: Path, row: np.ndarray) -> Callable[[], Any]:
    """A function that returns the row's outputs by name."""
    if format == "litert":
        runner = Interpreter(str(path), num_threads=1).get_signature_runner()
        return lambda: runner(inputs=row)
    if format == "onnx":
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        session = onnxruntime.InferenceSession(str(path), options)
        keys = [output.name for output in session.get_outputs()]
        return lambda: dict(zip(keys, session.run(keys, {"inputs": row}), strict=True))
    served, tensor = tf.saved_model.load(str(path)).signatures["serving_default"], tf.constant(row)
    return lambda: served(inputs=tensor)


def megabytes(path: Path) -> float:
    return sum(file.stat().st_size for file in [path, *path.rglob("*")] if file.is_file()) / 1e6


def measure(name: str, folder: Path) -> list[list[str]]:
    row, runs, sizes = common.data(name, 1)[0], {}, {}
    for title, make in GROUPS[name].items():
        model = make()
        for bias in (weight for weight in model.trainable_weights if weight.name == "bias"):
            bias.assign(np.random.normal(0, 0.01, bias.shape))  # A converter would leave zeros out.
        if name == "lenet":
            model.fit_posterior(*common.data(name, 128))
        for runtime, (format, quantize) in FORMATS.items():
            model.export(path := folder / f"{name}-{len(runs)}", format, quantize=quantize)
            runs[title, runtime], sizes[title, runtime] = loaded(format, path, row), megabytes(path)
    times: dict[Any, list[float]] = {key: [] for key in runs}
    for _ in range(ROUNDS):
        for key, run in runs.items():
            run()
            start = time.perf_counter()
            for _ in range(CALLS):
                run()
            times[key].append(1000 * (time.perf_counter() - start) / CALLS)
    medians, first = (
        {key: statistics.median(values) for key, values in times.items()},
        next(iter(GROUPS[name])),
    )
    return [
        [
            title,
            format,
            f"{median:.3f}",
            f"{median / medians[first, format]:.2f}",
            f"{sizes[title, format]:.2f}",
        ]
        for (title, format), median in medians.items()
    ]


def main() -> None:
    os.environ.update(TF_NUM_INTRAOP_THREADS="1", TF_NUM_INTEROP_THREADS="1")  # For the result's last line.
    tf.config.threading.set_intra_op_parallelism_threads(1)
    tf.config.threading.set_inter_op_parallelism_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        rows = [row for name in GROUPS for row in measure(name, Path(scratch))]
    table = markdown(["Model", "Runtime", "ms", "Times plain", "MB"], rows)
    write_result("devices", table)


if __name__ == "__main__":
    main()
