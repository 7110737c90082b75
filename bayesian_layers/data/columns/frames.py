"""Tables in memory: pandas, Polars, Arrow, NumPy, dicts of columns, and lists of rows or dicts."""

import contextlib
import datetime
import numbers
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import scipy.sparse

from bayesian_layers.data.columns.description import (
    Description,
    Features,
    describe_columns,
    learn_categories,
    read_features,
)
from bayesian_layers.data.columns.hints import Hints
from bayesian_layers.data.columns.reading import TableReader
from bayesian_layers.data.columns.table import Table, tidy, tidy_titles
from bayesian_layers.data.errors import DataError, listed

_NAME = "X"
_CELL_TYPES = (str, bytes, numbers.Number, np.generic, datetime.date, datetime.time, datetime.timedelta)
_KEPT_TYPES = (
    pa.types.is_integer,
    pa.types.is_floating,
    pa.types.is_decimal,
    pa.types.is_boolean,
    pa.types.is_temporal,
)


def describe_frame(
    frame: Any,
    *,
    notes: list[str] | None = None,
    describe: Callable[..., Description] = describe_columns,
) -> tuple[Description, Features]:
    """Decides how to read each column of the training data, and reads it.

    Args:
        notes: Receives sentences for the user, such as why a column is left out.
    """
    arrow, named = _to_arrow(frame)
    table = from_arrow(_NAME, arrow)
    declared = [name for name, field in zip(table.cells, arrow.schema, strict=True) if _is_categorical(field)]
    reader = TableReader(table, _hints(notes, declared))
    description = describe(reader, list(table.cells), named=named)
    if not description.columns:
        raise DataError(f"{_NAME} has no usable column: {listed(table.cells)} hold free text or nothing.")
    x = read_features(reader, description)
    return learn_categories(description, x, reader.hints.note), x


def frame_inputs(frame: Any, description: Description, *, notes: list[str] | None = None) -> Features:
    """Reads new rows as the training data was read: by name, or by position if either has no names.

    Args:
        notes: Receives sentences for the user. Without it, they are warnings.
    """
    found = [] if notes is None else notes
    x = read_features(TableReader(new_table(frame, description.header), _hints(found)), description)
    for note in found if notes is None else ():
        warnings.warn(note, stacklevel=4)
    return x


def frame_column(frame: Any, name: str, header: list[str] | None = None) -> np.ndarray:
    """One column as it stands, whether or not a model reads it. `header` names an array's columns."""
    table = new_table(frame, header)
    return table.cells[table.find(name, "named in the call")].to_numpy()


def new_table(frame: Any, header: list[str] | None) -> Table:
    arrow, named = _to_arrow(frame)
    if header and (
        not named or (header == _positions(len(header)) and not set(header) <= set(arrow.column_names))
    ):
        if arrow.num_columns != len(header):
            raise DataError(f"{_NAME} has {arrow.num_columns} features, but the model expects {len(header)}.")
        arrow = arrow.rename_columns(header)
    return from_arrow(_NAME, arrow)


def from_arrow(name: str, arrow: pa.Table) -> Table:
    """Numbers, booleans and times keep their type. All else becomes text."""
    if arrow.num_rows == 0:
        raise DataError(f"{name} has no rows of data.")
    cells = {}
    for title, column in zip(tidy_titles(name, arrow.column_names), arrow.columns, strict=True):
        try:
            if pa.types.is_dictionary(column.type):  # Polars' string views cannot be looked up as they are.
                column = column.cast(pa.dictionary(column.type.index_type, pa.string()))
            cells[title] = column if any(is_type(column.type) for is_type in _KEPT_TYPES) else tidy(column)
        except pa.ArrowException as error:
            raise DataError(
                f"{name}, column {title!r} holds {column.type}; a cell must be one number, date or text. "
                "Flatten or remove the column."
            ) from error
    rows = np.arange(1, arrow.num_rows + 1)
    return Table(name, cells, rows, rows)


def _hints(notes: list[str] | None, categorical: Sequence[str] = ()) -> Hints:
    def note(sentence: str) -> None:
        if notes is not None and sentence not in notes:
            notes.append(sentence)

    return Hints(note=note, categorical=categorical)


def _is_categorical(field: pa.Field) -> bool:
    return pa.types.is_dictionary(field.type)


def _positions(count: int) -> list[str]:
    return [f"x{i}" for i in range(count)]


def _to_arrow(frame: Any) -> tuple[pa.Table, bool]:
    """The columns, and whether they came with names."""
    if scipy.sparse.issparse(frame):
        raise TypeError(f"{_NAME} is a sparse matrix, and dense data is required. Use {_NAME}.toarray().")
    are_records = isinstance(frame, list) and frame and all(isinstance(row, Mapping) for row in frame)
    if are_records or isinstance(frame, Mapping):
        frame = pd.DataFrame(frame)
    if isinstance(frame, pd.DataFrame):
        named = any(isinstance(name, str) for name in frame.columns)
        names = [str(name) for name in frame.columns] if named else _positions(frame.shape[1])
        columns = [column for _, column in frame.items()]
        _check_shape(frame.shape)
    elif hasattr(frame, "__arrow_c_stream__") and len(getattr(frame, "shape", ())) == 2:
        _check_shape(frame.shape)
        return pa.table(frame), True
    else:
        # As objects, a list's numbers do not turn into text beside its strings.
        array = np.array(frame, object) if isinstance(frame, list | tuple) else np.asarray(frame)
        _check_shape(array.shape)
        if np.ma.is_masked(frame):
            array = array.astype(object)
            array[frame.mask] = None
        named, names, columns = False, _positions(array.shape[1]), [pd.Series(column) for column in array.T]
    return pa.table([_column(*pair) for pair in zip(names, columns, strict=True)], names=names), named


def _check_shape(shape: tuple[int, ...]) -> None:
    if len(shape) != 2:
        raise DataError(
            f"Expected {_NAME} to be a table of rows and columns; got the shape {shape}. Reshape your data: "
            "reshape(-1, 1) makes one column, and reshape(1, -1) one row."
        )
    for count, what in zip(shape, ("sample", "feature"), strict=True):
        if count == 0:
            raise DataError(f"{_NAME} has 0 {what}(s) (shape={shape}) while a minimum of 1 is required.")


def _column(name: str, column: pd.Series) -> pa.Array:
    """One pandas column in Arrow's types. One of mixed types becomes text."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        values = tidy(pa.chunked_array([_column(name, pd.Series(column.cat.categories))])).combine_chunks()
        codes = column.cat.codes.to_numpy()
        return pa.DictionaryArray.from_arrays(pa.array(codes, mask=codes < 0), values)
    if isinstance(column.dtype, pd.SparseDtype):
        column = column.sparse.to_dense()
    elif isinstance(column.dtype, pd.PeriodDtype):
        column = column.dt.to_timestamp()
    elif isinstance(column.dtype, pd.IntervalDtype):
        column = column.map(str, na_action="ignore").astype(object)
    kind = pd.api.types.infer_dtype(column)
    if kind == "complex":
        raise DataError(f"{_NAME}, column {name!r}: Complex data not supported. Split it into two columns.")
    if kind not in ("mixed", "mixed-integer"):
        with contextlib.suppress(pa.ArrowException, OverflowError):
            return pa.array(column, from_pandas=True)
    missing = column.isna().to_numpy()
    for cell in column[~missing]:
        if not isinstance(cell, _CELL_TYPES):
            raise TypeError(
                f"{_NAME}, column {name!r}: each argument must be a string, a number or a date; "
                f"got {type(cell).__name__}."
            )
    return pa.array([str(cell) for cell in column], pa.string(), mask=missing)
