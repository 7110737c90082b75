"""Reads Parquet files. One stores a repeated text once, so its cells are measured before they are decoded."""

import re
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from bayesian_layers.data.columns.table import Table
from bayesian_layers.data.errors import DataError
from bayesian_layers.data.files import limits
from bayesian_layers.data.files.table_file import from_stored

_MEASURED_BYTES = 2**24  # About as much is decoded at once, to be measured.
# The start of a dictionary page's header, in Thrift's compact protocol: its size unpacked, and its entries.
_DICTIONARY = rb"\x15\x04\x15(INT)\x15INT(?:\x15INT)?[\x3c\x4c]\x15(INT)".replace(b"INT", rb"[\x80-\xff]*.")


def read_parquet(path: Path) -> Table:
    try:
        with pq.ParquetFile(path) as file:
            _check_layout(path, file)
            size = 0
            for part in _text_sizes(path, file.metadata):
                size += part
                limits.check_size(limits.TEXT_BYTES, size, "bytes of text or more", str(path))
            arrow = file.read()
        arrow.validate(full=True)
        return from_stored(str(path), arrow)
    except DataError:
        raise
    except (pa.ArrowException, OSError, ValueError) as error:
        raise DataError(f"{path} is not a readable Parquet file: {error}") from error


def _chunks(metadata: pq.FileMetaData) -> Iterator[tuple[int, int, pq.ColumnChunkMetaData]]:
    for group in range(metadata.num_row_groups):
        for column in range(metadata.num_columns):
            yield group, column, metadata.row_group(group).column(column)


def _check_layout(path: Path, file: pq.ParquetFile) -> None:
    """All that the file's footer shows."""
    metadata, name = file.metadata, str(path)
    limits.check_size(limits.COLUMNS, metadata.num_columns, "columns", name, "Leave some out.")
    chunks = [chunk for _, _, chunk in _chunks(metadata)]
    cells = max(metadata.num_rows * metadata.num_columns, sum(abs(chunk.num_values) for chunk in chunks))
    limits.check_size(limits.CELLS, cells, "cells", name)
    size = sum(chunk.total_uncompressed_size for chunk in chunks)
    limits.check_size(limits.ARRAY_BYTES, size, "bytes when unpacked", name)
    for field in file.schema_arrow:
        if pa.types.is_nested(getattr(field.type, "storage_type", field.type)):
            raise DataError(
                f"{name}, column {field.name!r} holds {field.type}; a cell must be one number, date or text. "
                "Flatten or remove the column."
            )


def _text_sizes(path: Path, metadata: pq.FileMetaData) -> Iterator[int]:
    """The bytes of all the texts, a part at a time. Those that need no decoding come first."""
    to_measure = []
    for group, column, chunk in _chunks(metadata):
        stored = metadata.schema.column(column)
        if chunk.physical_type == "FIXED_LEN_BYTE_ARRAY" and stored.logical_type.type != "DECIMAL":
            yield stored.length * chunk.num_values
        elif chunk.physical_type == "BYTE_ARRAY":
            # Each stored text stands in a row at least once, after four bytes for its length.
            least = max(chunk.total_uncompressed_size - 4 * chunk.num_values, 0)
            size, entries = _dictionary_page(path, chunk)
            if size > _MEASURED_BYTES:  # Too large to open on trust, so it is judged by its mean entry.
                estimate = size // max(entries, 1) * chunk.num_values
                limits.check_size(limits.TEXT_BYTES, estimate, "bytes of text, or about that", str(path))
            yield least
            if any("DICTIONARY" in name or name == "DELTA_BYTE_ARRAY" for name in chunk.encodings):
                to_measure.append((group, column, chunk, least))
    for group, column, chunk, least in to_measure:
        yield -least
        yield from _measured(path, metadata, group, column, chunk)


def _dictionary_page(path: Path, chunk: pq.ColumnChunkMetaData) -> tuple[int, int]:
    """Its bytes and its entries, which Arrow does not tell. Zeros if the chunk has none."""
    with path.open("rb") as file:
        file.seek(chunk.dictionary_page_offset or chunk.data_page_offset)
        if not (header := re.match(_DICTIONARY, file.read(40), re.DOTALL)):
            return 0, 0
    size, entries = (sum(byte % 128 << 7 * i for i, byte in enumerate(part)) // 2 for part in header.groups())
    return size, entries


def _measured(
    path: Path, metadata: pq.FileMetaData, group: int, column: int, chunk: pq.ColumnChunkMetaData
) -> Iterator[int]:
    is_plain = metadata.schema.column(column).logical_type.type in ("STRING", "NONE")  # Not JSON, say.
    is_coded = is_plain and not any("DELTA" in name for name in chunk.encodings)
    size = chunk.total_uncompressed_size
    # Codes take four bytes a row. Any other text is at most as long as its whole chunk.
    rows = _MEASURED_BYTES // 4 if is_coded else max(16, _MEASURED_BYTES // max(size, 1))
    with pq.ParquetFile(path, metadata=metadata, read_dictionary=[column] if is_coded else None) as file:
        for batch in file.reader.iter_batches(rows, [group], [column], use_threads=False):
            texts = batch.column(0)
            if pa.types.is_dictionary(texts.type):
                lengths = pc.binary_length(texts.dictionary.cast(pa.large_binary()))
                yield pc.sum(lengths.take(texts.indices), min_count=0).as_py()
            else:
                yield texts.nbytes
