"""`bayesian-layers reproduce`, on mock data."""

import dataclasses
import gzip
import json
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow_datasets as tfds
from sklearn.linear_model import BayesianRidge
from sklearn.metrics import root_mean_squared_error
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from bayesian_layers.data import DataError, read_files
from bayesian_layers.data.files.arrays import ArraySource
from bayesian_layers.experiments.cli import main
from bayesian_layers.experiments.reproduce import reproduction, reproduction_names
from bayesian_layers.experiments.reproduce.protocol import Experiment, read_protocol
from bayesian_layers.training.methods import METHODS


@pytest.fixture
def shrunk(monkeypatch):
    """Replaces entries of an experiment's file."""

    def shrink(name, **entries):
        protocol = read_protocol(name)
        for key, value in entries.items():
            protocol[key] = protocol[key] | value if key in ("settings", "full") else value
        monkeypatch.setattr(reproduction, "read_protocol", lambda _: protocol)
        return protocol

    return shrink


@pytest.fixture
def tables(tmp_path):
    """A line with a little noise, as `uci/yacht.csv`, and splits of ten test rows."""
    x = np.random.default_rng(0).normal(size=80)
    (tmp_path / "uci").mkdir()
    rows = np.stack([x, 3 * x + 0.1 * np.random.default_rng(1).normal(size=80)], 1)
    np.savetxt(tmp_path / "uci/yacht.csv", rows, delimiter=",", header="speed,drag", comments="")
    (tmp_path / "uci/yacht.test_rows.json").write_text(json.dumps(np.arange(80).reshape(8, 10).tolist()))
    return tmp_path


def test_the_row_chosen_on_validation_rows_runs_on_every_split_and_a_rerun_trains_nothing(
    shrunk, tables, capsys
):
    shrunk("uci", splits=2, settings={"epochs": 1}, rows={"mc-dropout": {"splits": 1}, "gp": {"splits": 1}})
    arguments = ["reproduce", "uci", "--data", str(tables), "--only", "yacht", "--out", str(tables / "out")]
    assert main(arguments) == 0
    summary = json.loads((tables / "out/uci.json").read_text())
    found = summary["sets"]["yacht"]
    assert summary["command"] == "bayesian-layers reproduce uci --data FOLDER --only yacht"
    assert f"Keras {keras.__version__}" in summary["machine"]
    assert (found["chosen"], found["rows"]["gp"]["runs"], found["rows"]["mc-dropout"]["runs"]) == ("gp", 2, 1)
    each = [
        json.loads(path.read_text())["test"]["nll"] for path in tables.glob("out/yacht/*/*/gp/scores.json")
    ]
    expected = {"mean": np.mean(each), "standard_error": abs(each[0] - each[1]) / 2}
    assert found["rows"]["gp"]["figures"]["NLL"] == pytest.approx(expected, rel=0.01)
    assert "(1.250)" in capsys.readouterr().out

    header, *rows = (tables / "uci/yacht.csv").read_text().splitlines()
    assert (tables / "out/yacht/split1/test.csv").read_text().splitlines() == [header, *rows[10:20]]
    assert (tables / "out/yacht/split1/data.csv").read_text().splitlines() == [header, *rows[:10], *rows[20:]]
    assert main(arguments) == 0
    assert capsys.readouterr().out.count("is already trained") == 3
    assert json.loads((tables / "out/uci.json").read_text())["sets"]["yacht"] == found


def test_every_method_has_a_row_on_each_task_that_it_does():
    experiment = Experiment(read_protocol("methods"), [], False, "default", Path("out"))
    for data_set, entry in experiment.protocol["sets"].items():
        task = entry.get("settings", {}).get("task", "classification")
        expected = {name for name in METHODS.names() if task in METHODS.get(name).tasks}
        left_out = {"lora-ensemble", "distance-scaling", *["hmc"] * (data_set == "digits")}
        assert set(experiment.rows(data_set)) - {"bayesian-ridge"} == expected - left_out


def test_each_seed_is_a_split(shrunk, tmp_path):
    twice = read_protocol("methods")["sets"]["diabetes"] | {"splits": 2}
    shrunk("methods", rows={"bayesian-ridge": {}}, sets={"twice": twice})
    assert main(["reproduce", "methods", "--out", str(tmp_path)]) == 0
    found = json.loads((tmp_path / "methods.json").read_text())["sets"]["twice"]["rows"]["bayesian-ridge"]
    errors = []
    for seed in 0, 1:
        dataset = read_files(tmp_path / "diabetes.csv", task="regression", seed=seed)
        (x, y), (test_x, test_y) = dataset.train.arrays(), dataset.test.arrays()
        ridge = make_pipeline(StandardScaler(), BayesianRidge()).fit(x, y[:, 0])
        errors.append(root_mean_squared_error(test_y, ridge.predict(test_x)))
    expected = {"mean": np.mean(errors), "standard_error": abs(errors[0] - errors[1]) / 2}
    assert found["figures"]["RMSE"] == pytest.approx(expected, abs=0.05)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "needs uci/concrete.csv"),
        (["--data", "absent"], "a folder of data files; got 'absent'"),
        (["--only", "boston"], "got boston"),
        (["--strategy", "mirrored"], "on one device"),
    ],
)
def test_what_cannot_work_is_refused_before_training(arguments, message, tmp_path, capsys):
    assert main(["reproduce", "uci", "--out", str(tmp_path / "out"), *arguments]) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("full", [False, True])
@pytest.mark.parametrize(
    "name", sorted(set(reproduction_names()) - {"methods", "uci", "cifar10-pretrained", "few-labels"})
)
def test_every_row_has_valid_settings_and_every_published_figure_a_place(name, full):
    protocol = read_protocol(name)
    experiment = Experiment(protocol, [], full, "default", Path("out"))
    for data_set, entry in protocol["sets"].items():
        runs = {}
        for row in protocol["rows"]:
            settings = experiment.settings(data_set, row, 0)
            assert set(settings.method) <= set(METHODS.names())
            assert runs.setdefault(settings.out, settings.identity) == settings.identity
        assert len({experiment.folder(data_set, row, 0) for row in protocol["rows"]}) == len(protocol["rows"])
        assert set(entry["published"]) <= set(protocol["rows"])
        assert {column for row in entry["published"].values() for column in row} <= set(protocol["columns"])


@pytest.mark.parametrize(("name", "shift"), [("cifar10", "cifar10_corrupted"), ("cifar100", "corruptions")])
def test_the_full_cifar_setting_is_the_published_one(name, shift):
    settings = Experiment(read_protocol(name), [], True, "tpu", Path("out")).settings(name, "rank1", 0)
    expected = {"model": "wrn-28-10", "recipe": "cifar", "epochs": None, "shift": shift, "strategy": "tpu"}
    assert expected.items() <= dataclasses.asdict(settings).items()
    assert (settings.data, settings.test, settings.ood) == ([name], [name], ["svhn_cropped"])
    assert tfds.builder_cls(name).name == name


def write_idx(path, array):
    header = np.array([0x800 + array.ndim, *array.shape], ">u4")
    path.write_bytes(gzip.compress(header.tobytes() + array.astype(np.uint8).tobytes()))


def test_mnist_scores_rotation_and_each_foreign_set_by_itself(shrunk, tmp_path):
    label = np.arange(90) % 3
    image = np.random.default_rng(0).integers(0, 60, (90, 8, 8, 1), dtype=np.uint8)
    image[np.arange(90), 3 * label] += 190
    for name in "mnist_train", "mnist_test", "notmnist_test":  # The last cannot be told from the test rows.
        np.savez(tmp_path / name, image=image, label=label)
    write_idx(tmp_path / "t10k-images-idx3-ubyte.gz", np.full((20, 8, 8), 30))
    settings = {"model": "mlp", "epochs": 6, "batch_size": 16, "ensemble_size": 2}
    shrunk("mnist", settings=settings, rows={"deterministic": {}, "ensemble": {}})
    assert main(["reproduce", "mnist", "--data", str(tmp_path), "--out", str(tmp_path / "out")]) == 0
    rows = json.loads((tmp_path / "out/mnist.json").read_text())["sets"]["mnist"]["rows"]
    figures = {name: figure["mean"] for name, figure in rows["ensemble"]["figures"].items()}
    assert figures["AUROC, Fashion"] > 0.95
    scores = json.loads((tmp_path / "out/shared/ensemble/scores.json").read_text())["ood"]["scores"]
    _, letters = scores["mahalanobis"]["by_source"].values()
    assert figures["The same by Mahalanobis"] == pytest.approx(letters["auroc"], abs=1e-4)
    assert "odin" not in scores
    assert figures["AUROC, notMNIST"] == pytest.approx(0.5, abs=0.01)
    assert figures["Rotated accuracy"] < 0.9 < figures["Accuracy"]
    model = keras.models.load_model(tmp_path / "out/shared/ensemble/model.keras")
    x = image[:5].astype("float32")
    first, second = (np.asarray(keras.ops.softmax(member(x))) for member in model.network.members)
    assert (first != second).any()
    np.testing.assert_allclose(model.predictive(x).mean, (first + second) / 2, atol=1e-6)


def test_idx_files_are_read_with_their_labels_and_a_cut_one_is_refused(tmp_path):
    images, path = np.arange(40 * 6).reshape(40, 2, 3), tmp_path / "train-images-idx3-ubyte.gz"
    write_idx(path, images)
    write_idx(tmp_path / "train-labels-idx1-ubyte.gz", np.arange(40) % 2)
    x, y = read_files(path, test=path).test.arrays()
    np.testing.assert_array_equal(x[..., 0], images)
    np.testing.assert_array_equal(y, np.arange(40) % 2)
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(DataError, match="not a whole IDX file"):
        read_files(path)


def test_the_full_cifar_setting_runs_on_mock_data_from_names_that_tfds_has(shrunk, monkeypatch, tmp_path):
    name, asked = "cifar10", set()

    def mock(source, options, role):
        asked.add(source)
        images = np.random.default_rng(0).integers(0, 256, (20, 8, 8, 3), np.uint8)
        return ArraySource(source, options, images, np.arange(20) % 2, are_classes=True)

    monkeypatch.setattr("bayesian_layers.data.files.opening._open_tfds", mock)
    shrunk(name, full={"model": "wrn-10-1", "epochs": 1})
    assert main(["reproduce", name, "--full", "--only", "deterministic", "--out", str(tmp_path)]) == 0
    row = json.loads((tmp_path / f"{name}.json").read_text())["sets"][name]["rows"]["deterministic"]
    assert {"NLL", "cECE", "AUROC"} <= set(row["figures"])
    assert len(asked) == 77
    for data_set, _, config in (source.partition("/") for source in asked):
        assert not config or config in tfds.builder_cls(data_set).builder_configs
        assert tfds.builder_cls(data_set).name == data_set
