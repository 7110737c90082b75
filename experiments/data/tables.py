"""A table as a source: columns are matched by name."""

import numpy as np

from bayesian_layers.experiments.data.columns import UNKNOWN, Columns
from bayesian_layers.experiments.data.errors import DataError, listed
from bayesian_layers.experiments.data.options import ReadOptions
from bayesian_layers.experiments.data.schema import Meaning, Schema
from bayesian_layers.experiments.data.source import Labels, Source
from bayesian_layers.experiments.data.spelling import match_spelling
from bayesian_layers.experiments.data.splits import Features
from bayesian_layers.experiments.data.table_file import Table


class TableSource(Source):
    def __init__(self, table: Table, options: ReadOptions) -> None:
        super().__init__(table.name, options)
        self.table, self.columns = table, Columns(table, options)

    def _strings(self, column: str) -> np.ndarray:
        return self.table.cells[column].to_numpy(object)

    def _is_declared_categorical(self, column: str) -> bool:
        return column in match_spelling(self.options.categorical, self.table.cells.columns).values()

    def meaning(self, column: str) -> Meaning | None:
        return "category" if self._is_declared_categorical(column) else self.columns.meaning(column)

    def values(self, column: str, meaning: Meaning) -> np.ndarray:
        """float64 for numbers and dates, else strings."""
        readers = {"number": self.columns.numbers, "date": self.columns.dates}
        return readers.get(meaning, self._strings)(column)

    def describe(self) -> Schema:
        table, options = self.table, self.options
        for name in options.categorical:
            table.find(name, "--categorical")
        aside = {table.find(name, "--ignore") for name in options.ignore}
        if options.split_column:
            aside.add(table.find(options.split_column, "--split-by"))
        target = table.find(options.target, "--target") if options.target else table.cells.columns[-1]
        if target in aside:
            raise DataError(
                f"Column {target!r} cannot be the target and be set aside. Choose one with --target."
            )
        inputs = [column for column in table.cells if column not in aside and column != target]
        if not inputs:
            raise DataError(f"{self.name} has no column to learn from, beside the target {target!r}.")
        if options.wants == "text":
            return Schema("text", columns={self._text_column(inputs): "text"}, target=target)
        if options.text_column:
            raise DataError("--text-column needs a model that reads text. Add --model bert.")
        meanings = {column: meaning for column in inputs if (meaning := self._input_meaning(column))}
        if not meanings:
            raise DataError(
                f"{self.name} has no usable inputs: {listed(inputs)} hold free text or nothing. "
                "For text, pass --model bert."
            )
        width = sum(meaning != "category" for meaning in meanings.values())
        return Schema("table", (width,), columns=meanings, target=target)

    def _text_column(self, inputs: list[str]) -> str:
        if self.options.text_column:
            column = self.table.find(self.options.text_column, "--text-column")
            if column not in inputs:
                raise DataError(f"Column {column!r} cannot be both the text and the target. Pass --target.")
            return column
        column = max(inputs, key=lambda name: self.table.cells[name].str.count(r"[^\d\s.,:/+-]").mean())
        if self.meaning(column) != "category":
            raise DataError(f"{self.name} has no column of text to read. Name one with --text-column.")
        return column

    def _input_meaning(self, column: str) -> Meaning | None:
        meaning = self.meaning(column)
        if meaning is None:
            self.options.note(f"Column {column!r} is left out: it is empty.")
        elif meaning == "category" and not self._is_declared_categorical(column):
            cells = self.columns.filled(column)
            if cells.nunique() > max(20, len(cells) / 2):
                self.options.note(
                    f"Column {column!r} is left out: most of its values differ, like names or free text. "
                    f"Pass --categorical {column!r} to keep it."
                )
                return None
        return meaning

    def features(self, schema: Schema) -> Features:
        if not schema.columns:
            return self._unnamed_features(schema)
        found = {name: self.table.find(name, "an input of the model") for name in schema.columns}
        if schema.kind == "text":
            return self._strings(*found.values())
        x = {}
        if names := schema.named("number", "date"):
            columns = [self.values(found[name], schema.columns[name]) for name in names]
            x["numbers"] = np.stack(columns, axis=1).astype(np.float32)
        if names := schema.named("category"):
            x["categories"] = np.stack(
                [self._categories(found[n], schema.categories.get(n)) for n in names], axis=1
            )
        return x if "categories" in x else x["numbers"]

    def _categories(self, column: str, known: list[str] | None) -> np.ndarray:
        cells = self.table.cells[column]
        if known is None:
            return self._strings(column)
        spelling = match_spelling(cells.unique(), known)
        if len(unseen := cells[~cells.isin(list(spelling))]):
            self.options.note(
                f"{self.name}, column {column!r}: values that the model has not learned "
                f"({listed(unseen.unique(), 3)}) get none of its categories. Rows affected: {len(unseen):,}."
            )
        return np.array([spelling.get(cell, cell) for cell in self._strings(column)], object)

    def _unnamed_features(self, schema: Schema) -> np.ndarray:
        """For a model trained on arrays or JSON, which name no columns: all but the target, in order."""
        names = [
            name for name in self.table.cells if not match_spelling([name], [schema.target, "y", "target"])
        ]
        if schema.kind == "text":
            return self._strings(self._text_column(names or list(self.table.cells)))
        if len(names) != np.prod(schema.shape):
            raise DataError(
                f"{self.name} has {len(names)} input columns, and the model takes {np.prod(schema.shape)} "
                f"unnamed values a row (shape {schema.shape}). Give exactly those columns, in order."
            )
        x = np.stack([self.columns.numbers(name) for name in names], axis=1).astype(np.float32)
        for row, column in np.argwhere(np.isnan(x))[:1]:
            where = self.table.where(self.table.cells.index[row], names[column])
            raise DataError(f"{where} is empty, and this model takes no missing values. Fill it in.")
        return x.reshape(-1, *schema.shape)

    def labels(self, schema: Schema) -> Labels:
        column = self.table.find(schema.target, "the target")
        lines = self.table.cells.index
        worded = any(character.isalpha() for name in schema.class_names for character in name)
        meaning = "category" if worded else self.meaning(column)
        if meaning == "date":
            raise DataError(f"{self.name}: the target {column!r} holds dates. Choose another with --target.")
        values = self.values(column, meaning or "number")
        if meaning == "category" and not self._is_declared_categorical(column):
            values = np.where(self.table.cells[column].str.lower().isin(UNKNOWN), "", values)
        are_classes = self._is_declared_categorical(column)
        return Labels(values, lambda row: self.table.where(lines[row], column), are_classes=are_classes)
