"""Atomic writes: a reader sees the old file or the whole new one, never a part."""

import contextlib
import errno
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path


def local_path(path: str | os.PathLike[str]) -> Path:
    """Refuses an address such as `gs://bucket`, which would otherwise become a local folder named `gs:`."""
    if re.match(r"[A-Za-z][\w+.-]+:/", os.fspath(path)):
        raise ValueError(f"Expected a local path. Received: '{path}'. Write to a local one, then copy that.")
    return Path(path)


def lack_of_space(error: BaseException | None) -> int | None:
    """The error number, if `error` or one that led to it says that a file found no room.

    TensorFlow and HDF5 raise their own types, which give the cause only as text.
    """
    while error:
        for number in errno.ENOSPC, errno.EDQUOT, errno.EFBIG:
            if getattr(error, "errno", None) == number or os.strerror(number) in str(error):
                return number
        error = error.__context__
    return None


@contextlib.contextmanager
def atomic_path(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yields a scratch path with the same name, and moves what was written there to `path` on success.

    Works for a file or a folder, and replaces what is at `path`: the caller decides whether it may.
    A full disk raises an `OSError` that names `path`, whichever library was writing.
    """
    target = local_path(path).absolute()
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".partial-") as scratch:
            staged = Path(scratch, target.name)
            yield staged
            if target.is_dir() and staged.is_dir():  # A rename cannot replace a folder that holds files.
                target.rename(Path(scratch, target.name + ".old"))
            staged.replace(target)
    except Exception as error:
        if number := lack_of_space(error):
            raise OSError(number, os.strerror(number), str(target)) from error
        raise
