"""Picks the rows on which the plain network is confidently wrong, with every method's answers to them."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from bayesian_layers.data import Dataset
from bayesian_layers.experiments.report.comparison import PLAIN
from bayesian_layers.experiments.report.examples import SURE, Example, Mistakes, thumbnail
from bayesian_layers.experiments.running.folder import ANSWERS, read_json
from bayesian_layers.experiments.scoring.answers import DEGREES, first_rows
from bayesian_layers.experiments.scoring.shifted import image_shape

_SHOWN = 4
_TITLES = {"ood": "Unfamiliar inputs", "rotated": f"Test rows rotated by {DEGREES}°", "test": "Test rows"}


def confident_mistakes(
    out: Path, methods: Iterable[str], dataset: Dataset, *, show_rows: bool = False
) -> list[Mistakes]:
    """One group for each set in which there are any. `dataset` has the rows as they were read."""
    stored = {name: read_json(path) for name in methods if (path := out / name / ANSWERS).exists()}
    groups = []
    for name in stored.get(PLAIN, ()):
        if name == "ood" and dataset.ood is None:  # The demo scored them, and this command has none.
            continue
        answers = {method: sets[name] for method, sets in stored.items() if name in sets}
        if rows := _rows_to_show(answers[PLAIN]):
            examples = [_example(dataset, answers, row) for row in rows]
            if show_rows:
                x = first_rows(dataset, name, max(rows) + 1)[0]
                examples = [_with_input(example, dataset, x[example.row]) for example in examples]
            shares = {method: float(_is_sure_and_wrong(own).mean()) for method, own in answers.items()}
            groups.append(Mistakes(_TITLES[name], examples, shares, len(answers[PLAIN]["label"])))
    return groups


def _is_sure_and_wrong(own: dict[str, list[Any]]) -> np.ndarray:
    return np.not_equal(own["answer"], own["label"]) & np.greater_equal(own["confidence"], SURE)


def _rows_to_show(own: dict[str, list[Any]]) -> list[int]:
    """Confident mistakes, evenly spaced from the surest to the least sure."""
    rows = sorted(np.flatnonzero(_is_sure_and_wrong(own)).tolist(), key=lambda row: -own["confidence"][row])
    return [rows[round(place)] for place in np.linspace(0, len(rows) - 1, min(len(rows), _SHOWN))]


def _example(dataset: Dataset, answers: dict[str, Any], row: int) -> Example:
    names, label = dataset.class_names, answers[PLAIN]["label"][row]
    return Example(
        row=row,
        label=names[label] if label >= 0 else None,
        answers=[(names[own["answer"][row]], own["confidence"][row]) for own in answers.values()],
    )


def _with_input(example: Example, dataset: Dataset, x: Any) -> Example:
    if shape := image_shape(dataset):
        return example._replace(
            picture=thumbnail(x if x.ndim == 3 else x.reshape(shape), dataset.schema.pixel_max)
        )
    return example._replace(text=x.decode(errors="replace") if isinstance(x, bytes) else str(x))
