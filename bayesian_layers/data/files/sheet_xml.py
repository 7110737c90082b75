"""The cells of an `.xlsx` file, streamed from its XML (ECMA-376, part 1, section 18).

openpyxl's reader fills in every empty cell up to the farthest one, and when it streams it tells neither of
merged cells nor of formulas with no value. It serves here for number formats and dates.
"""

import array
import dataclasses
import datetime
import functools
import posixpath
import re
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from xml.parsers import expat

import numpy as np
from openpyxl.styles.numbers import BUILTIN_FORMATS, is_date_format, is_timedelta_format
from openpyxl.utils import column_index_from_string, range_boundaries
from openpyxl.utils.datetime import MAC_EPOCH, WINDOWS_EPOCH, from_excel, from_ISO8601

from bayesian_layers.data.errors import DataError
from bayesian_layers.data.files import limits

UNSAVED = "=\0"  # Stands for a formula with no value. XML cannot hold it.
_ESCAPE = re.compile("_x00(?!00)([0-9A-Fa-f]{2})_")
_FIX = "Save it as CSV."
_FREE_TAGS, _TAGS_A_BYTE = 1_000_000, 20  # Spreadsheets write about one tag for each byte of the file.

Attributes = dict[str, str]


@dataclasses.dataclass
class Sheet:
    """Filled cells only, each with its row and column, from 1.

    Attributes:
        merged: ranges, as (left, top, right, bottom).
    """

    title: str = ""
    rows: array.array = dataclasses.field(default_factory=lambda: array.array("i"))
    columns: array.array = dataclasses.field(default_factory=lambda: array.array("i"))
    texts: list[str] = dataclasses.field(default_factory=list)
    merged: list[tuple[int, int, int, int]] = dataclasses.field(default_factory=list)


class Book:
    """An open workbook.

    Attributes:
        awaits_calculation: whether the program that wrote it left its formulas for Excel to compute.
    """

    def __init__(self, path: Path, archive: zipfile.ZipFile) -> None:
        self.name, self._archive = str(path), archive
        unpacked = sum(member.file_size for member in archive.infolist())
        limits.check_size(limits.TEXT_BYTES, unpacked, "bytes when unpacked", self.name, _FIX)
        self._tags, self._most_tags = 0, _FREE_TAGS + _TAGS_A_BYTE * path.stat().st_size
        main = dict(self._related("").values())["officeDocument"]
        self._parts, self._found = self._related(main), self._elements(main, "sheet", "workbookPr", "calcPr")
        flags = {key: value in ("1", "true") for _, given in self._found for key, value in given.items()}
        self._epoch = MAC_EPOCH if flags.get("date1904") else WINDOWS_EPOCH
        self.awaits_calculation = flags.get("fullCalcOnLoad", False)
        present = set(archive.namelist())
        by_kind = {kind: part for kind, part in self._parts.values() if part in present}
        self._formats = self._number_formats(by_kind["styles"]) if "styles" in by_kind else []
        self._strings = self._read(by_kind["sharedStrings"]).shared if "sharedStrings" in by_kind else []

    def visible_sheets(self) -> Iterator[Sheet]:
        titles = {}
        for tag, given in self._found:
            if tag == "sheet" and given.get("state", "visible") == "visible":
                link = next(value for key, value in given.items() if key.endswith(":id"))
                titles[self._parts[link]] = given["name"]
        for (kind, part), title in titles.items():
            if kind == "worksheet":
                yield self._read(part).finished(title)

    def _read(self, part: str) -> "_SheetReader":
        reader = _SheetReader(self)
        self._parse(part, reader.start, reader.end, reader.pieces.append)
        return reader

    def _parse(
        self,
        part: str,
        start: Callable[[str, Attributes], None],
        end: Callable[[str], None] | None = None,
        text: Callable[[str], None] | None = None,
    ) -> None:
        def refuse(*_: object) -> None:
            raise ValueError("its XML declares entities")

        self._count_tags(part)
        parser = expat.ParserCreate()
        parser.buffer_text, parser.StartDoctypeDeclHandler = True, refuse
        parser.StartElementHandler, parser.EndElementHandler, parser.CharacterDataHandler = start, end, text
        with self._archive.open(part) as file:
            while chunk := file.read(limits.CHUNK_BYTES):
                parser.Parse(chunk)
        parser.Parse(b"", True)

    def _count_tags(self, part: str) -> None:
        """A pass that keeps nothing, and is far faster than parsing."""
        with self._archive.open(part) as file:
            while chunk := file.read(limits.CHUNK_BYTES):
                if not (tags := chunk.count(b"<")) and len(chunk) == limits.CHUNK_BYTES:
                    raise DataError(f"{self.name} has a cell past the limit of {len(chunk):,} bytes. {_FIX}")
                self._tags += tags
                limits.check_size(self._most_tags, self._tags, "XML tags or more", self.name, _FIX)

    def _elements(self, part: str, *tags: str) -> list[tuple[str, Attributes]]:
        found = []

        def start(tag: str, attributes: Attributes) -> None:
            if _local(tag) in tags:
                found.append((_local(tag), attributes))

        self._parse(part, start)
        return found

    def _related(self, part: str) -> dict[str, tuple[str, str]]:
        """By id, the kind and the name of each part that this one refers to."""
        folder, name = posixpath.split(part)
        links = [
            link
            for _, link in self._elements(posixpath.join(folder, "_rels", f"{name}.rels"), "Relationship")
        ]
        return {
            link["Id"]: (
                posixpath.basename(link["Type"]),
                posixpath.normpath(posixpath.join(folder, link["Target"])).lstrip("/"),
            )
            for link in links
        }

    def _number_formats(self, part: str) -> list[str]:
        """The format of each style of cells."""
        codes, numbers, section = dict(BUILTIN_FORMATS), [], ""
        for tag, given in self._elements(part, "numFmts", "numFmt", "cellStyleXfs", "cellXfs", "xf", "dxfs"):
            if (section, tag) == ("numFmts", "numFmt"):
                codes[int(given["numFmtId"])] = given["formatCode"]
            elif (section, tag) == ("cellXfs", "xf"):
                numbers.append(int(given.get("numFmtId", 0)))
            elif tag not in ("numFmt", "xf"):
                section = tag
        kinds = {number: _kind_of_format(codes.get(number, "")) for number in set(numbers)}
        return [kinds[number] for number in numbers]

    def text_of(self, value: str, attributes: Attributes) -> str:
        """A cell as a CSV file would hold it."""
        kind = attributes.get("t", "n")
        if kind == "s":
            return self._strings[int(value)]
        if kind == "b":
            return "TRUE" if value.strip() in ("1", "true") else "FALSE"
        if kind != "n":
            return _moment(from_ISO8601(value)) if kind == "d" else _unescaped(value)
        number = float(value) if "." in value or "e" in value or "E" in value else int(value)
        style = int(attributes.get("s") or 0)
        shown_as = self._formats[style] if style < len(self._formats) else "number"
        if shown_as == "number":
            return _number(number)
        if shown_as == "percentage":
            return _number(float(f"{number * 100:.15g}")) + "%"
        try:
            return _moment(from_excel(number, self._epoch, timedelta=shown_as == "duration"))
        except (OverflowError, ValueError):
            return "#VALUE!"


class _SheetReader:
    """Handles the elements of a sheet, or those of the texts that sheets share."""

    def __init__(self, book: Book) -> None:
        self._book, self._sheet = book, Sheet()
        self.pieces: list[str] = []
        self.shared: list[str] = []
        self._attributes: Attributes = {}
        self._value, self._is_formula, self._is_phonetic = "", False, False
        self._row = self._column = self._width = self._cells = self._bytes = 0
        self._zeros: list[int] = []  # The places of the formulas whose value is 0.
        self._has_other_values = False

    def start(self, tag: str, attributes: Attributes) -> None:
        self.pieces.clear()
        tag = _local(tag)
        if tag == "c":
            if place := attributes.get("r"):
                letters = place.rstrip("0123456789")
                self._row, self._column = int(place[len(letters) :]), column_index_from_string(letters)
            else:
                self._column += 1
            self._attributes, self._value, self._is_formula = attributes, "", False
        elif tag == "row":
            self._row, self._column, self._width = int(float(attributes.get("r", self._row + 1))), 0, 0
        elif tag == "f":
            self._is_formula = True
        elif tag == "rPh":
            self._is_phonetic = True
        elif tag == "mergeCell":
            self._sheet.merged.append(range_boundaries(attributes["ref"]))

    def end(self, tag: str) -> None:
        tag = _local(tag)
        if tag == "v" or (tag == "t" and not self._is_phonetic):
            self._value += "".join(self.pieces)
        elif tag == "c":
            self._add_cell()
        elif tag == "si":
            self.shared.append(_unescaped(self._value))
            self._value = ""
        elif tag == "rPh":
            self._is_phonetic = False
        self.pieces.clear()

    def _add_cell(self) -> None:
        text = self._value and self._book.text_of(self._value, self._attributes)
        if self._is_formula:
            if text and self._value == "0":
                self._zeros.append(len(self._sheet.texts))
            elif text:
                self._has_other_values = True
            text = text or ("" if self._attributes.get("t") == "str" else UNSAVED)
        if not text:
            return
        # As in a CSV file, the empty cells before this one count, and an empty row counts as one.
        self._cells, self._width = self._cells + max(self._column - self._width, 1), self._column
        self._bytes += len(text if text.isascii() else text.encode())
        if self._cells > limits.CELLS or self._row > limits.CELLS or self._bytes > limits.TEXT_BYTES:
            fix = "Delete any stray cells far from the table, or use a sample of it."
            limits.check_size(
                limits.CELLS, max(self._cells, self._row), "cells or more", self._book.name, fix
            )
            limits.check_size(limits.TEXT_BYTES, self._bytes, "bytes of text or more", self._book.name)
        self._sheet.rows.append(self._row)
        self._sheet.columns.append(self._column)
        self._sheet.texts.append(text)

    def finished(self, title: str) -> Sheet:
        if self._book.awaits_calculation and not self._has_other_values:  # XlsxWriter stores 0 for each.
            for place in self._zeros:
                self._sheet.texts[place] = UNSAVED
        return dataclasses.replace(self._sheet, title=title)


@functools.lru_cache(256)
def _local(tag: str) -> str:
    return tag.rpartition(":")[2]


def _unescaped(text: str) -> str:
    """Excel writes a carriage return as `_x000D_`, and the first `_` of such a text as `_x005F_`."""
    return _ESCAPE.sub(lambda found: chr(int(found[1], 16)), text) if "_x00" in text else text


def _kind_of_format(code: str) -> str:
    code = code[:255]  # Excel's longest.
    if is_date_format(code):
        return "duration" if is_timedelta_format(code) else "date"
    return "percentage" if "%" in re.sub(r'"[^"]*"|\\.', "", code) else "number"


def _moment(value: object) -> str:
    """A date in ISO 8601; a time of day or a duration in seconds."""
    if isinstance(value, datetime.time):
        return _number(value.hour * 3600 + value.minute * 60 + value.second + value.microsecond / 1e6)
    if isinstance(value, datetime.timedelta):
        return _number(value.total_seconds())
    return str(value).removesuffix(" 00:00:00")


def _number(value: float) -> str:
    text = str(value) if isinstance(value, int) else np.format_float_positional(value, trim="-")
    return text + "0" * (text[-4:-3] == ".")  # `1.2340` cannot be taken for thousands.
