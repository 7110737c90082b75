"""Perturbed copies of a batch of inputs, from which distance scaling learns what a distance costs.

None is noise on pixels, blur, weather, a change of light, or a rotation. So CIFAR-10-C and rotated digits
remain fair tests.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.random import Generator

# (a batch, each row's strength from 0 to 1 in a shape that broadcasts, a generator) -> a batch
Change = Callable[[np.ndarray, np.ndarray, Generator], np.ndarray]

_SMALLEST_SIDE = 8


def perturbed(inputs: Any, turn: int, random: Generator, *, in_place: bool) -> Any:
    """A copy of the batch, each row changed more or less strongly. Successive turns take successive kinds.

    Args:
        in_place: moves nothing within an image, as is needed where each pixel has a target.
    """
    parts = tf.nest.flatten(inputs)
    strength = random.uniform(0.05, 1, len(parts[0]))

    def changed(part: tf.Tensor) -> tf.Tensor:
        x, is_real = part.numpy(), part.dtype.is_floating or part.dtype == tf.uint8
        if is_real and x.ndim in (3, 4) and min(x.shape[1:3]) >= _SMALLEST_SIDE:
            kinds = _IN_PLACE if in_place else _IN_PLACE + _MOVING
            images = x.reshape(*x.shape[:3], -1).astype(np.float32)
            found = kinds[turn % len(kinds)](images, strength[:, None, None, None], random)
            found = np.clip(found, x.min(), x.max()).reshape(x.shape)
        else:
            is_text = part.dtype == tf.string and len(parts) == 1 and x.size == len(x)
            kind = _NUMBERS[turn % len(_NUMBERS)] if part.dtype.is_floating else _swap
            found = (_swap_words if is_text else kind)(x, strength.reshape(-1, *[1] * (x.ndim - 1)), random)
        return tf.constant(found.astype(x.dtype), part.dtype)

    return tf.nest.map_structure(changed, inputs)


# Images, `[rows, height, width, channels]`.


def _erase(x: np.ndarray, strength: np.ndarray, random: Generator) -> np.ndarray:
    side, inside = np.sqrt(0.6 * strength), np.array(True)
    for places in _grid(x):
        start = random.random(side.shape) * (1 - side)
        inside = inside & (start <= places + 0.5) & (places + 0.5 < start + side)
    return np.where(inside, x.mean((1, 2), keepdims=True), x)


def _stripes(x: np.ndarray, strength: np.ndarray, random: Generator) -> np.ndarray:
    (down, across), (angle, pitch, phase) = _grid(x), random.random((3, *strength.shape))
    along = np.sin(np.pi * angle) * down + np.cos(np.pi * angle) * across
    cycles = (min(x.shape[1:3]) / 2) ** pitch
    return x + strength * x.std() * np.sin(2 * np.pi * (cycles * along + phase))


def _solarize(x: np.ndarray, strength: np.ndarray, random: Generator) -> np.ndarray:
    limit = x.max() - 0.7 * strength * np.ptp(x)
    return np.where(x > limit, 2 * limit - x, x)


def _translate(x: np.ndarray, strength: np.ndarray, random: Generator) -> np.ndarray:
    (down, across), angle = _grid(x), random.uniform(0, 2 * np.pi, strength.shape)
    return _sampled(x, down + 0.3 * strength * np.sin(angle), across + 0.3 * strength * np.cos(angle))


def _shear(x: np.ndarray, strength: np.ndarray, random: Generator) -> np.ndarray:
    (down, across), upright = _grid(x), random.integers(2, size=strength.shape)
    slope = 1.2 * strength * random.choice([-1, 1], strength.shape)
    return _sampled(x, down + upright * slope * across, across + (1 - upright) * slope * down)


def _mirror(x: np.ndarray, strength: np.ndarray, random: Generator) -> np.ndarray:
    return x[:, ::-1]


def _grid(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The pixels' centres, from -0.5 to 0.5 down and across."""
    down, across = ((np.arange(size) + 0.5) / size - 0.5 for size in x.shape[1:3])
    return down[:, None, None], across[:, None]


def _sampled(x: np.ndarray, down: np.ndarray, across: np.ndarray) -> np.ndarray:
    """The nearest pixels, since interpolation would blur."""
    places = (
        np.clip((part[..., 0] + 0.5) * size, 0, size - 1).astype(int)
        for part, size in zip((down, across), x.shape[1:3], strict=True)
    )
    return x[(np.arange(len(x))[:, None, None], *places)]


# Numbers, categories, tokens and texts.


def _swap(x: np.ndarray, strength: np.ndarray, random: Generator) -> np.ndarray:
    """Takes some entries from another row. A whole number of 0 may be padding, and stays."""
    other, chosen = x[random.permutation(len(x))], random.random(x.shape) < 0.7 * strength
    return np.where(chosen & (x != 0) & (other != 0) if x.dtype.kind in "biu" else chosen, other, x)


def _deviations(x: np.ndarray) -> np.ndarray:
    """From each entry's mean over the rows; 0 at a gap."""
    present = np.isfinite(x)
    return np.where(present, x - np.where(present, x, 0).sum(0) / np.maximum(present.sum(0), 1), 0)


def _like_rows(x: np.ndarray, random: Generator) -> np.ndarray:
    """Noise with the rows' own covariance. Independent noise takes many features far, and does no harm."""
    mixing = random.normal(size=(len(x), len(x))) / np.sqrt(len(x))
    return np.tensordot(mixing, _deviations(x), 1)


def _push(x: np.ndarray, strength: np.ndarray, random: Generator) -> np.ndarray:
    return x + 2 * strength * _like_rows(x, random)


def _fade(x: np.ndarray, strength: np.ndarray, random: Generator) -> np.ndarray:
    """Puts noise in place of a share of the row."""
    return x - strength * _deviations(x) + 1.5 * strength * _like_rows(x, random)


def _push_columns(x: np.ndarray, strength: np.ndarray, random: Generator) -> np.ndarray:
    """Moves one or two entries of each row far."""
    chosen = random.random(x.shape) < 1.5 / max(x[0].size, 2)
    return x + 5 * strength * chosen * np.sqrt(np.mean(_deviations(x) ** 2, 0)) * random.normal(size=x.shape)


def _swap_words(x: np.ndarray, strength: np.ndarray, random: Generator) -> np.ndarray:
    texts = [text.split() for text in x.ravel()]
    words = [word for text in texts for word in text]
    changed = [
        b" ".join(words[random.integers(len(words))] if random.random() < share else word for word in text)
        for text, share in zip(texts, strength.ravel(), strict=True)
    ]
    return np.array(changed, object).reshape(x.shape)


_IN_PLACE: list[Change] = [_erase, _stripes, _solarize]
_MOVING: list[Change] = [_translate, _shear, _mirror]
_NUMBERS: list[Change] = [_swap, _fade, _push, _push_columns]
KINDS = 12  # Every kind has had as many turns as any other after this many.
