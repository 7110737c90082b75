"""Two ways to share f(row) - f(baseline) among a row's inputs. A row is a list of arrays, one an input."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

Parts = list[np.ndarray]
Function = Callable[[Sequence[Any]], Any]  # From a batch of each input to `[rows]`.

_ENTRIES_AT_ONCE = 2**20
_GRADIENT_ENTRIES = 2**16
_STEPS = 32


def shapley_values(
    function: Function, rows: Parts, baselines: Parts, players: Parts, orders: np.ndarray
) -> np.ndarray:
    """`[rows, players]`: each one's mean effect, as a baseline is turned into the row one player at a time.

    Each order is also taken backwards, which is exact if no more than two players interact (Štrumbelj and
    Kononenko, 2010; Mitchell et al., 2022).

    Args:
        players: for each input, the player of each entry of a row; -1 for one that keeps the row's value.
        orders: `[walks, players]`, each player's turn. Walk i starts at baseline i, counting round.
    """
    count, turns = orders.shape[1], np.concatenate([orders, orders.shape[1] - 1 - orders])
    starts = np.tile(np.arange(len(orders)) % len(baselines[0]), 2)
    # The last column is for player -1. A walk's last step, which is the row itself, is evaluated only once.
    has_moved = np.pad(turns, [(0, 0), (0, 1)], constant_values=-1)[:, None] < np.arange(count)[:, None]
    shape = (len(rows[0]), len(turns), count)
    size = max(_ENTRIES_AT_ONCE // sum(part[0].size for part in rows), 1)
    values = np.empty(np.prod(shape))
    for first in range(0, len(values), size):
        row, walk, step = np.unravel_index(np.arange(first, min(first + size, len(values))), shape)
        mixed = [
            np.where(has_moved[walk, step][:, player], part[row], baseline[starts[walk]])
            for part, baseline, player in zip(rows, baselines, players, strict=True)
        ]
        values[first : first + size] = function(mixed)
    ends = np.broadcast_to(np.asarray(function(rows))[:, None, None], (*shape[:2], 1))
    effects = np.diff(np.concatenate([values.reshape(shape), ends], 2))
    return np.take_along_axis(effects, turns[None], 2).mean(1)


def integrated_gradients(function: Function, row: Parts, baseline: Parts, moving: list[int]) -> Parts | None:
    """Those of the `moving` inputs of one row (Sundararajan et al., 2017); None if there is no gradient.

    What the integral's steps miss is shared in proportion to each entry's size, so that the sum is exact.
    """
    edges = np.linspace(0, 1, _STEPS + 1) ** 2  # Most happens as a blank input starts to show something.
    shares, widths = (edges[1:] + edges[:-1]) / 2, np.diff(edges)
    changes = {i: row[i].astype(np.float64) - baseline[i] for i in moving}

    def along(shares: np.ndarray) -> list[Any]:
        path = [np.repeat(part[None], len(shares), 0) for part in baseline]
        for i, change in changes.items():
            path[i] = tf.constant(path[i] + np.multiply.outer(shares, change), row[i].dtype)
        return path

    found = [np.zeros(row[i].shape) for i in moving]
    size = max(_GRADIENT_ENTRIES // sum(part.size for part in row), 4)
    for first in range(0, _STEPS, size):
        path = along(shares[first : first + size])
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(watched := [path[i] for i in moving])
            values = function(path)
        try:
            gradients = tape.gradient(values, watched)
        except LookupError:  # An operation that has none.
            return None
        if any(gradient is None for gradient in gradients):
            return None
        for total, i, gradient in zip(found, moving, gradients, strict=True):
            gradient = np.nan_to_num(tf.convert_to_tensor(gradient), posinf=0, neginf=0)
            total += np.tensordot(widths[first : first + size], gradient, 1) * changes[i]
    start, end = np.asarray(function(along(np.array([0.0, 1.0]))), np.float64)
    missed, mass = end - start - sum(map(np.sum, found)), sum(abs(part).sum() for part in found)
    if not mass:
        return None if missed else found
    return [part + missed * abs(part) / mass for part in found]
