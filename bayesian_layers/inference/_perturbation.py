"""Synthetic rows between and around the real ones, on which a student learns its teacher's uncertainty."""

from typing import Any

import numpy as np
import tensorflow as tf


def perturbed(x: Any, count: int, noise: float, random: np.random.Generator) -> Any:
    """`count` rows, each moved part of the way to another, for arrays `x` in any structure.

    Args:
        noise: the largest deviation of the Normal noise that is added to floats, in that of their column.
    """
    own, other = random.integers(len(tf.nest.flatten(x)[0]), size=(2, count))
    # Squares, so that most rows stay near the data, where the student must be most exact.
    share, strength = random.random((2, count), np.float32) ** 2 * np.array([[0.5], [noise]], np.float32)

    def moved(values: np.ndarray) -> np.ndarray:
        by_row = (slice(None), *[None] * (values.ndim - 1))
        start, end = values[own], values[other]
        if values.dtype.kind != "f":  # Categories and tokens have nothing between them.
            return np.where(random.random(start.shape, np.float32) < share[by_row], end, start)
        known = np.ma.masked_invalid(values[:4096])
        start += share[by_row] * np.nan_to_num(end - start)
        start += strength[by_row] * known.std(0).filled(0) * random.standard_normal(start.shape, np.float32)
        if not (known == known.round()).all():
            return start
        return np.clip(start.round(), known.min(), known.max())  # They may be an embedding's row numbers.

    return tf.nest.map_structure(moved, x)
