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
    limits.check_size(limits.TEXT_BYTES, path.stat().st_size, "bytes", str(path))
    lines = io.StringIO(_text(path, note), newline=None)
    separator = _separator(itertools.islice((line for line in lines if line.strip(" \t\n,;")), SAMPLE_ROWS))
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


def _rows(path: Path, lines: io.StringIO, separator: str) -> Iterator[Row]:
    """Every row from the top, with the line on which it starts."""
    lines.seek(0)
    csv.field_size_limit(limits.TEXT_BYTES)
    reader, line = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True), 1
    try:
        for cells in reader:
            yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise DataError(
            f"{path}, line {line}: {error}. Close each quoted cell, and write a quote inside one as two."
        ) from error
