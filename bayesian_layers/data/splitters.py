"""A splitter says which rows are held out. To hold them out in another way, write another splitter."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from bayesian_layers.data.rows import ArrayRows, StoredRows
from bayesian_layers.data.schema import Schema


class Splitter(Protocol):
    def split(self, rows: StoredRows, counts: Sequence[int]) -> list[Any]:
        """Returns the rows that remain, and then a held-out part of about each of the `counts`."""


@dataclasses.dataclass(frozen=True)
class RandomSplitter:
    """Holds out rows at random. Rows that share one of their `groups` stay together.

    Attributes:
        stratify: each part gets the classes in proportion, and every class remains in the first.
        by_subject: the rows of one of their `subjects` stay together.
    """

    seed: int
    stratify: bool = False
    by_subject: bool = False

    def split(self, rows: StoredRows, counts: Sequence[int]) -> list[Any]:
        if not isinstance(rows, ArrayRows):
            return rows.slices(counts, self.seed)
        if (together := self.together(rows)) is None:
            return [rows.take(part) for part in self._choose(rows.y, counts)]
        _, first, group = np.unique(together, return_index=True, return_inverse=True)
        parts = self._choose(
            rows.y[first], [max(round(count * len(first) / rows.rows), 1) for count in counts]
        )
        return [rows.take(_rows_of(part, group)) for part in parts]

    def together(self, rows: ArrayRows) -> np.ndarray | None:
        """A number for each row, which those that must stay together share. None if no rows must."""
        return rows.subjects if self.by_subject and rows.subjects is not None else rows.groups

    def _choose(self, y: np.ndarray, counts: Sequence[int]) -> list[np.ndarray]:
        """Each part's places in `y`, in a random order."""
        random = np.random.default_rng(self.seed)
        order = stratified_order(y, random) if self.stratify else random.permutation(len(y))
        *held, rest = (random.permutation(part) for part in np.split(order, np.cumsum(counts, dtype=int)))
        return [rest, *held]


def splitter_for(schema: Schema, seed: int) -> RandomSplitter:
    """Whole groups are held out, unless the model reads their IDs. `training/trial.py` sees to that case."""
    return RandomSplitter(
        seed, schema.task == "classification", by_subject=schema.groups not in schema.columns
    )


def _rows_of(chosen: np.ndarray, group: np.ndarray) -> np.ndarray:
    """The rows whose `group` is among the `chosen`, in the order of those."""
    rank = np.full(group.max() + 1, -1)
    rank[chosen] = np.arange(len(chosen))
    rows = np.flatnonzero(rank[group] >= 0)
    return rows[np.argsort(rank[group[rows]], kind="stable")]


def stratified_order(labels: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """A random order that spreads each class evenly, with one of its rows at the very end."""
    order, place = random.permutation(len(labels)), np.empty(len(labels))
    for rows in np.split(np.argsort(labels[order], kind="stable"), np.cumsum(np.bincount(labels))[:-1]):
        place[rows] = (np.arange(len(rows)) + random.random()) / max(1, len(rows))
        place[rows[-1:]] = 1
    return order[np.argsort(place, kind="stable")]
