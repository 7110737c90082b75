"""Corruptions against their definitions, Matplotlib's HSV and TFDS's ImageNet-C code."""

import matplotlib.colors
import numpy as np
import pytest
import scipy.ndimage
import sklearn.datasets
from tensorflow_datasets.image_classification import corruptions as reference

from bayesian_layers.shift import CORRUPTIONS, corrupt

PHOTO = sklearn.datasets.load_sample_image("china.jpg")
SMALL = np.stack([PHOTO[top::12, left::12][:32, :32] for top in (0, 20, 40) for left in (0, 80, 160, 240)])
LARGE = PHOTO[None, 100:324:2, 100:324:2]
GREY = np.full((20, 32, 32, 3), 128, np.uint8)


def distance(a, b):
    return np.abs(a.astype(float) - b).mean()


def test_there_are_the_fifteen_of_the_benchmark():
    assert len(CORRUPTIONS) == 15
    assert all(hasattr(reference, name) for name in CORRUPTIONS)


@pytest.mark.parametrize("name", CORRUPTIONS)
def test_shape_type_and_range_are_kept_and_the_seed_decides(name):
    digits = sklearn.datasets.load_digits().images[:3].astype(np.float32)
    for images, top in [(digits, 16), (SMALL[:2, :20, :, :1], 255), (LARGE, 255), (SMALL[:1] / 255, 1)]:
        before = images.copy()
        changed = corrupt(images, name, 5, pixel_max=top, seed=1)
        assert (changed.shape, changed.dtype) == (images.shape, images.dtype)
        assert 0 <= changed.min() <= changed.max() <= top
        assert distance(changed, images) > top / 255
        np.testing.assert_array_equal(changed, corrupt(images, name, 5, pixel_max=top, seed=1))
        np.testing.assert_array_equal(images, before)


@pytest.mark.parametrize("name", sorted(set(CORRUPTIONS) - {"elastic_transform"}))
def test_the_top_severity_is_worse_than_the_first(name):
    """The elastic constants trade a large affine move for a local ripple, so they are not ordered."""
    assert distance(corrupt(SMALL, name, 5), SMALL) > 1.1 * distance(corrupt(SMALL, name, 1), SMALL)


@pytest.mark.parametrize(
    ("name", "tolerance"), [("contrast", 0.01), ("jpeg_compression", 0.01), ("zoom_blur", 0.1)]
)
@pytest.mark.parametrize("severity", [1, 3, 5])
def test_large_images_match_tfds(name, tolerance, severity):
    expected = getattr(reference, name)(LARGE[0], severity)
    assert (
        distance(corrupt(LARGE, name, severity)[0], expected) < tolerance < distance(LARGE[0], expected) / 3
    )


def test_noise_has_the_published_strength():
    assert corrupt(GREY, "gaussian_noise", 3).std() / 255 == pytest.approx(0.08, rel=0.02)
    assert corrupt(GREY, "shot_noise", 3).std() / 255 == pytest.approx(np.sqrt(0.5 / 100), rel=0.02)
    speckled = corrupt(GREY, "impulse_noise", 4)
    assert [np.mean(speckled == 0), np.mean(speckled == 255)] == pytest.approx([0.025, 0.025], rel=0.1)


def test_brightness_adds_to_the_hsv_value():
    hsv = matplotlib.colors.rgb_to_hsv(SMALL / 255)
    hsv[..., 2] = np.minimum(hsv[..., 2] + 0.2, 1)
    np.testing.assert_allclose(
        corrupt(SMALL, "brightness", 4), 255 * matplotlib.colors.hsv_to_rgb(hsv), atol=0.51
    )


def test_the_widest_small_lens_is_a_three_by_three_box():
    expected = scipy.ndimage.uniform_filter(SMALL.astype(float), 3, mode="mirror", axes=(1, 2))
    np.testing.assert_allclose(corrupt(SMALL, "defocus_blur", 5), expected, atol=0.51)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((SMALL, "rain", 1), "one of the corruptions"),
        ((SMALL, "fog", 0), "from 1 to 5"),
        ((SMALL - 128.0, "fog", 1), "before normalising"),
        ((np.zeros((4, 64)), "fog", 1), "1 or 3"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        corrupt(*arguments)
