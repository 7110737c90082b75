"""The interval of a difference between two models' figures on the same rows."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import scipy.stats

from bayesian_layers._inputs.sources import is_stream
from bayesian_layers.data import ArrayRows
from bayesian_layers.data.columns.frames import frame_column
from bayesian_layers.data.columns.spelling import match_spelling
from bayesian_layers.data.copies import group_copies
from bayesian_layers.data.schema import Schema

FEWEST_UNITS = 30  # Fewer independent rows may show none of a model's rare, large losses.


def paired_interval(old: Any, new: Any, units: float, *, is_share: bool = False) -> tuple[float, float]:
    """Student's 95% interval of new less old, with the bootstrap's standard error, longer on a skewed side.

    Args:
        old, new: each a figure, followed by its value in the same resamples.
        units: the number of independent rows.
        is_share: whether it is a share of the rows. Few rows may differ, or none, so one that differs is
            imagined in each direction (Bonett and Price, 2012).
    """
    with np.errstate(invalid="ignore"):  # An interval's width may be infinite.
        difference, *resampled = np.subtract(new, old)
    errors = np.array(resampled)[np.isfinite(resampled)]
    if units < 2 or len(errors) < 2 or not np.isfinite(difference):
        return -np.inf, np.inf
    errors -= errors.mean()
    variance = errors.var(ddof=1) * units / (units - 1) + is_share * 2 / (units + 2) ** 2
    if variance < 1e-200:
        return difference, difference
    reach = scipy.stats.t.ppf(0.975, min(units, len(errors)) - 1)
    # The first term of the Cornish-Fisher expansion of a studentised mean (Hall, 1992).
    skew = np.mean((errors / variance**0.5) ** 3) * (2 * reach**2 + 1) / 6
    lower, upper = difference + variance**0.5 * np.array([min(skew, 0) - reach, max(skew, 0) + reach])
    return (max(lower, -1), min(upper, 1)) if is_share else (lower, upper)


def independent_units(weight: np.ndarray, groups: np.ndarray | None) -> float:
    """How many rows of equal weight would tell as much as these rows, or groups, do (Kish, 1965)."""
    sizes = weight.astype(np.float64) if groups is None else np.bincount(groups, weight)
    return float(sizes.sum() ** 2 / np.square(sizes).sum()) if sizes.any() else 0.0


@dataclasses.dataclass(frozen=True)
class Groups:
    """Rows that are not independent of each other.

    Attributes:
        numbers: each row's group, from 0 up; None if every row is alone.
        notes: a sentence for the user, if the groups were found unasked.
    """

    numbers: np.ndarray | None = None
    notes: tuple[str, ...] = ()

    @classmethod
    def of(cls, given: Any, x: Any, y: Any, schemas: Sequence[Schema | None], inputs: Any) -> "Groups":
        """Those `given`; else those that a model was trained by; else the copies of a row, among `inputs`."""
        known = [schema for schema in schemas if schema]
        if given is not None:
            header = known[0].header if known else None
            values = frame_column(x, given, header) if isinstance(given, str) else given
            return cls(None if given is False else _numbered(values))
        for name in (schema.groups for schema in known if schema.groups):
            if match_spelling([name], list(map(str, getattr(x, "columns", ())))):
                return cls(
                    _numbered(frame_column(x, name)), (f"Rows with one {name!r} are resampled together.",)
                )
        copies = _copies(inputs, y)
        return cls(copies, () if copies is None else ("The copies of a row are resampled together.",))


def _numbered(values: Any) -> np.ndarray:
    """A row with no group is a group of its own."""
    values = np.asarray(values)
    if values.ndim != 1:
        raise ValueError(
            f"Expected `groups` to be a column's name, or a value for each row; got {values.shape}."
        )
    numbers, distinct = pd.factorize(values)
    is_alone = (numbers < 0) | np.isin(numbers, [k for k, value in enumerate(distinct) if value == ""])
    return pd.factorize(np.where(is_alone, len(distinct) + np.arange(len(values)), numbers))[0]


def _copies(inputs: Any, y: Any) -> np.ndarray | None:
    if inputs is None or y is None or is_stream(inputs) or isinstance(inputs, list | tuple):
        return None
    if isinstance(y, list | tuple) and any(hasattr(one, "__array__") and np.ndim(one) for one in y[:1]):
        return None  # An array for each output.
    parts = dict(inputs) if isinstance(inputs, dict | pd.DataFrame) else {"x": inputs}
    arrays = {name: np.asarray(part) for name, part in parts.items()}
    targets = np.asarray(y)
    if {part.shape[:1] for part in arrays.values()} != {targets.shape[:1]} or not targets.size:
        return None  # Several outputs; or a mistake, which the model's reader will name.
    arrays = {
        name: part if part.dtype.kind in "fiu" else part.astype(object) for name, part in arrays.items()
    }
    is_table = all(part.ndim <= 2 for part in arrays.values())
    if not is_table and "x" not in arrays:
        return None
    labels = pd.factorize(targets.ravel())[0].reshape(targets.shape)
    rows = ArrayRows(
        arrays if is_table else arrays["x"], labels if is_table else labels.reshape(len(labels), -1)[:, 0]
    )
    return group_copies(rows, is_table=is_table).groups
