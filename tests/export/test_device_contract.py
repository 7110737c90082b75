"""Every method and kind of network answers in LiteRT and ONNX Runtime as in `predict`, or is refused."""

from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import bayesian_layers as bl
from bayesian_layers.model.access import reader_of

STORED = Path(__file__).parents[1] / "formats" / "1"
IN_FLOAT64 = ("gp", "nngp")
# Both formats are made from one graph, and ONNX's converter is the slower, so it gets fewer models.
IN_BOTH = ("hmc", "sngp")
# Each is made of the same layers as another here, or as a model of the other tests.
REPEATS = (
    *("batch-ensemble", "csghmc", "deterministic", "dm", "gp-layers", "hyper-ensemble", "mc-dropout", "mfvi"),
    *("ova", "rank1", "rank1-cauchy", "sgld", "sparse-gp", "svgd", "swag", "tabm", "temperature"),
)
X = np.random.default_rng(0).normal(size=(40, 3)).astype("float32")


def small(units, likelihood):
    network = keras.Sequential([keras.Input((3,)), bl.DenseRank1(units, ensemble_size=2)])
    return bl.BayesianModel(network, likelihood, samples=4)


@pytest.mark.parametrize("name", sorted({path.stem for path in STORED.glob("*.keras")} - set(REPEATS)))
def test_a_stored_model_of_each_method(name, assert_exports):
    model = keras.models.load_model(STORED / f"{name}.keras")
    with np.load(STORED / f"{name}.npz") as file:
        expected = dict(file)
    specs = tf.nest.flatten(reader_of(model).signature.serving_specs())
    x = {s.name: expected.pop(f"arr_{i}").astype(s.dtype.as_numpy_dtype) for i, s in enumerate(specs)}
    if len(next(iter(x.values()))) == 1:  # BERT: three rows, and longer than those it has seen.
        x, expected = (
            {"token_ids": np.array([[2, 4, 3, 0, 0], [2, 5, 4, 4, 3], [2, 3, 0, 0, 0]], "int32")},
            None,
        )
    formats = ["litert", "onnx"] if name in IN_BOTH else ["litert"]
    if name in IN_FLOAT64:
        formats = ["onnx"]
    assert_exports(model, x, formats, expected)


def test_float32_stands_in_for_float64_only_where_rows_show_that_it_can(assert_exports, tmp_path):
    exact, sparse = (keras.models.load_model(STORED / f"{name}.keras") for name in ("gp", "sparse-gp"))
    rows, name = (X[:, :2], X[:, 0]), reader_of(sparse).signature.serving_specs().name
    with pytest.raises(ValueError, match=r"float64.*validation_data.*format='onnx'"):
        sparse.export(tmp_path / "sparse.tflite", "litert")
    with pytest.raises(ValueError, match=r"The file's .* computes in float64.* format='onnx'"):
        exact.export(tmp_path / "exact.tflite", "litert", validation_data=rows)
    assert not list(tmp_path.iterdir())
    assert_exports(sparse, {name: rows[0]}, ["litert"], validation_data=rows)


def test_one_mean_and_scale_for_all_columns(assert_exports):
    layers = [keras.layers.Normalization(None, mean=4.0, variance=9.0), keras.layers.Dense(3, "relu")]
    network = keras.Sequential([keras.Input((3,)), *layers, keras.layers.Dense(2)])
    assert_exports(bl.BayesianModel(network, "categorical"), {"inputs": X}, ["litert"])


def test_images_of_any_size(assert_exports):
    network = bl.models.unet((None, None, 1), 2, filters=(2, 4), method="mc-dropout")
    model = bl.BayesianModel(network, "categorical", samples=2)
    assert_exports(model, {"inputs": X.reshape(3, 8, 5, 1)}, ["litert"])


def test_dropout_masks_follow_a_free_length(assert_exports):
    layers = [keras.Input((None, 1)), keras.layers.Conv1D(4, 2), bl.MCDropout(0.5), keras.layers.Dense(2)]
    model = bl.BayesianModel(keras.Sequential(layers), "categorical", samples=4)
    assert_exports(model, {"inputs": X.reshape(3, 40, 1)}, ["onnx"])


def test_recurrent_layers_are_unrolled_at_a_fixed_length(assert_exports, tmp_path):
    layers = [keras.layers.Embedding(9, 4, mask_zero=True), keras.layers.GRU(4), bl.DenseFlipout(2)]
    model = bl.BayesianModel(keras.Sequential([keras.Input((None,), dtype="int32"), *layers]), "categorical")
    with pytest.raises(ValueError, match="fix the sequence's length"):
        model.export(tmp_path / "free.onnx", "onnx")
    ids = np.array([[1, 2, 3], [4, 0, 0], [8, 8, 0]], "int32")
    assert_exports(
        model, {"ids": ids}, ["litert"], input_signature=[tf.TensorSpec([None, 3], tf.int32, "ids")]
    )


@pytest.mark.parametrize("format", ["litert", "onnx"])
def test_a_row_of_nan_spoils_itself_alone(format, runtimes, tmp_path):
    model, x = small(3, "categorical"), X[:4].copy()
    bl.calibration.fit_conformal(model, X, np.arange(40) % 3)
    model.attach(bl.decisions.LeastCost(1 - np.eye(3)))
    model.export(tmp_path / "model", format)
    x[1, 0], x[3, 2] = np.nan, np.inf
    found = runtimes[format](tmp_path / "model")({"inputs": x})
    assert np.isnan(found["mean"][1::2]).all() and not found["prediction_set"][1::2].any()
    assert (found["action"][1::2] == -1).all()
    for key, values in model.predict(x[::2], verbose=0).items():
        np.testing.assert_allclose(found[key][::2], values, atol=1e-5)
