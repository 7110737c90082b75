"""A damaged run or a full disk gets one line that names the file, and its advice works."""

import contextlib
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

from bayesian_layers._files import atomic_path
from bayesian_layers.data import Schema, read_files
from bayesian_layers.experiments.cli import main
from bayesian_layers.experiments.config import Settings
from bayesian_layers.experiments.running import damage
from bayesian_layers.experiments.running.loading import read_dataset

STORED = Path(__file__).parents[1] / "formats" / "1"


def cut_short(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def zeroed(path):
    content, middle = bytearray(path.read_bytes()), path.stat().st_size // 2
    content[middle : middle + 200] = bytes(200)
    path.write_bytes(content)


@pytest.fixture
def method(tmp_path):
    shutil.copytree(STORED / "run", tmp_path / "run")
    return tmp_path / "run" / "deterministic"


def run(method, name="deterministic"):
    data = str(STORED / "homes.csv")
    return main(["run", "--data", data, "--epochs", "2", "--method", name, "--out", str(method.parent)])


@pytest.mark.parametrize("spoil", [cut_short, zeroed])
def test_a_damaged_model_is_named(spoil, method, capsys):
    spoil(method / "model.keras")
    assert main(["predict", str(method), str(STORED / "homes.csv")]) == 1
    assert run(method, "mc-dropout") == 1
    predicting, running = capsys.readouterr().err.splitlines()
    assert predicting.startswith(f"error: {method / 'model.keras'} is damaged")
    assert running.endswith("Add deterministic to --method, which trains it again.")


def test_repeating_the_run_replaces_a_damaged_model_and_keeps_the_old_files(method):
    zeroed(method / "model.keras")
    assert run(method) == 0
    assert damage.is_trained(method)
    old = method.with_name("deterministic.damaged-1")
    for name in "scores.json", "serving/1/saved_model.pb":
        assert (old / name).read_bytes() == (STORED / "run/deterministic" / name).read_bytes()
        assert (method / name).read_bytes() != (old / name).read_bytes()


@pytest.mark.parametrize(
    ("name", "spoil", "gone"),
    [
        ("model.keras", Path.touch, []),
        ("schema.json", cut_short, []),
        ("scores.json", cut_short, ["scores.json"]),
        ("serving/1/saved_model.pb", cut_short, ["serving/1"]),
        ("serving/1/variables/variables.data-00000-of-00001", zeroed, ["serving/1"]),
        ("model.keras", Path.unlink, ["model.keras", "scores.json", "serving/1"]),
    ],
)
def test_only_what_is_damaged_is_cleared_away(name, spoil, gone, method):
    schema = Schema.load(method)
    spoil(method / name)
    damage.repair(method, schema)
    assert [
        part for part in ("model.keras", "scores.json", "serving/1") if not (method / part).exists()
    ] == gone
    assert not method.exists() or Schema.load(method) == schema


def test_a_run_of_the_first_release_resumes_with_the_id_that_it_had(tmp_path):
    data = tmp_path / "t.csv"
    pd.DataFrame({"id": range(40), "x": np.sin(range(40)), "y": np.cos(range(40))}).to_csv(data, index=False)
    schema = Schema("table", (2,), columns={"id": "number", "x": "number"}, target="y", task="regression")
    schema.save(tmp_path / "run" / "rank1")
    before = read_files(data, schema=schema).fingerprint
    (tmp_path / "run" / "run.json").write_text(json.dumps({"data": before}))
    assert read_files(data).fingerprint != before
    assert read_dataset(Settings(data=[str(data)], out=str(tmp_path / "run"))).fingerprint == before


@pytest.fixture
def small_disk():
    """Calls a function while no file may grow past 4 kB, which fails a write as a full disk does."""
    resource = pytest.importorskip("resource")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)

    def call(function, *arguments):
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, before[1]))
        try:
            return function(*arguments)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)

    return call


@pytest.mark.parametrize(
    "write",
    [
        lambda path: np.savez(path, np.ones(9999)),
        lambda path: tf.saved_model.save(tf.train.Checkpoint(v=tf.Variable(tf.ones(9999))), str(path)),
    ],
)
def test_a_failed_write_names_its_path_and_leaves_nothing(write, small_disk, tmp_path):
    with pytest.raises(OSError, match="too large") as error, atomic_path(tmp_path / "a.npz") as scratch:
        small_disk(write, scratch)
    assert error.value.filename == str(tmp_path / "a.npz")
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_answers_that_find_no_room_get_one_line(method, capsys):
    with open("/dev/full", "w") as full, contextlib.redirect_stdout(full):
        assert main(["predict", str(method), str(STORED / "homes.csv")]) == 1
    assert capsys.readouterr().err.startswith("error: Cannot write standard output: No space left")


def test_the_command_reports_a_failed_export_in_one_line(method, small_disk, capsys):
    shutil.rmtree(method / "serving")
    assert small_disk(run, method) == 1
    assert capsys.readouterr().err.splitlines()[-1] == (
        f"error: Cannot write {method / 'serving/1'}: File too large. "
        "Free some space, and repeat the command."
    )
