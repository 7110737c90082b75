"""One alarm: its signals, their reference, and the evidence so far that any of them has moved."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from bayesian_layers.monitoring.evidence import ShareTest
from bayesian_layers.monitoring.signals import Failures, Signal

_RECENT_ROWS = 200
# A day's rows share its weather and its accidents, so one bad day of a few rows is no decay.
_LABELS_TO_FIRE_ALONE = 100


class Change(NamedTuple):
    """How one signal has moved: the event whose share of the rows differs most from the reference's."""

    signal: str
    event: str
    before: float
    now: float


@dataclasses.dataclass(eq=False)
class Track:
    """The state of one stream of batches, in which no row comes twice.

    Attributes:
        recent: each event's share of the latest batch; with small batches, of about `_RECENT_ROWS` rows.
    """

    wealth: np.ndarray
    recent: np.ndarray
    batches: int = 0
    rows: int = 0


@dataclasses.dataclass(eq=False)
class Alarm:
    """Half of `rate` is the chance that the reference misleads, and the tracks share the rest.

    Attributes:
        hits: of each signal's events in turn, among the reference's `rows`.
        tolerance: the change in a share that is too small to matter.
        num_tracks: rows whose labels come later are seen twice, and so once on each of two tracks.
    """

    signals: dict[str, Signal]
    hits: np.ndarray
    sizes: list[int]
    rows: int
    rate: float
    tolerance: float
    num_tracks: int = 1
    tracks: list[Track] = dataclasses.field(default_factory=list)

    @classmethod
    def of(cls, signals: dict[str, Signal], values: Mapping[str, Any], **options: Any) -> "Alarm":
        hits = [signal.count(values[name]) for name, signal in signals.items()]
        rows = len(values[next(iter(signals))])
        return cls(signals, np.concatenate(hits).astype(float), list(map(len, hits)), rows, **options)

    def __post_init__(self) -> None:
        limits = list(map(self._limits, self.signals.values(), self._by_signal(self.hits)))
        is_of_labels = isinstance(next(iter(self.signals.values())), Failures)
        alone = _LABELS_TO_FIRE_ALONE if is_of_labels else 1
        self._test = ShareTest(limits, self.rate / 2 / self.num_tracks, alone=alone)
        self.tracks = self.tracks or [
            Track(self._test.start(), self.hits / self.rows) for _ in range(self.num_tracks)
        ]

    def _by_signal(self, values: np.ndarray) -> list[np.ndarray]:
        return np.split(values, np.cumsum(self.sizes)[:-1])

    def _limits(self, signal: Signal, hits: np.ndarray) -> np.ndarray:
        """Beyond both the reference's own error and the tolerance."""
        share, tolerance = hits / self.rows, np.float64(self.tolerance)
        error = signal.bounds(hits, self.rows, self.rate / 2 / len(self.signals)) - share
        if isinstance(signal, Failures) and signal.above is None:  # From 1% of mistakes to 4% is not tiny.
            tolerance = np.clip(share / 2, tolerance / 5, tolerance)
        return share + np.hypot(error, tolerance) * [[-1], [1]]

    def count(self, values: Mapping[str, Any]) -> np.ndarray:
        return np.concatenate([signal.count(values[name]) for name, signal in self.signals.items()])

    def update(self, hits: np.ndarray, rows: int, place: int = 0) -> None:
        track = self.tracks[place]
        track.batches, track.rows = track.batches + 1, track.rows + rows
        track.wealth = self._test.step(track.wealth, hits, rows, track.batches)
        weight = min(rows / min(track.rows, _RECENT_ROWS), 1.0)
        track.recent = (1 - weight) * track.recent + weight * hits / rows

    def largest_change(self, place: int = 0) -> float:
        return float(abs(self.tracks[place].recent - self.hits / self.rows).max())

    def changes(self, place: int = 0) -> list[Change]:
        """The signals that have fired, the most moved first. Another track's count if these rows agree."""
        track, test = self.tracks[place], self._test
        if not track.batches:
            return []
        anywhere = np.any([test.fired(one.wealth) for one in self.tracks], 0)
        fired = test.signals(test.fired(track.wealth) | (anywhere & test.beyond(track.recent)))
        if not fired.any():
            return []
        found, shares = [], zip(*map(self._by_signal, (self.hits / self.rows, track.recent)), strict=True)
        for (name, signal), (before, now), has_fired in zip(self.signals.items(), shares, fired, strict=True):
            if has_fired:
                gaps = abs(now - before)
                event = int((gaps >= 0.9 * gaps.max()).argmax() if gaps[0] > 0.05 else gaps.argmax())
                change = Change(name, signal.describe(event), float(before[event]), float(now[event]))
                # The mean ranks two signals that have both left their range.
                found.append((gaps.max() + gaps.mean() / 10, change))
        return [change for _, change in sorted(found, key=lambda pair: -pair[0])]
