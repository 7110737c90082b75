"""Families of shifted test sets, for `bayesian_layers.evaluation.evaluate_shift`."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.ndimage

from bayesian_layers._inputs.sources import BATCH_SIZE
from bayesian_layers.shift.corruptions import CORRUPTIONS, SEVERITIES, corrupt

PUBLISHED = ("cifar10_corrupted", "imagenet2012_corrupted", "mnist_corrupted")
_CIFAR_NAMES = {"glass_blur": "frosted_glass_blur", "elastic_transform": "elastic"}
_MNIST_C = (
    *("shot_noise", "impulse_noise", "glass_blur", "motion_blur", "shear", "scale", "rotate", "brightness"),
    *("translate", "stripe", "fog", "spatter", "dotted_line", "zigzag", "canny_edges"),
)


class ShiftedSet(NamedTuple):
    """One test set under one shift. `batches` is a data set or an iterator of `(x, y)`."""

    corruption: str
    severity: int
    batches: Any


def corrupted_sets(
    images: Any,
    y: Any,
    *,
    pixel_max: float = 255,
    preprocess: Callable[[np.ndarray], Any] = np.asarray,
    corruptions: Sequence[str] = CORRUPTIONS,
    severities: Sequence[int] = SEVERITIES,
    seed: int = 0,
) -> Iterator[ShiftedSet]:
    """Yields your test images under each corruption and severity, for `bl.evaluation.evaluate_shift`.

    The images are corrupted a batch at a time, as they are read. The result can be read once.

    Args:
        images: the clean images, as in `corrupt`.
        y: their labels.
        pixel_max: the value of a white pixel, such as 255 or 1.
        preprocess: turns corrupted images into the model's inputs, if it does not take raw pixels.
        corruptions: the names of those to apply; by default all 15.
        severities: the severities to apply; by default 1 to 5.
        seed: seeds the random corruptions.
    """
    _require_labels(images, y)

    def damaged(part: np.ndarray, name: str, severity: int, start: int) -> Any:
        fresh = (seed, severity, start, *name.encode())
        return preprocess(corrupt(part, name, severity, pixel_max=pixel_max, seed=fresh))

    return (
        ShiftedSet(name, level, _batches(images, y, damaged, name, level))
        for name in corruptions
        for level in severities
    )


def rotated_sets(
    images: Any,
    y: Any,
    *,
    degrees: Sequence[int] = (15, 30, 45, 60, 75, 90),
    preprocess: Callable[[np.ndarray], Any] = np.asarray,
) -> Iterator[ShiftedSet]:
    """Yields your test images at several rotations, for `bl.evaluation.evaluate_shift` (Ovadia et al., 2019).

    Args:
        images: `[rows, height, width]`, with or without a last axis of channels.
        y: their labels.
        degrees: the angles, anticlockwise. Each is its set's severity.
        preprocess: turns rotated images into the model's inputs, if it does not take raw pixels.
    """
    _require_labels(images, y)

    def turned(part: np.ndarray, angle: int, start: int) -> Any:
        return preprocess(
            scipy.ndimage.rotate(part, angle, (1, 2), reshape=False, order=1, mode="grid-constant")
        )

    return (ShiftedSet("rotation", angle, _batches(images, y, turned, angle)) for angle in degrees)


def _batches(images: Any, y: Any, change: Callable[..., Any], *how: Any) -> Iterator[tuple[Any, np.ndarray]]:
    y = np.asarray(y)
    for start in range(0, len(y), BATCH_SIZE):
        rows = slice(start, start + BATCH_SIZE)
        yield change(images[rows], *how, start), y[rows]


def _require_labels(images: Any, y: Any) -> None:
    if len(images) != len(y):
        raise ValueError(f"Expected a label for each of the {len(images)} images; got {len(y)}.")


def published_names(name: str) -> list[tuple[str, int, str]]:
    """The corruption, severity and TFDS name of each part of a published benchmark."""
    if name not in PUBLISHED:
        raise ValueError(f"Expected one of the published sets {', '.join(PUBLISHED)}; got {name!r}.")
    if name == "mnist_corrupted":
        return [(kind, 1, f"{name}/{kind}") for kind in _MNIST_C]
    aliases = _CIFAR_NAMES if name == "cifar10_corrupted" else {}
    return [
        (kind, level, f"{name}/{aliases.get(kind, kind)}_{level}")
        for kind in CORRUPTIONS
        for level in SEVERITIES
    ]


def published_sets(
    name: str, *, preprocess: Callable[[Any], Any] = lambda images: images, data_dir: str | None = None
) -> Iterator[ShiftedSet]:
    """Yields the published CIFAR-10-C, ImageNet-C or MNIST-C, for `bl.evaluation.evaluate_shift`.

    It needs TensorFlow Datasets, which downloads and prepares them on first use.

    Args:
        name: `"cifar10_corrupted"`, `"imagenet2012_corrupted"` or `"mnist_corrupted"`.
        preprocess: turns a batch of uint8 images into the model's inputs, inside `tf.data`.
        data_dir: where TensorFlow Datasets keeps its files.
    """
    import tensorflow_datasets as tfds

    parts = published_names(name)

    def load(part: str) -> Any:
        split = "validation" if name.startswith("imagenet") else "test"
        rows = tfds.load(part, split=split, as_supervised=True, data_dir=data_dir)
        return rows.batch(BATCH_SIZE).map(lambda images, y: (preprocess(images), y))

    return (ShiftedSet(kind, severity, load(part)) for kind, severity, part in parts)
