"""Divides rows into those for training, validation and testing. The command and the estimators share it."""

from collections.abc import Callable, Collection, Sequence

import numpy as np

from bayesian_layers.data.copies import are_copies_of, group_copies, in_order_of_values, merge_copies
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

    A copy adds nothing, and the rows of a group that is held out, there or in the `others`, stay held out.
    """
    latest = merge_copies(_grouped(latest)) if schema.is_table else latest
    copies = [are_copies_of(latest, rows, is_table=schema.is_table) for rows in (train, validation, *others)]
    latest = latest.take(np.flatnonzero(~np.any(copies, 0)))

    def in_groups_of(rows: ArrayRows) -> np.ndarray:
        if latest.subjects is None or rows.subjects is None or not splitter_for(schema, 0).by_subject:
            return np.zeros(latest.rows, bool)
        return np.isin(latest.subjects, rows.subjects)

    held = [in_groups_of(rows) for rows in (validation, *others)]
    train = ArrayRows.joined([train, latest.take(np.flatnonzero(~np.any(held, 0)))])
    train = train.take(np.random.default_rng(0).permutation(train.rows))
    if held[0].any():
        validation = ArrayRows.joined([validation, latest.take(np.flatnonzero(held[0]))])
    return train if schema.is_table else group_copies(train, is_table=False), validation


def _grouped(rows: ArrayRows) -> ArrayRows:
    return group_copies(in_order_of_values(rows), is_table=True)


def _count(share: float, rows: StoredRows) -> int:
    return min(max(round(share * rows.rows), 1), _MOST_HELD_OUT)
