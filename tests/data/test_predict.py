"""`predict` on a saved model gives what the model gives for the same rows."""

import io

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from PIL import Image

import bayesian_layers as bl
from bayesian_layers.decisions import Deferral
from bayesian_layers.experiments.cli.prediction import as_text, predict
from bayesian_layers.experiments.data import DataError, load_problem


def save_model(problem, folder, likelihood, stage=None):
    inputs = problem.keras_inputs()
    features = keras.layers.Flatten()(problem.preprocess(inputs))
    network = keras.Model(inputs, bl.DenseRank1(problem.num_outputs, ensemble_size=2)(features))
    model = bl.BayesianModel(network, likelihood, samples=4)
    if stage:
        model.attach(stage)
    model.save(folder / "model.keras")
    problem.schema.save(folder)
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
    problem = load_problem(tmp_path / "train.csv", test=tmp_path / "train.csv")
    model = save_model(problem, tmp_path, "categorical", Deferral(threshold=0.3))
    x = problem.test.arrays()[0]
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
    problem = load_problem(tmp_path / "train.csv")
    likelihood = bl.likelihoods.Gaussian(
        0.1, target_mean=problem.target_mean, target_scale=problem.target_scale
    )
    model = save_model(problem, tmp_path, likelihood)
    (tmp_path / "new.csv").write_text("size\n2.5\n")
    predict(tmp_path, tmp_path / "new.csv")
    result, expected = printed(capsys), model.predict(np.float32([[2.5]]), verbose=0)
    np.testing.assert_allclose(
        result[["mean", "variance"]], np.c_[expected["mean"], expected["variance"]], 1e-5
    )
    assert result.lower_90[0] < result["mean"][0] < result.upper_90[0]


def test_images_are_named_by_file(tmp_path, capsys):
    problem = load_problem(wants="image")
    model = save_model(problem, tmp_path, "categorical")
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
