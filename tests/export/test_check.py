"""An export is run before it is written, and a file that answers unlike the model is refused."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import bayesian_layers as bl
from bayesian_layers.export import NotPortable, rewrites, saved_model
from bayesian_layers.export.comparison import ROUNDED, SAME_ARITHMETIC, Comparison
from bayesian_layers.model.access import reader_of
from bayesian_layers.model.example_inputs import example_inputs
from bayesian_layers.tabular.encoder import TableEncoder
from tests.machines.tf_serving import warmup_requests

Dense = keras.layers.Dense
RANDOM = np.random.default_rng(0)


def prices(**normalization):
    layers = [
        keras.layers.Normalization(**normalization),
        Dense(4),
        keras.layers.Activation(tf.sin),
        Dense(1),
    ]
    likelihood = bl.likelihoods.Gaussian(5000, target_mean=300_000, target_scale=50_000)
    return bl.BayesianModel(keras.Sequential([keras.Input((2,)), *layers]), likelihood)


@pytest.mark.parametrize("format", ["litert", "onnx"])
def test_a_wrong_conversion_is_refused_and_the_old_file_stays(format, runtimes, monkeypatch, tmp_path):
    monkeypatch.setitem(getattr(rewrites, format.upper()).rewrites, "Sin", lambda x: 1.01 * tf.sin(x))
    (path := tmp_path / "model").write_text("old")
    with pytest.raises(NotPortable, match=r"file's `mean` is \d+.*where the model's is \d+.*validation_data"):
        prices(mean=[9e4, 2e3], variance=[9e8, 400]).export(path, format, overwrite=True)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_a_saved_model_is_judged_by_its_files_and_holds_none_of_the_rows(monkeypatch, tmp_path):
    model, x = prices(mean=[9e4, 2e3], variance=[9e8, 400]), np.float32([[91_234.5, 1987.25]] * 3)
    report = model.export(tmp_path / "1", validation_data=x)
    files = [file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()]
    assert report["bytes"] == sum(map(len, files)) and report["largest_difference"] < 1e-6
    assert not any(value.tobytes() in content for value in x[0] for content in files)
    assert [tf.make_ndarray(one.inputs["inputs"]).tolist() for one in warmup_requests(tmp_path / "1")] == [
        [[0, 0]]
    ]

    def with_cosines(library):
        for node in (node for function in library.function for node in function.node_def if node.op == "Sin"):
            node.op = "Cos"

    monkeypatch.setattr(saved_model, "remove_xla", with_cosines)
    with pytest.raises(NotPortable, match="The file's `mean`"):
        model.export(tmp_path / "2")
    assert [path.name for path in tmp_path.iterdir()] == ["1"]


def test_int8_spares_what_it_would_ruin(runtimes, tmp_path):
    """The kernel of raw columns, of which one is in thousands; and the root of a GP head's covariance."""
    x = RANDOM.normal(size=(500, 64)).astype("float32") * np.float32([3000] + [1] * 63)
    layers = [Dense(16, "tanh"), Dense(2), bl.RandomFeatureGaussianProcess(1, num_features=128)]
    model = bl.BayesianModel(keras.Sequential([keras.Input((64,)), *layers]), bl.likelihoods.Gaussian(0.1))
    layers[0].kernel.assign(layers[0].kernel / x.std(0)[:, None])  # As training on raw columns leaves it.
    model.fit_posterior(x)
    model.export(tmp_path / "small", "litert", quantize="int8")
    found, own = runtimes["litert"](tmp_path / "small")({"inputs": x}), model.predict(x, verbose=0)
    np.testing.assert_allclose(found["mean"], own["mean"], atol=0.01 * own["mean"].std())
    np.testing.assert_allclose(found["epistemic_variance"], own["epistemic_variance"], rtol=0.02)


def test_int8_is_refused_where_it_exceeds_the_noise_and_float16_keeps_the_guarantee(runtimes, tmp_path):
    x = RANDOM.normal(size=(300, 64)).astype("float32")
    network = keras.Sequential([keras.Input((64,)), Dense(16, "tanh"), Dense(1)])
    model = bl.BayesianModel(network, bl.likelihoods.Gaussian(400, target_mean=3e5, target_scale=9e4))
    y = model.predict(x, verbose=0)["mean"] + RANDOM.normal(0, 400, (300, 1))
    bl.calibration.fit_conformal(model, x[:100], y[:100])
    rows = x[100:], y[100:]
    with pytest.raises(NotPortable, match="use quantize='float16'"):
        model.export(tmp_path / "small", "litert", quantize="int8", validation_data=rows)
    report = model.export(tmp_path / "small", "litert", quantize="float16", validation_data=rows)
    found = runtimes["litert"](tmp_path / "small")({"inputs": rows[0]})
    for key, answer in ("coverage", model.predict(rows[0], verbose=0)), ("exported_coverage", found):
        assert report[key] == pytest.approx(
            np.mean((answer["lower"] <= rows[1]) & (rows[1] <= answer["upper"]))
        )
    assert 0.8 < report["exported_coverage"] < 0.98


def made_up(model):
    specs = tf.nest.flatten(reader_of(model).signature.serving_specs())
    return dict(zip((spec.name for spec in specs), next(example_inputs(model, specs)), strict=True))


def test_made_up_rows_span_what_each_input_is_known_to_take():
    area, pixels = keras.Input((2,), name="area"), keras.Input((2, 2, 1), name="pixels")
    town, item = keras.Input((1,), dtype="string", name="town"), keras.Input((), dtype="int32", name="item")
    parts = [
        keras.Sequential([keras.layers.Normalization(mean=[9e4, 0.5], variance=[9e8, 1e-4]), Dense(1)])(area),
        keras.layers.Rescaling(1 / 255)(keras.layers.Flatten()(pixels)),
        keras.layers.StringLookup(vocabulary=["Oslo", "Lima"], output_mode="one_hot", dtype="float32")(town),
        keras.layers.Embedding(500, 2)(item),
    ]
    logits = Dense(2)(keras.layers.Concatenate()(parts))
    x = made_up(bl.BayesianModel(keras.Model([area, pixels, town, item], logits), "categorical"))
    scores = (x["area"] - [9e4, 0.5]) / [3e4, 0.01]
    assert np.abs(scores).max() < 4 and (scores.std(0) > 0.2).all()
    assert 0 <= x["pixels"].min() < 50 < 200 < x["pixels"].max() <= 255
    assert len({*x["town"].ravel()} - {b"Oslo", b"Lima"}) == 1 and len({*x["town"].ravel()}) == 3
    assert 100 < x["item"].max() < 500


def test_made_up_rows_of_a_table_hold_every_category_and_some_gaps():
    inputs = {"numbers": keras.Input((1,)), "categories": keras.Input((1,), dtype="string")}
    towns = [f"town {number}" for number in range(150)]
    encoded = TableEncoder(mean=[20_000], scale=[300], vocabularies=[towns])(inputs)
    x = made_up(bl.BayesianModel(keras.Model(inputs, Dense(2)(encoded)), "categorical"))
    assert {town.decode() for town in x["categories"].ravel()} > set(towns)
    assert np.isnan(x["numbers"]).any() and np.nanstd(x["numbers"]) == pytest.approx(300, rel=0.2)


def answers(rows=70):
    """A regression whose mean is large beside its deviation."""
    mean = np.linspace(89_000, 91_000, rows, dtype="float32")[:, None]
    spread = {"variance": 0 * mean + 100**2, "epistemic_variance": 0 * mean, "lower": mean - 170}
    return {
        "mean": mean,
        **spread,
        "upper": np.where(mean > 90_990, np.inf, mean + 170),
        "accept": mean[:, 0] > 0,
    }


@pytest.mark.parametrize(
    ("key", "rows", "change", "refused_by"),
    [
        ("mean", slice(None), lambda v: v * (1 + 1e-6), []),
        ("mean", slice(None), lambda v: v + 9, [SAME_ARITHMETIC]),
        ("mean", slice(None, None, 7), lambda v: v + 170, [SAME_ARITHMETIC, ROUNDED]),
        ("mean", slice(1), lambda v: v * np.nan, [SAME_ARITHMETIC, ROUNDED]),
        ("variance", slice(None), lambda v: v * 1.1, [SAME_ARITHMETIC]),
        ("upper", slice(None), lambda v: np.minimum(v, 3.4e38), [SAME_ARITHMETIC, ROUNDED]),
        ("accept", slice(1), np.logical_not, []),
        ("accept", slice(None, None, 7), np.logical_not, [SAME_ARITHMETIC]),
    ],
)
def test_what_rounding_explains(key, rows, change, refused_by):
    found = answers()
    found[key][rows] = change(found[key][rows])
    for limits in SAME_ARITHMETIC, ROUNDED:
        comparison = Comparison(limits, {"": 0.0})
        comparison.add(answers(), found)
        if limits in refused_by:
            with pytest.raises(NotPortable, match=f"`{key}`"):
                comparison.require_agreement()
        else:
            comparison.require_agreement()
