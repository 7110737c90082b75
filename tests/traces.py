"""Looks for a user's rows and paths in the files that we write, however they are packed."""

import base64
import contextlib
import gzip
import io
import json
import re
import zipfile
from pathlib import Path

import numpy as np
from PIL import Image


def forms(mark):
    """The bytes in which a text, a path, a number or a run of numbers may be stored."""
    if isinstance(mark, str | Path):
        return [str(mark).encode(), json.dumps(str(mark))[1:-1].encode(), str(mark).encode("utf-32-le")]
    values = np.asarray(mark)
    floats = [values.astype("<f4"), values.astype("<f8"), values.astype("<f4").astype("<f8")]
    if values.dtype == np.uint8:
        floats += [values, np.repeat(values, 3), np.float32(values / 255)]  # Grey, RGB and rescaled.
    # As text, a number is known by its first six digits, which rounding to float32 leaves alone.
    return [one.tobytes() for one in floats] + [repr(float(values.flat[0]))[:7].encode()] * (values.ndim == 0)


def layers(content):
    """The bytes, and all that is packed or encoded in them."""
    yield content
    if content.startswith(b"\x89PNG"):
        yield Image.open(io.BytesIO(content)).tobytes()
    elif content.startswith(b"\x1f\x8b"):
        yield from layers(gzip.decompress(content))
    elif zipfile.is_zipfile(file := io.BytesIO(content)):
        with contextlib.suppress(zipfile.BadZipFile), zipfile.ZipFile(file) as archive:
            for name in archive.namelist():
                yield from layers(archive.read(name))
    for encoded in re.findall(rb"[A-Za-z0-9+/]{64,}", content):
        yield from layers(base64.b64decode(encoded[: len(encoded) // 4 * 4]))


def traces(place, marks):
    """The names of the marks that each file at or below `place` holds. Files with none are left out."""
    found = {}
    files = [path for path in (place, *place.rglob("*")) if path.is_file()]
    assert files
    for path in files:
        contents = list(layers(path.read_bytes()))
        for name, mark in marks.items():
            if any(form in content for form in forms(mark) for content in contents):
                found.setdefault(path.relative_to(place).as_posix(), []).append(name)
    return found
