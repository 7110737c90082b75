import importlib

import numpy as np
import pytest


def in_litert(path):
    runner = (
        importlib.import_module("ai_edge_litert.interpreter").Interpreter(str(path)).get_signature_runner()
    )
    return lambda inputs: runner(**inputs)


def in_onnx(path):
    session = importlib.import_module("onnxruntime").InferenceSession(str(path))
    keys = [output.name for output in session.get_outputs()]
    return lambda inputs: dict(zip(keys, session.run(keys, inputs), strict=True))


@pytest.fixture(scope="session")
def runtimes():
    """By format, a function from a file to a function from named inputs to named outputs."""
    for module in "ai_edge_litert", "onnxruntime", "tf2onnx":
        pytest.importorskip(module, reason="needs the extras `litert` and `onnx`")
    return {"litert": in_litert, "onnx": in_onnx}


@pytest.fixture
def assert_exports(runtimes, tmp_path):
    """Exports a model, and compares each file with `predict` at three batch sizes. Returns the files."""

    def check(model, inputs, formats=("litert", "onnx"), expected=None, **options):
        x = inputs if len(inputs) > 1 else next(iter(inputs.values()))
        expected, paths = expected or model.predict(x, verbose=0), {}
        for format in formats:
            paths[format] = tmp_path / f"model.{format}"
            model.export(paths[format], format, overwrite=True, **options)
            run = runtimes[format](paths[format])
            for rows in slice(None), slice(1, 2), slice(2):
                found = run({name: values[rows] for name, values in inputs.items()})
                assert found.keys() == expected.keys()
                for key, values in expected.items():
                    assert (found[key].dtype, found[key].shape) == (values.dtype, values[rows].shape), key
                    np.testing.assert_allclose(
                        found[key], values[rows], 1e-4, 1e-4, err_msg=f"{format} {key}"
                    )
        return paths

    return check
