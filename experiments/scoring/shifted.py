"""The figures for `--shift`: test images under corruptions or rotation, or a published shifted set."""

from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from bayesian_layers.evaluation import evaluate_shift
from bayesian_layers.experiments.data import DataError, Problem, load_split
from bayesian_layers.experiments.scoring.estimates import as_json
from bayesian_layers.model import BayesianModel
from bayesian_layers.shift import corrupted_sets, rotated_sets
from bayesian_layers.shift.sets import PUBLISHED, ShiftedSet, published_names

DIGITS_PIXEL_MAX = 16  # No other source has it.


def image_shape(problem: Problem) -> tuple[int, ...] | None:
    """A row's shape as a grey or RGB image, if it is one. An MLP reads the digits flat."""
    schema = problem.schema
    if schema.pixel_max == DIGITS_PIXEL_MAX:
        return 8, 8, 1
    return schema.shape if schema.kind == "image" and schema.shape[-1] in (1, 3) else None


def rotated(problem: Problem, x: Any, y: Any, **options: Any) -> Iterator[ShiftedSet]:
    """`rotated_sets` of raw rows, which keep their shape."""
    images, shape = x.reshape(-1, *image_shape(problem) or ()), problem.schema.shape
    return rotated_sets(images, y, preprocess=lambda turned: turned.reshape(-1, *shape), **options)


def check_shift(problem: Problem, shift: str) -> None:
    """Raises unless `shift` names a shift that can be applied to this problem."""
    if shift not in ("corruptions", "rotation", *PUBLISHED):
        raise DataError(
            f"Expected --shift alone, or with one of rotation, {', '.join(PUBLISHED)}; got {shift!r}."
        )
    if not image_shape(problem):
        raise DataError(
            "--shift needs grey or RGB images. For a table, hold rows out with --split-by COLUMN."
        )
    if shift in PUBLISHED:
        load_split(problem, [published_names(shift)[0][2]])


def shift_figures(
    model: BayesianModel, problem: Problem, source: str, rows: int, seed: int, batch_size: int
) -> dict[str, Any]:
    """The mean figures over the shifted sets, and those of each severity and each corruption."""
    sets: Iterator[ShiftedSet]
    if source in PUBLISHED:
        clean, about = problem.raw.test.dataset(batch_size), {}
        sets = (
            ShiftedSet(kind, severity, load_split(problem, [name]).dataset(batch_size))
            for kind, severity, name in published_names(source)
        )
    else:
        x, y = problem.raw.test.arrays(rows)
        clean, about = tf.data.Dataset.from_tensor_slices((x, y)).batch(batch_size), {"rows": len(y)}
        if source == "rotation":
            sets = rotated(problem, x, y)
        else:
            sets = corrupted_sets(x, y, pixel_max=problem.schema.pixel_max or 255, seed=seed)
    if problem.raw is not problem:
        sets = (one._replace(batches=_encoded(problem, one.batches)) for one in sets)
        clean = _encoded(problem, clean)
    found = evaluate_shift(model, sets, seed=seed)
    by_severity = evaluate_shift(model, [("none", 0, clean)], seed=seed).by_severity | found.by_severity
    return {
        "source": source,
        **about,
        **as_json(found.mean),
        "pooled": found.pooled,
        "by_severity": {str(severity): as_json(figures) for severity, figures in by_severity.items()},
        "by_corruption": {name: as_json(figures) for name, figures in found.by_corruption.items()},
    }


def _encoded(problem: Problem, batches: Any) -> Iterator[tuple[Any, Any]]:
    return ((problem.encode(x), y) for x, y in batches)
