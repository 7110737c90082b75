"""Files that a release wrote must open for good. They also hold every method to the promises of inference.

All are of format 1. `1/` has a model of every method, and `0.2/` and `0.3/` what those versions added.
"""

import io
import json
import pickle
import re
import shutil
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

from bayesian_layers.experiments.cli import main
from bayesian_layers.experiments.config import Settings
from bayesian_layers.experiments.running.run import run as resume
from bayesian_layers.training.methods import METHODS
from tests.formats import make_0_3
from tests.layers.layer_cases import CASES, DISTINCT

STORED, ADDED = Path(__file__).with_name("1"), Path(__file__).with_name("0.2")
NAMES = sorted(path.stem for path in STORED.glob("*.keras"))
LATER = sorted(STORED.parent.glob("0.*/*.keras"))


def run_flags(folder):
    return ["run", "--data", str(folder / "homes.csv"), "--epochs", "2", "--out", str(folder / "run")]


def test_every_method_has_a_stored_model():
    assert set(METHODS.names()) <= {*NAMES, *(path.stem for path in LATER)}


REGISTERED = """
import importlib, pkgutil, keras, bayesian_layers as bl
print(*keras.saving.get_custom_objects())
for module in pkgutil.walk_packages(bl.__path__, "bayesian_layers."):
    if not {"__main__", "litert", "onnx", "quantization"} & set(module.name.split(".")):  # Or needs an extra.
        importlib.import_module(module.name)
print(*keras.saving.get_custom_objects())
"""


def test_every_saved_class_is_known_after_a_plain_import_and_is_in_a_stored_file():
    """A `.keras` file is not compressed, and a pickled estimator holds one."""
    printed = subprocess.run([sys.executable, "-c", REGISTERED], capture_output=True, check=True).stdout
    known, every = (set(re.findall(rb"bayesian_layers\S+", line)) for line in printed.splitlines()[-2:])
    assert len(known) > 150 and every == known
    files = (path for kind in ("keras", "pickle", "json") for path in STORED.parent.rglob(f"*.{kind}"))
    content = b"".join(path.read_bytes() for path in files)
    stored = set(re.findall(rb'"(bayesian_layers[\w.]*>\w+)"', content))
    # Each of these only pairs a linear map with a family, both of which are stored.
    pairs = {f"bayesian_layers>{name}".encode() for name in CASES.keys() - DISTINCT.keys()}
    assert every - stored - pairs == set()


@pytest.mark.parametrize("name", NAMES)
def test_a_stored_model_answers_as_it_did_in_any_batch_and_writes_nothing(name):
    assert_answers_as_stored(STORED / f"{name}.keras", (None, 1))


@pytest.mark.parametrize("path", LATER, ids=lambda path: path.stem)
def test_a_stored_model_of_a_later_kind_answers_as_it_did(path):
    assert_answers_as_stored(path)


def assert_close(found, expected, key):
    """An answer is float64 if it has an origin, beside which a relative error would hide anything."""
    origin = expected.mean(0) if expected.dtype == np.float64 else None
    pair = (found, expected) if origin is None else (found - origin, expected - origin)
    np.testing.assert_allclose(*pair, rtol=1e-3, atol=1e-4 if origin is None else 0.01, err_msg=key)


def assert_answers_as_stored(path, batch_sizes=(None,)):
    model = keras.models.load_model(path, safe_mode=True)
    with np.load(path.with_suffix(".npz")) as file:
        expected = dict(file)
    x = tuple(expected.pop(key) for key in list(expected) if key.startswith("arr_"))
    before = [variable.numpy() for variable in model.variables]
    for batch_size in batch_sizes:
        found = model.predict(x if len(x) > 1 else x[0], batch_size, verbose=0)
        for key, values in expected.items():
            assert_close(found[key], values, key)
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


TABLES = ADDED / "tables"


@pytest.mark.parametrize("name", ["regressor", "regressor-origin", "classifier"])
def test_a_stored_estimator_answers_as_it_did(name):
    estimator = pickle.loads((TABLES / f"{name}.pickle").read_bytes())
    x, expected = pd.read_csv(TABLES / "trips.csv")[["town", "size"]], np.load(TABLES / f"{name}.npz")
    for one in estimator, pickle.loads(pickle.dumps(estimator)):
        if name == "classifier":
            found = {"probabilities": one.predict_proba(x)}
            np.testing.assert_array_equal(one.predict(x), expected["classes"])
        else:
            answers = *one.predict(x, return_std=True), *one.predict_interval(x)
            found = dict(zip(["mean", "deviation", "lower", "upper"], answers, strict=True))
            np.testing.assert_allclose(
                np.ravel(one.predictive(x).mean), answers[0].ravel(), rtol=0, atol=1e-3
            )
        for key, values in found.items():
            np.testing.assert_allclose(values, expected[key], rtol=0, atol=1e-3, err_msg=key)


def test_a_stored_run_with_an_origin_and_copies_predicts_as_it_did_and_resumes(tmp_path, capsys):
    run, data = shutil.copytree(TABLES / "run", tmp_path / "run"), str(TABLES / "trips.csv")

    def predicted(method):
        capsys.readouterr()
        assert main(["predict", str(run / method), data]) == 0
        return pd.read_csv(io.StringIO(capsys.readouterr().out))

    before = pd.read_csv(TABLES / "predicted.csv")
    pd.testing.assert_frame_equal(predicted("deterministic"), before, rtol=1e-12, atol=0.05)
    settings = Settings(data=[data], epochs=2, conformal=0.5, method=["ivon", "auto"], out=str(run))
    resume(settings, scores_only=True)
    printed = capsys.readouterr().out
    assert all(f"{method}  resumes after epoch 1 of 2" in printed for method in ("ivon", "auto"))
    assert np.abs(predicted("auto")["mean"] - pd.read_csv(data)["arrival"]).max() < 300


OF_0_3 = STORED.with_name("0.3")


def test_a_stored_metric_penalty_or_optimizer_has_its_settings():
    for stored in json.loads((OF_0_3 / "compile-arguments.json").read_text()):
        config = keras.saving.serialize_keras_object(keras.saving.deserialize_keras_object(stored))["config"]
        for name, value in stored["config"].items():
            assert config[name] == (pytest.approx(value) if isinstance(value, float) else value)


def test_a_stored_updated_estimator_answers_as_it_did_for_blanks_new_groups_and_later_dates():
    estimator = pickle.loads((OF_0_3 / "claims.pickle").read_bytes())
    found = estimator.predict_outputs(pd.read_csv(OF_0_3 / "new-claims.csv"))
    with np.load(OF_0_3 / "claims.npz") as expected:
        for key, values in expected.items():
            assert_close(found[key], values, key)


def test_a_stored_run_with_checksums_predicts_as_it_did_and_is_found_whole(tmp_path, capsys):
    run, data = shutil.copytree(OF_0_3 / "run", tmp_path / "run"), str(OF_0_3 / "visits.csv")
    assert main(["predict", str(run / "deterministic"), data]) == 0
    predicted = pd.read_csv(io.StringIO(capsys.readouterr().out))
    pd.testing.assert_frame_equal(predicted, pd.read_csv(OF_0_3 / "predicted.csv"), rtol=1e-3)
    resume(Settings(data=[data], out=str(run), **make_0_3.RUN), scores_only=True)
    printed = capsys.readouterr().out
    assert "deterministic  is already trained" in printed and "damaged" not in printed
