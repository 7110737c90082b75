"""Resampling and textures for batches of float images, `[rows, height, width, channels]`."""

import numpy as np
import scipy.ndimage


def blur(images: np.ndarray, sigma: float, mode: str = "nearest") -> np.ndarray:
    return scipy.ndimage.gaussian_filter(images, sigma, axes=(1, 2), mode=mode)


def pixels_at(images: np.ndarray, down: np.ndarray, across: np.ndarray) -> np.ndarray:
    """Each image's pixels at whole-number places that broadcast to `[rows, height, width]`; edges repeat."""
    rows, height, width, channels = images.shape
    start = np.arange(rows)[:, None, None] * height
    places = (start + down.clip(0, height - 1)) * width + across.clip(0, width - 1)
    return images.reshape(-1, channels).take(places, axis=0)


def warp(images: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Bilinear samples at `places`, `[rows, height, width, 2]`, of the images mirrored at their edges."""
    warped = np.empty_like(images)
    for row, channel in np.ndindex(len(images), images.shape[-1]):
        warped[row, ..., channel] = scipy.ndimage.map_coordinates(
            images[row, ..., channel], np.moveaxis(places[row], -1, 0), order=1, mode="mirror"
        )
    return warped


def zoom(images: np.ndarray, factor: float) -> np.ndarray:
    """Enlarges a whole-pixel crop from the middle of each image, bilinearly, to the image's size."""
    for axis in (1, 2):
        size = images.shape[axis]
        crop = int(np.ceil(size / factor))
        stretched = (size - crop) // 2 + np.linspace(0, crop - 1, round(crop * factor))
        source = stretched[(len(stretched) - size) // 2 :][:size]
        low = source.astype(int)
        share = (source - low).astype(np.float32).reshape(-1, *[1] * (3 - axis))
        images = (1 - share) * images.take(low, axis) + share * images.take(low + 1, axis, mode="clip")
    return images


def streak(images: np.ndarray, radius: int, sigma: float, degrees: np.ndarray) -> np.ndarray:
    """Smears each image one way, at its own angle, with half-Gaussian weights over 2 radius + 1 pixels."""
    weights = np.exp(-0.5 * (np.arange(min(2 * radius, int(4 * sigma)) + 1) / sigma) ** 2).astype(np.float32)
    angle = np.radians(degrees)[:, None, None]
    down, across = np.ogrid[: images.shape[1], : images.shape[2]]
    total = np.zeros_like(images)
    for step, weight in enumerate(weights / weights.sum()):
        shift = np.rint([step * np.sin(angle), step * np.cos(angle)]).astype(int)
        total += weight * pixels_at(images, down + shift[0], across + shift[1])
    return total


def clouds(shape: tuple[int, ...], decay: float, random: np.random.Generator) -> np.ndarray:
    """One-channel fractal noise in [0, 1] by midpoint displacement; each finer level is decay^2 weaker."""
    rows, height, width = shape[:3]
    field, amplitude = np.zeros((rows, 1, 1)), 1.0
    while field.shape[1] < max(height, width, 2):
        for axis in (1, 2):
            doubled = field.repeat(2, axis)
            field = (doubled + np.roll(doubled, -1, axis)) / 2
        displacement = random.uniform(-amplitude, amplitude, field.shape)
        displacement[:, ::2, ::2] = 0
        field, amplitude = field + displacement, amplitude / decay**2
    field -= field.min((1, 2), keepdims=True)
    return (field / field.max((1, 2), keepdims=True))[:, :height, :width, None]


def luma(images: np.ndarray) -> np.ndarray:
    """ITU-R 601 brightness, as one channel."""
    return images if images.shape[-1] == 1 else images @ np.array([[0.299], [0.587], [0.114]], np.float32)
