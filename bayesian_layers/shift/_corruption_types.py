"""The 15 corruptions of Hendrycks and Dietterich (2019), with their published constants.

Each function takes a float batch in [0, 1], a generator, and one severity's constants. `small` lists those of
CIFAR-10-C and `large` those of ImageNet-C, from severity 1 to 5.
"""

import io
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.ndimage
from numpy.random import Generator
from PIL import Image

from bayesian_layers.shift import _imaging


class CorruptionType(NamedTuple):
    apply: Callable[..., np.ndarray]
    small: Sequence[Any]
    large: Sequence[Any]


TYPES: dict[str, CorruptionType] = {}


def _constants(small: Sequence[Any], large: Sequence[Any]) -> Callable[[Callable[..., np.ndarray]], None]:
    def add(apply: Callable[..., np.ndarray]) -> None:
        TYPES[apply.__name__] = CorruptionType(apply, small, large)

    return add


@_constants([0.04, 0.06, 0.08, 0.09, 0.10], [0.08, 0.12, 0.18, 0.26, 0.38])
def gaussian_noise(x: np.ndarray, random: Generator, sigma: float) -> np.ndarray:
    return random.normal(x, sigma)


@_constants([500, 250, 100, 75, 50], [60, 25, 12, 5, 3])
def shot_noise(x: np.ndarray, random: Generator, photons: int) -> np.ndarray:
    return random.poisson(photons * x) / photons


@_constants([0.01, 0.02, 0.03, 0.05, 0.07], [0.03, 0.06, 0.09, 0.17, 0.27])
def impulse_noise(x: np.ndarray, random: Generator, share: float) -> np.ndarray:
    chance = random.random(x.shape)
    return np.where(chance < share, chance < share / 2, x)


@_constants(
    [(0.3, 0.4), (0.4, 0.5), (0.5, 0.6), (1, 0.2), (1.5, 0.1)],
    [(3, 0.1), (4, 0.5), (6, 0.5), (8, 0.5), (10, 0.5)],
)
def defocus_blur(x: np.ndarray, random: Generator, radius: float, softness: float) -> np.ndarray:
    offsets = np.arange(-int(radius) - 1, int(radius) + 2)
    disc = (np.hypot(offsets[:, None], offsets) <= radius).astype(float)
    lens = scipy.ndimage.gaussian_filter(disc, softness, radius=1, mode="constant")
    return scipy.ndimage.correlate(x, lens[None, :, :, None] / lens.sum(), mode="mirror")


@_constants(
    [(0.05, 1, 1), (0.25, 1, 1), (0.4, 1, 1), (0.25, 1, 2), (0.4, 1, 2)],
    [(0.7, 1, 2), (0.9, 2, 1), (1, 2, 3), (1.1, 3, 2), (1.5, 4, 2)],
)
def glass_blur(x: np.ndarray, random: Generator, sigma: float, reach: int, passes: int) -> np.ndarray:
    x = _imaging.blur(x, sigma)
    for _ in range(passes):
        places = np.indices(x.shape[1:3])[:, None] + random.integers(-reach, reach, (2, *x.shape[:3]))
        x = _imaging.pixels_at(x, *places)
    return _imaging.blur(x, sigma)


@_constants([(6, 1), (6, 1.5), (6, 2), (8, 2), (9, 2.5)], [(10, 3), (15, 5), (15, 8), (15, 12), (20, 15)])
def motion_blur(x: np.ndarray, random: Generator, radius: int, sigma: float) -> np.ndarray:
    return _imaging.streak(x, radius, sigma, random.uniform(-45, 45, len(x)))


@_constants(
    [(1.06, 0.01), (1.11, 0.01), (1.16, 0.01), (1.21, 0.01), (1.26, 0.01)],
    [(1.11, 0.01), (1.16, 0.01), (1.21, 0.02), (1.26, 0.02), (1.31, 0.03)],
)
def zoom_blur(x: np.ndarray, random: Generator, stop: float, step: float) -> np.ndarray:
    factors = np.arange(1, stop, step)
    return sum((_imaging.zoom(x, factor) for factor in factors), x) / (len(factors) + 1)


@_constants(
    [
        ((0.1, 0.2), 1, 0.6, (8, 3), 0.05),
        ((0.1, 0.2), 1, 0.5, (10, 4), 0.1),
        ((0.15, 0.3), 1.75, 0.55, (10, 4), 0.1),
        ((0.25, 0.3), 2.25, 0.6, (12, 6), 0.15),
        ((0.3, 0.3), 1.25, 0.65, (14, 12), 0.2),
    ],
    [
        ((0.1, 0.3), 3, 0.5, (10, 4), 0.2),
        ((0.2, 0.3), 2, 0.5, (12, 4), 0.3),
        ((0.55, 0.3), 4, 0.9, (12, 8), 0.3),
        ((0.55, 0.3), 4.5, 0.85, (12, 8), 0.35),
        ((0.55, 0.3), 2.5, 0.85, (12, 12), 0.45),
    ],
)
def snow(
    x: np.ndarray,
    random: Generator,
    density: tuple[float, float],
    flake_size: float,
    threshold: float,
    fall: tuple[int, float],
    haze: float,
) -> np.ndarray:
    field = _imaging.zoom(random.normal(*density, (*x.shape[:3], 1)), flake_size)
    flakes = _imaging.streak(
        field.clip(0, 1) * (field >= threshold), *fall, random.uniform(-135, -45, len(x))
    )
    whitened = np.maximum(x, 1.5 * _imaging.luma(x) + 0.5)
    return x + haze * (whitened - x) + flakes + flakes[:, ::-1, ::-1]


@_constants(
    [(1, 0.2), (1, 0.3), (0.9, 0.4), (0.85, 0.4), (0.75, 0.45)],
    [(1, 0.4), (0.8, 0.6), (0.7, 0.7), (0.65, 0.7), (0.6, 0.75)],
)
def frost(x: np.ndarray, random: Generator, scene: float, ice: float) -> np.ndarray:
    """The published sets blend in photographs; this draws needles of ice on a cloudy pane."""
    length = max(2, min(x.shape[1:3]) // 16)
    pane = 0.3 + 0.45 * _imaging.clouds(x.shape, 1.3, random)
    for _ in range(3):
        seeds = (random.random(pane.shape) < 0.1 / length).astype(np.float32)
        pane += 0.6 * length * _imaging.streak(seeds, length, length, random.uniform(0, 360, len(x)))
    tinted = pane.clip(0, 1) * [0.85, 0.93, 1.0]
    return scene * x + ice * (tinted if x.shape[-1] == 3 else _imaging.luma(tinted))


@_constants(
    [(0.2, 3), (0.5, 3), (0.75, 2.5), (1, 2), (1.5, 1.75)],
    [(1.5, 2), (2, 2), (2.5, 1.7), (2.5, 1.5), (3, 1.4)],
)
def fog(x: np.ndarray, random: Generator, depth: float, decay: float) -> np.ndarray:
    peak = x.max((1, 2, 3), keepdims=True)
    return (x + depth * _imaging.clouds(x.shape, decay, random)) * peak / (peak + depth)


@_constants([0.05, 0.1, 0.15, 0.2, 0.3], [0.1, 0.2, 0.3, 0.4, 0.5])
def brightness(x: np.ndarray, random: Generator, gain: float) -> np.ndarray:
    """Raises HSV's value, the largest channel; hue and saturation are the ratios to it, and stay."""
    value = x.max(-1, keepdims=True)
    return np.divide(x, value, out=np.ones_like(x), where=value > 0) * np.minimum(value + gain, 1)


@_constants([0.75, 0.5, 0.4, 0.3, 0.15], [0.4, 0.3, 0.2, 0.1, 0.05])
def contrast(x: np.ndarray, random: Generator, kept: float) -> np.ndarray:
    return kept * x + (1 - kept) * x.mean((1, 2), keepdims=True)


@_constants(
    [(0, 0, 0.08), (0.05, 0.2, 0.07), (0.08, 0.06, 0.06), (0.1, 0.04, 0.05), (0.1, 0.03, 0.03)],
    244
    / 224
    * np.array([(2, 0.7, 0.1), (2, 0.08, 0.2), (0.05, 0.01, 0.02), (0.07, 0.01, 0.02), (0.12, 0.01, 0.02)]),
)
def elastic_transform(
    x: np.ndarray, random: Generator, strength: float, sigma: float, skew: float
) -> np.ndarray:
    """A smooth random displacement, then an affine map that moves three anchors. Lengths are in sides."""
    size = np.array(x.shape[1:3])
    side = size.min()
    anchors = size / 2 + side / 3 * np.array([[1, 1], [1, -1], [-1, -1]])
    moved = anchors + side * random.uniform(-skew, skew, (len(x), 3, 2))
    back = np.linalg.solve(np.concatenate([moved, np.ones((len(x), 3, 1))], -1), anchors[None])
    ripple = _imaging.blur(random.uniform(-1, 1, (*x.shape[:3], 2)), side * sigma, "reflect")
    places = np.moveaxis(np.indices(x.shape[1:3]), 0, -1) + side * strength * ripple
    return _imaging.warp(x, places @ back[:, None, :2] + back[:, None, 2:])


@_constants([0.95, 0.9, 0.85, 0.75, 0.65], [0.6, 0.5, 0.4, 0.3, 0.25])
def pixelate(x: np.ndarray, random: Generator, scale: float) -> np.ndarray:
    def coarsen(image: Image.Image) -> Image.Image:
        coarse = max(1, int(scale * image.width)), max(1, int(scale * image.height))
        return image.resize(coarse, Image.Resampling.BOX).resize(image.size, Image.Resampling.BOX)

    return _with_pillow(x, coarsen)


@_constants([80, 65, 58, 50, 40], [25, 18, 15, 10, 7])
def jpeg_compression(x: np.ndarray, random: Generator, quality: int) -> np.ndarray:
    def compress(image: Image.Image) -> Image.Image:
        image.save(file := io.BytesIO(), format="JPEG", quality=quality)
        return Image.open(file)

    return _with_pillow(x, compress)


def _with_pillow(x: np.ndarray, change: Callable[[Image.Image], Image.Image]) -> np.ndarray:
    pictures = np.rint(255 * (x[..., 0] if x.shape[-1] == 1 else x)).astype(np.uint8)
    return np.stack([np.asarray(change(Image.fromarray(each))) for each in pictures]).reshape(x.shape) / 255
