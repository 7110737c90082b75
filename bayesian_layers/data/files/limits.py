"""Size limits. Each is checked before the content is expanded: from sizes and headers, or by counting."""

from pathlib import Path

import numpy as np

from bayesian_layers.data.errors import DataError

TEXT_BYTES = 2**29  # A CSV, TSV or JSON file; a workbook when unpacked; the text of a table's cells.
CELLS = 50_000_000  # Rows times columns of a table; the values of a JSON file.
COLUMNS = 100_000
ARRAY_BYTES = 2**31  # One source's arrays or images, decoded.
IMAGE_PIXELS = 64_000_000  # One image file.
MIN_ROWS = 10

CHUNK_BYTES = 2**20


def check_size(limit: int, size: float, unit: str, what: str, fix: str = "Use a sample of it.") -> None:
    """Raises if `size` is over `limit`."""
    if size > limit:
        raise DataError(f"{what} has {int(size):,} {unit}; the limit is {limit:,}. {fix}")


def check_cells(path: Path, ends: bytes, *, has_escapes: bool = False) -> None:
    """Counts the cells of a text file by the bytes that end one, outside quotes, and keeps none of them.

    Args:
        has_escapes: whether a quote inside a cell follows a backslash, as in JSON.
    """
    if path.stat().st_size <= CELLS:
        return
    others, cells, is_quoted = bytes(set(range(256)) - set(ends + b'"')), 0, False
    with path.open("rb") as file:
        while chunk := file.read(CHUNK_BYTES):
            if has_escapes and b"\\" in chunk:
                chunk = chunk.replace(b"\\\\", b"")
                chunk = (chunk + file.read(chunk.endswith(b"\\"))).replace(b'\\"', b"")
            quotes = np.frombuffer(chunk.translate(None, others), np.uint8) == ord('"')
            if quotes.any():
                inside = np.logical_xor.accumulate(quotes) ^ is_quoted
                cells, is_quoted = cells + int(np.count_nonzero(~(inside | quotes))), bool(inside[-1])
            elif not is_quoted:
                cells += len(quotes)
            check_size(CELLS, cells, "cells or more", str(path))
