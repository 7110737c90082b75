"""Damaged copies of the reference's images. They show how the model's errors grow away from its data."""

from collections.abc import Callable

import numpy as np
import scipy.ndimage

Random = np.random.Generator
Kind = Callable[[np.ndarray, float, Random], np.ndarray]

STRENGTHS = (0.2, 0.4, 0.6, 0.8, 1.0)


def _noise(image: np.ndarray, strength: float, random: Random) -> np.ndarray:
    return image + 1.2 * strength * image.std() * random.standard_normal(image.shape)


def _blur(image: np.ndarray, strength: float, random: Random) -> np.ndarray:
    return scipy.ndimage.gaussian_filter(image, 0.07 * strength * min(image.shape[:2]), axes=(0, 1))


def _fade(image: np.ndarray, strength: float, random: Random) -> np.ndarray:
    return image + 0.9 * strength * (image.mean() - image)


def _move(image: np.ndarray, strength: float, random: Random) -> np.ndarray:
    angle = random.uniform(0, 2 * np.pi)
    steps = 0.3 * strength * np.array(image.shape[:2]) * [np.sin(angle), np.cos(angle)]
    return scipy.ndimage.shift(image, (*steps, 0), order=0, mode="nearest")


def _bend(image: np.ndarray, strength: float, random: Random) -> np.ndarray:
    size = np.array(image.shape[:2])
    field = scipy.ndimage.zoom(random.standard_normal((2, 3, 3)), (1, *size / 3), order=1)
    places = np.indices(image.shape[:2]) + 0.25 * strength * size[:, None, None] * field
    channels = np.moveaxis(image, -1, 0)
    return np.stack([scipy.ndimage.map_coordinates(c, places, order=1, mode="nearest") for c in channels], -1)


KINDS: tuple[Kind, ...] = (_noise, _blur, _fade, _move, _bend)


def damaged(images: np.ndarray, kind: Kind, strength: float, random: Random) -> np.ndarray:
    """`[rows, height, width, channels]`, within their own range of values."""
    changed = [kind(image.astype(np.float32), strength, random) for image in images]
    return np.clip(changed, images.min(), images.max()).astype(images.dtype)
