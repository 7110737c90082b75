"""Infers the task and the classes from the stored labels, and encodes the labels as `y`."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import pandas as pd

from bayesian_layers.data.columns.precision import origin
from bayesian_layers.data.columns.spelling import look_alikes, match_spelling
from bayesian_layers.data.columns.types import FEW_VALUES
from bayesian_layers.data.errors import DataError, listed
from bayesian_layers.data.files.source import Labels, label_name
from bayesian_layers.data.schema import Schema, Task

_ROUNDING = 1e-3  # Of a target's standard deviation.


def _spelled(labels: Labels) -> tuple[np.ndarray, list[str]]:
    """Each row's index into the distinct labels, written as text. 1 and 1.0 are one label."""
    codes, values = pd.factorize(labels.values, use_na_sentinel=False)
    if labels.are_text:
        return codes, list(values)
    if not labels.names:
        return codes, [label_name(value) for value in values]
    if (bad := ~np.isin(labels.values, np.arange(len(labels.names)))).any():
        row = int(bad.argmax())
        raise DataError(
            f"{labels.where(row)}: label {labels.values[row]:g} is not in 0..{len(labels.names) - 1}."
        )
    return codes, [labels.names[int(value)] for value in values]


def _infer_task(parts: Sequence[Labels]) -> Task:
    """Classification for text, and for whole numbers that have few values or count up from 0 and repeat."""
    if any(part.are_text or part.are_classes for part in parts):
        return "classification"
    values = np.concatenate([part.values for part in parts])
    distinct = np.unique(values)
    few = len(distinct) <= min(FEW_VALUES, max(2, len(values) / 3))
    indices = np.array_equal(distinct, np.arange(len(distinct))) and len(values) >= 10 * len(distinct)
    balanced = np.ptp(np.unique(values, return_counts=True)[1]) <= len(values) / len(distinct)
    whole = (distinct == distinct.round()).all()
    return "classification" if whole and (few or (indices and balanced)) else "regression"


def _in_order(names: set[str]) -> list[str]:
    try:
        return sorted(names, key=lambda name: (float(name), name))
    except ValueError:
        return sorted(names)


def describe_target(
    schema: Schema, parts: Sequence[Labels], task: Task | None, *, as_before: bool = False
) -> Schema:
    """Adds the task and the classes, from the training sources' labels, none of them missing.

    Args:
        as_before: gives the target an origin where version 0.2 did, to resume its run.
    """
    target, rows = schema.target, sum(len(part.values) for part in parts)
    if (task or _infer_task(parts)) == "regression":
        values = np.concatenate([_numbers(part) for part in parts])
        if np.ptp(values) == 0:
            raise DataError(
                f"The target {target!r} is {values[0]:g} in every row: there is nothing to learn."
            )
        return dataclasses.replace(
            schema, task="regression", target_origin=origin(values) if as_before else 0.0
        )
    found = {name for part in parts for name in _spelled(part)[1]}
    if len(found) < 2:
        raise DataError(
            f"The target {target!r} has one class only, {listed(found)}; at least two are needed."
        )
    if len(found) > max(FEW_VALUES, rows / 2):
        raise DataError(
            f"The target {target!r} has {len(found):,} different values in {rows:,} rows, too many for "
            "classes. Choose another column with --target, or pass --task regression."
        )
    if (alike := look_alikes(sorted(found))) and not any(part.are_classes for part in parts):
        raise DataError(
            f"The target {target!r} has the labels {listed(alike)}, which differ only in how they are typed. "
            f"Make them the same, or pass --categorical {target!r} if they are different classes."
        )
    declared = [name for part in parts for name in part.names]
    names = dict.fromkeys([*declared, *_in_order(found)])
    return dataclasses.replace(schema, task="classification", class_names=tuple(names))


def _numbers(labels: Labels) -> np.ndarray:
    values = pd.to_numeric(labels.values, errors="coerce") if labels.are_text else labels.values
    if (bad := ~(np.abs(values) <= np.finfo(np.float32).max)).any():
        row = int(bad.argmax())
        raise DataError(f"{labels.where(row)}: {listed(labels.values[[row]])} is not a finite number.")
    return values.astype(np.float64)


def class_indices(labels: Labels, schema: Schema) -> np.ndarray:
    """int32 `[rows]`, by name. Where one side has names and the other only numbers from 0, by position."""
    classes = schema.class_names
    codes, names = _spelled(labels)
    spelling = match_spelling(names, classes)
    if not spelling and not labels.are_text and (labels.names or labels.are_classes):
        numbered = classes == tuple(map(str, range(len(classes))))
        if numbered == bool(labels.names) and np.isin(labels.values, np.arange(len(classes))).all():
            return labels.values.astype(np.int32)
    for code, name in enumerate(names):
        if name not in spelling:
            raise DataError(
                f"{labels.where(int(np.argmax(codes == code)))}: the label {name!r} is not in the "
                f"training data, which has {listed(classes)}. Correct it, or move such rows to --ood."
            )
    position = {name: i for i, name in enumerate(classes)}
    return np.array([position[spelling[name]] for name in names], np.int32)[codes]


def numeric_targets(values: np.ndarray) -> np.ndarray:
    """A regression's `y` as float32, unless that would blur it. The model then subtracts an origin."""
    rounded = values.astype(np.float32)
    return values if (np.abs(values - rounded).max(0) > _ROUNDING * values.std(0)).any() else rounded


def encode_target(labels: Labels, schema: Schema) -> np.ndarray:
    """`[rows, 1]` for regression, else int32 `[rows]`."""
    if schema.task == "classification":
        return class_indices(labels, schema)
    return numeric_targets(_numbers(labels)[:, None] - schema.target_origin)
