"""The rows that the report shows one by one."""

import base64
import io
from typing import NamedTuple

import numpy as np
from PIL import Image

SURE = 0.9  # An answer with this much probability counts as confident.
_MOST_PIXELS = 128


class Example(NamedTuple):
    """A row's place in its set, its true class if it has one, and each method's answer with its probability.

    It has its `picture` or its `text` only if the report may show rows.
    """

    row: int
    label: str | None
    answers: list[tuple[str, float]]
    picture: str | None = None
    text: str | None = None


class Mistakes(NamedTuple):
    """Examples from one set. `shares` is the part of its first `rows` where a method is confidently wrong."""

    title: str
    examples: list[Example]
    shares: dict[str, float]
    rows: int


def thumbnail(image: np.ndarray, pixel_max: float | None) -> str:
    """A grey or RGB image `[height, width, channels]` as a data URI."""
    pixels = np.interp(image, (0, pixel_max) if pixel_max else (image.min(), image.max()), (0, 255))
    picture = Image.fromarray(np.broadcast_to(pixels, (*image.shape[:2], 3)).round().astype(np.uint8))
    picture.thumbnail((_MOST_PIXELS, _MOST_PIXELS))
    picture.save(file := io.BytesIO(), "PNG")
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
