"""AugMix's operations against Pillow's, which the paper uses."""

import numpy as np
import pytest
import sklearn.datasets
import tensorflow as tf
from PIL import Image, ImageOps

from bayesian_layers import shift
from bayesian_layers.shift.augmentation import OPERATIONS, apply_operations, augmix_batch

IMAGE = (sklearn.datasets.load_sample_image("flower.jpg")[::12, ::12][:32, :40] * 0.9 + 5).astype(np.uint8)
STRENGTH = 0.3


def affine(*matrix):
    return lambda image: image.transform(
        image.size, Image.Transform.AFFINE, matrix, Image.Resampling.BILINEAR
    )


SHEAR = 0.3 * STRENGTH  # Pillow measures from a pixel's corner and TensorFlow from its centre.
PILLOW = {
    "autocontrast": ImageOps.autocontrast,
    "equalize": ImageOps.equalize,
    "posterize": lambda image: ImageOps.posterize(image, 4 - int(4 * STRENGTH)),
    "solarize": lambda image: ImageOps.solarize(image, 256 - int(256 * STRENGTH)),
    "rotate": lambda image: image.rotate(30 * STRENGTH, Image.Resampling.BILINEAR),
    "shear_x": affine(1, SHEAR, -SHEAR / 2, 0, 1, 0),
    "shear_y": affine(1, 0, 0, SHEAR, 1, -SHEAR / 2),
    "translate_x": affine(1, 0, STRENGTH * 40 / 3, 0, 1, 0),
    "translate_y": affine(1, 0, 0, 0, 1, STRENGTH * 32 / 3),
}


def test_each_operation_matches_pillow_and_none_is_a_test_corruption():
    batch = tf.constant(np.stack([IMAGE] * 10), tf.float32)
    *changed, untouched = apply_operations(
        batch, tf.constant([*range(9), -1]), tf.fill([10], STRENGTH)
    ).numpy()
    np.testing.assert_array_equal(untouched, IMAGE)
    for name, found in zip(OPERATIONS, changed, strict=True):
        expected = np.asarray(PILLOW[name](Image.fromarray(IMAGE)))
        assert np.abs(expected - IMAGE.astype(float)).max() > 10, name
        np.testing.assert_allclose(found[5:-5, 5:-5], expected[5:-5, 5:-5], atol=1, err_msg=name)
    assert not set(OPERATIONS) & set(shift.CORRUPTIONS)


def test_views_differ_by_row_view_and_pass_while_the_clean_image_stays():
    images = np.stack([IMAGE / np.float32(255)] * 6)
    dataset = shift.augmix(tf.data.Dataset.from_tensor_slices((images, np.arange(6))).batch(4), pixel_max=1)
    assert len(dataset) == 2
    (x, y, weight, views), _ = dataset.as_numpy_iterator()
    np.testing.assert_array_equal(x, images[:4])
    assert (y.tolist(), weight.tolist()) == ([0, 1, 2, 3], [1] * 4)
    later = next(dataset.as_numpy_iterator())[3]
    every = np.concatenate([*views.values(), *later.values(), x[:1]])
    assert len(np.unique(every, axis=0)) == 17
    assert 0 <= every.min() <= every.max() <= 1 + 1e-6


def test_a_batch_is_a_function_of_its_seed():
    first, second = (augmix_batch(IMAGE[None], [0], seed=[1, 2])[3] for _ in range(2))
    np.testing.assert_array_equal(first["augmix_1"], second["augmix_1"])


def test_normalised_images_are_refused():
    with pytest.raises(tf.errors.InvalidArgumentError, match="before normalising"):
        augmix_batch(IMAGE[None] - 128.0, [0], seed=[0, 0])
