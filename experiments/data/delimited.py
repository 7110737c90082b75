"""Reads CSV and TSV files."""

import collections
import csv
import io
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TextIO

import charset_normalizer
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from bayesian_layers.experiments.data import limits
from bayesian_layers.experiments.data.table_file import SAMPLE_ROWS, Row, TableBuilder, find_header, is_blank
from bayesian_layers.tabular.errors import DataError
from bayesian_layers.tabular.table import Table

_ENCODINGS = {"utf_8": "utf-8-sig", "utf_16": "utf-16", "cp1252": "cp1252"}  # Excel's; the first that fits.
_SEPARATORS = "\t;|,"  # The first wins a tie, since the last is the commonest inside cells.
_BLOCK_CHARACTERS = 2**21


def read_delimited(path: Path, note: Callable[[str], None]) -> Table:
    """Titles above the header, empty rows and unnamed row numbers are passed over."""
    limits.check_size(limits.TEXT_BYTES, path.stat().st_size, "bytes", str(path))
    with path.open(encoding=_encoding(path, note)) as file:
        separator = _separator(
            itertools.islice((line for line in file if line.strip(" \t\n,;")), SAMPLE_ROWS)
        )
        file.seek(0)
        filled = (row for row in _Rows(path, file, separator) if not is_blank(row[1]))
        sample = list(itertools.islice(filled, SAMPLE_ROWS))
        header_line, header = sample[find_header(str(path), sample, note)]
        if "\0" in "".join(header).strip("\0"):
            raise _not_text(path)
        file.seek(0)
        rows = _Rows(path, file, separator)
        next(row for row in rows if row[0] == header_line)
        builder = TableBuilder(str(path), header)
        _read_body(path, file, separator, rows.next_line, builder)
    return builder.build(separator)


def _not_text(path: Path) -> DataError:
    return DataError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252. Save it as CSV UTF-8.")


def _encoding(path: Path, note: Callable[[str], None]) -> str:
    # A table of codes and symbols looks like noise to the library, so no threshold is set on that.
    matches = charset_normalizer.from_bytes(
        path.read_bytes(), cp_isolation=list(_ENCODINGS), threshold=np.inf, preemptive_behaviour=False
    )
    fitting = [name for name in _ENCODINGS if any(name in match.could_be_from_charset for match in matches)]
    if not fitting:
        raise _not_text(path)
    if fitting[0] == "cp1252":
        note(f"{path} is read as Windows-1252. If its letters come out wrong, save it as CSV UTF-8.")
    return _ENCODINGS[fitting[0]]


def _separator(head: Iterable[str]) -> str:
    """The separator that gives the most lines, the header among them, one number of cells.

    A sniffer that prefers the most columns would split `Doe, John` or `a|b|c`, and lose the header.
    """
    lines = re.sub(r'(?<![^,;|\s])"(?:[^"]|"")*"', "text", "".join(head)).rstrip("\n").split("\n")
    if not re.search("[\t;|,]", lines[0]) and all(re.fullmatch(r"[-+]?[\d.]+(,\d+)?", x) for x in lines[1:]):
        return "\t"  # One column, perhaps with decimal commas.

    def score(separator: str) -> int:
        counts = [line.count(separator) for line in lines]
        usual = collections.Counter(reversed(counts)).most_common(1)[0][0]
        start = counts.index(usual)
        return sum(1 if count == usual else -1 for count in counts[start:]) if usual else -len(lines)

    best = max(_SEPARATORS, key=score)
    return best if score(best) > -len(lines) else ","


class _Rows:
    """Parses lines one row at a time, and knows the line that comes next."""

    def __init__(self, path: Path, lines: Iterable[str], separator: str, first_line: int = 1) -> None:
        self._path, self._first_line = path, first_line
        self._reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)

    @property
    def next_line(self) -> int:
        return self._first_line + self._reader.line_num

    def __iter__(self) -> Iterator[Row]:
        return self

    def __next__(self) -> Row:
        line = self.next_line
        try:
            return line, next(self._reader)
        except csv.Error as error:
            raise DataError(
                f"{self._path}, line {line}: {error}. Close each quoted cell, and write a quote inside one "
                "as two."
            ) from error


def _read_body(path: Path, file: TextIO, separator: str, line: int, builder: TableBuilder) -> None:
    """Arrow splits each block that is regular. Others go row by row, which can name the line of a fault."""
    while block := file.read(_BLOCK_CHARACTERS) + file.readline():
        end = line + block.count("\n") + (not block.endswith("\n"))
        arrow = _split_by_column(block, separator, len(builder.titles))
        if arrow is not None and arrow.num_rows == end - line and _has_no_strays(arrow, builder.width):
            builder.add_columns(arrow.columns, np.arange(line, end))
            line = end
            continue
        # A quoted cell may run on past the block.
        rows, parsed = _Rows(path, itertools.chain(io.StringIO(block), file), separator, line), []
        while rows.next_line < end:
            parsed.append(next(rows))
        builder.add_rows(parsed)
        line = rows.next_line


def _split_by_column(block: str, separator: str, width: int) -> pa.Table | None:
    """None unless every line has `width` cells, each quoted as a whole on that line or not at all."""
    cell = rf'(?:"(?:[^"\n]|"")*"|[^"\n{separator}]*)'
    well_quoted = rf"\A{cell}(?:[\n{separator}]{cell})*\z"
    if '"' in block and not pc.match_substring_regex(block, well_quoted).as_py():
        return None
    names = [str(i) for i in range(width)]
    try:
        return pyarrow.csv.read_csv(
            pa.BufferReader(block.encode()),
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=8 * len(block) + 8),
            pyarrow.csv.ParseOptions(delimiter=separator, ignore_empty_lines=False),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
    except pa.ArrowInvalid:
        return None


def _has_no_strays(arrow: pa.Table, width: int) -> bool:
    """Whether the columns to the right of the last name are empty."""
    return all(pc.all(pc.equal(column, "")).as_py() for column in arrow.columns[width:])
