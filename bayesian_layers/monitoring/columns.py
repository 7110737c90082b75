"""Finds a table's columns among a model's inputs, and chooses how to watch each one."""

import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import pandas as pd
import tensorflow as tf

from bayesian_layers.data.columns.spelling import words
from bayesian_layers.data.errors import listed
from bayesian_layers.data.schema import Schema
from bayesian_layers.model.access import reader_of
from bayesian_layers.model.fronts import Front
from bayesian_layers.monitoring.signals import Blanks, Categories, Dates, Numbers, Signal

Columns = dict[Any, np.ndarray]

_CLOCK = r"(.* )?(year|yr|quarter|month|mnth|week|day|date|time|timestamp|ts|datetime|period|at)"
_YEARS = (1900, 2100)
_STAMPS = ((9e8, 4e9), (9e11, 4e12), (19_000_101, 21_000_101))  # Unix seconds and milliseconds; YYYYMMDD.
_PARTS = ("year", "quarter", "month", "day_of_week", "day", "day_of_year", "hour")
_MOST_VALUES = 366  # Of such a part.


def columns_in(front: Front, inputs: Any) -> Columns:
    """A checked batch's columns, by name or else by place. Images, texts and sequences have none."""
    signature, schema = reader_of(front.model).signature, front.model.schema
    if schema and not schema.is_table:
        return {}
    parts = tf.nest.flatten(inputs)
    arrays: list[Any] = [part.numpy() if len(part.shape) <= 2 else None for part in parts]
    for place, (origin, scale) in signature.origins.items():
        if arrays[place] is not None:
            arrays[place] = arrays[place] * np.float64(scale) + origin
    if schema and front.columns:
        found = front.by_column(tf.nest.pack_sequence_as(inputs, arrays))
        return found | {name: found[name].astype(np.float64) + at for name, at in schema.origins.items()}
    if len(parts) == 1:
        if arrays[0] is None or not parts[0].dtype.is_floating:
            return {}
        values = arrays[0].reshape(len(arrays[0]), -1).T
        names: Any = signature.columns if len(signature.columns or ()) == len(values) else range(len(values))
        return dict(zip(names, values, strict=True))
    found = {}
    for spec, array in zip(tf.nest.flatten(signature.serving_specs(signature.spec)), arrays, strict=True):
        if array is not None and array.size == len(array):
            found[spec.name] = array.reshape(-1)
        elif array is not None and not spec.dtype.is_integer and spec.shape[1] is not None:
            found |= {f"{spec.name}[{place}]": values for place, values in enumerate(array.T)}
    return found


def column_signals(columns: Columns, schema: Schema | None, ignore: Collection[Any]) -> dict[Any, Signal]:
    """From the reference's columns."""
    if unknown := [
        name for name in ignore if name not in columns and name not in (schema.header if schema else ())
    ]:
        raise ValueError(
            f"Expected `ignore` to name columns among {listed(map(str, columns), 30)}. Received: {unknown}"
        )
    kinds: Mapping[str, str] = schema.columns if schema else {}
    dates = [_calendar(values) for name, values in columns.items() if kinds.get(name) == "date"]
    time = schema.time if schema else None

    def signal(name: Any, values: np.ndarray) -> Signal:
        if kinds.get(name) == "date":
            return Dates.of(values)
        if name == time or _is_clock(name, values) or any(_repeats(values, parts) for parts in dates):
            return Blanks()
        if values.dtype == object:
            return Categories(schema.categories.get(name) if schema else None)
        return Numbers.of(values)

    return {name: signal(name, values) for name, values in columns.items() if name not in ignore}


def _is_clock(name: Any, values: np.ndarray) -> bool:
    """Whether it is named for a time, and never goes back from row to row, or holds years or stamps."""
    if not re.fullmatch(_CLOCK, spelled := words(str(name))):
        return False
    known = pd.Series(values).dropna()
    ranges = [_YEARS] if spelled in ("year", "yr") else _STAMPS
    is_stamp = values.dtype != object and any(known.between(*ends).all() for ends in ranges)
    return is_stamp or known.is_monotonic_increasing


def _calendar(days: np.ndarray) -> pd.DataFrame:
    """The parts of each date, less those that are the same in every row."""
    times = pd.to_datetime(
        pd.Series(np.round(days.astype(np.float64) * 144) * 600), unit="s", errors="coerce"
    )
    parts = pd.DataFrame({name: getattr(times.dt, name) for name in _PARTS})
    return parts.loc[:, parts.nunique() > 1]


def _repeats(values: np.ndarray, calendar: pd.DataFrame) -> bool:
    """Whether a column only spells out one part of a date, such as its month, in any coding."""
    codes, distinct = pd.factorize(values)
    if not 1 < len(distinct) <= min(_MOST_VALUES, len(values) / 3):
        return False
    for _, part in calendar.items():
        pairs = pd.DataFrame({"code": codes, "part": part})[codes >= 0].dropna().drop_duplicates()
        if len(pairs) > 1 and pairs["code"].is_unique and pairs["part"].is_unique:
            return True
    return False
