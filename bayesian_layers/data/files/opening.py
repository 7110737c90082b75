"""Chooses the reader for a name on the command line."""

import re
from pathlib import Path

from bayesian_layers.data.errors import DataError
from bayesian_layers.data.files import arrays, delimited, images, parquet
from bayesian_layers.data.files.read_options import ReadOptions
from bayesian_layers.data.files.source import Role, Source
from bayesian_layers.data.files.tables import TableSource

_TFDS_NAME = r"[a-z]\w*(/[\w.+-]+)?(:[\d.*]+)?(@.+)?"
_DELIMITED = (".csv", ".tsv", ".tab", ".txt", ".data", ".dat")
_WORKBOOKS = (".xlsx", ".xlsm")
_PARQUET = (".parquet", ".pq")


def open_source(name: str, options: ReadOptions, role: Role) -> Source:
    """`digits`, else a path that exists, else a TensorFlow Datasets name."""
    if name == "digits" and not Path(name).is_dir():
        return arrays.read_digits(options)
    path = Path(name).expanduser()
    suffix = path.suffix.lower()
    try:
        if name and not path.exists() and not suffix[1:].isalpha() and re.fullmatch(_TFDS_NAME, name):
            return _open_tfds(name, options, role)
        if not name or not path.exists():
            raise DataError(f"There is no file or folder {name!r}.")
        if path.is_dir() or suffix in images.SUFFIXES:
            return images.ImageSource(path, options, role)
        if suffix == ".npz":
            return arrays.read_npz(path, options)
        if arrays.IDX_IMAGES.search(path.name):
            return arrays.read_idx(path, options)
        if suffix == ".json":
            return arrays.read_clinc(path, options, role)
        if suffix in _PARQUET:
            return TableSource(parquet.read_parquet(path), options)
        if suffix in _DELIMITED:
            return TableSource(delimited.read_delimited(path, options.note), options)
        if suffix in _WORKBOOKS:
            from bayesian_layers.data.files.workbook import read_workbook  # Loads openpyxl.

            return TableSource(read_workbook(path, options.note, fills_merged=options.fills_merged), options)
    except OSError as error:
        raise DataError(f"Cannot read {name}: {error}") from error
    except MemoryError as error:
        raise DataError(f"{name} does not fit in memory. Use a sample of it.") from error
    raise DataError(
        f"{name} is not a .csv, .tsv, .xlsx, .parquet, .npz or .json file, or images. Save it as one."
    )


def _open_tfds(name: str, options: ReadOptions, role: Role) -> Source:
    try:
        from bayesian_layers.data.files.tfds import open_tfds
    except ModuleNotFoundError as error:
        raise DataError(
            f"There is no file or folder {name!r}. If it names a TensorFlow Datasets set, first run: "
            "pip install tensorflow-datasets importlib_resources"
        ) from error
    return open_tfds(name, options, role)
