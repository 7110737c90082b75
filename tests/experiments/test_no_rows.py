"""A model, an export, a monitor or a run's folder holds no row of its user's data, and no path."""

import base64
import io
import json
import pickle
import sys
import zipfile
from pathlib import Path

import keras
import numpy as np
import pandas as pd
import pytest
from PIL import Image

import bayesian_layers as bl
from bayesian_layers.data import Schema
from bayesian_layers.data.notes import without_cells
from bayesian_layers.experiments.cli import main
from bayesian_layers.experiments.config import Settings
from bayesian_layers.experiments.running import checksums, folder
from bayesian_layers.experiments.running.sharing import without_paths
from tests.traces import traces

ROWS, MARKED = 120, range(0, 120, 3)  # Some of these fall in each split.
OUR_PATHS = {"the package's path": Path(bl.__file__).parents[1], "Python's path": Path(sys.prefix)}
EXPORTS = ["--export", "litert,onnx"]


@pytest.fixture
def private(tmp_path):
    (path := tmp_path / "marked-folder").mkdir()
    return path


def paths(private):
    return OUR_PATHS | {"the folder": private.name, "its parent": private.parent}


@pytest.fixture
def homes():
    """A frame, and what marks its rows: two numbers side by side, a target, and texts that are rare."""
    random = np.random.default_rng(0)
    x = random.uniform(1000, 9000, (ROWS, 2))
    x[MARKED[1:5]] = [
        [98765.43, 5432.198],
        [5123.456, 87654.32],
        [-1234.567, 4321.987],
        [4567.891, -765.4321],
    ]
    frame = pd.DataFrame({"width": x[:, 0], "depth": x[:, 1], "town": np.resize(["Oslo", "Lima"], ROWS)})
    frame["remark"] = [f"marked remark {i}" for i in range(ROWS)]
    frame["price"] = x.sum(1) / 2 + random.normal(0, 100, ROWS)
    frame.loc[MARKED[:10], "town"] = [f"marked town {i}" for i in range(10)]
    frame.loc[[MARKED[11]], "town"] = "90210731"  # A note quotes a number among texts.
    marks = {f"row {i}": x[i] for i in MARKED} | {f"target {i}": frame.price[i] for i in MARKED}
    marks |= {f"cell {cell}": cell for cell in x[MARKED[1:5]].ravel()}  # Each column's extremes among them.
    return frame, marks | {"town": "marked town", "remark": "marked remark", "code": "90210731"}


def test_the_search_finds_what_is_planted(tmp_path):
    row, pixels = np.array([1234.56789, 0.5]), np.arange(12, dtype=np.uint8)
    np.savez_compressed(arrays := io.BytesIO(), rows=np.float32([[0, 0], row]))
    with zipfile.ZipFile(tmp_path / "a.keras", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("config.json", json.dumps([base64.b64encode(arrays.getvalue()).decode(), "Zürich"]))
    Image.fromarray(pixels.reshape(3, 4)).convert("RGB").save(tmp_path / "b.png")
    (tmp_path / "c.json").write_text(f"{row[0]:.7g}")
    marks = {"row": row, "text": "Zürich", "pixels": pixels, "number": row[0], "absent": "Lima"}
    assert traces(tmp_path, marks) == {
        "a.keras": ["row", "text", "number"],
        "b.png": ["pixels"],
        "c.json": ["number"],
    }


def test_a_run_on_a_table(homes, private, capsys):
    frame, marks = homes
    (private / "other").mkdir()
    (private / "homes.csv").write_text("marked remark above the header\n" + frame.to_csv(index=False))
    for name in "strange.csv", "other/strange.csv":
        frame[:20].assign(width=0.5).to_csv(private / name, index=False)
    flags = ["run", "--data", private / "homes.csv", "--method", "deterministic", "--epochs", "1"]
    flags += ["--ood", private / "strange.csv", "--ood", private / "other/strange.csv", "--tensorboard"]
    flags += ["--conformal", "0.5", "--conformal-by", "town", "--out", private / "run"]
    assert main([*map(str, flags)]) == 0
    assert "marked town" in capsys.readouterr().out  # The user is still told.
    assert traces(private / "run", marks | paths(private)) == {}
    results = json.loads((private / "run/results.json").read_text())
    assert results["config"]["data"] == ["homes.csv"]
    assert list(results["methods"]["deterministic"]["ood"]["by_source"]) == ["strange.csv", "strange.csv (2)"]


def test_a_run_on_images_shows_them_only_if_asked(private):
    pytest.importorskip("ai_edge_litert")
    pytest.importorskip("tf2onnx")
    images = np.random.default_rng(0).integers(256, size=(40, 6, 6), dtype=np.uint8)
    for i, image in enumerate(images):
        (place := private / "images" / "ab"[i % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(place / f"marked-file-{i}.png")
    (private / "images/a/marked-file.txt").touch()
    marks = {f"image {i}": image.ravel() for i, image in enumerate(images)} | {"file": "marked-file"}
    flags = ["run", "--data", str(private / "images"), "--method", "deterministic", "--epochs", "1"]
    flags += ["--out", str(private / "run")]
    assert main([*flags, *EXPORTS]) == 0
    method, answers = private / "run/deterministic", {"label": [0], "answer": [1], "confidence": [0.99]}
    assert (method / "model.tflite").exists() and (method / "model.onnx").exists()
    assert traces(private / "run", marks | paths(private)) == {}
    folder.write_json(method / folder.ANSWERS, {"test": answers})  # So that there is a mistake to show.
    for asked, holders in ([], []), (["--show-rows"], ["report.html"]):
        assert main([*flags, *asked]) == 0
        assert "confidently wrong" in (private / "run/report.html").read_text()
        assert list(traces(private / "run", marks | paths(private))) == holders


def test_an_estimator_its_model_its_export_and_its_monitor(homes, private):
    frame, marks = homes
    regressor = bl.estimators.BayesianRegressor(epochs=1).fit(frame.drop(columns="price"), frame.price)
    regressor.model_.save(private / "model.keras")
    regressor.model_.export(private / "serving")
    monitor = bl.monitoring.Monitor(regressor, frame.drop(columns="price"), frame.price)
    monitor.update(frame[:30].drop(columns="price"), frame.price[:30])
    monitor.save(private / "monitor.npz")
    (private / "regressor.pickle").write_bytes(pickle.dumps(regressor))
    assert traces(private, marks | paths(private)) == {}


@pytest.mark.parametrize("score", ["NearestNeighbors", "RelativeMahalanobis"])
def test_an_attached_score_and_a_monitor(score, private):
    """Under one `Dense`, the features are the rows themselves."""
    x, y = np.random.default_rng(0).normal(size=(ROWS, 4)).astype("float32"), np.arange(ROWS) % 2
    x[0] += 50  # Far from all others, as a cluster of its own would be.
    model = bl.BayesianModel(keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)]), "categorical")
    rows = (x[:80],) if score == "NearestNeighbors" else (x[:80], y[:80])
    getattr(bl.evaluation, score)(model, *rows).attach(x[80:])
    bl.calibration.fit_distance_scaling(model, x[80:], y[80:], training_data=(x[:80], y[:80]))
    monitor = bl.monitoring.Monitor(model, x, y)
    monitor.update(x[:30], y[:30])
    monitor.save(private / "monitor.npz")
    model.save(private / "model.keras")
    model.export(private / "serving")
    directions = x / np.linalg.norm(x, axis=1, keepdims=True)
    marks = {f"row {i}": x[i] for i in MARKED} | {f"direction {i}": directions[i, :2] for i in MARKED}
    assert traces(private, marks | paths(private)) == {}


def test_a_pretrained_models_folder_is_not_stored_and_an_earlier_run_that_stored_it_resumes(private):
    (private / "encoder").mkdir()
    settings = Settings(pretrained=str(private / "encoder"), out=str(private / "run"))
    with folder.claimed(settings, "data"):
        assert traces(private / "run", paths(private)) == {}
    stored = folder.read_json(private / "run/run.json")
    (private / "run" / checksums.FILE_NAME).unlink()
    (private / "run/run.json").write_text(json.dumps(stored | {"pretrained": settings.pretrained}))
    with folder.claimed(settings, "data"):
        assert stored["pretrained"] == "encoder"


def test_paths_are_cut_in_any_spelling_and_other_names_are_not(private, monkeypatch):
    monkeypatch.chdir(private)
    monkeypatch.setenv("HOME", str(private))
    for name in "a", "b":
        (private / name).mkdir()
        (private / name / "t.csv").touch()
    settings = Settings(data=["./a//t.csv"], test=["~/b/"], ood=["cifar10/small"], pretrained="timm/resnet")
    said = ["./a//t.csv", "a/t.csv: line 2", f"{private}/b/test", "~/b/", "cifar10/small", "timm/resnet"]
    assert without_paths(said, settings) == ["t.csv", "t.csv: line 2", "b/test", "b", *said[-2:]]


def test_a_note_keeps_only_the_names_that_the_model_holds():
    schema = Schema("table", header=["town's name"], categories={"town's name": ["Oslo"]})
    cells = ["Oslo", "O'Neil", "a \"b' c", "d\\"]
    note = f"Excel's column {schema.header[0]!r} has {cells}, the rows' values."
    assert (
        without_cells(note, schema)
        == """Excel's column "town's name" has ['Oslo', …, …, …], the rows' values."""
    )
