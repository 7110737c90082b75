"""`--conformal` fits on rows of its own, and reaches the saved model, the report and `predict`."""

import io
import json

import keras
import numpy as np
import pandas as pd
import pytest

from bayesian_layers.data import read_files
from bayesian_layers.experiments.cli import main
from bayesian_layers.experiments.config import RunError, Settings
from bayesian_layers.experiments.running.conformal import set_aside


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    random, path = np.random.default_rng(0), tmp_path_factory.mktemp("table") / "visits.csv"
    site, size = random.choice(["<calm>", "wild"], 3000), random.normal(size=3000)
    columns = {
        "size": size,
        "site": site,
        "kind": np.where(size + random.normal(size=3000) > 1.5, "rare", "usual"),
    }
    pd.DataFrame(columns | {"cost": size + random.normal(0, np.where(site == "wild", 5, 1))}).to_csv(
        path, index=False
    )
    return str(path)


def run(table, out, *flags):
    common = ["--method", "deterministic", "--epochs", "1", "--conformal", "0.8", "--out", str(out)]
    assert not main(["run", "--data", table, *common, *flags])
    return json.loads((out / "results.json").read_text())["methods"]["deterministic"]["conformal"]


def predicted(table, out, capsys):
    capsys.readouterr()
    assert not main(["predict", str(out / "deterministic"), table])
    return pd.read_csv(io.StringIO(capsys.readouterr().out))


def test_intervals_by_group(table, tmp_path, capsys):
    found = run(table, tmp_path, "--conformal-by", "site")
    calm, wild = found["groups"].values()
    assert [calm["coverage"], wild["coverage"]] == pytest.approx([0.8, 0.8], abs=0.11)
    assert wild["size"] > 2 * calm["size"]
    x, y = read_files(table).test.arrays()
    saved = keras.models.load_model(tmp_path / "deterministic/model.keras").predict(x)
    assert found["coverage"] == pytest.approx(np.mean((saved["lower"] <= y) & (y <= saved["upper"])))
    assert "&lt;calm&gt;" in (tmp_path / "report.html").read_text()
    rows = predicted(table, tmp_path, capsys)
    assert pd.read_csv(table)["cost"].between(rows["lower"], rows["upper"]).mean() == pytest.approx(
        0.8, abs=0.08
    )


def test_sets_by_class(table, tmp_path, capsys):
    found = run(table, tmp_path, "--target", "kind", "--conformal-by", "class")
    assert found["groups"]["rare"]["coverage"] > 0.65
    sets = predicted(table, tmp_path, capsys)["prediction_set"].fillna("")
    assert np.mean([kind in one for kind, one in zip(pd.read_csv(table)["kind"], sets, strict=True)]) > 0.7


def test_the_calibration_rows_are_in_no_other_split(table):
    dataset = set_aside(read_files(table), Settings(conformal=0.9))
    others = np.concatenate([rows.targets() for rows in (dataset.train, dataset.validation, dataset.test)])
    assert dataset.calibration.rows + len(others) == 3000
    assert not np.isin(dataset.calibration.targets(), others).any()


@pytest.mark.parametrize(
    ("flags", "words"), [({"conformal": 0.9999}, "needs 9999"), ({"conformal_by": "size"}, "'site', 'kind'")]
)
def test_what_cannot_work_is_refused_before_training(table, flags, words):
    with pytest.raises(RunError, match=words):
        set_aside(read_files(table), Settings(**{"conformal": 0.9} | flags))
