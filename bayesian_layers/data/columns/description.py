"""What is learned about a table's columns in training, and applied again to each new table."""

import dataclasses
import re
from collections.abc import Callable, Mapping
from typing import TypeVar

import numpy as np
import pandas as pd

from bayesian_layers.data.columns.notation import Notation
from bayesian_layers.data.columns.precision import origin
from bayesian_layers.data.columns.reading import TableReader
from bayesian_layers.data.columns.spelling import look_alikes, match_spelling
from bayesian_layers.data.columns.types import ColumnType, input_types
from bayesian_layers.data.errors import listed

Features = np.ndarray | dict[str, np.ndarray]

MOST_CATEGORIES = 1000
FEWEST_ROWS = 3  # Of a category that a model learns. A rarer one would give its rows away.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Description(Notation):
    """A table's inputs. Every field is of a JSON type.

    Attributes:
        header: All the columns, used or not.
        columns: The inputs, in the model's order.
        categories: The values that the model knows, for each column of categories.
        origins: Subtracted from the few columns whose values 32-bit floats would merge.
        groups: The column of IDs whose rows are held out together. It need not be an input.
        time: The input by which the latest rows are held out.
        exposure: The input to which the expected target is proportional.
    """

    header: list[str] = dataclasses.field(default_factory=list)
    columns: dict[str, ColumnType] = dataclasses.field(default_factory=dict)
    categories: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    origins: dict[str, float] = dataclasses.field(default_factory=dict)
    groups: str | None = None
    time: str | None = None
    exposure: str | None = None

    def named(self, *types: ColumnType) -> list[str]:
        """The columns with one of these types, in the model's order."""
        return [name for name, kind in self.columns.items() if kind in types]


_Described = TypeVar("_Described", bound=Description)


def column_values(reader: TableReader, name: str, kind: ColumnType, known: Notation) -> np.ndarray:
    """float64 `[rows]` for numbers and dates, else strings."""
    if kind == "number":
        return reader.numbers(name, known)
    return reader.dates(name, known) if kind == "date" else reader.table.strings(name)


def learn_notation(reader: TableReader, types: dict[str, ColumnType]) -> Notation:
    """How the table writes these columns."""
    notation, unknown = Notation(separator=reader.table.separator), Notation()
    for name, kind in types.items():
        if kind == "date" and (order := reader.date_order(name, unknown)):
            notation.date_orders[name] = order
        if kind == "number":
            if mark := reader.decimal_mark(name, unknown):
                notation.decimal_marks[name] = mark
            is_fraction = not (np.abs(reader.numbers(name, unknown)) > 1).any()
            if unit := reader.unit(name) or ("fraction" if is_fraction else ""):
                notation.units[name] = unit
    return notation


def describe_columns(
    reader: TableReader,
    names: list[str],
    *,
    named: bool = True,
    fixed: Mapping[str, ColumnType] | None = None,
) -> Description:
    """Chooses the inputs among `names`. `learn_categories` completes the result, from the training rows.

    Args:
        fixed: Columns that are inputs of these types, whatever they look like.
    """
    fixed = fixed or {}
    found = input_types(reader, [name for name in names if name not in fixed], named=named) | dict(fixed)
    types = {name: found[name] for name in names if name in found}
    notation, origins = learn_notation(reader, types), {}
    for name, kind in types.items():
        if kind != "category" and (start := origin(column_values(reader, name, kind, notation))):
            origins[name] = start
            reader.hints.note(
                f"Column {name!r} varies too little for 32-bit floats, so {start:.15g} is subtracted from "
                "it. Columns that are given by name need no such step; the packed inputs do."
            )
    return Description(header=list(reader.columns), columns=types, origins=origins, **vars(notation))


def learn_categories(
    description: _Described,
    x: Features,
    note: Callable[[str], None],
    *,
    fewest_rows: int = FEWEST_ROWS,
) -> _Described:
    """Adds the commonest values of each column of categories in `x`, sorted, but for the rare ones."""
    categories = {}
    for i, name in enumerate(description.named("category")):
        codes, values = pd.factorize(x["categories"][:, i])
        counts = np.bincount(codes) * ((values != "") | (name != description.groups))
        common = np.argsort(-counts, kind="stable")[: np.sum(counts >= fewest_rows)]
        categories[name] = sorted(values[common[:MOST_CATEGORIES]])
        if len(common) > MOST_CATEGORIES:
            note(f"Column {name!r}: only the {MOST_CATEGORIES:,} commonest values are learned.")
        if alike := look_alikes(categories[name]):
            note(f"Column {name!r}: {listed(alike)} are read as different categories.")
    return dataclasses.replace(description, categories=categories)


def read_features(reader: TableReader, description: Description) -> Features:
    """float32 `[rows, n]`, NaN where missing; or `{"numbers": that, "categories": strings [rows, m]}`."""
    table, x = reader.table, {}
    # Without their column of IDs, all the rows are of new groups.
    absent = {name for name in [description.groups] if name and not match_spelling([name], table.cells)}
    found = {
        name: table.find(name, "an input of the model") for name in description.columns if name not in absent
    }
    if names := description.named("number", "date"):
        x["numbers"] = np.empty((len(table.lines), len(names)), np.float32)
        for i, name in enumerate(names):
            values = column_values(reader, found[name], description.columns[name], description)
            if name == description.exposure and (values < 0).any():
                raise table.error(
                    int(np.argmax(values < 0)), found[name], "is negative, and it is the exposure."
                )
            x["numbers"][:, i] = values - description.origins.get(name, 0.0)
    if names := description.named("category"):
        columns = [
            np.full(len(table.lines), "", object)
            if name in absent
            else _categories(
                reader, found[name], description.categories.get(name), name == description.groups
            )
            for name in names
        ]
        x["categories"] = np.stack(columns, axis=1)
    return x if "categories" in x else x["numbers"]


def _categories(reader: TableReader, name: str, known: list[str] | None, expects_new: bool) -> np.ndarray:
    """The column's strings, each in the spelling that the model knows."""
    codes, texts = reader.table.distinct(name)
    values = texts.to_numpy(object)
    if known is None:
        return np.array([_in_full(value) for value in values], object)[codes]
    in_full = {_in_full(value): value for value in known}
    spelling = {value: in_full[whole] for value in values if (whole := _in_full(value)) in in_full}
    spelling |= match_spelling(values, known)
    if (unseen := np.array([value not in spelling for value in values])).any() and not expects_new:
        reader.hints.note(
            f"{reader.table.name}, column {name!r}: values that the model has not learned "
            f"({listed(values[unseen], 3)}) get none of its categories. "
            f"Rows affected: {unseen[codes].sum():,}."
        )
    return np.array([spelling.get(value, value) for value in values], object)[codes]


def _in_full(text: str) -> str:
    """One blank makes floats of a frame's IDs, and Arrow writes those from 1e10 up with an exponent."""
    is_whole = re.fullmatch(r"-?\d(\.\d+)?e\+1[0-5]", text) and float(text).is_integer()
    return str(int(float(text))) if is_whole else text
