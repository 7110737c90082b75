"""`explain` on models whose uncertainty has a known cause."""

import itertools

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import bayesian_layers as bl
from bayesian_layers.evaluation import explain


def test_parts_are_shapley_values_and_an_unused_column_has_none(linear_model):
    kernels, x = np.array([[1.0, 2, 0, 1], [3, 1, 0, 1], [2, 0, 0, 1]]), np.array([[1.0, -2, 5, 3]])
    model, reference = linear_model(kernels[..., None], bl.likelihoods.Gaussian(1.0)), np.eye(4)[:2]
    expected = np.zeros(4)
    for start, order in itertools.product(reference, itertools.permutations(range(4))):
        row = start.copy()
        for column in order:
            before, row[column] = np.var(kernels @ row), x[0, column]
            expected[column] += (np.var(kernels @ row) - before) / 48
    for uncertainty in "total", "epistemic":
        found = explain(model, x, reference=reference, uncertainty=uncertainty)
        np.testing.assert_allclose(found, [expected], atol=1e-4)
    assert found[0, 2] == 0


def test_a_row_is_explained_alike_alone_and_a_stage_counts(classes):
    x, y = pd.DataFrame(classes[0][:200] + 50, columns=list("abcd")), classes[1][:200]
    layers = [keras.Input((4,)), keras.layers.Rescaling(1.0, -50), bl.DenseFlipout(4)]
    model = bl.BayesianModel(keras.Sequential(layers), "categorical", samples=4, seed=None)
    model.compile("adam")
    model.fit(x, y, verbose=0)
    bl.calibration.fit_temperature(model, x, y)
    found = explain(model, x[:5])
    entropy = model.predictive(x[:5], seed=0).entropy
    np.testing.assert_allclose(found.sum(axis=1) + found.attrs["baseline"], entropy, atol=1e-5)
    alone = explain(model, x[list("dcba")][3:4].assign(note="text"))
    pd.testing.assert_frame_equal(alone[list("abcd")], found[3:4], atol=1e-5)
    assert alone["note"].item() == 0
    (typical,) = keras.saving.deserialize_keras_object(
        keras.saving.serialize_keras_object(model)
    )._reader.signature.typical.values()
    np.testing.assert_allclose(typical, x.quantile((np.arange(16) + 0.5) / 16).T, atol=0.3)


def image_model(dtype="float32"):
    """Its members disagree only about the top left corner."""

    def member(sign):
        kernel = np.zeros((16, 16, 2))
        kernel[:4, :4, 0], kernel[8:, :, 1] = sign * 0.3, 0.02
        layers = [
            keras.layers.Rescaling(1 / 100, -1),
            keras.layers.Flatten(),
            keras.layers.Dense(2, use_bias=False),
        ]
        network = keras.Sequential([keras.Input((16, 16, 1), dtype=dtype), *layers])
        network.set_weights([kernel.reshape(-1, 2)])
        return network

    return bl.BayesianModel([member(1), member(-1)], "categorical")


@pytest.mark.parametrize("dtype", ["float32", "uint8"])
def test_pixels(dtype):
    x, model = np.random.default_rng(0).integers(110, 200, (2, 16, 16, 1)).astype("uint8"), image_model(dtype)
    found = explain(model, x, uncertainty="epistemic")
    assert found.shape == x.shape
    assert (found[:, :4, :4] > 0).all()
    assert found[:, :4, :4].sum() > 0.8 * abs(found).sum()
    # On some processors, a row's last bit depends on its place in the batch.
    assert abs(found[:, 4:8]).max() < np.finfo(np.float32).eps / 16  # A patch has 16 pixels.
    np.testing.assert_allclose(found.sum((1, 2, 3)), model.predict(x)["mutual_information"], atol=1e-5)


def test_an_image_beside_columns_and_tokens_with_several_outputs():
    image, row, tokens = keras.Input((4, 4, 1)), keras.Input((2,)), keras.Input((3,), dtype="int32")
    words = keras.layers.Flatten()(keras.layers.Embedding(5, 2)(tokens))
    features = keras.layers.Concatenate()([keras.layers.Flatten()(image), row, words])
    network = keras.Model([image, row, tokens], {name: keras.layers.Dense(3)(features) for name in "ab"})
    model, random = (
        bl.BayesianModel(network, {"a": "categorical", "b": "categorical"}),
        np.random.default_rng(0),
    )
    x = [random.random((2, 4, 4, 1)), random.random((2, 2)), np.array([[1, 2, 0], [3, 4, 1]])]
    found = explain(model, x, output="b")
    assert [part.shape for part in found] == [part.shape for part in x]
    change = model.predict(x)["b_entropy"] - model.predict([0 * part for part in x])["b_entropy"]
    np.testing.assert_allclose(sum(part.reshape(2, -1).sum(1) for part in found), change, atol=1e-5)
    assert found[2][0, 2] == 0


def table(rows, seed):
    """`size` decides the target, `rough` its noise, and the other columns nothing."""
    random = np.random.default_rng(seed)
    size, rough = random.normal(100, 20, rows), random.random(rows) < 0.4
    frame = pd.DataFrame(
        {"size": size, "junk": random.normal(size=rows), "rough": np.where(rough, "yes", "no")}
    )
    frame["day"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(random.integers(0, 5, rows), "D")
    frame.loc[random.random(rows) < 0.15, "size"] = np.nan
    labels = np.where((size > 100) ^ (rough & (random.random(rows) < 0.4)), "big", "small")
    return frame, size / 10 + random.normal(size=rows) * np.where(rough, 2, 0.2), labels


@pytest.fixture(scope="module", params=["tabm", "ensemble"])
def estimator(request):
    frame, y, labels = table(1000, 0)
    options = {"method": request.param, "ensemble_size": 2, "epochs": 12, "random_state": 0}
    if request.param == "tabm":
        return bl.estimators.BayesianRegressor(likelihood="heteroscedastic", **options).fit(frame, y)
    return bl.estimators.BayesianClassifier(**options).fit(frame, labels)


def test_an_estimator_ties_with_its_export_on_a_raw_table(estimator, tmp_path):
    frame, y, labels = table(100, 1)
    y, name = (labels, "nll") if hasattr(estimator, "classes_") else (y, "rmse")
    estimator.export(tmp_path / "1")
    found = bl.evaluation.compare(estimator, tmp_path / "1", frame.iloc[:, ::-1], y, resamples=5)
    own = bl.evaluation.compare(estimator, estimator.model_, frame, y, resamples=5)
    np.testing.assert_allclose(found.loc[name, ["old", "new"]], own.loc[name, "old"], 1e-4)


def test_a_raw_table(estimator, monkeypatch):
    columns = {
        "day": "2020-01-03",
        "rough": ["yes", "no", "no"],
        "junk": [0, 0, 40],
        "size": [120, None, 105],
    }
    rows = pd.DataFrame(columns, index=["noisy", "blank", "far"]).assign(name="Ann")
    found = explain(estimator, rows)
    assert found.idxmax(axis=1)[:2].tolist() == ["rough", "size"]
    assert (found[["junk", "day"]][:2].abs().max(axis=1) < found[:2].max(axis=1) / 3).all()
    assert not found["name"].any()
    assert explain(estimator, rows[2:], uncertainty="epistemic").idxmax(axis=1).item() == "junk"
    pd.testing.assert_frame_equal(explain(estimator.model_, rows.loc["blank"]), found[1:2], atol=1e-4)
    monkeypatch.setattr(estimator.model_._reader.signature, "typical", {})  # As earlier releases stored it.
    assert explain(estimator, rows[:2]).idxmax(axis=1).tolist() == ["rough", "size"]


def test_refusals(linear_model):
    model, x = linear_model([np.eye(2)], "categorical"), np.ones((1, 2))
    for rows, options, message in [
        (x, {"uncertainty": "epistemic"}, "several draws"),
        (x, {"uncertainty": "all"}, "'total', 'epistemic'"),
        (x * np.nan, {}, "finite inputs"),
        (tf.data.Dataset.from_tensors(x), {}, "data set"),
    ]:
        with pytest.raises(ValueError, match=message):
            explain(model, rows, **options)
