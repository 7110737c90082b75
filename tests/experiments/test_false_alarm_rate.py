import json

import keras
import numpy as np
import pytest

from bayesian_layers.data import read_files
from bayesian_layers.experiments.cli import main


def test_any_run_serves_the_score_that_it_reports_at_the_rate_asked(tmp_path, capsys):
    random, arrays = np.random.default_rng(0), {}
    for name, rows, apart in ("data", 400, 2), ("validation", 400, 2), ("test", 600, 2), ("ood", 50, 0):
        y = np.arange(rows) % 2
        arrays[name] = (random.normal(size=(rows, 4)) + apart * (y[:, None] - 0.5)).astype("float32")
        np.savez(tmp_path / f"{name}.npz", x=arrays[name], y=y)
    flags = [word for name in arrays for word in (f"--{name}", str(tmp_path / f"{name}.npz"))]
    flags += ["--method", "sngp", "--epochs", "3", "--extra-scores", "", "--out", str(tmp_path / "run")]
    assert main(["run", *flags, "--false-alarm-rate", "0.001"]) == 1
    assert "needs at least 999 rows" in capsys.readouterr().err
    assert main(["run", *flags, "--false-alarm-rate", "0.2"]) == 0
    scores = json.loads((tmp_path / "run/sngp/scores.json").read_text())
    model = keras.models.load_model(tmp_path / "run/sngp/model.keras")
    assert scores["ood"]["score"] == model.stages[-1].score == "dempster_shafer"
    for name in "test", "ood":
        assert scores["flagged"][name] == model.predict(arrays[name])["is_ood"].mean()
    assert scores["flagged"]["test"] == pytest.approx(0.2, abs=0.07)
    said = f"It flagged {scores['flagged']['test']:.1%} of the 600"
    assert (
        said in " ".join(capsys.readouterr().out.split())
        and said in (tmp_path / "run/report.html").read_text()
    )


def test_a_class_of_few_rows_is_named(tmp_path):
    kinds = ["cat", "dog"] * 20 + ["lynx"] * 2
    (tmp_path / "a.csv").write_text(
        "size,kind\n" + "".join(f"{i / 7},{kind}\n" for i, kind in enumerate(kinds))
    )
    (note,) = (note for note in read_files(tmp_path / "a.csv").notes if "may never be predicted" in note)
    assert "lynx" in note and "cat" not in note
