"""Lets a subcommand that knows only local paths work in a bucket, through a local copy of its folder."""

import contextlib
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TextIO, TypeVar

from bayesian_layers import _buckets
from bayesian_layers._files import lack_of_space, watching
from bayesian_layers.experiments.config import RunError
from bayesian_layers.experiments.devices.startup import import_tensorflow_quietly

Given = TypeVar("Given", str, str | None)


@contextlib.contextmanager
def local_folder(folder: Given, wanted: Callable[[str], bool], *, writes: bool = True) -> Iterator[Given]:
    """Yields a local `folder` as it is; for an address such as `gs://bucket/run`, a temporary copy.

    Whatever has changed in the copy is published after each atomic write, and at the end. Messages and errors
    name the address.

    Args:
        wanted: chooses by name the folder's entries that are fetched. The others are left alone.
        writes: False if the subcommand only reads the folder.
    """
    if folder is None or not _buckets.is_address(folder):
        yield folder
        return
    import_tensorflow_quietly()
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        mirror = _Mirror(folder.rstrip("/"), Path(scratch).resolve(), wanted)
        if writes:
            stack.callback(mirror.publish)
            stack.enter_context(watching(mirror.local, mirror.publish))
            stack.enter_context(contextlib.redirect_stdout(_Edited(sys.stdout, mirror.with_address)))
        try:
            yield str(mirror.local)
        except (RunError, ValueError, OSError) as error:
            if str(mirror.local) not in str(error) or lack_of_space(error):  # It is this disk that is full.
                raise
            raise RunError(mirror.with_address(str(error))) from error


class _Mirror:
    def __init__(self, address: str, local: Path, wanted: Callable[[str], bool]) -> None:
        if _buckets.exists(address) and _buckets.names_in(address) is None:
            raise RunError(f"Expected a folder; {address} is a file.")
        self.address, self.local = address, local
        files = _buckets.files_in(address, lambda name: _is_kept(name) and wanted(name))
        _buckets.download(address, local, files)
        self._fetched = self._published = self._stamps()

    def publish(self) -> None:
        present = self._stamps()
        if present == self._published:
            return
        if self._published is self._fetched:  # Only now, since a worker that never writes must not do it.
            _buckets.remove_partial_uploads(self.address)
        changed = [file for file, stamp in present.items() if stamp != self._published.get(file)]
        _buckets.upload(self.local, self.address, changed, stale=self._published.keys() - present.keys())
        self._published = present

    def with_address(self, text: str) -> str:
        return text.replace(str(self.local), self.address)

    def _stamps(self) -> dict[str, tuple[int, int, int]]:
        """For each file of the copy, numbers that change when it does."""
        files = [file for file in _buckets.local_files(self.local) if all(map(_is_kept, file.split("/")))]
        statuses = {file: (self.local / file).stat() for file in files}
        return {
            file: (status.st_ino, status.st_size, status.st_mtime_ns) for file, status in statuses.items()
        }


def _is_kept(name: str) -> bool:
    return name != ".lock" and not name.startswith(_buckets.PARTIAL)


class _Edited:
    """A text stream that passes what it is given through `edit`."""

    def __init__(self, stream: TextIO, edit: Callable[[str], str]) -> None:
        self._stream, self._edit = stream, edit

    def write(self, text: str) -> int:
        return self._stream.write(self._edit(text))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
