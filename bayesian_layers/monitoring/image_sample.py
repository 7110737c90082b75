"""Keeps some of the reference's inputs while it is read, and tells whether they are images."""

import math
from typing import Any

import numpy as np
import tensorflow as tf

from bayesian_layers.monitoring.pieces import Piece

_MOST_IMAGES, _MOST_PIXELS = 2000, 2**25
_SHORTEST_SIDE = 8


class ImageSample:
    """A bounded random sample of the reference's inputs, while they may be images of one size.

    Attributes:
        rows: the number of each sampled row in the reference.
    """

    def __init__(self, random: np.random.Generator) -> None:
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
