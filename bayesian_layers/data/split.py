"""Divides rows into those for training, validation and testing. The command and the estimators share it."""

from collections.abc import Callable, Collection, Sequence

import numpy as np

from bayesian_layers.data.copies import group_copies, in_order_of_values, merge_copies
from bayesian_layers.data.errors import DataError
from bayesian_layers.data.rows import ArrayRows, StoredRows
from bayesian_layers.data.schema import Schema
from bayesian_layers.data.splitters import Splitter, splitter_for

_SHARES = {"validation": 0.1, "test": 0.2}
# A share of the rows that are not for testing.
_VALIDATION_OF_A_TABLE = _SHARES["validation"] / (1 - _SHARES["test"])
_MOST_HELD_OUT = 10_000


def split_rows(rows: StoredRows, roles: Collection[str], splitter: Splitter) -> dict[str, StoredRows]:
    """Holds out rows for each of the `roles`, `"validation"` and `"test"`. The rest are under `"train"`."""
    counts = {role: _count(share, rows) for role, share in _SHARES.items() if role in roles}
    return dict(zip(["train", *counts], splitter.split(rows, list(counts.values())), strict=True))


def split_table(
    rows: ArrayRows, roles: Collection[str], splitter: Splitter, note: Callable[[str], None]
) -> dict[str, StoredRows]:
    """Like `split_rows`. The rows that a model learns from depend only on which ones are not for testing.

    Among those, a row and its copies become one heavier row, so that they also count as one observation.
    """
    parts: dict[str, StoredRows] = {}
    if "test" in roles:
        rows, parts["test"] = splitter.split(_grouped(rows), [_count(_SHARES["test"], rows)])
    merged = merge_copies(_grouped(rows))
    if merged.rows < rows.rows:
        note(f"Copies of other rows: {rows.rows - merged.rows:,}. Each adds its weight to its original's.")
    if "validation" not in roles:
        return {"train": splitter.split(merged, [])[0], **parts}
    if merged.rows < 2:
        raise DataError("Expected at least 2 rows, to hold one out for validation; got 1 sample.")
    train, validation = splitter.split(merged, [_count(_VALIDATION_OF_A_TABLE, merged)])
    return {"train": train, "validation": validation, **parts}


def add_latest(
    latest: ArrayRows, train: ArrayRows, validation: ArrayRows, others: Sequence[ArrayRows], schema: Schema
) -> tuple[ArrayRows, ArrayRows]:
    """The training and validation rows, with the `latest` ones that were set aside before the split.

    A row goes where its copies or its group are. If that is one of the `others`, it is left out.
    """
    if schema.is_table:  # In both, the lightest row stands for one that has no copies.
        latest = merge_copies(_grouped(latest))
        unit = min(train.each_weight().min(), validation.each_weight().min())
        latest.weight = latest.each_weight() * (unit / latest.each_weight().min())
    parts = [latest, train, validation, *others]
    together = group_copies(ArrayRows.joined(parts), is_table=schema.is_table)
    ends = np.cumsum([part.rows for part in parts])
    own, *copies = np.split(np.arange(ends[-1]) if together.groups is None else together.groups, ends[:-1])

    def belong_to(rows: ArrayRows, groups: np.ndarray) -> np.ndarray:
        if latest.subjects is None or rows.subjects is None or not splitter_for(schema, 0).by_subject:
            return np.isin(own, groups)
        return np.isin(own, groups) | np.isin(latest.subjects, rows.subjects)

    def extended(rows: ArrayRows, groups: np.ndarray, chosen: np.ndarray) -> ArrayRows:
        rows = ArrayRows.joined([rows, latest.take(np.flatnonzero(chosen))])
        rows.groups = None if together.groups is None else np.r_[groups, own[chosen]]
        rows = merge_copies(rows) if schema.is_table else rows
        return rows.take(np.random.default_rng(0).permutation(rows.rows))

    held = list(map(belong_to, parts[2:], copies[1:]))
    train = extended(train, copies[0], ~np.any(held, 0))
    return train, extended(validation, copies[1], held[0]) if held[0].any() else validation


def _grouped(rows: ArrayRows) -> ArrayRows:
    return group_copies(in_order_of_values(rows), is_table=True)


def _count(share: float, rows: StoredRows) -> int:
    return min(max(round(share * rows.rows), 1), _MOST_HELD_OUT)
