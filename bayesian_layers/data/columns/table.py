"""Named columns from a file or a frame, before anything is known of what they mean."""

import dataclasses
import unicodedata
from collections import Counter
from collections.abc import Iterable

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from bayesian_layers.data.columns.spelling import match_spelling
from bayesian_layers.data.errors import DataError, listed


def tidy(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Any column as trimmed text with composed accents, "" where it is empty."""
    text = pc.fill_null(column.cast(pa.string()), "")
    if pc.all(pc.ascii_is_printable(text), min_count=0).as_py():
        return pc.ascii_trim_whitespace(text)
    text = pc.utf8_trim_whitespace(pc.replace_substring(text, "\0", ""))
    distinct = pc.unique(text)
    composed = pa.array([unicodedata.normalize("NFC", cell) for cell in distinct.to_pylist()], pa.string())
    return pc.take(composed, pc.index_in(text, distinct))


def tidy_titles(name: str, header: Iterable[str]) -> list[str]:
    """Column names without stray spaces. Raises if two are the same."""
    titles = [unicodedata.normalize("NFC", " ".join(cell.split())) for cell in header]
    if repeated := [title for title, count in Counter(titles).items() if title and count > 1]:
        raise DataError(f"{name} has more than one column called {listed(repeated)}. Rename or remove one.")
    return titles


@dataclasses.dataclass
class Table:
    """Columns of equal length: text that `tidy` has passed, or numbers, booleans and times in their own type.

    Attributes:
        lines: Where each row stands in its source, for messages.
        row_numbers: Each row's number, from 1 below the header. Empty rows that were passed over count.
        separator: None unless the cells come from delimited text.
        from_workbook: Then text was typed by a person, and may follow any country's conventions.
    """

    name: str
    cells: dict[str, pa.ChunkedArray]
    lines: np.ndarray
    row_numbers: np.ndarray
    separator: str | None = None
    from_workbook: bool = False

    def is_text(self, column: str) -> bool:
        return self.cells[column].type == pa.string()

    def text(self, column: str) -> pa.ChunkedArray:
        return self.cells[column] if self.is_text(column) else tidy(self.cells[column])

    def distinct(self, column: str) -> tuple[np.ndarray, pd.Series]:
        """Each row's index into the column's distinct texts, and those texts in order of first appearance."""
        encoded = self.text(column).combine_chunks().dictionary_encode()
        return encoded.indices.to_numpy(), pd.Series(encoded.dictionary, dtype="string[pyarrow]")

    def strings(self, column: str) -> np.ndarray:
        """`str` objects `[rows]`."""
        codes, texts = self.distinct(column)
        return texts.to_numpy(object)[codes]

    def where(self, row: int, column: str) -> str:
        """The start of a message about one cell."""
        return f"{self.name}, {'line' if self.separator else 'row'} {self.lines[row]}, column {column!r}"

    def error(self, row: int, column: str, problem: str) -> DataError:
        """An error that quotes one cell."""
        return DataError(f"{self.where(row, column)}: {self.text(column)[row].as_py()[:60]!r} {problem}")

    def find(self, name: str, purpose: str) -> str:
        """The column called `name`, in whatever letter case."""
        name = unicodedata.normalize("NFC", name)
        if name in self.cells:
            return name
        found = match_spelling([name], self.cells)
        if not found:
            raise DataError(
                f"{self.name} has no column {name!r} ({purpose}). It has {listed(self.cells, 30)}."
            )
        return found[name]
