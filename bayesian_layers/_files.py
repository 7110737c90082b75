"""Atomic writes: a reader sees the old file or the whole new one, never a part."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def atomic_path(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yields a scratch path with the same name, and moves what was written there to `path` on success.

    Works for a file or a folder, and replaces what is at `path`: the caller decides whether it may.
    """
    target = Path(path).absolute()
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".partial-") as scratch:
        staged = Path(scratch, target.name)
        yield staged
        if target.is_dir() and staged.is_dir():  # A rename cannot replace a folder that holds files.
            target.rename(Path(scratch, target.name + ".old"))
        staged.replace(target)
