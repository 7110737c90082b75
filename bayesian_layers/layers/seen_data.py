"""Which data sets a posterior rests on, so that a later `fit` neither drops them nor counts one twice."""

import dataclasses
from collections.abc import Iterable
from typing import Any, NamedTuple, Self

import numpy as np
import tensorflow as tf

WITNESSES = 32


class Part(NamedTuple):
    """One data set: how many rows it added, and its rows' smallest hashes, by which it is known again."""

    rows: int
    witnesses: tuple[int, ...]


def hashes_of(batches: Iterable[Any]) -> np.ndarray:
    """One number for each row of some batches of inputs."""
    found = [np.zeros(0, np.int64)]
    for x in batches:
        parts = [tf.bitcast(tf.fingerprint(part), tf.int64).numpy() for part in tf.nest.flatten(x)]
        found.append(np.sum(parts, 0))
    return np.concatenate(found)


@dataclasses.dataclass(frozen=True)
class SeenData:
    """It is empty for a posterior from a file that kept no such record."""

    parts: tuple[Part, ...] = ()

    @property
    def rows(self) -> int:
        return sum(part.rows for part in self.parts)

    def rows_among(self, hashes: np.ndarray) -> int:
        """How many of the rows with these hashes it holds: exact for whole data sets, else an estimate."""
        held = sum(part.rows * np.isin(part.witnesses, hashes).mean() for part in self.parts)
        return min(round(held), len(hashes))

    def with_unknown(self, rows: int) -> Self:
        """If it is empty, the record of that many rows, which no data will be found to contain."""
        return self if self.parts else type(self)((Part(rows, (0,) * WITNESSES),))

    def including(self, hashes: np.ndarray) -> Self:
        witnesses, new = (
            np.resize(np.unique(hashes)[:WITNESSES], WITNESSES),
            len(hashes) - self.rows_among(hashes),
        )
        return type(self)((*self.parts, Part(new, tuple(witnesses.tolist())))) if new else self

    def as_array(self) -> np.ndarray:
        return np.array([[part.rows, *part.witnesses] for part in self.parts], np.int64)

    @classmethod
    def from_array(cls, array: Any) -> Self:
        return cls(tuple(Part(rows, tuple(witnesses)) for rows, *witnesses in np.asarray(array).tolist()))
