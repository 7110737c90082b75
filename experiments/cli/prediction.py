"""`bayesian-layers predict`: a trained method's answers for a file, as CSV."""

import csv
import io
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from bayesian_layers.experiments.data import DataError, Schema
from bayesian_layers.experiments.data.images import ImageSource
from bayesian_layers.experiments.data.opening import open_source
from bayesian_layers.experiments.data.options import ReadOptions
from bayesian_layers.recipes.splits import Features, count_rows, take_rows
from bayesian_layers.tabular.errors import listed

_MOST_PROBABILITY_COLUMNS = 20
_CLASS_OUTPUTS = ("decision", "label")  # Of decision rules: a class number, or -1.


def as_text(cell: str) -> str:
    """Escapes a cell that a spreadsheet would run as a formula, even if it splits at semicolons or tabs."""
    if re.fullmatch(r"[-+]?\d+(\.\d+)?", cell):
        return cell
    return re.sub(r"(^|[;\t\r\n])(?=[ \"]*[-+=@])", r"\1'", cell)


def _load_model(folder: Path) -> Any:
    import keras

    import bayesian_layers._api  # noqa: F401  (Registers the classes that the file names.)

    try:
        return keras.models.load_model(folder / "model.keras", compile=False)
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise DataError(
            f"Cannot load {folder / 'model.keras'}: {str(error)[:200]} Train it again."
        ) from error


def _columns(model: Any, predictive: Any, schema: Schema) -> dict[str, Any]:
    names = np.array([*map(as_text, schema.class_names), ""], object)
    if schema.task == "regression":
        columns = {name: value[:, 0] for name, value in predictive.summary().items()}
        columns["lower_90"], columns["upper_90"] = (bound[:, 0] for bound in predictive.interval(0.9))
    else:
        mean = np.asarray(predictive.mean)
        columns = {"prediction": names[mean.argmax(axis=1)]}
        columns |= {
            name: getattr(predictive, name) for name in ("confidence", "entropy", "mutual_information")
        }
        if len(schema.class_names) <= _MOST_PROBABILITY_COLUMNS:
            columns |= {as_text(f"p_{name}"): mean[:, i] for i, name in enumerate(schema.class_names)}
    for stage in model.stages:
        for name, value in stage.outputs(predictive).items():
            value = np.asarray(value)
            if value.size == len(value):
                columns[name] = names[value] if name in _CLASS_OUTPUTS else value.reshape(-1)
            elif value.dtype == bool:  # A set of classes.
                columns[name] = np.array([" | ".join(names[:-1][row]) for row in value], object)
    return columns


def _missing_note(x: Features, schema: Schema, options: ReadOptions) -> None:
    numbers = x.get("numbers") if isinstance(x, dict) else x
    if schema.kind == "table" and numbers is not None and (gaps := np.isnan(numbers)).any():
        columns = np.array(schema.named("number", "date"))[gaps.any(axis=0)]
        options.note(
            f"The mean stands in for gaps in {listed(columns)}. Rows affected: {gaps.any(axis=1).sum():,}."
        )


def _batches(model: Any, x: Features, schema: Schema, size: int) -> Iterator[Any]:
    for start in range(0, count_rows(x), size):
        batch = take_rows(x, slice(start, start + size))
        if schema.kind == "text":
            from bayesian_layers.experiments.training.text_model import encode_texts

            batch = encode_texts(model, np.asarray(batch))
        yield batch


def predict(
    folder: str | os.PathLike[str],
    file: str | os.PathLike[str],
    *,
    samples: int | None = None,
    seed: int = 0,
    batch_size: int = 256,
    decimal: str | None = None,
    date_order: str | None = None,
) -> None:
    """Prints one line for each row of `file`. The whole file is checked before the first is printed."""
    schema = Schema.load(folder)
    options = ReadOptions(
        decimal=decimal, date_order=date_order, wants="image" if schema.kind == "image" else None
    )
    source = open_source(os.fspath(file), options, "test")
    x = source.features(schema)
    _missing_note(x, schema, options)
    model = _load_model(Path(folder))
    for note in options.notes:
        print(note, file=sys.stderr)

    key = "row"
    keys: Iterator[str] = map(str, range(1, count_rows(x) + 1))
    if isinstance(source, ImageSource):
        key, keys = "file", iter(as_text(path.relative_to(source.root).as_posix()) for path in source.files)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="replace")
    writer = csv.writer(sys.stdout, lineterminator="\n")
    for number, batch in enumerate(_batches(model, x, schema, batch_size)):
        predictive = model.predictive(batch, samples=samples, seed=seed, batch_size=batch_size)
        columns = _columns(model, predictive, schema)
        if number == 0:
            writer.writerow([key, *columns])
        cells = zip(*(np.asarray(column).astype(str) for column in columns.values()), strict=True)
        writer.writerows([next(keys), *row] for row in cells)
