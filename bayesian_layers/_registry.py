"""Methods by name, each imported only when it is asked for."""

import functools
import importlib
import importlib.resources
import re
from typing import Generic, TypeVar

_Entry = TypeVar("_Entry")
_REGISTRATION = re.compile(r'^@?register\(\s*"([\w-]+)"', re.MULTILINE)


class Registry(Generic[_Entry]):
    """The entries that the modules of one package declare with a top-level `register("name", ...)`.

    Names are read from the source text, so that `--help` can list them without loading TensorFlow.
    """

    def __init__(self, package: str) -> None:
        self._package = package
        self._entries: dict[str, _Entry] = {}

    def add(self, name: str, entry: _Entry) -> None:
        if name in self._entries:
            raise ValueError(f"Expected a new method name; {name!r} is already registered.")
        self._entries[name] = entry

    def names(self) -> list[str]:
        return sorted({*self._modules, *self._entries})

    def get(self, name: str) -> _Entry:
        if name not in self._entries and (module := self._modules.get(name)):
            importlib.import_module(module)
        if name not in self._entries:
            raise ValueError(f"Expected one of the methods {', '.join(self.names())}; got {name!r}.")
        return self._entries[name]

    @functools.cached_property
    def _modules(self) -> dict[str, str]:
        return {
            name: f"{self._package}.{file.name.removesuffix('.py')}"
            for file in importlib.resources.files(self._package).iterdir()
            if file.name.endswith(".py") and not file.name.startswith("_")
            for name in _REGISTRATION.findall(file.read_text(encoding="utf-8"))
        }
