"""Copies files to and from an address of `tf.io.gfile`, such as `gs://bucket/folder`.

TensorFlow is imported only when an address is used, because the command reads local paths without it.
"""

import contextlib
import posixpath
import re
import uuid
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

PARTIAL = ".partial-"  # Starts the name of whatever is still being written.
_GRAPH_FILE = "saved_model.pb"  # A server takes a version to be whole once this file is there.


def is_address(path: str) -> bool:
    return bool(re.match(r"[A-Za-z][\w+.-]+://", path))


@contextlib.contextmanager
def _file_system(address: str) -> Iterator[Any]:
    """`tf.io.gfile`, whose errors become `OSError`s that name the address."""
    import tensorflow as tf

    schemes = sorted(filter(None, tf.io.gfile.get_registered_schemes()))
    if address.partition("://")[0] not in schemes:
        raise ValueError(
            f"Expected a local path, or an address that starts with {'://, '.join(schemes)}://. Received: "
            f"'{address}'. Import the package that gives TensorFlow that file system, or use a local path."
        )
    try:
        yield tf.io.gfile
    except tf.errors.OpError as error:
        raise OSError(f"Cannot use {address}: {error.message}") from error


def exists(address: str) -> bool:
    with _file_system(address) as gfile:
        return gfile.exists(address)


def names_in(address: str) -> list[str] | None:
    """What a folder holds; None if there is no folder at the address."""
    with _file_system(address) as gfile:
        if not gfile.isdir(address):
            return None
        # Under `ram://`, the list for the folder `1` also has a `0` if there is a `10` beside it.
        names = {name.rstrip("/") for name in gfile.listdir(address)}
        return sorted(name for name in names if gfile.exists(posixpath.join(address, name)))


def files_in(address: str, wanted: Callable[[str], bool] = lambda name: True) -> list[str]:
    """The files at any depth below a folder's `wanted` entries, relative to that folder."""
    files = []
    for name in filter(wanted, names_in(address) or ()):
        inner = posixpath.join(address, name)
        files += [name] if names_in(inner) is None else [f"{name}/{file}" for file in files_in(inner)]
    return files


def local_files(folder: Path) -> set[str]:
    """The files at any depth below a local folder, relative to it."""
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


def download(address: str, folder: Path, files: Collection[str]) -> None:
    """Copies `files`, which are relative to both, from the address to a local folder."""
    with _file_system(address) as gfile:
        for file in files:
            if not (folder / file).resolve().is_relative_to(folder.resolve()):
                raise ValueError(f"Expected only files inside {address}. Received: '{file}'. Remove it.")
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            gfile.copy(posixpath.join(address, file), str(folder / file))


def upload(folder: Path, address: str, files: Collection[str], stale: Collection[str] = ()) -> None:
    """Copies `files`, which are relative to both, from a local folder to the address, and removes `stale`.

    A bucket cannot rename a folder at once. So nothing there changes until all the files have arrived under
    other names, and a SavedModel's graph is the first file to go and the last to come.
    """
    order = sorted(files, key=lambda file: (_is_graph(file), file))
    staging = posixpath.join(address, PARTIAL + uuid.uuid4().hex)
    with _file_system(address) as gfile:
        gfile.makedirs(staging)
        try:
            for number, file in enumerate(order):
                gfile.copy(str(folder / file), f"{staging}/{number}")
            _remove(gfile, address, [*filter(_is_graph, (*files, *stale))])
            for number, file in enumerate(order):
                if _is_graph(file):
                    _remove(gfile, address, stale)
                if parent := posixpath.dirname(file):
                    gfile.makedirs(posixpath.join(address, parent))
                gfile.rename(f"{staging}/{number}", posixpath.join(address, file), overwrite=True)
            _remove(gfile, address, stale)
        finally:
            gfile.rmtree(staging)


def remove_partial_uploads(address: str) -> None:
    """Removes what a kill during `upload` left in a folder."""
    with _file_system(address) as gfile:
        for name in names_in(address) or ():
            if name.startswith(PARTIAL):
                gfile.rmtree(posixpath.join(address, name))


def _is_graph(file: str) -> bool:
    return posixpath.basename(file) == _GRAPH_FILE


def _remove(gfile: Any, address: str, files: Collection[str]) -> None:
    """Removes those of the files that exist, and the folders that this leaves empty."""
    for file in files:
        if not gfile.exists(posixpath.join(address, file)):
            continue
        gfile.remove(posixpath.join(address, file))
        while (file := posixpath.dirname(file)) and names_in(posixpath.join(address, file)) == []:
            with contextlib.suppress(OSError), _file_system(address):  # An empty folder does no harm.
                gfile.rmtree(posixpath.join(address, file))
