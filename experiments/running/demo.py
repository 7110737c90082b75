"""The demo, which is a run with no `--data`: digits, scored also on letters and on rotated digits."""

import dataclasses
import itertools
from pathlib import Path

import matplotlib
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from bayesian_layers.data import ArrayRows, Dataset
from bayesian_layers.experiments.config import Settings
from bayesian_layers.experiments.scoring.shifted import DIGITS_PIXEL_MAX

# The capitals that nobody would take for a digit, as one might O, I, Z, S or B.
_LETTERS = "ACEFHKMNPRUVWXY"
# Matplotlib brings these. Bold strokes are about as thick as the digits' own.
_FONTS = (
    "Sans-Bold",
    "Sans-BoldOblique",
    "SansMono-Bold",
    "SansMono-BoldOblique",
    "Serif-Bold",
    "Serif-BoldItalic",
)
_TILTS = (-9, -3, 3, 9)
_SIDE, _WIDTH, _BLOCK = 32, 22, 4


def with_demo_inputs(settings: Settings, dataset: Dataset) -> tuple[Settings, Dataset]:
    """Adds what the flags leave open. The fingerprint stays that of the digits, as training is the same."""
    if dataset.schema.pixel_max != DIGITS_PIXEL_MAX:  # A folder of the user's that is named `digits`.
        return settings, dataset
    notes = []
    if not settings.test and not settings.ood:  # Then none of the rows is the user's.
        settings = dataclasses.replace(settings, show_rows=True)
    if dataset.ood is None:
        x = letters().reshape(-1, *dataset.schema.shape)
        no_labels = np.zeros(len(x), np.int32) if dataset.class_names else np.zeros((len(x), 1), np.float32)
        dataset = dataclasses.replace(dataset, ood=ArrayRows(x, no_labels))
        settings = dataclasses.replace(settings, ood=["capital letters"])
        notes.append(f"Unfamiliar inputs: {len(x)} capital letters, reduced to 8 x 8 pixels like the digits.")
    if settings.shift is None:
        settings = dataclasses.replace(settings, shift="rotation")
        notes.append("Shifted inputs: the test digits, rotated by 15 to 90 degrees.")
    return settings, dataset.with_notes(*notes)


def letters() -> np.ndarray:
    """uint8 `[360, 8, 8]`, from 0 to 16."""
    folder = Path(matplotlib.get_data_path(), "fonts", "ttf")
    fonts = [ImageFont.truetype(folder / f"DejaVu{name}.ttf", 2 * _SIDE) for name in _FONTS]
    return np.stack([_as_digit(*each) for each in itertools.product(_LETTERS, fonts, _TILTS)])


def _as_digit(letter: str, font: ImageFont.FreeTypeFont, tilt: int) -> np.ndarray:
    """As the digits were made: the ink fills the height of a 32 x 32 bitmap, and is counted in blocks."""
    page = Image.new("L", (4 * _SIDE, 4 * _SIDE))
    ImageDraw.Draw(page).text((2 * _SIDE, 2 * _SIDE), letter, 255, font, anchor="mm")
    page = page.rotate(tilt, Image.Resampling.BILINEAR)
    bitmap = Image.new("L", (_SIDE, _SIDE))
    bitmap.paste(page.crop(page.getbbox()).resize((_WIDTH, _SIDE)), ((_SIDE - _WIDTH) // 2, 0))
    blocks = np.asarray(bitmap).reshape(_SIDE // _BLOCK, _BLOCK, -1, _BLOCK)
    return (blocks > 127).sum((1, 3), np.uint8)
