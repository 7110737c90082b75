"""Atomic writes to a disk or a bucket: a reader sees the old file or the whole new one, never a part."""

import contextlib
import errno
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from bayesian_layers import _buckets
from bayesian_layers._buckets import PARTIAL, is_address

PathLike = str | os.PathLike[str]

_WATCHED: dict[Path, Callable[[], None]] = {}  # By folder, what follows each write in it.


def local_path(path: PathLike) -> Path:
    """Refuses an address such as `gs://bucket`, which would otherwise become a local folder named `gs:`."""
    if is_address(os.fspath(path)):
        raise ValueError(f"Expected a local path. Received: '{path}'.")
    if re.match(r"[A-Za-z][\w+.-]+:/", os.fspath(path)):
        raise ValueError(
            f"Expected a local path, or an address such as 'gs://bucket/folder'. Received: '{path}'. Pass an "
            "address as a string, because `pathlib.Path` drops one of its two slashes."
        )
    return Path(path)


def exists(path: PathLike) -> bool:
    return _buckets.exists(os.fspath(path)) if is_address(os.fspath(path)) else local_path(path).exists()


def names_in(path: PathLike) -> list[str] | None:
    """What a folder holds; None if there is no folder at `path`."""
    if is_address(os.fspath(path)):
        return _buckets.names_in(os.fspath(path))
    return os.listdir(path) if local_path(path).is_dir() else None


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
def atomic_path(path: PathLike, *, merge: bool = False) -> Iterator[Path]:
    """Yields a local scratch path with the same name, and moves what was written there to `path` on success.

    Works for a file or a folder, and replaces what is at `path`: the caller decides whether it may.
    `path` may be any that `tf.io.gfile` takes. A full disk raises an `OSError` that names it, whichever
    library was writing.

    Args:
        merge: for a folder whose other files are to stay. The new ones are moved in singly, once all are
            written.
    """
    target = os.fspath(path)
    try:
        if is_address(target):
            with _uploaded(target, merge) as staged:
                yield staged
        else:
            absolute = local_path(target).absolute()
            with _merged(absolute) if merge and absolute.is_dir() else _moved(absolute) as staged:
                yield staged
            for folder, after_write in _WATCHED.items():
                if absolute.is_relative_to(folder):
                    after_write()
    except Exception as error:
        if number := lack_of_space(error):
            shown = target if is_address(target) else str(Path(target).absolute())
            raise OSError(number, os.strerror(number), shown) from error
        raise


@contextlib.contextmanager
def _moved(target: Path) -> Iterator[Path]:
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=PARTIAL) as scratch:
        staged = Path(scratch, target.name)
        yield staged
        if target.is_dir() and staged.is_dir():  # A rename cannot replace a folder that holds files.
            target.rename(Path(scratch, target.name + ".old"))
        staged.replace(target)


@contextlib.contextmanager
def _merged(target: Path) -> Iterator[Path]:
    """If a move fails, the files that were replaced are put back."""
    with tempfile.TemporaryDirectory(dir=target, prefix=PARTIAL) as scratch, contextlib.ExitStack() as undo:
        staged = Path(scratch, "new", target.resolve().name)
        yield staged
        files = sorted(_buckets.local_files(staged), key=lambda file: (staged / file).stat().st_size)
        for number, file in enumerate(files):
            (place := target / file).parent.mkdir(parents=True, exist_ok=True)
            if not place.exists():
                undo.callback(place.unlink, missing_ok=True)
            elif file != files[-1]:  # The largest needs no copy, as no move follows it.
                undo.callback(os.replace, shutil.copy2(place, Path(scratch, str(number))), place)
            (staged / file).replace(place)
        undo.pop_all()


@contextlib.contextmanager
def _uploaded(address: str, merge: bool) -> Iterator[Path]:
    parent, slash, name = address.rstrip("/").rpartition("/")
    old = set() if merge else {f"{name}/{file}" for file in _buckets.files_in(address)}
    with tempfile.TemporaryDirectory() as scratch:
        yield Path(scratch, name)
        new = _buckets.local_files(Path(scratch))
        if old and name in new:
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), address)
        _buckets.upload(Path(scratch), parent + slash, new, stale=old - new)


@contextlib.contextmanager
def watching(folder: Path, after_write: Callable[[], None]) -> Iterator[None]:
    """Calls `after_write` each time that `atomic_path` has finished a write below a local folder."""
    _WATCHED[folder] = after_write
    try:
        yield
    finally:
        del _WATCHED[folder]
