"""Leaves out the texts from which a model reads nothing. It would give all such texts their class."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from bayesian_layers.data import ArrayRows, Dataset

_BATCH_SIZE = 512


def without_unreadable(dataset: Dataset, unreadable: Callable[[Any], Any]) -> Dataset:
    """`unreadable` takes a batch of texts. Out-of-distribution rows stay, and so do those of a stream."""
    kept: dict[str, Any] = {}
    total = left_out = 0
    for name, rows in dataset.splits.items():
        if name == "ood" or not isinstance(rows, ArrayRows):
            continue
        are_blank = np.concatenate([unreadable(texts) for texts in rows.inputs(_BATCH_SIZE)])
        if are_blank.all() or (name == "train" and are_blank.mean() > 0.5):
            raise ValueError(
                f"Expected texts that the model can read; {are_blank.sum():,} of {rows.rows:,} {name} texts "
                "are blank, or have no word that it knows. Remove them, or give --pretrained a model of "
                "their language."
            )
        if are_blank.any():
            kept[name] = rows.take(np.flatnonzero(~are_blank))
        total, left_out = total + rows.rows, left_out + int(are_blank.sum())
    if not left_out:
        return dataset
    note = (
        f"Left out {left_out:,} of {total:,} texts that are blank or unreadable, with no letter or digit "
        "that the model knows. It will flag every such text."
    )
    return dataclasses.replace(dataset.with_notes(note), **kept)
