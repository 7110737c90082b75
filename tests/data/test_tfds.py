"""TensorFlow Datasets by name, on small sets built here."""

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_datasets as tfds

from bayesian_layers.data import ArrayRows, DataError, read_files, read_test_rows


@pytest.fixture(scope="module", autouse=True)
def local_sets(tmp_path_factory):
    parity = tfds.features.ClassLabel(names=["even", "odd"])

    def images(levels, side):
        return [{"image": np.full((side(i), 6, 3), i, np.uint8), "label": i % 2} for i in levels]

    def register(name, features, keys, ordered=False, **splits):
        class Builder(tfds.core.GeneratorBasedBuilder, skip_registration=True):
            VERSION = tfds.core.Version("1.0.0")

            def _info(self):
                return tfds.core.DatasetInfo(
                    builder=self,
                    features=tfds.features.FeaturesDict(features),
                    supervised_keys=keys,
                    disable_shuffling=ordered,
                )

            def _split_generators(self, manager):
                return {split: self._generate_examples(rows) for split, rows in splits.items()}

            def _generate_examples(self, rows):
                yield from enumerate(rows)

        Builder.name = name
        Builder(data_dir=folder).download_and_prepare()

    folder = tmp_path_factory.mktemp("tfds")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tensorflow_datasets.core.utils.gcs_utils._is_gcs_disabled", True)
        patch.setattr("tensorflow_datasets.core.constants.DATA_DIR", str(folder))
        register(
            "toy_images",
            {"image": tfds.features.Image(shape=(None, None, 3)), "label": parity},
            ("image", "label"),
            train=images(range(50), lambda i: 4 + i % 3),
            test=images(range(100, 107), lambda i: 5),
        )
        register(
            "toy_sorted",
            {"image": tfds.features.Image(shape=(6, 6, 3)), "label": parity},
            ("image", "label"),
            ordered=True,
            train=images([*range(0, 20, 2), *range(1, 20, 2)], lambda i: 6),
        )
        register(
            "toy_text",
            {"text": tfds.features.Text(), "label": parity},
            ("text", "label"),
            train=[{"text": f"café {i}", "label": i % 2} for i in range(20)],
            test=[{"text": "hidden", "label": -1}],
        )
        register(
            "toy_table",
            {"features": {"size": np.float32, "kind": parity}, "cost": np.float32},
            ("features", "cost"),
            train=[{"features": {"size": i, "kind": i % 2}, "cost": i / 2} for i in range(20)],
        )
        yield


def levels(split, **options):
    x, y = next(split.batches(99, **options).as_numpy_iterator())
    found = x.mean(axis=(1, 2, 3)).round().astype(int)
    np.testing.assert_array_equal(y, found % 2)
    return found.tolist()


def test_images_are_streamed_resized_and_split():
    dataset = read_files("toy_images", image_size=8, ood="toy_images@test[:3]")
    assert not isinstance(dataset.train, ArrayRows)
    assert (dataset.class_names, dataset.schema.shape) == (("even", "odd"), (8, 8, 3))
    assert (dataset.train.rows, dataset.validation.rows, dataset.ood.rows) == (45, 5, 3)
    assert sorted(levels(dataset.train) + levels(dataset.validation)) == list(range(50))
    assert sorted(levels(dataset.test)) == list(range(100, 107))
    assert levels(read_test_rows(dataset, "toy_images")) == levels(dataset.test)
    seeds = tf.data.Dataset.from_tensor_slices([1, 2, 1])
    passes = seeds.flat_map(lambda seed: dataset.train.batches(99, seed=seed))
    first, second, again = (x[:, 0, 0, 0].tolist() for x, _ in passes.as_numpy_iterator())
    assert first == again != second


def test_joined_sets_keep_their_labels():
    dataset = read_files(["toy_images@train", "toy_images@test"], image_size=8)
    found = levels(dataset.train) + levels(dataset.validation) + levels(dataset.test)
    assert sorted(found) == [*range(50), *range(100, 107)]


def test_text_with_a_hidden_test_set_gets_a_seeded_one():
    dataset = read_files("toy_text", wants="text")
    x, y = dataset.test.arrays()
    assert [int(text.removeprefix("café ")) % 2 for text in x] == list(y)
    assert len(y) == 4


def test_named_features_are_a_table():
    x, y = read_files("toy_table").train.arrays()
    np.testing.assert_array_equal(x["numbers"], 2 * y)
    assert list(x["categories"][:, 0]) == [("even", "odd")[int(2 * v) % 2] for v in y[:, 0]]


def test_no_run_of_rows_is_held_out_from_a_set_stored_in_order():
    with pytest.raises(DataError, match="stored in order"):
        read_files("toy_sorted")


def test_unknown_names_and_splits():
    with pytest.raises(DataError, match="no split 'dev'"):
        read_files("toy_images@dev")
    with pytest.raises(DataError, match="not a file, a folder"):
        read_files("toy_absent")
