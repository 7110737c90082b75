"""On a terminal, shows that a long call is at work: what it does, the rows so far, and the time."""

import contextlib
import dataclasses
import sys
import threading
import time
from collections.abc import Iterator

from tqdm import tqdm

QUIET_SECONDS, _SECONDS_BETWEEN = 3.0, 0.25


@dataclasses.dataclass
class _Task:
    title: str
    started: float = dataclasses.field(default_factory=time.monotonic)
    rows: int = 0
    ended: threading.Event = dataclasses.field(default_factory=threading.Event)

    def show(self) -> None:
        """In a thread of its own, so that the clock goes on while TensorFlow compiles or runs a loop."""
        if self.ended.wait(QUIET_SECONDS):
            return
        with tqdm(desc=self._line(), bar_format="{desc}", leave=False) as bar:
            while not self.ended.wait(_SECONDS_BETWEEN):
                bar.set_description_str(self._line())

    def _line(self) -> str:
        rows = f"{self.rows:,} rows read, " if self.rows else ""
        return f"{self.title}: {rows}{tqdm.format_interval(time.monotonic() - self.started)}"


_shown: _Task | None = None


@contextlib.contextmanager
def progress(title: str | None) -> Iterator[None]:
    """A block or a decorator. Only the outermost has a line, which goes away at the end. None shows none."""
    global _shown
    is_main = threading.current_thread() is threading.main_thread()
    if title is None or _shown or not (is_main and sys.stderr and sys.stderr.isatty()):
        yield
        return
    task = _shown = _Task(title)
    display = threading.Thread(target=task.show, daemon=True)
    display.start()
    try:
        yield
    finally:
        _shown = None
        task.ended.set()
        display.join()


def count_rows_read(rows: int) -> None:
    if task := _shown:
        task.rows += rows
