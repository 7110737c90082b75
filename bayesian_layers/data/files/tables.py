"""A table as a source: columns are matched by name."""

import numpy as np
import pyarrow.compute as pc

from bayesian_layers.data.columns.column_text import UNKNOWN, matches
from bayesian_layers.data.columns.description import (
    Features,
    column_values,
    learn_notation,
    read_features,
)
from bayesian_layers.data.columns.notation import Notation
from bayesian_layers.data.columns.reading import TableReader
from bayesian_layers.data.columns.spelling import match_spelling
from bayesian_layers.data.columns.table import Table
from bayesian_layers.data.columns.types import FEW_VALUES, ColumnType, column_type
from bayesian_layers.data.errors import DataError, listed
from bayesian_layers.data.files.read_options import ReadOptions
from bayesian_layers.data.files.source import Labels, Source, label_name
from bayesian_layers.data.roles import describe_with_roles
from bayesian_layers.data.schema import Schema


def _is_number(class_name: str) -> bool:
    """Whether the name survives being read as a number."""
    try:
        return label_name(float(class_name)) == class_name
    except ValueError:
        return False


class TableSource(Source):
    def __init__(self, table: Table, options: ReadOptions) -> None:
        super().__init__(table.name, options)
        self.table, self.reader = table, TableReader(table, options.hints)

    def column_type(self, column: str) -> ColumnType | None:
        return column_type(self.reader, column)

    def values(self, column: str, kind: ColumnType) -> np.ndarray:
        """float64 for numbers and dates, else strings."""
        return column_values(self.reader, column, kind, Notation())

    def describe(self) -> Schema:
        table, options = self.table, self.options
        for name in options.categorical:
            table.find(name, "--categorical")
        aside = {table.find(name, "--ignore") for name in options.ignore}
        if options.split_column and options.split_column not in (options.time, options.groups):
            aside.add(table.find(options.split_column, "--split-by"))
        target = table.find(options.target, "--target") if options.target else list(table.cells)[-1]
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
            raise DataError(
                "--text-column needs a model that reads text. Add --pretrained NAME, or --model bert."
            )
        description = describe_with_roles(self.reader, inputs, options.roles)
        if not description.columns:
            raise DataError(
                f"{self.name} has no usable inputs: {listed(inputs)} hold free text or nothing. "
                "For text, pass --model bert."
            )
        width = len(description.named("number", "date"))
        if self.column_type(target) == "number":  # A short file of test rows may not show how it is written.
            notation = learn_notation(self.reader, {target: "number"})
            description.decimal_marks.update(notation.decimal_marks)
            description.units.update(notation.units)
        return Schema("table", (width,), target=target, **vars(description))

    def _text_column(self, inputs: list[str]) -> str:
        if self.options.text_column:
            column = self.table.find(self.options.text_column, "--text-column")
            if column not in inputs:
                raise DataError(f"Column {column!r} cannot be both the text and the target. Pass --target.")
            return column
        column = max(inputs, key=self._letters)
        if self.column_type(column) != "category":
            raise DataError(f"{self.name} has no column of text to read. Name one with --text-column.")
        return column

    def _letters(self, column: str) -> int:
        return pc.sum(pc.count_substring_regex(self.table.text(column), r"[^\d\s.,:/+-]")).as_py()

    def features(self, schema: Schema) -> Features:
        if not schema.columns:
            return self._unnamed_features(schema)
        if schema.kind == "text":
            return self.table.strings(self.table.find(schema.named("text")[0], "an input of the model"))
        return read_features(self.reader, schema)

    def _unnamed_features(self, schema: Schema) -> np.ndarray:
        """For a model trained on arrays or JSON, which name no columns: all but the target, in order."""
        names = [
            name for name in self.table.cells if not match_spelling([name], [schema.target, "y", "target"])
        ]
        if schema.kind == "text":
            return self.table.strings(self._text_column(names or list(self.table.cells)))
        if len(names) != np.prod(schema.shape):
            raise DataError(
                f"{self.name} has {len(names)} input columns, and the model takes {np.prod(schema.shape)} "
                f"unnamed values a row (shape {schema.shape}). Give exactly those columns, in order."
            )
        x = np.stack([self.reader.numbers(name, schema) for name in names], axis=1).astype(np.float32)
        for row, column in np.argwhere(np.isnan(x))[:1]:
            where = self.table.where(row, names[column])
            raise DataError(f"{where} is empty, and this model takes no missing values. Fill it in.")
        return x.reshape(-1, *schema.shape)

    def _numbers_would_merge_labels(self, column: str, schema: Schema) -> bool:
        """Whether the target has classes such as `1.1` and `1.10`, `7` and `007`, or of over 15 digits."""
        if self.options.task == "regression":
            return False
        cells = self.reader.columns[column].cells
        if not self.options.task and len(cells.values) > min(FEW_VALUES, max(2, cells.counts.sum() / 3)):
            return False
        if matches(cells.values, r"[-+]?\d{16,}").any():
            return True
        # 1, +1 and 1.0 are one label.
        spellings = cells.values.str.replace(r"^\+|[.,]0*$", "", regex=True).str.replace(
            "^-0$", "0", regex=True
        )
        numbers = self.reader.numbers(column, schema)
        return spellings.nunique() > len(np.unique(numbers[~np.isnan(numbers)]))

    def labels(self, schema: Schema) -> Labels:
        column = self.table.find(schema.target, "the target")
        kind = self.column_type(column) if all(map(_is_number, schema.class_names)) else "category"
        undecided = schema.task == "classification" and not schema.class_names
        if kind == "number" and undecided and self._numbers_would_merge_labels(column, schema):
            kind = "category"
        if kind == "date":
            raise DataError(f"{self.name}: the target {column!r} holds dates. Choose another with --target.")
        values = column_values(self.reader, column, kind or "number", schema)
        if kind == "category" and not self.reader.is_declared_categorical(column):
            codes, texts = self.table.distinct(column)
            values = texts.mask(texts.str.lower().isin(UNKNOWN), "").to_numpy(object)[codes]
        are_classes = self.reader.is_declared_categorical(column)
        return Labels(values, lambda row: self.table.where(row, column), are_classes=are_classes)
