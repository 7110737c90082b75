"""Values that hold for the length of a call, and that the layers it reaches can read."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any, ClassVar, Self


class CallContext:
    """Each subclass has at most one `current` instance in a thread."""

    _current: ClassVar[contextvars.ContextVar[Any]]

    def __init_subclass__(cls) -> None:
        cls._current = contextvars.ContextVar(cls.__name__, default=None)

    @classmethod
    def current(cls) -> Self | None:
        return cls._current.get()

    @contextlib.contextmanager
    def active(self) -> Iterator[Self]:
        token = self._current.set(self)
        try:
            yield self
        finally:
            self._current.reset(token)
