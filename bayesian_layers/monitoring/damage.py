"""Damaged copies of the reference's images. They show how the model's errors grow away from its data."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.ndimage
import tensorflow as tf

from bayesian_layers.monitoring.pieces import Piece

Random = np.random.Generator
Kind = Callable[[np.ndarray, float, Random], np.ndarray]

STRENGTHS = (0.2, 0.4, 0.6, 0.8, 1.0)
_MOST_IMAGES, _MOST_PIXELS = 2000, 2**25
_SHORTEST_SIDE = 8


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


class Sample:
    """A bounded random sample of the reference's inputs, while they may be images of one size.

    Attributes:
        rows: the number of each sampled row in the reference.
    """

    def __init__(self, random: Random) -> None:
        self._random, self._seen = random, 0
        self._keys = np.zeros(0)
        self.rows = np.zeros(0, int)
        self.inputs: Any = None
        self._is_possible = True

    def add(self, piece: Piece) -> None:
        new = piece.inputs
        self._is_possible &= tf.is_tensor(new) and (new.dtype.is_floating or new.dtype == tf.uint8)
        self._is_possible = self._is_possible and (
            self.inputs is None or new.shape[1:] == self.inputs.shape[1:]
        )
        if not self._is_possible:
            self.inputs = None
            return
        inputs = new.numpy() if self.inputs is None else np.concatenate([self.inputs, new])
        keys = np.append(self._keys, self._random.uniform(size=len(new)))
        rows, self._seen = np.append(self.rows, self._seen + np.arange(len(new))), self._seen + len(new)
        kept = np.argsort(keys)[: min(_MOST_IMAGES, _MOST_PIXELS // inputs[0].size + 1)]
        self.inputs, self._keys, self.rows = inputs[kept], keys[kept], rows[kept]

    def image_shape(self) -> tuple[int, int, int] | None:
        """Height, width and channels, if neighbours are alike as in a picture, even a flattened one."""
        if self.inputs is None or len(shape := self.inputs.shape[1:]) not in (1, 2, 3):
            return None
        if len(shape) == 3:
            return shape if min(shape[:2]) >= _SHORTEST_SIDE and shape[2] <= 4 else None
        channels = 3 if len(shape) == 1 and math.isqrt(shape[0]) ** 2 != shape[0] else 1
        height, width = shape if len(shape) == 2 else [math.isqrt(shape[0] // channels)] * 2
        if height * width * channels != math.prod(shape) or min(height, width) < _SHORTEST_SIDE:
            return None
        images = self.inputs[:500].reshape(-1, height, width, channels).astype(np.float32)
        images = images - images.mean(0)
        down, across, far = (
            np.mean(images * np.roll(images, step, axis)) / max(images.var(), 1e-30)
            for step, axis in ((1, 1), (1, 2), (width // 2, 2))
        )
        return (height, width, channels) if min(down, across) > max(far, 0) + 0.2 else None
