"""A signal is one value for each row. It is summarised by how many rows fall in each of a few events."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from bayesian_layers.data.errors import listed

_LEVELS = (0.025, 0.075, 0.15, 0.25, 0.35, 0.45, 0.55, 0.65, 0.75, 0.85, 0.925, 0.975)
_BUCKETS = 32
_YEAR = 365.0


@dataclasses.dataclass(eq=False)
class Signal:
    """The base class. A subclass's fields are all that is saved of it, and hold no value of any one row."""

    def count(self, values: Any) -> np.ndarray:
        """The number of these rows in each event."""
        raise NotImplementedError

    def describe(self, event: int) -> str:
        """The words that follow "20% of the rows"."""
        raise NotImplementedError

    def bounds(self, hits: np.ndarray, rows: int, risk: float) -> np.ndarray:
        """`[2, events]`. The true shares all lie within them, but for a chance of `risk`."""
        return _clopper_pearson(hits, rows, risk / (2 * len(hits)))


@dataclasses.dataclass(eq=False)
class Numbers(Signal):
    """The events are a blank, and a value below each edge."""

    edges: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray, *, resolution: float = 0.0) -> "Numbers":
        """Values that differ by less than `resolution` of their size count as one."""
        values = np.sort(values[np.isfinite(values)].astype(np.float64))
        if not len(values):
            return cls(np.zeros(0))
        marks = np.unique(np.quantile(values, _LEVELS, method="inverted_cdf"))
        marks = marks[np.append(True, np.diff(marks) > resolution * abs(marks[1:]))]
        span = np.ptp(marks) or max(values.std(), 4e-3 * abs(marks[0])) or 1e-5
        outer = span * np.array([0.25, 2])
        marks = np.concatenate([marks[0] - outer[::-1], marks, marks[-1] + outer])
        return cls(np.array([_edge(values, *pair) for pair in itertools.pairwise(marks)]))

    def count(self, values: np.ndarray) -> np.ndarray:
        ordered = np.sort(values).astype(np.float64)  # NaN comes last.
        blanks = len(ordered) - np.searchsorted(ordered, np.inf, "right")
        return np.append(blanks, np.searchsorted(ordered, self.edges))

    def describe(self, event: int) -> str:
        return f"are below {self.edges[event - 1]:,.7g}" if event else "are blank"

    def bounds(self, hits: np.ndarray, rows: int, risk: float) -> np.ndarray:
        """The edges were chosen from the same rows, so these hold for every edge at once."""
        width = math.sqrt(math.log(6 / risk) / (2 * rows))  # Dvoretzky, Kiefer and Wolfowitz.
        low, high = _clopper_pearson(hits, rows, risk / (6 * rows))
        found = np.stack([np.maximum(low, hits / rows - width), np.minimum(high, hits / rows + width)])
        found[:, :1] = _clopper_pearson(hits[:1], rows, risk / 6)
        return found


def _edge(ordered: np.ndarray, low: float, high: float) -> float:
    """A round number between two quantiles. It keeps clear of a value that many rows share."""
    place = np.searchsorted(ordered, (low + high) / 2, "right")
    below = max(ordered[place - 1], low) if place else low
    above = min(ordered[place], high) if place < len(ordered) else high
    step = 10.0 ** math.floor(math.log10(max(above - below, (high - low) / 2) / 3))
    return (math.floor((below + above) / 2 / step) + 0.5) * step


@dataclasses.dataclass(eq=False)
class Dates(Numbers):
    """In days. A date may advance freely, so the events are a blank, and a date long before the reference."""

    @classmethod
    def of(cls, values: np.ndarray, *, resolution: float = 0.0) -> "Dates":
        if np.isnan(values).all():
            return cls(np.zeros(0))
        first, last = np.nanquantile(values.astype(np.float64), [_LEVELS[0], _LEVELS[-1]])
        return cls(np.array([(first - max(last - first, 10 * _YEAR)) // _YEAR * _YEAR]))

    def describe(self, event: int) -> str:
        return f"are before {1970 + self.edges[0] / _YEAR:.0f}" if event else "are blank"


@dataclasses.dataclass(eq=False)
class Blanks(Signal):
    """For a column whose values are meant to change."""

    def count(self, values: np.ndarray) -> np.ndarray:
        return np.array(
            [((values == "") | (values == b"")).sum() if values.dtype == object else np.isnan(values).sum()]
        )

    def describe(self, event: int) -> str:
        return "are blank"


@dataclasses.dataclass(eq=False)
class Categories(Signal):
    """The events are a blank, a value that the model does not know, each bucket, and each run of buckets.

    Attributes:
        known: the model's own vocabulary, which is cut into buckets. Without one, values are hashed.
    """

    known: Sequence[str] | None

    def __post_init__(self) -> None:
        known = self.known or ()
        self._size = _BUCKETS if self.known is None else min(len(known), _BUCKETS)
        self._buckets = {value: place * self._size // len(known) for place, value in enumerate(known)}

    def count(self, values: np.ndarray) -> np.ndarray:
        """Whole numbers stand for places in `known`, and -1 for a blank."""
        codes, distinct = pd.factorize(values)
        if values.dtype.kind == "i":
            distinct = np.array([*(self.known or ()), ""], object)[distinct]
        names = np.array(
            [v.decode(errors="replace") if isinstance(v, bytes) else v for v in distinct], object
        )
        if self.known is None:
            buckets = (pd.util.hash_array(names) % _BUCKETS).astype(int)
        else:
            buckets = np.array([self._buckets.get(name, -1) for name in names], int)
        counts = np.bincount(np.where(names == "", 0, buckets + 2)[codes], minlength=self._size + 2)
        return np.append(counts, np.cumsum(counts[2:])[1:-2])

    def describe(self, event: int) -> str:
        if event < 2:
            return ("are blank", "have a value that the model has not learned")[event]
        if self.known is None:
            return "have one of certain values"
        chosen = [event - 2] if event < self._size + 2 else range(event - self._size)
        names = [name for name, bucket in self._buckets.items() if bucket in chosen]
        return f"are {'one of ' * (len(names) > 1)}{listed(names, 3)}"


@dataclasses.dataclass(eq=False)
class Failures(Signal):
    """One event. A row's value is the share of its targets that failed, and only a rise matters.

    Attributes:
        above: if given, a row fails when its value is above this instead.
    """

    words: str
    above: float | None = None

    def count(self, values: np.ndarray) -> np.ndarray:
        return np.array([np.sum(values if self.above is None else values > self.above, dtype=np.float64)])

    def describe(self, event: int) -> str:
        return self.words

    def bounds(self, hits: np.ndarray, rows: int, risk: float) -> np.ndarray:
        """A sum of shares has at most e times a binomial's tail (Bentkus, 2004). `above` is the rows' own."""
        risk /= math.e if self.above is None else rows
        return np.stack([np.zeros(1), _clopper_pearson(np.ceil(hits), rows, risk)[1]])


def _clopper_pearson(hits: np.ndarray, rows: int, risk: float) -> np.ndarray:
    """`risk` is that of each bound."""

    def lowest(count: np.ndarray) -> np.ndarray:
        return np.where(count > 0, special.betaincinv(np.maximum(count, 1), rows - count + 1, risk), 0.0)

    return np.stack([lowest(hits), 1 - lowest(rows - hits)])
