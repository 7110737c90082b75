import csv
import io
import json
import sys
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from bayesian_layers.data import read_files
from bayesian_layers.data.files import images
from bayesian_layers.experiments.cli import main
from bayesian_layers.experiments.reproduce import figures_only, reproduction
from bayesian_layers.experiments.reproduce.protocol import read_protocol
from bayesian_layers.models.backbones.backbone import ImageBackbone
from tests.traces import traces


def write_photos(folder, x, y):
    for number, (pixels, label) in enumerate(zip(x, y, strict=True)):
        (folder / f"class {label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / f"class {label}" / f"{number}.png")
    return str(folder)


def test_a_folder_of_photos_becomes_a_served_model_that_flags_foreign_ones(
    hub, shared_data, tmp_path, capsys
):
    """With ResNet-18 at 128 pixels, to save time. At 80 it misses about a third of the digits."""
    cifar, digits = np.load(shared_data / "cifar10_train_0.npz"), np.load(shared_data / "mnist_test.npz")
    rows = np.concatenate([np.flatnonzero(cifar["label"] == label)[:40] for label in (1, 6, 7, 8)])
    photos = write_photos(tmp_path / "photos", cifar["image"][rows], cifar["label"][rows])
    foreign = write_photos(tmp_path / "foreign", digits["image"][:20, ..., 0], [0] * 20)
    flags = ["--pretrained", "timm/resnet18.a1_in1k", "--image-size", "128", "--method", "laplace"]
    flags += ["--export", "litert,onnx", "--epochs", "40"]
    assert main(["run", "--data", photos, "--ood", foreign, *flags, "--out", str(tmp_path / "run")]) == 0
    scores = json.loads((tmp_path / "run/laplace/scores.json").read_text())
    assert scores["test"]["accuracy"] > 0.75 and scores["test"]["nll"] < 0.6
    assert scores["flagged"]["ood"] > 0.8 and scores["flagged"]["test"] < 0.2

    capsys.readouterr()
    assert main(["predict", str(tmp_path / "run/laplace"), foreign]) == 0
    printed = list(csv.DictReader(io.StringIO(capsys.readouterr().out)))
    serve = tf.saved_model.load(str(tmp_path / "run/laplace/serving/1")).signatures["image_bytes"]
    served = serve(
        image_bytes=tf.constant([(tmp_path / "foreign" / r["file"]).read_bytes() for r in printed])
    )
    np.testing.assert_allclose(served["ood_score"], [float(row["ood_score"]) for row in printed], atol=1e-4)
    assert all((tmp_path / "run/laplace" / name).exists() for name in ("model.tflite", "model.onnx"))
    assert np.mean(served["is_ood"]) > 0.8


def test_methods_share_the_features_of_grey_arrays_under_shift(tiny_vit, pictures, tmp_path, cache):
    np.savez(tmp_path / "grey.npz", image=pictures[0][..., :1] / 255, label=pictures[1] == 0)
    flags = ["--pretrained", tiny_vit, "--method", "deterministic,temperature", "--epochs", "2"]
    flags += ["--shift", "rotation", "--conformal", "0.5", "--out", str(tmp_path / "run")]
    assert main(["run", "--data", str(tmp_path / "grey.npz"), *flags]) == 0
    plain, tempered = json.loads((tmp_path / "run/results.json").read_text())["methods"].values()
    assert plain["shift"]["accuracy"] == tempered["shift"]["accuracy"]
    assert plain["parameters"] == 12 * 2 + 2 and "conformal" in tempered
    assert len(list(cache.iterdir())) == 1


def test_lora_trains_on_streamed_photos_from_a_linear_probe(tiny_vit, pictures, tmp_path, capsys):
    photos, out = write_photos(tmp_path / "photos", *pictures), tmp_path / "run"
    flags = ["--pretrained", tiny_vit, "--method", "lora-ensemble", "--ensemble-size", "2", "--crop-and-flip"]
    assert main(["run", "--data", photos, *flags, "--epochs", "1", "--out", str(out)]) == 0
    capsys.readouterr()
    assert main(["predict", str(out / "lora-ensemble"), photos]) == 0
    printed = list(csv.DictReader(io.StringIO(capsys.readouterr().out)))
    assert np.mean([row["file"].startswith(row["prediction"]) for row in printed]) > 0.8
    assert "is_ood" in printed[0]
    assert "image_bytes" in tf.saved_model.load(str(out / "lora-ensemble/serving/1")).signatures


def test_a_column_of_text_takes_a_text_backbone(tiny_distilbert, tiny_vit, tmp_path, capsys):
    table, words = tmp_path / "t.csv", ["aaa a aa", "zz zzz z"]
    lines = [f"{words[i % 2]} {'b' * (i % 7)},k{i % 2}" for i in range(40)]
    table.write_text("\n".join(["note,kind", *lines, "👍,k0", ",k0"]), encoding="utf-8")
    run = ["run", "--data", str(table), "--text-column", "note", "--out", str(tmp_path / "run")]
    assert main([*run, "--pretrained", tiny_vit]) == 1
    assert "takes image data; got text" in capsys.readouterr().err
    assert main([*run, "--pretrained", tiny_distilbert, "--method", "deterministic", "--export", "onnx"]) == 0
    said = capsys.readouterr().out
    assert "Left out 2 of 42 texts" in said and "has no model.onnx" in said
    assert main(["predict", str(tmp_path / "run/deterministic"), str(table)]) == 0
    printed = list(csv.DictReader(io.StringIO(capsys.readouterr().out)))
    assert [row["prediction"] for row in printed[:40]] == ["k0", "k1"] * 20
    assert [row["is_ood"] for row in printed[40:]] == ["True", "True"]
    marks = {"text": "zz zzz z bbb", "encoder": tiny_distilbert, "table": tmp_path, "Python": sys.prefix}
    assert traces(tmp_path / "run", marks) == {}


def test_another_class_makes_a_new_version_from_the_new_photos_alone(tiny_vit, pictures, tmp_path, capsys):
    (x, y), out = pictures, tmp_path / "run"
    photos = write_photos(tmp_path / "photos", x[y > 0], y[y > 0])
    (tmp_path / "photos/class 1/Thumbs.db").write_text("")
    run = ["run", "--pretrained", tiny_vit, "--method", "deterministic", "--epochs", "20", "--out", str(out)]
    assert main([*run, "--data", photos]) == 0
    assert "Thumbs.db" in capsys.readouterr().out
    assert main([*run, "--data", write_photos(tmp_path / "unrelated", 255 - x, y)]) == 1
    write_photos(tmp_path / "photos", x[y == 0], y[y == 0])
    with mock.patch.object(
        ImageBackbone, "_prepared", autospec=True, side_effect=ImageBackbone._prepared
    ) as seen:
        assert main([*run, "--data", photos]) == 0
    batches = [call.args[1] for call in seen.call_args_list if not tf.is_symbolic_tensor(call.args[1])]
    assert 20 <= sum(map(len, batches)) < 30  # A few rows go through the model as it is built.
    assert "Compared with version 1, on the 40 rows" in " ".join(capsys.readouterr().out.split())
    old, new = (json.loads((run / "results.json").read_text()) for run in (out / "versions/1", out))
    assert [results["data"]["rows"] for results in (old, new)] == [{"train": n, "test": n} for n in (40, 60)]
    before = new["methods"]["deterministic"]["last_version"]["nll"]["old"]
    assert before == pytest.approx(old["methods"]["deterministic"]["test"]["nll"], abs=1e-4)
    photo = tf.constant([(tmp_path / "photos/class 2/1.png").read_bytes()])
    for version in 1, 2:
        serve = tf.saved_model.load(str(out / f"deterministic/serving/{version}")).signatures["image_bytes"]
        answers = serve(image_bytes=photo)
        assert answers["mean"].shape == (1, version + 1) and answers["prediction"][0] == b"class 2"
    whole = {path: path.read_bytes() for path in (out / "run.json", out / "deterministic/held_out.json")}
    for path, content in whole.items():
        path.write_bytes(content[:20])
    assert main([*run, "--data", photos]) == 0
    assert {path: path.read_bytes() for path in whole} == whole


def test_a_folder_is_decoded_a_batch_at_a_time(pictures, tmp_path, monkeypatch):
    decode, calls, folder = images.read_rgb, [], write_photos(tmp_path, *pictures)
    dataset = read_files([folder, folder], backbone_size=lambda: (1000, 1000))
    monkeypatch.setattr(images, "read_rgb", lambda *a: calls.append(a) or decode(*a))
    assert dataset.train.rows == 84 and not calls
    x, y = dataset.train.arrays(2)
    assert len(calls) == 2 and x.shape == (2, 1000, 1000, 3)
    np.testing.assert_array_equal(x.mean((1, 2)).argmax(1), y)
    np.testing.assert_array_equal(next(iter(dataset.train.batches(2)))[0], x)


@pytest.mark.parametrize("is_folder", [True, False])
def test_without_the_extra_one_line_says_what_to_install(is_folder, pictures, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "keras_hub", None)
    np.savez(tmp_path / "a.npz", image=pictures[0], label=pictures[1])
    data = write_photos(tmp_path / "photos", *pictures) if is_folder else str(tmp_path / "a.npz")
    assert main(["run", "--data", data, "--pretrained", "a/b", "--out", str(tmp_path / "run")]) == 1
    error = capsys.readouterr().err
    assert error.count("\n") == 1 and "pip install 'bayesian-layers[hub]'" in error
    assert not (tmp_path / "run").exists()


def test_the_experiment_with_few_labels_validates_within_them(tiny_vit, pictures, tmp_path, monkeypatch):
    protocol = read_protocol("few-labels") | {"splits": 1, "settings": {"pretrained": tiny_vit, "epochs": 1}}
    for source in protocol["sets"]["10-a-class"]["sources"].values():
        np.savez(tmp_path / source["files"][0], image=pictures[0], label=pictures[1])
        source["rows"] = 50
    trained, train = [], figures_only.train
    monkeypatch.setattr(reproduction, "read_protocol", lambda name: protocol)
    monkeypatch.setattr(figures_only, "train", lambda *a, **k: trained.append(train(*a, **k)) or trained[-1])
    reproduction.reproduce(
        "few-labels", data=[tmp_path], only=["10-a-class", "gp"], out=str(tmp_path / "out")
    )
    dataset = trained[0].dataset
    assert [np.bincount(s.targets()).tolist() for s in (dataset.train, dataset.validation)] == [
        [8] * 3,
        [2] * 3,
    ]
    summary = json.loads((tmp_path / "out/few-labels.json").read_text())
    assert dataset.test.rows == 50 and summary["sets"]["10-a-class"]["rows"]["gp"]["figures"]["AUROC"] == {
        "mean": 0.5
    }
