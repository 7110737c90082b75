"""Finds the copies of a row, such as oversampling or a careless join makes.

A copy that is held out would be predicted by a network that trained on its original, and the model would
come out far too sure. But where few inputs are possible, equal rows come by chance, and each is evidence.
"""

import numpy as np
import pandas as pd

from bayesian_layers.data.rows import ArrayRows, columns_of, hash_columns

_FEWEST_VALUES, _FEWEST_WHOLE_NUMBERS = 20, 200  # Fewer could be all the values that are possible.
_TOLD_APART, _DECIDED = 2 / 3, 0.9
_SPARSE = 0.05
REPEATED = 0.2  # The share of the rows that must recur, for groups to be looked for.


def in_order_of_values(rows: ArrayRows) -> ArrayRows:
    """The same rows in an order that depends on their values alone, and not on how the user sorted them."""
    return rows.take(np.argsort(rows.hashes(), kind="stable"))


def group_copies(rows: ArrayRows, *, is_table: bool) -> ArrayRows:
    """The same rows, with `groups` that hold a row and its copies if there are any."""
    _, first, equal = np.unique(rows.hashes(), return_index=True, return_inverse=True)
    are_copies = len(first) < rows.rows and (
        _cannot_be_chance(rows.take(first)) if is_table else len(first) > _FEWEST_VALUES
    )
    groups = equal if are_copies else _repeats_of_all(equal)
    return type(rows)(rows.x, rows.y, rows.weight, groups, rows.subjects)


def _repeats_of_all(equal: np.ndarray) -> np.ndarray | None:
    """Groups of k equal rows, if every count is a multiple of k. Rows that are equal by chance stay apart."""
    counts = np.bincount(equal)
    if len(counts) <= _FEWEST_VALUES or (times := np.gcd.reduce(counts)) == 1:
        return None
    return equal.argsort(kind="stable").argsort() // times


def merge_copies(rows: ArrayRows) -> ArrayRows:
    """Makes each group one heavier row. The weights then average 1, and are left out if they are equal."""
    weight = rows.each_weight()
    if rows.groups is not None:
        _, first, group = np.unique(rows.groups, return_index=True, return_inverse=True)
        rows, weight = rows.take(first), np.bincount(group, weight)
    shares = (weight / weight.mean()).astype(np.float32) if np.ptp(weight) else None
    return ArrayRows(rows.x, rows.y, shares, subjects=rows.subjects)


def are_copies_of(rows: ArrayRows, others: ArrayRows, *, is_table: bool) -> np.ndarray:
    """For each of `rows`, whether it is a copy of one of the `others`."""
    groups = group_copies(type(rows).joined([rows, others]), is_table=is_table).groups
    return np.zeros(rows.rows, bool) if groups is None else np.isin(groups[: rows.rows], groups[rows.rows :])


def by_inputs(rows: ArrayRows) -> np.ndarray:
    """A number for each row, from 0, which rows with the same inputs share."""
    return np.unique(hash_columns(columns_of(rows.x)), return_inverse=True)[1]


def repeated_inputs(rows: ArrayRows) -> np.ndarray | None:
    """`by_inputs`, if many inputs recur with other targets, as for a thing measured again."""
    group = by_inputs(rows)
    targets = np.bincount(group[np.unique(rows.hashes(), return_index=True)[1]])  # Distinct, in each group.
    if len(targets) < _FEWEST_VALUES or targets[targets > 1].sum() < REPEATED * targets.sum():
        return None
    inputs = columns_of(rows.take(np.unique(group, return_index=True)[1]).x)
    return group if any(map(_is_measurement, inputs)) or _is_sparse(inputs) else None


def _cannot_be_chance(distinct: ArrayRows) -> bool:
    """Whether independent rows like these `distinct` ones would hardly ever be equal."""
    inputs, targets = columns_of(distinct.x), columns_of(distinct.y)
    if any(map(_is_measurement, inputs + targets)):
        return True
    if len(np.unique(hash_columns(inputs))) < _DECIDED * distinct.rows:
        return False  # Equal inputs come with different targets, so they do recur.
    return _is_sparse(inputs + targets)


def _is_sparse(columns: list[np.ndarray]) -> bool:
    """Whether hardly any row would share a given row's values, if the columns were independent."""
    matches = [np.sum(pd.Series(one).value_counts(normalize=True, dropna=False) ** 2) for one in columns]
    return bool(len(columns[0]) * np.prod(matches) < _SPARSE)


def _is_measurement(column: np.ndarray) -> bool:
    """Whether a column's numbers are so fine that they alone tell most rows apart."""
    if column.dtype == object:
        return False
    values = np.unique(column)
    fewest = _FEWEST_VALUES if np.nansum(values % 1) else _FEWEST_WHOLE_NUMBERS
    return len(values) > max(fewest, _TOLD_APART * len(column))
