"""Reads CSV and TSV files."""

import collections
import csv
import io
import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import charset_normalizer

from bayesian_layers.data.columns.table import Table
from bayesian_layers.data.errors import DataError
from bayesian_layers.data.files import limits
from bayesian_layers.data.files.table_file import SAMPLE_ROWS, Row, TableBuilder, find_header, is_blank

_ENCODINGS = ["utf_8", "utf_16", "cp1252"]  # Those that Excel writes.
_SEPARATORS = "\t;|,"  # The first wins a tie, since the last is the commonest inside cells.
_BLOCK_ROWS = 20_000


def read_delimited(path: Path, note: Callable[[str], None]) -> Table:
    """Titles above the header, empty rows and unnamed row numbers are passed over."""
    _check_size(path)
    lines = io.StringIO(_text(path, note), newline=None)
    separator = _separator(_first_lines(lines))
    filled = (row for row in _rows(path, lines, separator) if not is_blank(row[1]))
    sample = list(itertools.islice(filled, SAMPLE_ROWS))
    header_line, header = sample[find_header(str(path), sample, note)]
    if "\0" in "".join(header).strip("\0"):
        raise _not_text(path)
    builder = TableBuilder(str(path), header)
    body = (row for row in _rows(path, lines, separator) if row[0] > header_line)
    while block := list(itertools.islice(body, _BLOCK_ROWS)):
        builder.add_rows(block)
    return builder.build(separator)


def _check_size(path: Path) -> None:
    """From the bytes, before they are decoded: separators and quotes are ASCII in every encoding."""
    limits.check_size(limits.TEXT_BYTES, path.stat().st_size, "bytes", str(path))
    with path.open("rb") as file:
        start = file.read(2 * limits.CHUNK_BYTES).replace(b"\0", b"")
    lines = _first_lines(io.StringIO(start.decode("latin-1"), newline=None))
    separator = _separator(lines)
    _check_width(path, max(line.count(separator) for line in lines) + 1)
    limits.check_cells(path, separator.encode() + (b"\r" if b"\r" in start and b"\n" not in start else b"\n"))


def _check_width(path: Path, width: int) -> None:
    limits.check_size(limits.COLUMNS, width, "columns or more", str(path), "Leave some out.")


def _not_text(path: Path) -> DataError:
    return DataError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252. Save it as CSV UTF-8.")


def _text(path: Path, note: Callable[[str], None]) -> str:
    # A table of codes and symbols looks like noise to the library. So it is given next to nothing to judge,
    # and takes the first encoding that decodes the whole file.
    match = charset_normalizer.from_path(
        path, steps=1, chunk_size=1, threshold=math.inf, cp_isolation=_ENCODINGS, preemptive_behaviour=False
    ).best()
    if match is None:
        raise _not_text(path)
    if match.encoding == "cp1252":
        note(f"{path} is read as Windows-1252. If its letters come out wrong, save it as CSV UTF-8.")
    return str(match)


def _first_lines(lines: Iterable[str]) -> list[str]:
    """With a plain word for each quoted cell."""
    head = itertools.islice((line for line in lines if line.strip(" \t\n,;")), SAMPLE_ROWS)
    return re.sub(r'(?<![^,;|\s])"[^"]*+(?:""[^"]*+)*+"', "text", "".join(head)).rstrip("\n").split("\n")


def _separator(lines: list[str]) -> str:
    """The separator that gives the most lines, the header among them, one number of cells.

    A sniffer that prefers the most columns would split `Doe, John` or `a|b|c`, and lose the header.
    """
    if not re.search("[\t;|,]", lines[0]) and all(re.fullmatch(r"[-+]?[\d.]+(,\d+)?", x) for x in lines[1:]):
        return "\t"  # One column, perhaps with decimal commas.

    def score(separator: str) -> int:
        counts = [line.count(separator) for line in lines]
        usual = collections.Counter(reversed(counts)).most_common(1)[0][0]
        start = counts.index(usual)
        return sum(1 if count == usual else -1 for count in counts[start:]) if usual else -len(lines)

    best = max(_SEPARATORS, key=score)
    return best if score(best) > -len(lines) else ","


def _rows(path: Path, lines: io.StringIO, separator: str) -> Iterator[Row]:
    """Every row from the top, with the line on which it starts."""
    lines.seek(0)
    csv.field_size_limit(limits.TEXT_BYTES)
    reader, line = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True), 1
    try:
        for cells in reader:
            if len(cells) > limits.COLUMNS:
                _check_width(path, len(cells))
            yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise DataError(
            f"{path}, line {line}: {error}. Close each quoted cell, and write a quote inside one as two."
        ) from error
