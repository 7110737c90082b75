"""What is learned about a table's columns in training, and applied again to each new table."""

import dataclasses
from collections.abc import Callable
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


@dataclasses.dataclass(frozen=True, kw_only=True)
class Description(Notation):
    """A table's inputs. Every field is of a JSON type.

    Attributes:
        header: All the columns, used or not.
        columns: The inputs, in the model's order.
        categories: The values that the model knows, for each column of categories.
        origins: Subtracted from the few columns whose values 32-bit floats would merge.
    """

    header: list[str] = dataclasses.field(default_factory=list)
    columns: dict[str, ColumnType] = dataclasses.field(default_factory=dict)
    categories: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    origins: dict[str, float] = dataclasses.field(default_factory=dict)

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


def describe_columns(reader: TableReader, names: list[str], *, named: bool = True) -> Description:
    """Chooses the inputs among `names`. `learn_categories` completes the result, from the training rows."""
    types = input_types(reader, names, named=named)
    notation, origins = learn_notation(reader, types), {}
    for name, kind in types.items():
        if kind != "category" and (start := origin(column_values(reader, name, kind, notation))):
            origins[name] = start
            reader.hints.note(
                f"Column {name!r} varies too little for 32-bit floats, so {start:.15g} is subtracted from "
                "it. Do the same for the saved or exported model."
            )
    return Description(header=list(reader.columns), columns=types, origins=origins, **vars(notation))


def learn_categories(
    description: _Described, x: Features, note: Callable[[str], None], *, most: int = MOST_CATEGORIES
) -> _Described:
    """Adds the `most` commonest values of each column of categories in `x`, sorted."""
    categories = {}
    for i, name in enumerate(description.named("category")):
        codes, values = pd.factorize(x["categories"][:, i])
        categories[name] = sorted(values[np.argsort(-np.bincount(codes), kind="stable")[:most]])
        if len(values) > most:
            note(f"Column {name!r}: only the {most:,} commonest values are learned.")
        if alike := look_alikes(categories[name]):
            note(f"Column {name!r}: {listed(alike)} are read as different categories.")
    return dataclasses.replace(description, categories=categories)


def read_features(reader: TableReader, description: Description) -> Features:
    """float32 `[rows, n]`, NaN where missing; or `{"numbers": that, "categories": strings [rows, m]}`."""
    table, x = reader.table, {}
    found = {name: table.find(name, "an input of the model") for name in description.columns}
    if names := description.named("number", "date"):
        x["numbers"] = np.empty((len(table.lines), len(names)), np.float32)
        for i, name in enumerate(names):
            values = column_values(reader, found[name], description.columns[name], description)
            x["numbers"][:, i] = values - description.origins.get(name, 0.0)
    if names := description.named("category"):
        columns = [_categories(reader, found[name], description.categories.get(name)) for name in names]
        x["categories"] = np.stack(columns, axis=1)
    return x if "categories" in x else x["numbers"]


def _categories(reader: TableReader, name: str, known: list[str] | None) -> np.ndarray:
    """The column's strings, each in the spelling that the model knows."""
    codes, texts = reader.table.distinct(name)
    values = texts.to_numpy(object)
    if known is None:
        return values[codes]
    spelling = match_spelling(values, known)
    if (unseen := np.array([value not in spelling for value in values])).any():
        reader.hints.note(
            f"{reader.table.name}, column {name!r}: values that the model has not learned "
            f"({listed(values[unseen], 3)}) get none of its categories. "
            f"Rows affected: {unseen[codes].sum():,}."
        )
    return np.array([spelling.get(value, value) for value in values], object)[codes]
