"""Files that a release wrote must open for good. They also hold every method to the promises of inference.

All are of format 1. `1/` has a model of every method, and `0.2/` the other kinds that version 0.2 added.
"""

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
from bayesian_layers.recipes.methods import RECIPES

STORED, ADDED = Path(__file__).with_name("1"), Path(__file__).with_name("0.2")
NAMES = sorted(path.stem for path in STORED.glob("*.keras"))


def run_flags(folder):
    return ["run", "--data", str(folder / "homes.csv"), "--epochs", "2", "--out", str(folder / "run")]


def test_every_method_has_a_stored_model():
    assert set(RECIPES.names()) <= set(NAMES)


@pytest.mark.parametrize("name", NAMES)
def test_a_stored_model_answers_as_it_did_in_any_batch_and_writes_nothing(name):
    assert_answers_as_stored(STORED / f"{name}.keras", (None, 1))


@pytest.mark.parametrize("path", sorted(ADDED.glob("*.keras")), ids=lambda path: path.stem)
def test_a_stored_model_of_a_later_kind_answers_as_it_did(path):
    assert_answers_as_stored(path)


def assert_answers_as_stored(path, batch_sizes=(None,)):
    model = keras.models.load_model(path, safe_mode=True)
    with np.load(path.with_suffix(".npz")) as file:
        expected = dict(file)
    x = tuple(expected.pop(key) for key in list(expected) if key.startswith("arr_"))
    before = [variable.numpy() for variable in model.variables]
    for batch_size in batch_sizes:
        found = model.predict(x if len(x) > 1 else x[0], batch_size, verbose=0)
        for key, values in expected.items():
            np.testing.assert_allclose(found[key], values, rtol=1e-3, atol=1e-4, err_msg=key)
    assert all(np.array_equal(v.numpy(), old) for v, old in zip(model.variables, before, strict=False))


def test_a_stored_posterior_above_dropout_predicts_as_it_did_until_it_is_made_again(tmp_path):
    x = np.random.default_rng(0).normal(size=(60, 2)).astype("float32")
    keras.models.load_model(STORED / "mcd-gp.keras").save(tmp_path / "again.keras")
    again = keras.models.load_model(tmp_path / "again.keras")
    assert np.ptp(again.predictive(x).parameters.latent_variance, axis=1).max() > 0
    again.fit_posterior(x)
    assert np.ptp(again.predictive(x).parameters.latent_variance, axis=1).max() == 0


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


def test_a_stored_run_with_conformal_bounds_predicts_as_it_did(capsys):
    assert main(["predict", str(ADDED / "run/auto"), str(ADDED / "homes.csv")]) == 0
    predicted = pd.read_csv(io.StringIO(capsys.readouterr().out))
    pd.testing.assert_frame_equal(predicted, pd.read_csv(ADDED / "predicted.csv"), rtol=1e-3)
