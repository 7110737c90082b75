"""Image files that are decoded only as they are read, so that a large folder is never in memory."""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from bayesian_layers.data.files import limits
from bayesian_layers.data.rows import ArrayRows, hash_columns

if TYPE_CHECKING:
    import tensorflow as tf


def resized(pixels: Any, size: Sequence[int]) -> tf.Tensor:
    """The one way in which photos reach a backbone's size, in Python and in an export. White is 255."""
    import tensorflow as tf

    if tuple(pixels.shape[-3:-1]) == tuple(size):
        return tf.cast(pixels, tf.float32)
    return tf.clip_by_value(tf.image.resize(pixels, list(size), "bicubic", antialias=True), 0, 255)


def for_backbone(rgb: Any, shape: Sequence[int], pixel_max: float) -> tf.Tensor:
    """A decoded file, as a backbone's model takes it: float32 `shape`, from 0 to `pixel_max`."""
    import tensorflow as tf

    pixels = resized(rgb, shape[:2]) * (pixel_max / 255)
    return pixels if shape[2] == 3 else tf.image.rgb_to_grayscale(pixels)


@dataclasses.dataclass(frozen=True)
class Photos:
    """Stands for an array `[files, *size]`. Indexing picks files, and `np.asarray` decodes them."""

    paths: np.ndarray
    size: tuple[int, int, int]
    decode: Callable[[Any], Any]
    dtype: Any = np.uint8

    @staticmethod
    def joined(parts: Sequence[Photos]) -> Photos:
        return dataclasses.replace(parts[0], paths=np.concatenate([part.paths for part in parts]))

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self), *self.size

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, rows: Any) -> Photos:
        return dataclasses.replace(self, paths=self.paths[rows])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return self.decoded("A batch").astype(dtype or self.dtype, copy=False)

    def decoded(self, name: str) -> np.ndarray:
        size = np.prod(self.shape, dtype=float) * np.dtype(self.dtype).itemsize
        fix = "Use fewer images or a smaller --image-size."
        limits.check_size(limits.ARRAY_BYTES, size, "bytes of pixels", name, fix)
        pixels = np.empty(self.shape, self.dtype)
        for row, path in enumerate(self.paths):
            pixels[row] = self.decode(path)
        return pixels


class PhotoRows(ArrayRows):
    """Rows whose `x` is `Photos`."""

    x: Any

    @classmethod
    def joined(cls, parts: Sequence[Any]) -> Self:
        photos: Any = Photos.joined([part.x for part in parts])
        return cls(photos, np.concatenate([part.y for part in parts]))

    def hashes(self) -> np.ndarray:
        digests = [hashlib.sha256(path.read_bytes()).hexdigest() for path in self.x.paths]
        return hash_columns([np.array(digests, object), self.y])

    def gather(self, rows: tf.Tensor) -> Any:
        import tensorflow as tf

        pixels = tf.numpy_function(lambda some: np.asarray(self.x[some], np.float32), [rows], tf.float32)
        return tf.ensure_shape(pixels, [rows.shape[0], *self.x.size]), tf.gather(self.y, rows)

    def arrays(self, limit: int | None = None) -> tuple[np.ndarray, np.ndarray]:
        return np.asarray(self.x[:limit], np.float32), self.y[:limit]

    def digest(self) -> bytes:
        digest = hashlib.sha256(self.y.tobytes())
        for path in self.x.paths:
            digest.update(hashlib.sha256(path.read_bytes()).digest())
        return digest.digest()
