"""Arrays, image folders and text, and the splits made from them."""

import json

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from bayesian_layers.data import DataError, Schema, read_files
from bayesian_layers.data.files import limits
from bayesian_layers.training.networks import preprocess


@pytest.fixture
def npz(tmp_path):
    def save(name="a", **arrays):
        np.savez(tmp_path / name, **arrays)
        return tmp_path / f"{name}.npz"

    return save


def test_splits_are_seeded_disjoint_and_stratified(npz):
    y = np.repeat([0, 1, 2], [150, 49, 1])
    path = npz(x=np.arange(200.0), y=y)
    dataset = read_files(path, seed=3)
    splits = [split.arrays() for split in (dataset.train, dataset.validation, dataset.test)]
    rows = np.concatenate([x[:, 0] for x, _ in splits]).astype(int)
    assert sorted(rows) == list(range(200))
    np.testing.assert_array_equal(np.concatenate([labels for _, labels in splits]), y[rows])
    assert [len(labels) for _, labels in splits] == [140, 20, 40]
    assert abs((splits[2][1] == 1).sum() - 10) <= 1
    assert 2 in splits[0][1]
    assert read_files(path, seed=3).fingerprint == dataset.fingerprint
    assert read_files(path, seed=4).fingerprint != dataset.fingerprint
    assert read_files(npz(x=np.arange(200.0) + 1, y=y), seed=3).fingerprint != dataset.fingerprint


def test_a_pass_holds_every_row_once_in_an_order_set_by_the_seed(npz):
    train = read_files(npz(x=np.arange(50.0), y=np.arange(50) % 2)).train
    passes = tf.data.Dataset.from_tensor_slices([1, 2, 1]).flat_map(lambda s: train.batches(seed=s).batch(99))
    first, second, again = (x[:, 0].tolist() for x, _ in passes.as_numpy_iterator())
    assert first == again != second
    assert sorted(first) == sorted(train.arrays()[0][:, 0])
    assert train.batches().cardinality() == 35
    assert train.batches(8).cardinality() == 5


def test_preprocessing_standardises_the_training_rows(npz):
    x = np.random.default_rng(0).normal([5, -300, 7], [0.1, 40, 0], (100, 3))
    dataset = read_files(npz(x=x, y=x[:, 1] * 2))
    features = np.asarray(preprocess(dataset, dataset.train.arrays()[0]))
    np.testing.assert_allclose(features.mean(axis=0), 0, atol=1e-4)
    np.testing.assert_allclose(features.std(axis=0), [1, 1, 0], atol=1e-4)


def test_digits_are_flat_or_images_and_the_schema_reloads(tmp_path):
    assert read_files().schema.shape == (64,)
    dataset = read_files(wants="image")
    assert dataset.schema.shape == (8, 8, 1)
    dataset.schema.save(tmp_path)
    assert Schema.load(tmp_path) == dataset.schema


def test_bad_arrays_are_refused(npz, tmp_path, monkeypatch):
    x, y = np.full((20, 4, 4, 1), 9, np.uint8), np.arange(20) % 2
    good = npz("good", image=x, label=y)
    for message, arrays in {
        "no array 'image' or 'x'": {"pictures": x},
        "no labels": {"x": x},
        "labels of shape": {"x": x, "y": y[:5]},
        "row 0 holds NaN": {"x": x * np.nan, "y": y},
        "plain arrays": {"x": np.array([{}] * 20), "y": y},
        "label '2' is not in the training data": {"x": x, "label": y + 1},
        "rows of shape": {"x": x[:, :3], "y": y},
        "pixels from 0 to 1,": {"x": x / 255, "y": y},
    }.items():
        with pytest.raises(DataError, match=message):
            read_files(good, test=npz(**arrays))
    with pytest.raises(DataError, match="no file or folder"):
        read_files(tmp_path / "absent.npz")
    monkeypatch.setattr(limits, "ARRAY_BYTES", 100)
    with pytest.raises(DataError, match="the limit is 100"):
        read_files(good)


def fill(root):
    """Flat images of level 50 (dark) and 200 (light), in many modes and sizes."""
    for name, level in (("dark", 50), ("light", 200)):
        (root / name).mkdir(parents=True)
        for i, mode in enumerate(["L", "RGB", "RGBA", "P", "CMYK", "LA"]):
            image = Image.new("L", (10 + 3 * i, 20 - i), level).convert(mode)
            image.save(root / name / f"{i}.{'JPG' if mode == 'CMYK' else 'png'}")
        Image.fromarray(np.full((9, 9), level * 257, np.uint16)).save(root / name / "deep.png")
    return root


def test_image_folders_of_mixed_sizes_and_modes(tmp_path):
    (fill(tmp_path) / "dark" / ".DS_Store").write_text("")
    (tmp_path / "notes.txt").write_text("")
    dataset = read_files(tmp_path, test=tmp_path, image_size=12)
    x, y = dataset.test.arrays()
    assert (x.shape, dataset.class_names) == ((14, 12, 12, 3), ("dark", "light"))
    assert np.abs(x - np.where(y, 200, 50)[:, None, None, None]).max() <= 2
    assert any("'notes.txt'" in note for note in dataset.notes)
    cut = tmp_path / "light" / "0.png"
    cut.write_bytes(cut.read_bytes()[:45])
    with pytest.raises(DataError, match=r"0\.png is not a readable image"):
        read_files(tmp_path)


def test_train_and_test_folders_are_splits_not_classes(tmp_path):
    fill(tmp_path / "train"), fill(tmp_path / "test")
    dataset = read_files(tmp_path)
    assert (dataset.class_names, dataset.test.rows, dataset.train.rows) == (("dark", "light"), 14, 13)


def test_outlying_images_are_turned_upright_and_put_on_the_models_scale(tmp_path):
    pixels = np.zeros((8, 8), np.uint8)
    pixels[0] = 255
    exif = Image.Exif()
    exif[0x0112] = 3  # Upside down.
    Image.fromarray(pixels).save(tmp_path / "a.png", exif=exif)
    x, _ = read_files(wants="image", ood=tmp_path).ood.arrays()
    np.testing.assert_allclose(x[0, ..., 0], pixels[::-1] / 255 * 16, rtol=1e-6)


def test_out_of_scope_text_is_never_a_class(tmp_path):
    rows = [[f"café {i}", "ab"[i % 2]] for i in range(20)]
    outside = [["what is love", "oos"]]
    content = {"train": rows + outside, "val": rows[:3], "test": rows[:5], "oos_test": outside}
    (tmp_path / "a.json").write_text(json.dumps(content | {"oos_train": outside}))
    dataset = read_files(tmp_path / "a.json", wants="text")
    assert dataset.class_names == ("a", "b")
    assert [s.rows for s in (dataset.train, dataset.validation, dataset.test)] == [20, 3, 5]
    assert list(dataset.ood.arrays()[0]) == ["what is love"]
    assert next(iter(dataset.test.batches()))[0].numpy().decode() == "café 0"
    with pytest.raises(DataError, match="--model bert"):
        read_files(tmp_path / "a.json")


def test_text_from_a_table(tmp_path):
    texts = [f'Order {i}; "late", again\nand cold' for i in range(30)]
    lines = [f'{i},"{text.replace(chr(34), chr(34) * 2)}",{"ab"[i % 2]}' for i, text in enumerate(texts)]
    (tmp_path / "a.csv").write_text("\n".join(["id,review,mood", *lines]))
    dataset = read_files(tmp_path / "a.csv", test=tmp_path / "a.csv", wants="text")
    assert list(dataset.test.arrays()[0]) == texts


def test_clinc_has_its_published_sizes(shared_data):
    dataset = read_files(shared_data / "clinc150.json", wants="text")
    sizes = [split.rows for split in (dataset.train, dataset.validation, dataset.test, dataset.ood)]
    assert (sizes, dataset.num_outputs) == ([15000, 2999, 4500, 1000], 150)  # One is a training row.
