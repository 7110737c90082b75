"""Packed files: workbooks, `.npz` and gzip. Their sizes are checked before anything is unpacked."""

import contextlib
import gzip
import io
import math
import os
import sys
import tokenize
import warnings
import zipfile
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import IO

import numpy as np

from bayesian_layers.data.errors import DataError
from bayesian_layers.data.files import limits

# What a broken archive raises. An encrypted one raises a RuntimeError.
UNREADABLE = (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError, OverflowError)
MOST_DEFLATION = 1032  # No data is packed more tightly by zip or gzip.
_HEADER_BYTES = 2**14


@contextlib.contextmanager
def open_archive(file: Path | IO[bytes]) -> Iterator[zipfile.ZipFile]:
    """An archive whose members unpack to no more than their `file_size`."""
    with zipfile.ZipFile(file) as archive:
        for member in archive.infolist():
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise ValueError("it is packed by an unusual method")  # Python unpacks those without a bound.
        yield archive


def gunzipped(name: str, content: bytes, fix: str) -> bytes:
    """Packed text. It is measured first, by a pass that keeps nothing."""
    try:
        with gzip.open(io.BytesIO(content)) as file:
            while file.read(limits.CHUNK_BYTES):
                limits.check_size(limits.TEXT_BYTES, file.tell(), "bytes or more when unpacked", name, fix)
    except (OSError, EOFError, zlib.error) as error:
        raise DataError(f"{name} is not a whole gzip file: {error}") from error
    return gzip.decompress(content)


def _is_unicode(texts: np.ndarray) -> bool:
    codes = texts.ravel().view(f"{texts.dtype.byteorder}u4")
    return not ((codes > sys.maxunicode) | (codes >> 11 == 0xD800 >> 11)).any()  # The latter are surrogates.


class Arrays:
    """The arrays of an open `.npz` file."""

    def __init__(self, name: str, archive: zipfile.ZipFile, size: int) -> None:
        self._name, self._archive, self._size = name, archive, size
        self._members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}
        self.names = list(self._members)

    def read(self, names: Collection[str | None]) -> dict[str | None, np.ndarray]:
        """Those of `names` that the file has, if together they are within the limit."""
        members = {name: member for name, member in self._members.items() if name in names}
        sizes = [self._sizes(member) for member in members.values()]
        size = sum(in_memory for _, in_memory in sizes)
        limits.check_size(limits.ARRAY_BYTES, size, "bytes of arrays when decoded", self._name)
        arrays: dict[str | None, np.ndarray] = {}
        for (name, member), (stored, _) in zip(members.items(), sizes, strict=True):
            if not stored == member.file_size <= MOST_DEFLATION * self._size:
                raise ValueError(f"{name!r} is not of the size that its header states")
            with self._archive.open(member) as file:
                arrays[name] = np.lib.format.read_array(file, allow_pickle=False)
            if arrays[name].dtype.kind == "U" and not _is_unicode(arrays[name]):
                raise ValueError(f"{name!r} holds codes that are no characters")
        return arrays

    def _sizes(self, member: zipfile.ZipInfo) -> tuple[int, int]:
        """The bytes that the member's header states, and those of its values as a model gets them."""
        with self._archive.open(member) as file:
            header = io.BytesIO(file.read(_HEADER_BYTES))
        is_first = np.lib.format.read_magic(header) == (1, 0)
        read = np.lib.format.read_array_header_1_0 if is_first else np.lib.format.read_array_header_2_0
        shape, _, dtype = read(header)
        if dtype.hasobject:
            raise ValueError(f"{member.filename} holds Python objects. Save text with `astype(str)`")
        # Pixels stay bytes, other numbers become floats, and each text becomes an object.
        least = 1 if dtype == np.uint8 and len(shape) > 1 else 4 if dtype.kind in "biuf" else 64
        in_memory = math.prod(max(abs(length), 1) for length in shape) * max(dtype.itemsize, least)
        return header.tell() + math.prod(shape) * dtype.itemsize, in_memory


@contextlib.contextmanager
def open_npz(path: Path | str, content: bytes | None = None) -> Iterator[Arrays]:
    """`content` is that of a file that has been fetched already."""
    try:
        file, size = (
            (Path(path), os.path.getsize(path)) if content is None else (io.BytesIO(content), len(content))
        )
        with warnings.catch_warnings(action="ignore"), open_archive(file) as archive:
            yield Arrays(str(path), archive, size)
    except DataError:
        raise
    except (*UNREADABLE, SyntaxError, TypeError, LookupError, tokenize.TokenError) as error:
        reason = str(error)[:200]  # It may quote a whole header.
        raise DataError(f"{path} is not a readable .npz file of plain arrays: {reason}") from error
