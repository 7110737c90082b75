"""The U-Net, and the example that segments membranes with it."""

import importlib
from pathlib import Path

import keras
import numpy as np
import pytest

import bayesian_layers as bl


def images(*shape):
    return np.random.default_rng(0).normal(size=(*shape, 1)).astype("float32")


@pytest.mark.parametrize("method", ["mfvi", "rank1-cauchy", "mcd-gp", "duq", "dm"])
def test_each_kind_of_method_gives_each_pixel_an_output_at_any_size(method):
    network = bl.models.unet((None, None, 1), 3, filters=(2, 2), method=method)
    for shape in (4, 5, 6), (1, 1, 3):
        outputs = network(images(*shape), training=True)
        assert outputs.shape == (*shape, 3)
        assert np.isfinite(outputs).all()


def test_the_method_reaches_every_kernel():
    network = bl.models.unet((8, 8, 1), 2, filters=(2, 2, 2), method="rank1")
    kinds = [type(layer).__name__ for layer in network.layers if hasattr(layer, "kernel")]
    assert sorted(kinds) == ["Conv2DRank1"] * 10 + ["Conv2DTransposeRank1"] * 2 + ["DenseRank1"]


def test_it_reloads_with_its_size_left_free(tmp_path):
    network, x = bl.models.unet((None, None, 1), 2, filters=(2, 2), method="batch-ensemble"), images(4, 7, 5)
    network.save(tmp_path / "network.keras")
    np.testing.assert_array_equal(keras.saving.load_model(tmp_path / "network.keras")(x), network(x))


@pytest.mark.parametrize(
    ("shape", "filters"), [((8, 8), (2,)), ((8, 8, 1), ()), ((8, 8, 1), 16), ((8, 8, 1), (2, 0))]
)
def test_bad_arguments_are_named(shape, filters):
    with pytest.raises(ValueError, match=r"images of shape|filters"):
        bl.models.unet(shape, 2, filters=filters)


def test_membranes_are_learned_from_a_tenth_of_the_labels(shared_data, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "examples")
    example = importlib.import_module("membranes")
    monkeypatch.setattr(example, "CROP", 16)
    training, validation, test = example.load(shared_data / "membranes.npz")
    validation, test = (example.Slices(*(a[:2, :64, :64] for a in part)) for part in (validation, test))
    model = example.train(example.with_few_labels(training, 0.1, 0), steps=100)
    few = example.with_few_labels(validation, 0.1, 1)
    temperature = bl.calibration.fit_temperature(model, *few).temperature
    found = example.score(model.predict(test.images, verbose=0), test.labels)
    assert found["accuracy"] > 1 - test.labels.mean() + 0.03
    assert found["AUROC"] > 0.75
    weight = (few.labels != example.UNLABELLED).astype("float32")
    weighted = bl.calibration.fit_temperature(model, *validation, sample_weight=weight)
    assert temperature == pytest.approx(weighted.temperature, rel=1e-3)
