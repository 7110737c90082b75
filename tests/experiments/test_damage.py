"""A damaged run or a full disk gets one line that names the file, and its advice works."""

import contextlib
import json
import os
import re
import shutil
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
import tensorflow as tf

from bayesian_layers._files import atomic_path
from bayesian_layers.data import Schema, read_files
from bayesian_layers.experiments.cli import main
from bayesian_layers.experiments.config import Settings
from bayesian_layers.experiments.running import damage
from bayesian_layers.experiments.running.checkpoint import Checkpoint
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


def one_digit_changed(path):
    """The file is still JSON."""
    head, digit, tail = re.split(rb"(?<=[ .])(\d)", path.read_bytes(), maxsplit=1)
    path.write_bytes(head + str(int(digit) % 9 + 1).encode() + tail)


def one_bit_changed(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """A run with every kind of file, and the command that made it, less `--out`."""
    pytest.importorskip("ai_edge_litert")
    pytest.importorskip("tf2onnx")
    folder = tmp_path_factory.mktemp("finished")
    images = np.random.default_rng(0).integers(256, size=(60, 4, 4, 1), dtype=np.uint8)
    np.savez(folder / "images.npz", image=images, label=np.arange(60) % 2)
    flags = ["run", "--data", str(folder / "images.npz"), "--method", "deterministic", "--epochs", "1"]
    assert main([*flags, "--export", "litert,onnx", "--out", str(folder / "run")]) == 0
    return folder / "run", flags


def contents(folder):
    return {p.relative_to(folder).as_posix(): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


@pytest.mark.parametrize("spoil", [one_bit_changed, cut_short, Path.unlink])
def test_no_damaged_file_of_a_method_is_left_in_place(spoil, finished, tmp_path):
    source = finished[0] / "deterministic"
    whole, schema = contents(source), Schema.load(source)
    assert {"model.tflite", "model.onnx", "answers.json", "training.json"} < set(whole)
    for number, name in enumerate(whole):
        copy = shutil.copytree(source, tmp_path / str(number))
        spoil(copy / name)
        damage.repair(copy, schema)
        left = {file: content for file, content in contents(copy).items() if file in whole}
        assert all(left[file] == whole[file] for file in left if file != "checksums.json"), name
        assert damage.is_trained(copy) == (name != "model.keras")
        if name.startswith("serving"):
            assert set(whole) - set(left) == {file for file in whole if file.startswith("serving")}


def test_repeating_the_run_makes_damaged_files_again_without_training(finished, tmp_path, capsys):
    out, flags = shutil.copytree(finished[0], tmp_path / "run"), finished[1]
    method, before = out / "deterministic", contents(out)
    for path in out / "run.json", *(method / f"{name}.json" for name in ("schema", "scores", "answers")):
        one_digit_changed(path)
    os.truncate(method / "model.tflite", 500)
    assert main(["predict", str(method), flags[2]]) == 1
    assert main([*flags, "--epochs", "2", "--out", str(out)]) == 1
    predicting, running = capsys.readouterr().err.splitlines()
    assert "schema.json is damaged" in predicting and "run.json is damaged" in running

    assert main([*flags, "--out", str(out)]) == 0
    after = contents(out)
    for name in "run.json", *(f"deterministic/{n}" for n in ("model.keras", "schema.json", "answers.json")):
        assert after[name] == before[name]
    old, new = (json.loads(files["deterministic/scores.json"]) for files in (before, after))
    assert new["test"] == old["test"]
    assert len(after["deterministic/model.tflite"]) == pytest.approx(
        len(before["deterministic/model.tflite"]), 0.1
    )


def test_a_model_that_the_user_replaced_is_kept_and_what_came_of_the_old_one_is_not(finished, tmp_path):
    method = shutil.copytree(finished[0], tmp_path / "run") / "deterministic"
    shutil.copy(STORED / "deterministic.keras", method / "model.keras")
    damage.repair(method, Schema.load(method))
    assert (method / "model.keras").read_bytes() == (STORED / "deterministic.keras").read_bytes()
    assert not any((method / n).exists() for n in ("scores.json", "serving/1", "model.tflite", "model.onnx"))


def test_an_export_of_an_earlier_release_is_made_again_if_it_is_asked_for(method):
    (method / "model.tflite").write_bytes(b"cut short")
    damage.repair(method, Schema.load(method))
    assert (method / "model.tflite").exists()
    damage.repair(method, Schema.load(method), ["litert"])
    assert (method / "model.tflite.damaged-1").exists() and not (method / "model.tflite").exists()


def test_a_damaged_checkpoint_is_never_resumed_from(tmp_path):
    path, arrays = tmp_path / "fit0.npz", {"epochs_done": 3, "model/0": np.arange(9.0), "model/1": np.ones(2)}
    np.savez(path, **arrays)
    whole, started_again = path.read_bytes(), 0
    for place in range(len(whole)):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 0x41]) + whole[place + 1 :])
        checkpoint = Checkpoint(path, writes=False)
        started_again += not checkpoint.epochs_done
        np.testing.assert_equal(checkpoint._saved, arrays if checkpoint.epochs_done else {})
    assert len(whole) / 2 < started_again < len(whole)  # An archive's dates, for one, do not matter.


def test_a_run_of_the_first_release_resumes_with_the_id_that_it_had(tmp_path):
    data = tmp_path / "t.csv"
    pd.DataFrame({"id": range(40), "x": np.sin(range(40)), "y": np.cos(range(40))}).to_csv(data, index=False)
    schema = Schema("table", (2,), columns={"id": "number", "x": "number"}, target="y", task="regression")
    schema.save(tmp_path / "run" / "rank1")
    before = read_files(data, schema=schema, as_before=True).fingerprint
    (tmp_path / "run" / "run.json").write_text(json.dumps({"data": before}))
    assert read_files(data, as_before=True).fingerprint != before
    assert read_dataset(Settings(data=[str(data)], out=str(tmp_path / "run"))).fingerprint == before


def test_a_run_of_version_0_2_resumes_with_its_merged_cells_and_serial_dates_as_it_read_them(tmp_path):
    book, data = openpyxl.Workbook(), str(tmp_path / "t.xlsx")
    for row in [["date", "town", "y"], *([45292 + i * i, "ab"[i % 2], i / 8] for i in range(40))]:
        book.active.append(row)
    book.active.merge_cells("B2:B9")
    book.save(data)
    columns = {"date": "number", "town": "category"}
    Schema("table", (1,), header=[*columns, "y"], columns=columns, target="y", task="regression").save(
        tmp_path / "run" / "rank1"
    )
    before = "aac1f13a0fec5a1583843276cecbd8b7e781c1e08ab0524e8a161f75ac6d9067"  # What 0.2.0 computes.
    (tmp_path / "run" / "run.json").write_text(json.dumps({"data": before}))
    assert read_dataset(Settings(data=[data], out=str(tmp_path / "run"))).fingerprint == before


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
