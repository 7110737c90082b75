"""An estimator's export takes each column by name, and answers as the estimator does."""

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from tensorflow_serving.apis import prediction_log_pb2

import bayesian_layers as bl
from bayesian_layers.model.exporting import converter_for


def request(frame):
    """A frame's columns as a client writes them."""
    columns = {}
    for name, column in frame.items():
        if column.dtype.kind == "M":
            column = column.map(lambda time: time.isoformat(), na_action="ignore")
        is_number = column.dtype.kind in "fi"
        columns[name] = column.to_numpy() if is_number else column.astype(object).fillna("").to_numpy()
    return columns


def served(path, frame, name="serving_default"):
    signature = tf.saved_model.load(str(path)).signatures[name]
    specs = signature.structured_outputs
    assert all(spec.shape[0] is None for spec in specs.values())  # A server splits a batch along it.
    dtypes = {name: np.float64 if name == "Unix time" else np.float32 for name in frame}
    columns = {k: v.astype(dtypes[k]) if v.dtype.kind in "fi" else v for k, v in request(frame).items()}
    return {key: v.numpy() for key, v in signature(**{k: tf.constant(v) for k, v in columns.items()}).items()}


def assert_same(found, expected):
    assert set(found) == set(expected)
    for key, values in expected.items():
        if values.dtype == object:
            assert [v.decode() if isinstance(v, bytes) else v for v in found[key]] == list(values)
        else:
            assert found[key].shape == values.shape
            np.testing.assert_allclose(found[key], values, rtol=1e-3, atol=1e-5, err_msg=key)


@pytest.mark.filterwarnings("ignore:.*Atlantis")
def test_the_regressor_serves_its_mean_and_interval_for_columns_as_people_have_them(
    regressor, new_homes, tmp_path
):
    frame = new_homes[0][:6].assign(town=["oslo", "Oslo", " LIMA. ", None, "Atlantis", "Lima"])
    frame.loc[5, ["sold", "size"]] = [pd.NaT, np.nan]
    regressor.export(tmp_path / "1", level=0.8)
    found = served(tmp_path / "1", frame)
    lower, upper = regressor.predict_interval(frame, 0.8)
    assert_same(found, regressor.predict_outputs(frame) | {"lower": lower, "upper": upper})
    np.testing.assert_allclose(found["mean"], regressor.predict(frame), rtol=1e-5)
    assert list(found["unseen_category"][:5]) == [False] * 4 + [True]

    spoilt = served(tmp_path / "1", frame[:2].assign(sold=["2024-02-30", frame.sold[1].isoformat()]))
    np.testing.assert_allclose(spoilt["mean"], [np.nan, found["mean"][1]], rtol=1e-5)
    records = tf.data.TFRecordDataset(str(tmp_path / "1/assets.extra/tf_serving_warmup_requests"))
    (log,) = (prediction_log_pb2.PredictionLog.FromString(record.numpy()) for record in records)
    assert set(log.predict_log.request.inputs) == set(frame)


def test_the_classifier_serves_its_label_its_set_and_its_costs(classifier, new_grades, tmp_path):
    frame, labels = new_grades
    classifier.calibrate(frame, labels).attach(bl.decisions.LeastCost([[0, 9, 9], [1, 0, 1], [1, 1, 0]]))
    classifier.export(tmp_path / "1")
    found = served(tmp_path / "1", frame[:50])
    assert_same(found, classifier.predict_outputs(frame[:50]))
    assert list(found["prediction"].astype(str)) == list(classifier.predict(frame[:50]))
    assert (found["action"] != found["mean"].argmax(1)).any()


def test_the_models_own_export_keeps_its_inputs_and_offers_the_columns_too(classifier, new_grades, tmp_path):
    frame = new_grades[0][:5].assign(town="Oslo")
    classifier.model_.export(tmp_path / "1")
    x, expected = classifier.model_inputs(frame), classifier.predict_outputs(frame)
    x["categories"][:, 0] = "oslo"
    serve = tf.saved_model.load(str(tmp_path / "1")).signatures["serving_default"]
    assert_same({k: v.numpy() for k, v in serve(**tf.nest.map_structure(tf.constant, x)).items()}, expected)
    assert_same(served(tmp_path / "1", frame, "columns"), expected)


def test_awkward_names_and_a_column_that_needs_float64(tmp_path):
    names = ["Area (m²)", "area", "Area", "2nd floor", "mean", "a/b:c", "面积", "class", "input_0_x"]
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(64, len(names))), columns=names)
    frame["Unix time"] = 1.7e9 + 3.3 * np.arange(64)
    y = frame.to_numpy()[:, :-1] @ np.arange(len(names)) + np.arange(64)
    regressor = bl.estimators.BayesianRegressor("deterministic", epochs=2, random_state=0).fit(frame, y)
    regressor.calibrate(frame, y).export(tmp_path / "1")
    assert_same(served(tmp_path / "1", frame), regressor.predict_outputs(frame))
    rmse = bl.evaluation.evaluate(tmp_path / "1", frame, y, resamples=2).test["rmse"].value
    assert rmse == pytest.approx(np.sqrt(np.mean((regressor.predict(frame) - y) ** 2)), rel=1e-4)
    with pytest.raises(ValueError, match="no float64"):
        regressor.export(tmp_path / "model.tflite", "litert")


@pytest.mark.parametrize("format", ["onnx", "litert"])
def test_a_file_for_devices_takes_days_and_the_usual_spellings(format, classifier, new_grades, tmp_path):
    frame = new_grades[0][:4].assign(town=["oslo", "LIMA", None, "Oslo"])
    classifier.export(tmp_path / "file", format)
    days = request(frame.assign(sold=(frame.sold - pd.Timestamp(0)).dt.days))
    columns = {
        k: np.char.encode(v.astype(str)).astype(object) if v.dtype == object else np.float32(v)
        for k, v in days.items()
    }
    found = converter_for(format).load((tmp_path / "file").read_bytes())(columns)
    if format == "litert":
        found["prediction"] = classifier.classes_[found["prediction"]]
    assert_same(found, classifier.predict_outputs(frame))
