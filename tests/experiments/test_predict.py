"""`predict` on a saved model gives what the model gives for the same rows."""

import csv
import io

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from PIL import Image

import bayesian_layers as bl
from bayesian_layers.calibration.conformal import ConformalIntervals, ConformalSets
from bayesian_layers.data import DataError, read_files
from bayesian_layers.decisions import Deferral
from bayesian_layers.experiments.cli.prediction import as_text, predict
from bayesian_layers.training.networks import new_inputs, preprocess


def save_model(dataset, folder, likelihood, stage=None):
    inputs = new_inputs(dataset)
    features = keras.layers.Flatten()(preprocess(dataset, inputs))
    network = keras.Model(inputs, bl.DenseRank1(dataset.num_outputs, ensemble_size=2)(features))
    model = bl.BayesianModel(network, likelihood, samples=4)
    if stage:
        model.attach(stage)
    model.save(folder / "model.keras")
    dataset.schema.save(folder)
    return model


@pytest.fixture
def table(tmp_path):
    frame = pd.DataFrame(
        {
            "size": np.where(np.arange(30) % 7 == 0, np.nan, np.arange(30) + 0.5),
            "town": np.resize(["Zürich", "Oslo", ""], 30),
            "band": np.resize(["=cmd()", "low"], 30),
        }
    )
    frame.to_csv(tmp_path / "train.csv", index=False)
    return frame


def printed(capsys):
    return pd.read_csv(io.StringIO(capsys.readouterr().out), keep_default_na=False)


def test_classes_by_column_name_safe_for_a_spreadsheet(table, tmp_path, capsys):
    dataset = read_files(tmp_path / "train.csv", test=tmp_path / "train.csv")
    model = save_model(dataset, tmp_path, "categorical", Deferral(threshold=0.3))
    x = dataset.test.arrays()[0]
    expected = model.predict(x, verbose=0)
    other = table[["town", "size"]].assign(extra=1).rename(columns=str.upper)
    other.to_csv(tmp_path / "new.csv", index=False, sep=";", decimal=",")
    predict(tmp_path, tmp_path / "new.csv", batch_size=7)
    result = printed(capsys)
    np.testing.assert_allclose(result["p_low"], expected["mean"][:, 1], atol=1e-6)
    assert list(result.prediction) == [("'=cmd()", "low")[i] for i in expected["mean"].argmax(1)]
    assert list(result.decision) == [("'=cmd()", "low", "")[i] for i in expected["decision"]]
    assert list(result.row) == list(range(1, 31))

    model.export(tmp_path / "serving")
    serve = tf.saved_model.load(str(tmp_path / "serving")).signatures["serving_default"]
    served = serve(**{name: tf.constant(value) for name, value in x.items()})
    np.testing.assert_allclose(served["mean"], expected["mean"], atol=1e-6)

    table[["town"]].to_csv(tmp_path / "new.csv", index=False)
    with pytest.raises(DataError, match="no column 'size'"):
        predict(tmp_path, tmp_path / "new.csv")
    with pytest.raises(DataError, match="folder of one trained method"):
        predict(tmp_path / "absent", tmp_path / "new.csv")


def test_regression_in_the_targets_units(table, tmp_path, capsys):
    table = table.dropna()[["size"]].assign(price=lambda frame: frame["size"] * 1000)
    table.to_csv(tmp_path / "train.csv", index=False)
    dataset = read_files(tmp_path / "train.csv")
    likelihood = bl.likelihoods.Gaussian(0.1).scaled_to(dataset.train.arrays()[1])
    model = save_model(dataset, tmp_path, likelihood)
    (tmp_path / "new.csv").write_text("size\n2.5\n")
    predict(tmp_path, tmp_path / "new.csv")
    result, expected = printed(capsys), model.predict(np.float32([[2.5]]), verbose=0)
    np.testing.assert_allclose(
        result[["mean", "variance"]], np.c_[expected["mean"], expected["variance"]], 1e-5
    )
    assert result.lower_90[0] < result["mean"][0] < result.upper_90[0]


def test_answers_keep_their_rows_and_the_chosen_columns(table, tmp_path, capsys):
    dataset = read_files(tmp_path / "train.csv")
    model = save_model(dataset, tmp_path, "categorical", ConformalSets(level=0.9, threshold=0.0))
    (tmp_path / "new.csv").write_text(
        "ID,size,town,entropy\n007,1,Oslo,a\n,,,\n=1+1,2,Oslo,b\n\n1.10,3,Bern,c\n"
    )
    predict(tmp_path, tmp_path / "new.csv", keep=["id", "entropy"], batch_size=2)
    output = capsys.readouterr()
    result = pd.read_csv(io.StringIO(output.out), dtype={"ID": str})
    assert result.iloc[:, :3].to_dict("list") == {
        "row": [1, 3, 5],
        "ID": ["007", "'=1+1", "1.10"],
        "input_entropy": ["a", "b", "c"],
    }
    assert "2 in all; the first is row 2" in output.err
    assert list(result.unseen_category) == [False, False, True]
    assert set(result.prediction_set) == {"'=cmd() | low"}
    x = {
        "numbers": np.float32([[1], [2], [3]]),
        "categories": np.array([["Oslo"], ["Oslo"], ["Bern"]], object),
    }
    np.testing.assert_allclose(result.p_low, model.predictive(x).mean[:, 1], atol=1e-6)
    with pytest.raises(DataError, match=r"no column 'owner' \(--keep\)"):
        predict(tmp_path, tmp_path / "new.csv", keep=["owner"])


def test_a_kept_cell_with_a_carriage_return_stays_in_its_row(table, tmp_path, capsys):
    save_model(read_files(tmp_path / "train.csv"), tmp_path, "categorical")
    remarks = ["a\rb", "c\r\nd", 'e\n"f"']
    table[1:4].assign(remark=remarks).to_parquet(tmp_path / "new.parquet")
    predict(tmp_path, tmp_path / "new.parquet", keep=["remark"])
    output = capsys.readouterr().out
    assert [row[1] for row in csv.reader(io.StringIO(output, newline=""))] == ["remark", *remarks]
    assert not output.endswith("\r\n")


def test_why_a_model_cannot_be_loaded_is_told_whole(table, tmp_path):
    read_files(tmp_path / "train.csv").schema.save(tmp_path)
    network = keras.Sequential(
        [keras.Input((1,)), keras.layers.Lambda(lambda x: 2 * x), keras.layers.Dense(2)]
    )
    bl.BayesianModel(network, "categorical").save(tmp_path / "model.keras")
    with pytest.raises(DataError, match=r"`Lambda`.*enable_unsafe_deserialization\(\)`?\. Use the") as error:
        predict(tmp_path, tmp_path / "train.csv")
    assert len(str(error.value)) < 1000


def test_a_target_far_from_zero_keeps_its_values_and_its_bounds(tmp_path, capsys):
    times = 1.7e9 + np.arange(0, 200, 3)
    pd.DataFrame({"x": np.sin(times), "time": times}).to_csv(tmp_path / "t.csv", index=False)
    dataset = read_files(tmp_path / "t.csv", test=tmp_path / "t.csv")
    x, y = dataset.test.arrays()
    np.testing.assert_array_equal(y[:, 0], times)
    likelihood = bl.likelihoods.Gaussian(0.1).scaled_to(dataset.train.arrays()[1])
    model = save_model(dataset, tmp_path, likelihood, ConformalIntervals(level=0.9, deviations=2.0))
    predict(tmp_path, tmp_path / "t.csv")
    result, predictive = printed(capsys), model.predictive(x)
    mean, reach = np.float64(predictive.mean), 2 * np.sqrt(predictive.variance)
    expected = np.hstack([mean, *predictive.interval(0.9), mean - reach, mean + reach])
    found = result[["mean", "lower_90", "upper_90", "lower", "upper"]]
    np.testing.assert_allclose(found, expected, rtol=0, atol=0.01)


def test_images_are_named_by_file(tmp_path, capsys):
    dataset = read_files(wants="image")
    model = save_model(dataset, tmp_path, "categorical")
    (tmp_path / "new").mkdir()
    Image.new("RGB", (30, 20), "white").save(tmp_path / "new" / "@a.png")
    predict(tmp_path, tmp_path / "new")
    result = printed(capsys)
    assert list(result.file) == ["'@a.png"]
    expected = model.predict(np.full((1, 8, 8, 1), 16, np.float32), verbose=0)
    np.testing.assert_allclose(result.confidence, expected["confidence"], atol=1e-6)


def test_formulas_are_escaped_and_numbers_are_not():
    cells = ["-1", "+a", " =1", "a;=1", "a-b"]
    assert [as_text(cell) for cell in cells] == ["-1", "'+a", "' =1", "a;'=1", "a-b"]
