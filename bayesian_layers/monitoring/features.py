"""Summarises a few of a network's hidden layers, by which images and texts are watched."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import ClassVar

import numpy as np
from sklearn.utils.extmath import randomized_svd

_MOST_LAYERS, _MOST_DIRECTIONS, _DIRECTIONS_WATCHED = 5, 64, 2
_ROWS_PER_DIRECTION = 10  # With nearly as many directions as rows, the rows could be read from them.


@dataclasses.dataclass(eq=False)
class LayerSummary:
    """A Gaussian of one layer's standardised values: its main `directions`, and one variance for the rest."""

    place: int
    mean: np.ndarray
    scale: np.ndarray
    directions: np.ndarray
    variances: np.ndarray
    rest: float

    @classmethod
    def of(cls, place: int, values: np.ndarray) -> "LayerSummary":
        mean, deviation = values.mean(0, np.float64), values.std(0, np.float64)
        scale = deviation + 0.1 * deviation.mean() + 1e-4 * abs(mean).mean() + 1e-12
        standard = (values - mean) / scale
        count = min(_MOST_DIRECTIONS, len(values) // _ROWS_PER_DIRECTION, values.shape[1])
        _, singular, directions = randomized_svd(standard, count, n_iter=4, random_state=0)
        variances = singular**2 / len(values)
        rest = (standard.var(0).sum() - variances.sum()) / max(values.shape[1] - count, 1)
        floor = 1e-3 * max(variances.mean(), 1.0)
        arrays = (one.astype(np.float32) for one in (mean, scale, directions.T, variances + floor))
        return cls(place, *arrays, float(max(rest, 0) + floor))  # type: ignore[call-arg, arg-type]

    def measure(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each row's log squared Mahalanobis distance, and its place along the first directions."""
        standard = np.clip((values - self.mean) / self.scale, -1e12, 1e12)
        along = standard @ self.directions
        across = ((standard - along @ self.directions.T) ** 2).sum(1)
        squares = (along**2 / self.variances).sum(1) + across / self.rest
        return np.log(squares + 0.01, dtype=np.float64), along[:, :_DIRECTIONS_WATCHED]


@dataclasses.dataclass(eq=False)
class FeatureSummary:
    """Early layers show noise and blur, and late ones show new kinds of thing."""

    layers: list[LayerSummary]
    MOST_ROWS: ClassVar[int] = 2000

    @staticmethod
    def places(hidden: Collection[int]) -> list[int]:
        """Those that are watched, from the first to the last."""
        places = sorted(hidden)
        chosen = np.linspace(0, len(places) - 1, min(len(places), _MOST_LAYERS)).round()
        return [places[int(number)] for number in chosen]

    @classmethod
    def of(cls, hidden: Mapping[int, np.ndarray]) -> "FeatureSummary":
        return cls([LayerSummary.of(place, values) for place, values in hidden.items()])

    def values(self, hidden: Mapping[int, np.ndarray]) -> dict[str, np.ndarray]:
        """By the signal's name."""
        found = {}
        for layer in self.layers:
            found[_distance(layer)], along = layer.measure(hidden[layer.place])
            for number, values in enumerate(along.T, 1):
                found[f"main feature {number} of layer {layer.place + 1}"] = values
        return found

    def distances(self, values: Mapping[str, np.ndarray]) -> np.ndarray:
        """`[rows, layers]`, from among `values`."""
        return np.stack([values[_distance(layer)] for layer in self.layers], 1)


def _distance(layer: LayerSummary) -> str:
    return f"log distance from the reference at layer {layer.place + 1}"
