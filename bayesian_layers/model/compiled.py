"""Keeps compiled functions for as long as the settings that were compiled into them stay the same."""

import inspect
import operator
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import keras
import numpy as np

_PLAIN = (type(None), str, int, float, tuple, list, np.ndarray, np.generic, keras.DTypePolicy)


class SettingsWatcher:
    """Watches the plain attributes of some objects, such as a dropout layer's `rate`."""

    def __init__(self, owners: Callable[[], Iterable[Any]]) -> None:
        self._owners, self._version = owners, 0
        self._held: tuple[Any, ...] = ()  # Each attribute's owner's `vars`, its name, and its value.

    def version(self) -> int:
        """A number that grows whenever one of those attributes has been set."""
        # Every prediction asks several times, so the comparison has no loop in Python.
        if not self._held or not all(map(operator.is_, map(dict.get, *self._held[:2]), self._held[2])):
            found = [
                (vars(owner), name, value)
                for owner in self._owners()
                for name, value in vars(owner).items()
                if _is_setting(owner, name, value)
            ]
            self._held, self._version = tuple(zip(*found, strict=True)), self._version + 1
        return self._version


def _is_setting(owner: Any, name: str, value: Any) -> bool:
    if (name.startswith("_") and name != "_dtype_policy") or name.endswith("_function"):
        return False
    if type(value) is int and not type(owner).__module__.startswith(("keras", "bayesian_layers")):
        return name in inspect.signature(type(owner)).parameters  # Not a counter that `call` itself raises.
    return isinstance(value, _PLAIN) or inspect.isfunction(value)


class Compiled:
    """Traced functions by key. One that was made under another version is made again."""

    def __init__(self) -> None:
        self._slots: dict[Hashable, tuple[Hashable, Any]] = {}

    def get(self, key: Hashable, version: Hashable, make: Callable[[], Any]) -> Any:
        slot = self._slots.get(key)
        if slot is None or slot[0] != version:
            slot = self._slots[key] = (version, make())
        return slot[1]
