"""Methods by name, each imported only when it is asked for."""

import importlib
from collections.abc import Mapping, Sequence
from typing import Generic, TypeVar

_Entry = TypeVar("_Entry")


class Registry(Generic[_Entry]):
    """Named entries: the package's own, which are declared in a table, and any that a user adds.

    The table lets `names` list every method without importing its module, and so without TensorFlow.

    Args:
        package: the package that holds the built-in entries.
        declared: for each module of that package, the names that it adds when it is imported.
    """

    def __init__(self, package: str, declared: Mapping[str, Sequence[str]]) -> None:
        self.package, self.declared = package, declared
        self._modules = {name: f"{package}.{module}" for module, names in declared.items() for name in names}
        self._entries: dict[str, _Entry] = {}

    def add(self, name: str, entry: _Entry) -> None:
        if name in self._entries:
            raise ValueError(f"Expected a new method name; {name!r} is already registered.")
        self._entries[name] = entry

    def names(self) -> list[str]:
        return sorted({*self._modules, *self._entries})

    def get(self, name: str) -> _Entry:
        if name not in self._entries and name in self._modules:
            importlib.import_module(self._modules[name])
        if name not in self._entries:
            raise ValueError(f"Expected one of the methods {', '.join(self.names())}; got {name!r}.")
        return self._entries[name]
