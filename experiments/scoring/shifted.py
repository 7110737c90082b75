"""The figures for `--shift`: test images under corruptions or rotation, or a published shifted set."""

from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from bayesian_layers.data import DataError, Dataset, read_test_rows
from bayesian_layers.evaluation import evaluate_shift
from bayesian_layers.experiments.scoring.estimates import as_json
from bayesian_layers.model import BayesianModel
from bayesian_layers.shift import corrupted_sets, rotated_sets
from bayesian_layers.shift.sets import PUBLISHED, ShiftedSet, published_names

DIGITS_PIXEL_MAX = 16  # No other source has it.


def image_shape(dataset: Dataset) -> tuple[int, ...] | None:
    """A row's shape as a grey or RGB image, if it is one. An MLP reads the digits flat."""
    schema = dataset.schema
    if schema.pixel_max == DIGITS_PIXEL_MAX:
        return 8, 8, 1
    return schema.shape if schema.kind == "image" and schema.shape[-1] in (1, 3) else None


def rotated(dataset: Dataset, x: Any, y: Any, **options: Any) -> Iterator[ShiftedSet]:
    """`rotated_sets` of raw rows, which keep their shape."""
    images, shape = x if x.ndim == 4 else x.reshape(-1, *image_shape(dataset) or ()), x.shape[1:]
    return rotated_sets(images, y, preprocess=lambda turned: turned.reshape(-1, *shape), **options)


def check_shift(dataset: Dataset, shift: str) -> None:
    """Raises unless `shift` names a shift that can be applied to this dataset."""
    if shift not in ("corruptions", "rotation", *PUBLISHED):
        raise DataError(
            f"Expected --shift alone, or with one of rotation, {', '.join(PUBLISHED)}; got {shift!r}."
        )
    if not image_shape(dataset):
        raise DataError(
            "--shift needs grey or RGB images. For a table, hold rows out with --split-by COLUMN."
        )
    if shift in PUBLISHED:
        read_test_rows(dataset, [published_names(shift)[0][2]])


def shift_figures(
    model: BayesianModel, dataset: Dataset, source: str, rows: int, seed: int, batch_size: int
) -> dict[str, Any]:
    """The mean figures over the shifted sets, and those of each severity and each corruption."""
    sets: Iterator[ShiftedSet]
    if source in PUBLISHED:
        clean, about = dataset.raw.test.batches(batch_size), {}
        sets = (
            ShiftedSet(kind, severity, read_test_rows(dataset, [name]).batches(batch_size))
            for kind, severity, name in published_names(source)
        )
    else:
        x, y = dataset.raw.test.arrays(rows)
        clean, about = tf.data.Dataset.from_tensor_slices((x, y)).batch(batch_size), {"rows": len(y)}
        if source == "rotation":
            sets = rotated(dataset, x, y)
        else:
            sets = corrupted_sets(x, y, pixel_max=dataset.schema.pixel_max or 255, seed=seed)
    if dataset.raw is not dataset:
        sets = (one._replace(batches=_encoded(dataset, one.batches)) for one in sets)
        clean = _encoded(dataset, clean)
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


def _encoded(dataset: Dataset, batches: Any) -> Iterator[tuple[Any, Any]]:
    return ((dataset.encode(x), y) for x, y in batches)
