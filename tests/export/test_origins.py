"""Unix times as inputs and as targets: a file takes and returns them as they are, or is refused."""

import keras
import numpy as np
import pytest

import bayesian_layers as bl
from tests.machines.tf_serving import serve

SECONDS = np.linspace(0, 400, 64)[:, None]
X, Y = 1.7e9 + SECONDS, 1.8e9 + SECONDS / 2


def trained(x, y):
    model = bl.BayesianModel(keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)]), "gaussian")
    model.compile(keras.optimizers.Adam(0.1))
    model.fit(x, y, epochs=25, verbose=0)
    return model


def test_a_saved_model_and_onnx_answer_in_the_users_units(runtimes, tmp_path):
    model = trained(X, Y)
    bl.calibration.fit_conformal(model, X, Y)
    expected = model.predict(X, verbose=0)
    assert np.abs(expected["mean"] - Y).max() < 30  # float32 would step by 128.
    model.export(tmp_path / "1")
    report = model.export(tmp_path / "model.onnx", "onnx", validation_data=(X, Y))
    assert report["largest_difference"] < 1e-4
    assert report["exported_nll"] == pytest.approx(report["nll"], abs=1e-3)
    for found in (
        *serve(tmp_path / "1", {"inputs": X}),
        runtimes["onnx"](tmp_path / "model.onnx")({"inputs": X}),
    ):
        for key, values in expected.items():
            np.testing.assert_allclose(found[key], values, rtol=0, atol=1e-2, err_msg=key)


@pytest.mark.parametrize(("x", "y", "what"), [(X, SECONDS, "inputs"), (SECONDS / 400, Y, "targets")])
def test_litert_refuses_even_with_rows_to_check(x, y, what, runtimes, tmp_path):
    with pytest.raises(ValueError, match=f"Its {what} vary too little.*format='onnx'"):
        trained(x, y).export(tmp_path / "model.tflite", "litert", quantize="int8", validation_data=(x, y))
    assert not list(tmp_path.iterdir())
