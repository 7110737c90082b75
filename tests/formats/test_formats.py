"""Files that format 1 wrote must open for good. They also hold every method to the promises of inference."""

import io
import json
import shutil
from pathlib import Path

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

from bayesian_layers.experiments.cli import main
from bayesian_layers.experiments.methods import RECIPES

STORED = Path(__file__).with_name("1")
NAMES = sorted(path.stem for path in STORED.glob("*.keras"))


def run_flags(folder):
    return ["run", "--data", str(folder / "homes.csv"), "--epochs", "2", "--out", str(folder / "run")]


def test_every_method_has_a_stored_model():
    assert set(RECIPES.names()) <= set(NAMES)


@pytest.mark.parametrize("name", NAMES)
def test_a_stored_model_answers_as_it_did_in_any_batch_and_writes_nothing(name):
    model = keras.models.load_model(STORED / f"{name}.keras", safe_mode=True)
    with np.load(STORED / f"{name}.npz") as file:
        expected = dict(file)
    x = tuple(expected.pop(key) for key in list(expected) if key.startswith("arr_"))
    before = [variable.numpy() for variable in model.variables]
    for batch_size in None, 1:
        found = model.predict(x if len(x) > 1 else x[0], batch_size, verbose=0)
        for key, values in expected.items():
            np.testing.assert_allclose(found[key], values, rtol=1e-3, atol=1e-4, err_msg=key)
    assert all(np.array_equal(v.numpy(), old) for v, old in zip(model.variables, before, strict=False))


def test_a_stored_run_predicts_serves_and_resumes(tmp_path, capsys):
    shutil.copytree(STORED / "run", tmp_path / "run")
    shutil.copy(STORED / "homes.csv", tmp_path)
    assert main(["predict", str(tmp_path / "run/deterministic"), str(tmp_path / "homes.csv")]) == 0
    predicted, homes = pd.read_csv(io.StringIO(capsys.readouterr().out)), pd.read_csv(tmp_path / "homes.csv")
    served = tf.saved_model.load(str(tmp_path / "run/deterministic/serving/1")).signatures["serving_default"]
    inputs = {
        "numbers": tf.constant(homes[["size"]], tf.float32),
        "categories": tf.constant(homes[["town"]].to_numpy(object)),
    }
    np.testing.assert_allclose(predicted["mean"], served(**inputs)["mean"][:, 0], rtol=1e-4)

    assert main([*run_flags(tmp_path), "--method", "deterministic,mc-dropout"]) == 0
    printed = capsys.readouterr().out
    assert "deterministic  is already trained" in printed
    assert "mc-dropout  resumes after epoch 1 of 2" in printed
    old, new = (
        json.loads((folder / "run/results.json").read_text())["methods"] for folder in (STORED, tmp_path)
    )
    assert (new["deterministic"], list(new)) == (old["deterministic"], ["deterministic", "mc-dropout"])
