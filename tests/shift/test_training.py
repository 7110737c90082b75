"""The penalties against their formulas and in training, and the names of the published sets."""

import keras
import numpy as np
import pytest
import scipy.special
import scipy.stats
import tensorflow as tf
import tensorflow_datasets as tfds

import bayesian_layers as bl
from bayesian_layers import shift
from bayesian_layers.shift.sets import PUBLISHED, published_names


def test_each_penalty_adds_its_formula_to_the_loss(tmp_path):
    random = np.random.default_rng(0)
    images, y = random.random((6, 5, 5, 1), "float32"), np.arange(6) % 3
    outliers = random.normal(size=(3, 5, 5, 1))
    views = shift.augmix(tf.data.Dataset.from_tensors((images, y)), pixel_max=1)
    batch = next(iter(shift.with_outliers(views, tf.data.Dataset.from_tensors(outliers))))
    network = keras.Sequential([keras.Input((5, 5, 1)), keras.layers.Flatten(), keras.layers.Dense(3)])
    model = bl.BayesianModel(network, "categorical")
    model.compile(
        keras.optimizers.SGD(0.0), penalties=[shift.JensenShannonConsistency(), shift.OutlierExposure(0.25)]
    )
    model.save(tmp_path / "model.keras")
    logs = (
        keras.models.load_model(tmp_path / "model.keras")
        .fit(tf.data.Dataset.from_tensors(batch), verbose=0)
        .history
    )
    p = np.stack(
        [scipy.special.softmax(network(x), -1) for x in (images, batch[3]["augmix_1"], batch[3]["augmix_2"])]
    )
    divergence = scipy.stats.entropy(p.mean(0), axis=-1).mean() - scipy.stats.entropy(p, axis=-1).mean()
    exposure = -scipy.special.log_softmax(network(outliers), -1).mean()
    assert divergence > 1e-4
    assert logs["loss"][0] - logs["nll"][0] == pytest.approx(12 * divergence + 0.25 * exposure, abs=1e-5)
    with pytest.raises(ValueError, match=r"Train on `bl\.shift\.augmix"):
        model.fit(images, y, verbose=0)


def test_outlier_exposure_makes_an_ensemble_unsure_of_fresh_outliers(digits):
    x, x_test, y, y_test = digits
    noise = np.random.default_rng(0).random((1200, 64), "float32")
    network = keras.Sequential(
        [keras.Input((64,)), bl.DenseBatchEnsemble(64, activation="relu"), bl.DenseBatchEnsemble(10)]
    )
    model = bl.BayesianModel(network, "categorical")
    model.compile(keras.optimizers.Adam(0.01), penalties=[shift.OutlierExposure()])
    rows, outliers = (tf.data.Dataset.from_tensor_slices(part).batch(64) for part in ((x, y), noise[:1000]))
    model.fit(shift.with_outliers(rows, outliers), epochs=8, verbose=0)
    assert np.mean(model.predict(x_test)["mean"].argmax(-1) == y_test) > 0.9
    assert model.predict(noise[1000:])["confidence"].mean() < 0.25


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_names_are_tfds_configurations(name):
    wanted = {part.removeprefix(f"{name}/") for _, _, part in published_names(name)}
    assert len(wanted) == (15 if name == "mnist_corrupted" else 75)
    assert wanted <= set(tfds.builder_cls(name).builder_configs)


def test_published_sets_ask_tfds_for_each_part(monkeypatch):
    asked = []

    def load(name, **options):
        asked.append((name, options["split"]))
        return tf.data.Dataset.from_tensor_slices((np.full((3, 2, 2, 3), 255, "uint8"), [0, 1, 2]))

    monkeypatch.setattr(tfds, "load", load)
    first = next(shift.published_sets("cifar10_corrupted", preprocess=lambda images: images / 255))
    assert asked == [("cifar10_corrupted/gaussian_noise_1", "test")]
    np.testing.assert_array_equal(next(iter(first.batches))[0], np.ones((3, 2, 2, 3)))
