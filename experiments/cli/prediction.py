"""`bayesian-layers predict`: a trained method's answers for a file, as CSV."""

import csv
import io
import os
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bayesian_layers._progress import progress
from bayesian_layers.data import DataError, Schema
from bayesian_layers.data.errors import listed
from bayesian_layers.data.files.images import ImageSource
from bayesian_layers.data.files.opening import open_source
from bayesian_layers.data.files.photos import Photos
from bayesian_layers.data.files.read_options import ReadOptions
from bayesian_layers.data.files.source import Source
from bayesian_layers.data.files.tables import TableSource
from bayesian_layers.data.rows import Features, count_rows, take_rows
from bayesian_layers.data.schema import FILE_NAME
from bayesian_layers.experiments.running import checksums
from bayesian_layers.experiments.running.damage import model_damage

_MOST_PROBABILITY_COLUMNS = 20
_CLASS_OUTPUTS = ("decision", "label")  # Of decision rules: a class number, or -1.
_IN_TARGET_UNITS = ("mean", "lower_90", "upper_90", "lower", "upper")


def as_text(cell: str) -> str:
    """Escapes a cell that a spreadsheet would run as a formula, even if it splits at semicolons or tabs."""
    if re.fullmatch(r"[-+]?\d+(\.\d+)?", cell):
        return cell
    return re.sub(r"(^|[;\t\r\n])(?=[ \"]*[-+=@])", r"\1'", cell)


class _PrintedLines:
    """Ends lines with a bare line feed. If `csv` did that itself, it would quote no carriage return."""

    def write(self, line: str) -> int:
        return sys.stdout.write(line.removesuffix("\r\n") + "\n")


def load_schema(folder: Path) -> Schema:
    if checksums.differs(folder, FILE_NAME):
        fix = "Repeat the `run` command, which writes it again."
        raise DataError(f"{folder / FILE_NAME} is damaged or missing. {fix}")
    return Schema.load(folder)


def open_rows(file: str | os.PathLike[str], schema: Schema, **notation: Any) -> Source:
    options = ReadOptions(wants="image" if schema.kind == "image" else None, **notation)
    return open_source(os.fspath(file), options, "test")


def load_model(folder: Path) -> Any:
    import keras

    import bayesian_layers._api  # noqa: F401  (Registers the classes that the file names.)

    path, fix = folder / "model.keras", "Repeat the `run` command, which trains this method again."
    if not path.exists():
        raise DataError(f"{path} is missing. {fix}")
    if damage := model_damage(path):
        raise DataError(f"{path} is damaged: {damage}. {fix}")
    try:
        return keras.models.load_model(path, compile=False)
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise DataError(
            f"Cannot load {path}: {_first_cause(error)} Use the version that wrote it, or train in a new "
            "--out."
        ) from error


def _first_cause(error: Exception) -> str:
    """Keras wraps an error once for each layer around the failing one, and quotes that layer's config."""
    cause = str(error).rpartition("Exception encountered: ")[2].partition("Full object config:")[0].strip()
    return cause if cause.endswith(".") else f"{cause}."


def _without_backbone(model: Any, x: Any) -> tuple[Any, Any]:
    """For photos under a frozen backbone, the head and the rows' features. So every photo is read first."""
    from bayesian_layers.models.backbones.heads import Precomputed, backbone_of, mount

    if not isinstance(x, Photos) or (backbone := backbone_of(model)) is None:
        return model, x
    return mount(Precomputed(backbone.width), model), backbone.features(x, cache=False)


def _columns(model: Any, batch: Any, schema: Schema, **options: Any) -> dict[str, Any]:
    """What `model.predict` returns, with one value a row in each column, and with classes by name."""
    found = model.predict(batch, verbose=0, **options)
    moments = {name: found.pop(name) for name in ("mean", "variance", "epistemic_variance")}
    names = np.array([*map(as_text, schema.class_names), ""], object)
    if schema.task == "regression":
        lower, upper = model.predictive(batch, **options).interval(0.9)
        moments |= {"lower_90": lower, "upper_90": upper}
        columns = {name: value[:, 0] for name, value in moments.items()}
    else:
        mean = moments["mean"]
        columns = {"prediction": names[mean.argmax(axis=1)]}
        columns |= {name: found.pop(name) for name in ("confidence", "entropy", "mutual_information")}
        if len(schema.class_names) <= _MOST_PROBABILITY_COLUMNS:
            columns |= {as_text(f"p_{name}"): mean[:, i] for i, name in enumerate(schema.class_names)}
    for name, value in found.items():  # The outputs of stages, and flags such as `unseen_category`.
        if value.size == len(value):
            columns[name] = names[value] if name in _CLASS_OUTPUTS else value.reshape(-1)
        elif value.dtype == bool:  # A set of classes.
            columns[name] = np.array([" | ".join(names[:-1][row]) for row in value], object)
    if schema.target_origin:
        for name in columns.keys() & _IN_TARGET_UNITS:
            columns[name] = np.asarray(columns[name], np.float64) + schema.target_origin
    return columns


def _row_keys(source: Source, rows: int) -> tuple[str, np.ndarray]:
    """The column that says which row or image each answer is for."""
    if isinstance(source, ImageSource):
        return "file", np.array([as_text(path.relative_to(source.root).as_posix()) for path in source.files])
    if not isinstance(source, TableSource):
        return "row", np.arange(1, rows + 1)
    numbers = source.table.row_numbers
    if numbers[-1] > rows:
        first = np.flatnonzero(numbers != np.arange(1, rows + 1))[0] + 1
        source.options.note(
            f"Empty rows get no answer ({numbers[-1] - rows:,} in all; the first is row {first}), so match "
            "the answers by `row`."
        )
    return "row", numbers


def _kept_columns(source: Source, keep: Sequence[str]) -> dict[str, np.ndarray]:
    if not keep:
        return {}
    if not isinstance(source, TableSource):
        raise DataError(f"--keep names a table's columns, and {source.name} is not a table.")
    kept = {}
    for name in (source.table.find(name, "--keep") for name in keep):
        codes, texts = source.table.distinct(name)
        kept[name] = np.array([as_text(text) for text in texts], object)[codes]
    return kept


def _header(key: str, kept: Sequence[str], answers: Sequence[str]) -> list[str]:
    """A kept column that has the name of one of ours, such as `mean`, becomes `input_mean`."""
    names: list[str] = []
    for name in kept:
        while name in (key, *answers, *names):
            name = f"input_{name}"
        names.append(name)
    return [key, *map(as_text, names), *answers]


def _missing_note(x: Features, schema: Schema, options: ReadOptions) -> None:
    numbers = x.get("numbers") if isinstance(x, dict) else x
    if schema.kind == "table" and numbers is not None and (gaps := np.isnan(numbers)).any():
        columns = np.array(schema.named("number", "date"))[gaps.any(axis=0)]
        options.note(f"There are gaps in {listed(columns)}. Rows affected: {gaps.any(axis=1).sum():,}.")


def batches(x: Features, size: int) -> Iterator[Any]:
    for start in range(0, count_rows(x), size):
        batch = take_rows(x, slice(start, start + size))
        yield np.asarray(batch) if isinstance(batch, Photos) else batch


def predict(
    folder: str | os.PathLike[str],
    file: str | os.PathLike[str],
    *,
    samples: int | None = None,
    seed: int = 0,
    batch_size: int = 256,
    keep: Sequence[str] = (),
    decimal: str | None = None,
    date_order: str | None = None,
) -> None:
    """Prints one line for each row of `file`. The whole file is checked before the first is printed."""
    schema = load_schema(Path(folder))
    with progress("Reading the file and the model"):
        source = open_rows(file, schema, decimal=decimal, date_order=date_order)
        x, options = source.features(schema), source.options
        _missing_note(x, schema, options)
        (key, keys), kept = _row_keys(source, count_rows(x)), _kept_columns(source, keep)
        model = load_model(Path(folder))
    model, x = _without_backbone(model, x)
    for note in options.notes:
        print(note, file=sys.stderr)

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="replace")
    writer = csv.writer(_PrintedLines())
    with progress(None if sys.stdout.isatty() else "Predicting"):  # On a terminal the rows show it.
        for number, batch in enumerate(batches(x, batch_size)):
            columns = _columns(model, batch, schema, samples=samples, seed=seed, batch_size=batch_size)
            if number == 0:
                writer.writerow(_header(key, list(kept), list(columns)))
            rows = slice(number * batch_size, (number + 1) * batch_size)
            beside = [column[rows] for column in (keys, *kept.values())]
            answers = [np.asarray(column).astype(str) for column in columns.values()]
            writer.writerows(zip(*beside, *answers, strict=True))
    sys.stdout.flush()  # So that a full disk is reported here.
