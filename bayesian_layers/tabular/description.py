"""What is learned about a table's columns in training, and applied again to each new table."""

import dataclasses
from collections.abc import Callable
from typing import TypeVar

import numpy as np
import pandas as pd

from bayesian_layers.tabular.dialect import Dialect
from bayesian_layers.tabular.errors import listed
from bayesian_layers.tabular.meanings import Meaning, input_meanings
from bayesian_layers.tabular.precision import origin
from bayesian_layers.tabular.reading import TableReader
from bayesian_layers.tabular.spelling import look_alikes, match_spelling

Features = np.ndarray | dict[str, np.ndarray]

MOST_CATEGORIES = 1000


@dataclasses.dataclass(frozen=True, kw_only=True)
class Description(Dialect):
    """A table's inputs. Every field is of a JSON type.

    Attributes:
        header: All the columns, used or not.
        columns: The inputs, in the model's order.
        categories: The values that the model knows, for each column of categories.
        origins: Subtracted from the few columns whose values 32-bit floats would merge.
    """

    header: list[str] = dataclasses.field(default_factory=list)
    columns: dict[str, Meaning] = dataclasses.field(default_factory=dict)
    categories: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    origins: dict[str, float] = dataclasses.field(default_factory=dict)

    def named(self, *meanings: Meaning) -> list[str]:
        """The columns with one of these meanings, in the model's order."""
        return [name for name, meaning in self.columns.items() if meaning in meanings]


_Described = TypeVar("_Described", bound=Description)


def column_values(reader: TableReader, name: str, meaning: Meaning, known: Dialect) -> np.ndarray:
    """float64 `[rows]` for numbers and dates, else strings."""
    if meaning == "number":
        return reader.numbers(name, known)
    return reader.dates(name, known) if meaning == "date" else reader.table.strings(name)


def learn_dialect(reader: TableReader, meanings: dict[str, Meaning]) -> Dialect:
    """How the table writes these columns."""
    dialect, unknown = Dialect(separator=reader.table.separator), Dialect()
    for name, meaning in meanings.items():
        if meaning == "date" and (order := reader.date_order(name, unknown)):
            dialect.date_orders[name] = order
        if meaning == "number":
            if mark := reader.decimal_mark(name, unknown):
                dialect.decimal_marks[name] = mark
            is_fraction = not (np.abs(reader.numbers(name, unknown)) > 1).any()
            if unit := reader.unit(name) or ("fraction" if is_fraction else ""):
                dialect.units[name] = unit
    return dialect


def describe(reader: TableReader, names: list[str], *, named: bool = True) -> Description:
    """Chooses the inputs among `names`. `learn_categories` completes the result, from the training rows."""
    meanings = input_meanings(reader, names, named=named)
    dialect, origins = learn_dialect(reader, meanings), {}
    for name, meaning in meanings.items():
        if meaning != "category" and (start := origin(column_values(reader, name, meaning, dialect))):
            origins[name] = start
            reader.hints.note(
                f"Column {name!r} varies too little for 32-bit floats, so {start:.15g} is subtracted from "
                "it. Do the same for the saved or exported model."
            )
    return Description(header=list(reader.columns), columns=meanings, origins=origins, **vars(dialect))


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
