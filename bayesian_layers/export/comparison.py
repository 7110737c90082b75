"""Whether a file's answers are the model's, up to what its format and quantization explain."""

import collections
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from bayesian_layers.export import NotPortable

Answers = Mapping[str, np.ndarray]

_ROUNDING = 1e-5  # Of a number's size: what float32 may lose on the way to it.
_DEVIATIONS = 5  # A regression's answers span about this many, as probabilities span 1.
_RAREST_CLASS = 1e-5  # Below it, float32 cannot tell a class's cumulative probability from 1.
_BOUNDS = ("lower", "upper")


class Limits(NamedTuple):
    """How far a file may be from the model. A gap is a share of the output's span.

    Attributes:
        gap: for the root mean square over the rows. No single row may be a hundred times as far.
        flips: the share of the rows whose sets, bounds and decisions may differ, as they jump at thresholds.
    """

    gap: float
    flips: float


SAME_ARITHMETIC = Limits(gap=1e-3, flips=0.05)
ROUNDED = Limits(gap=0.05, flips=0.25)  # Quantized kernels, half precision, or an accelerator's products.


class Comparison:
    """Takes in the two answers batch by batch, and then judges them.

    Args:
        origins: for each output of a regression, the start of its keys, and its target's origin.

    Attributes:
        rows: how many have been compared.
        largest_difference: in any output of floats; for one that exceeds 1, as a share of its largest value.
    """

    def __init__(self, limits: Limits, origins: Mapping[str, Any]) -> None:
        self._limits, self._origins = limits, origins
        self._gaps: dict[str, list[np.ndarray]] = collections.defaultdict(list)
        self._flips: dict[str, list[np.ndarray]] = collections.defaultdict(list)
        self._worst: dict[str, tuple[float, Any, Any]] = {}
        self.rows, self.largest_difference = 0, 0.0

    def add(self, own: Answers, found: Answers) -> None:
        shapes = [{key: np.shape(values) for key, values in one.items()} for one in (own, found)]
        if shapes[0] != shapes[1]:
            raise NotPortable(f"The file returns {shapes[1]}, where the model returns {shapes[0]}.")
        # Where the model itself overflows, or rejects a row, there is no answer to keep.
        moments = [_by_row(values) for key, values in own.items() if key.endswith("variance")]
        rows = np.all([np.isfinite(values).all(1) for values in moments], 0)
        self.rows += int(rows.sum())
        if not rows.any():
            return
        own, found = ({key: np.asarray(values)[rows] for key, values in one.items()} for one in (own, found))
        for key, values in own.items():
            with np.errstate(all="ignore"):
                gaps, jumps = self._gaps_of(key, own, found[key])
            place = np.unravel_index(gaps.argmax(), gaps.shape)
            if gaps[place] >= self._worst.get(key, (0,))[0]:
                self._worst[key] = (gaps[place], found[key][place], values[place])
            if jumps:
                self._flips[key].append(_by_row(gaps > self._limits.gap).mean(1))
            else:
                self._gaps[key].append(np.sqrt(np.mean(_by_row(_by_entry(gaps)) ** 2, 1)))

    def _gaps_of(self, key: str, own: Answers, found: np.ndarray) -> tuple[np.ndarray, bool]:
        """Each value's gap; and whether the output jumps at thresholds."""
        values = own[key]
        if values.dtype.kind != "f":
            differs = _as_bytes(values) != _as_bytes(found)
            classes = own.get(key.removesuffix("prediction_set") + "mean")
            if classes is not None and classes.shape == values.shape:
                differs &= classes > _RAREST_CLASS
            return differs.astype(float), True
        finite = np.isfinite(values)
        agree = (values == found) | (np.isnan(values) & np.isnan(found))
        errors = np.where(agree, 0, np.abs(values.astype(np.float64) - found))
        errors[np.isnan(errors)] = np.inf
        spread = values[finite] - (
            values[finite].mean() if values.dtype == np.float64 and finite.any() else 0
        )
        span, jumps = np.abs(spread).max(initial=1), False
        self.largest_difference = max(self.largest_difference, float(errors.max() / span))
        for start, origin in self._origins.items():
            name = key.removeprefix(start) if key.startswith(start) else None
            if name in ("mean", "variance", "epistemic_variance", *_BOUNDS):
                size, deviation = np.abs(own[start + "mean"] - origin), np.sqrt(own[start + "variance"])
                slack = _ROUNDING * (size + np.median(size, 0))
                slope = 2 * deviation + slack if name.endswith("variance") else 1
                errors = np.where(np.isfinite(errors), np.fmax(errors / slope - slack, 0), np.inf)
                span, jumps = _DEVIATIONS * deviation + slack, name in _BOUNDS
        return np.where(np.isinf(errors), np.inf, np.where(errors > 0, errors / span, 0)), jumps

    def require_agreement(self) -> None:
        for key, (worst, found, own) in sorted(self._worst.items(), key=lambda item: "mean" not in item[0]):
            if key in self._flips:
                flips = np.concatenate(self._flips[key])
                is_off = worst == np.inf or flips.sum() > 1 + self._limits.flips * len(flips)
            else:
                typical = np.sqrt(np.mean(np.concatenate(self._gaps[key]) ** 2))
                is_off = not (typical <= self._limits.gap and worst <= 100 * self._limits.gap)
            if is_off:
                raise NotPortable(f"The file's `{key}` is {found!s} for a row where the model's is {own!s}.")


def _by_row(values: np.ndarray) -> np.ndarray:
    return np.reshape(values, (len(values), -1))


def _by_entry(gaps: np.ndarray) -> np.ndarray:
    """The largest over the classes or targets, so that many small probabilities hide no error."""
    return gaps.max(-1) if gaps.ndim > 1 else gaps


def _as_bytes(values: np.ndarray) -> np.ndarray:
    """Runtimes return text as `str` or as `bytes`."""
    if values.dtype.kind not in "OSU":
        return values
    return np.frompyfunc(lambda text: text.encode() if isinstance(text, str) else text, 1, 1)(values)
