"""Atomic writes: a reader sees the old file or the whole new one, never a part."""

import contextlib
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


@contextlib.contextmanager
def atomic_path(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yields a scratch path with the same name, and moves what was written there to `path` on success.

    Works for a file or a folder, and replaces what is at `path`: the caller decides whether it may.
    """
    target = local_path(path).absolute()
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".partial-") as scratch:
        staged = Path(scratch, target.name)
        yield staged
        if target.is_dir() and staged.is_dir():  # A rename cannot replace a folder that holds files.
            target.rename(Path(scratch, target.name + ".old"))
        staged.replace(target)
