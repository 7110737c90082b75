"""`ram://`, a file system of `tf.io.gfile` that lives in memory, stands in for a bucket."""

import json
import uuid
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import bayesian_layers as bl
from bayesian_layers import _buckets
from bayesian_layers._files import atomic_path
from bayesian_layers.experiments.cli import main

X = np.random.default_rng(0).normal(size=(60, 3)).astype("float32")


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    """A new address. Nothing may be taken for a local folder named `ram:`."""
    monkeypatch.chdir(tmp_path)
    yield f"ram://{uuid.uuid4().hex}"
    assert not list(tmp_path.glob("ram*"))


def write(address, files):
    with atomic_path(address) as folder:
        for name, text in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)


def read(address):
    paths = [path for depth in range(1, 7) for path in tf.io.gfile.glob(address + "/*" * depth)]
    files = [path for path in paths if not tf.io.gfile.isdir(path)]
    return {file.removeprefix(address + "/"): tf.io.gfile.GFile(file, "rb").read() for file in files}


def failing(monkeypatch, operation, is_due, error):
    """Makes an operation of `tf.io.gfile` fail whenever `is_due(its destination)`."""
    real = getattr(tf.io.gfile, operation)

    def call(source, destination, **options):
        if is_due(destination):
            raise error
        real(source, destination, **options)

    monkeypatch.setattr(tf.io.gfile, operation, call)


OLD = {"saved_model.pb": "old", "variables/data": "old", "assets/only_old": "old"}
NEW = {"saved_model.pb": "new", "variables/data": "new", "assets.extra/warmup": "new"}


def test_a_server_never_sees_a_graph_beside_missing_or_other_weights(bucket, monkeypatch):
    write(f"{bucket}/1", OLD)
    write(f"{bucket}/10", OLD)
    seen = []

    def observed(real):
        def call(*arguments, **options):
            real(*arguments, **options)
            seen.append(read(f"{bucket}/1"))

        return call

    for operation in "copy", "rename", "remove":
        monkeypatch.setattr(tf.io.gfile, operation, observed(getattr(tf.io.gfile, operation)))
    write(f"{bucket}/1", NEW)
    old, new = ({name: text.encode() for name, text in files.items()} for files in (OLD, NEW))
    assert all(files in (old, new) or "saved_model.pb" not in files for files in seen)
    assert seen[0] == read(f"{bucket}/10") == old and seen[-1] == new
    assert sorted(tf.io.gfile.listdir(bucket)) == ["1", "10"]


def test_an_upload_that_fails_leaves_the_old_version(bucket, monkeypatch):
    write(f"{bucket}/1", OLD)
    before, error = read(bucket), tf.errors.UnavailableError(None, None, "The connection broke")
    failing(monkeypatch, "copy", lambda destination: destination.endswith("/2"), error)
    with pytest.raises(OSError, match=f"{bucket}.*The connection broke"):
        write(f"{bucket}/1", NEW)
    assert read(bucket) == before


@pytest.mark.parametrize(
    ("path", "message"), [("absent://bucket/model", "ram://"), (Path("ram://bucket/model"), "as a string")]
)
def test_an_address_that_cannot_be_used_is_refused(path, message, bucket, tmp_path):
    with pytest.raises(ValueError, match=message):
        write(path, NEW)
    assert not list(tmp_path.iterdir())


def test_a_model_is_saved_and_exported_and_nothing_is_overwritten_unasked(bucket):
    model = bl.BayesianModel(
        keras.Sequential([keras.Input((3,)), bl.DenseRank1(2)]), "categorical", samples=4
    )
    expected = model.predict(X)["mean"]
    model.save(f"{bucket}/model.keras")
    np.testing.assert_array_equal(
        keras.models.load_model(f"{bucket}/model.keras").predict(X)["mean"], expected
    )

    model.export(f"{bucket}/serving/1")
    for path, options in (
        (f"{bucket}/serving/1", {}),
        (f"{bucket}/serving", {"overwrite": True}),
        (f"{bucket}/model.keras", {"overwrite": True}),
        (f"{bucket}/model.keras", {"format": "onnx"}),
        (f"{bucket}/serving", {"format": "onnx", "overwrite": True}),
    ):
        with pytest.raises(FileExistsError, match=path):
            model.export(path, **options)
    tf.io.gfile.remove(f"{bucket}/serving/1/saved_model.pb")  # As a kill would leave it.
    model.export(f"{bucket}/serving/1", overwrite=True)
    served = tf.saved_model.load(f"{bucket}/serving/1").signatures["serving_default"]
    np.testing.assert_allclose(served(inputs=X)["mean"], expected, atol=1e-6)

    interpreter = pytest.importorskip("ai_edge_litert.interpreter", reason="needs the extra `litert`")
    model.export(f"{bucket}/model.tflite", "litert")
    run = interpreter.Interpreter(model_content=read(bucket)["model.tflite"]).get_signature_runner()
    np.testing.assert_allclose(run(inputs=X)["mean"], expected, atol=1e-5)


def test_a_stopped_run_resumes_from_the_bucket_and_predict_reads_it(bucket, tmp_path, monkeypatch, capsys):
    np.savez(tmp_path / "rows.npz", x=X, y=(X[:, 0] > 0).astype(int))
    flags = ["run", "--data", "rows.npz", "--method", "deterministic", "--epochs", "3", "--out", bucket]
    write(f"{bucket}/mine", {"notes.txt": "mine"})
    with monkeypatch.context() as patch:  # The machine is lost as it writes its second checkpoint.

        def is_second(destination):
            return any("checkpoints" in file for file in read(bucket))

        failing(patch, "copy", is_second, KeyboardInterrupt())
        assert main(flags) == 130
    write(f"{bucket}/.partial-left", {"0": "by a kill"})

    fetched, download = [], _buckets.download
    monkeypatch.setattr(_buckets, "download", lambda *given: (fetched.extend(given[2]), download(*given)))
    assert main(flags) == 0
    printed, files = capsys.readouterr().out, read(bucket)
    assert "resumes after epoch 1 of 3" in printed and f"{bucket}/report.html" in printed
    assert files["mine/notes.txt"] == b"mine" and "mine/notes.txt" not in fetched
    assert {"report.html", "deterministic/serving/1/saved_model.pb"} <= files.keys()
    assert not [file for file in files if "checkpoints" in file or file.startswith(".")]
    assert "deterministic" in json.loads(files["results.json"])["methods"]

    assert main(["predict", f"{bucket}/deterministic", "rows.npz"]) == 0
    assert len(capsys.readouterr().out.splitlines()) == 1 + len(X)
    assert main([*flags, "--seed", "1"]) == 1
    assert f"error: {bucket} holds a run with other settings" in capsys.readouterr().err
    assert read(bucket) == files


def test_an_unzipped_model_joins_a_folders_other_files(bucket):
    write(f"{bucket}/model", {"notes.txt": "mine"})
    model = bl.BayesianModel(keras.Sequential([keras.Input((3,)), keras.layers.Dense(2)]), "categorical")
    model.save(f"{bucket}/model", zipped=False)
    assert set(read(f"{bucket}/model")) == {"notes.txt", "config.json", "metadata.json", "model.weights.h5"}
