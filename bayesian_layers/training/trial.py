"""Rows like those that will come: the latest ones, and those of new groups.

A trial model trains without them. Its errors there set the spread of the final model, which learns from all.
"""

import dataclasses
from typing import NamedTuple

import numpy as np

from bayesian_layers.data import ArrayRows, Dataset
from bayesian_layers.data.columns.description import learn_categories
from bayesian_layers.data.roles import numbers_in
from bayesian_layers.data.split import split_table
from bayesian_layers.data.splitters import splitter_for

_LATEST, _NEW_GROUPS = 0.2, 0.3  # Shares of the rows, and of the groups.
_FEWEST_TRAINED, _FEWEST_HELD, _MOST_HELD = 20, 5, 10_000


class Held(NamedTuple):
    """Some rows, and their mean under a model that did not train on them."""

    rows: ArrayRows
    mean: np.ndarray


def trial_split(
    dataset: Dataset, seed: int, *, of_groups: bool
) -> tuple[Dataset, dict[str, ArrayRows]] | None:
    """The trial's dataset, and the rows that it lacks under `"later"` and `"new"`. None if there are none.

    Args:
        of_groups: whether to hold out groups whose IDs the model reads. Some methods see to that themselves.
    """
    schema, random = dataset.schema, np.random.default_rng(seed)
    reads_ids = schema.groups in schema.columns
    if not schema.time and not (reads_ids and of_groups):
        return None
    whole = dataset.for_cross_validation()
    rows = whole.train.in_memory()
    later = latest_rows(numbers_in(rows, schema, schema.time)) if schema.time else np.zeros(rows.rows, bool)
    new = is_seen = np.zeros(rows.rows, bool)
    if rows.subjects is not None:
        if of_groups or not reads_ids:
            subjects = random.permutation(np.unique(rows.subjects))
            new = np.isin(rows.subjects, subjects[: round(_NEW_GROUPS * len(subjects))])
        is_seen = np.isin(rows.subjects, rows.subjects[~later & ~new])
    # A later row is to be like the final model's others: of a known group if it reads IDs, else of a new one.
    alike = later & (is_seen == reads_ids)
    cases = {"later": alike if alike.sum() >= _FEWEST_HELD else later, "new": new & ~later & reads_ids}
    held = {
        case: rows.take(random.permutation(np.flatnonzero(mask))[:_MOST_HELD])
        for case, mask in cases.items()
        if mask.sum() >= _FEWEST_HELD
    }
    rest = rows.take(np.flatnonzero(~later & ~new))
    if not held or rest.rows < _FEWEST_TRAINED:
        return None
    if reads_ids:
        rest.subjects, schema = None, dataclasses.replace(schema, groups=None)
    parts = split_table(rest, ["validation"], splitter_for(schema, seed), lambda note: None)
    if not parts["train"].rows:  # One group was left, and validation took it.
        return None
    schema = learn_categories(schema, parts["train"].arrays()[0], lambda note: None)
    trial = dataclasses.replace(
        dataset,
        schema=schema,
        train=parts["train"],
        validation=parts["validation"],
        validation_is_given=False,
        trial_of=whole,
    )
    return trial, held


def latest_rows(times: np.ndarray, share: float = _LATEST) -> np.ndarray:
    """About that share of the rows. Those of one time stay together."""
    values, counts = np.unique(times[~np.isnan(times)], return_counts=True)
    if len(values) < 2:
        return np.zeros(len(times), bool)
    after = counts.sum() - np.cumsum(counts)[:-1]
    return times > values[np.abs(after - share * counts.sum()).argmin()]
