"""From a data frame or an array in memory to a `Dataset`."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from bayesian_layers._progress import progress
from bayesian_layers.data.columns.description import learn_categories
from bayesian_layers.data.columns.frames import describe_frame, frame_column
from bayesian_layers.data.copies import group_copies, repeated_inputs
from bayesian_layers.data.dataset import Dataset
from bayesian_layers.data.errors import DataError
from bayesian_layers.data.roles import (
    Roles,
    describe_with_roles,
    exposed_rows,
    require_groups,
    role_notes,
    subjects_of,
)
from bayesian_layers.data.rows import ArrayRows, count_rows
from bayesian_layers.data.schema import Schema
from bayesian_layers.data.split import split_table
from bayesian_layers.data.splitters import splitter_for
from bayesian_layers.data.targets import numeric_targets


@progress("Reading the table")
def read_frame(
    frame: Any,
    y: np.ndarray,
    *,
    class_names: Sequence[str] = (),
    weight: np.ndarray | None = None,
    groups: Any = None,
    time: Any = None,
    exposure: Any = None,
    seed: int = 0,
    warnings: list[str] | None = None,
) -> Dataset:
    """Reads a table, and holds out its validation rows.

    Args:
        y: each row's place in `class_names`; without any, the targets as `[rows, targets]`. For
            several labels a row, 0 or 1 for each name.
        weight: of each row. Rows of weight 0 are left out.
        groups, time, exposure: as in `Roles`. `groups` may also hold each row's ID.
        warnings: receives the notes that the user should not miss, such as why a column is left out.
    """
    warnings = [] if warnings is None else warnings
    roles = Roles(groups, time, exposure)
    schema, rows, roles = _described(frame, y, class_names, weight, roles, warnings)
    if weight is not None:
        rows = rows.take(np.flatnonzero(weight))
    notes = list(warnings)
    rows = exposed_rows(rows, schema, notes.append)
    parts = split_table(rows, ["validation"], splitter_for(schema, seed), notes.append)
    notes += role_notes(schema, rows, roles)
    return Dataset(
        schema=learn_categories(schema, parts["train"].arrays()[0], lambda note: None),
        train=parts["train"],
        validation=parts["validation"],
        num_targets=1 if class_names else y.shape[1],
        notes=tuple(notes),
    )


def held_out_together(frame: Any, y: np.ndarray, roles: Roles) -> np.ndarray | None:
    """For folds of a regression: a number for each row, shared by rows that `read_frame` would not part."""
    schema, rows, _ = _described(frame, y, (), None, roles, [])
    return splitter_for(schema, 0).together(group_copies(rows, is_table=True))


def _described(
    frame: Any,
    y: np.ndarray,
    class_names: Sequence[str],
    weight: np.ndarray | None,
    roles: Roles,
    warnings: list[str],
) -> tuple[Schema, ArrayRows, Roles]:
    """All the rows, in their order. IDs that came apart from the table move from the roles into the rows."""
    ids = np.asarray(roles.groups) if np.ndim(roles.groups) else None
    roles = roles if ids is None else dataclasses.replace(roles, groups=False)
    describe = functools.partial(describe_with_roles, roles=roles)
    description, x = describe_frame(frame, notes=warnings, describe=describe)
    if description.groups:
        ids = frame_column(frame, description.groups, description.header)
    elif ids is not None and ids.shape != (count_rows(x),):
        raise DataError(
            f"Expected groups= to name a column, or to hold an ID for each of {count_rows(x)} rows; got the "
            f"shape {ids.shape}."
        )
    if len(y) != count_rows(x):
        raise DataError(f"X and y have inconsistent numbers of samples: {count_rows(x)} and {len(y)}.")
    schema = Schema(
        "table",
        (len(description.named("number", "date")),),
        target="y",
        task=("multilabel" if y.ndim > 1 else "classification") if class_names else "regression",
        class_names=tuple(class_names),
        **vars(description),
    )
    rows = ArrayRows(x, y.astype(np.int32) if y.ndim == 1 else numeric_targets(y), weight)
    if ids is not None:
        rows.subjects = subjects_of(ids)
        require_groups(len(np.unique(rows.subjects)), "groups=")
    elif roles.groups is None:
        rows.subjects = repeated_inputs(rows)
    return schema, rows, roles
