"""The corruptions of CIFAR-10-C and ImageNet-C (Hendrycks and Dietterich, 2019), for any images."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from bayesian_layers._arguments import require_positive
from bayesian_layers.shift._corruption_types import TYPES

CORRUPTIONS = tuple(TYPES)
"""The names of the 15 corruptions that `corrupt` takes, from `"gaussian_noise"` to `"jpeg_compression"`."""

SEVERITIES = (1, 2, 3, 4, 5)
_LARGEST_SMALL_SIDE = 64


def corrupt(
    images: Any, corruption: str, severity: int, *, pixel_max: float = 255, seed: int | Sequence[int] = 0
) -> np.ndarray:
    """Returns corrupted copies of images, as in CIFAR-10-C and ImageNet-C (Hendrycks and Dietterich, 2019).

    The result has the same shape, type and range, on 256 levels. Images whose shorter side is at most 64
    pixels get CIFAR-10-C's constants, and larger ones ImageNet-C's.

    To compare with papers, use `published_sets`. These corruptions have other random draws, round where
    CIFAR-10-C truncates, and are not saved as JPEG afterwards. Some also differ in their method:

    - `frost` draws needles of ice in place of photographs. This is the largest difference.
    - `fog` uses midpoint displacement at the image's size, in place of diamond-square.
    - `glass_blur` moves all pixels at once, those at the edge too.
    - `motion_blur` and `snow` use a half-Gaussian streak in place of ImageMagick's.
    - `elastic_transform` interpolates once, with lengths in proportion to the image.

    Args:
        images: `[rows, height, width]`, or with a last axis of 1 or 3 channels; from 0 to `pixel_max`.
        corruption: one of `CORRUPTIONS`, such as `"fog"`.
        severity: from 1 to 5.
        pixel_max: the value of a white pixel, such as 255 or 1.
        seed: seeds the random corruptions.
    """
    if corruption not in TYPES:
        raise ValueError(f"Expected one of the corruptions {', '.join(CORRUPTIONS)}; got {corruption!r}.")
    if severity not in SEVERITIES:
        raise ValueError(f"Expected a severity from 1 to 5; got {severity!r}.")
    require_positive(pixel_max=pixel_max)
    images = np.asarray(images)
    x = (images[..., None] if images.ndim == 3 else images).astype(np.float32) / np.float32(pixel_max)
    if x.ndim != 4 or x.shape[-1] not in (1, 3):
        raise ValueError(f"Expected images of shape [rows, height, width, 1 or 3]; got {images.shape}.")
    if not x.size:
        return images.copy()
    if not (x.min() >= 0 and x.max() <= 1 + 1e-6):
        raise ValueError(
            f"Expected pixels from 0 to pixel_max={pixel_max}; got {images.min()} to {images.max()}. "
            "Corrupt images before normalising them."
        )
    kind = TYPES[corruption]
    constants = (kind.small if min(x.shape[1:3]) <= _LARGEST_SMALL_SIDE else kind.large)[int(severity) - 1]
    arguments = [constants] if isinstance(constants, int | float) else constants
    changed = kind.apply(x, np.random.default_rng(seed), *arguments)
    result = np.rint(255 * changed.clip(0, 1)).reshape(images.shape) * pixel_max / 255
    return (result if images.dtype.kind == "f" else np.rint(result)).astype(images.dtype)
