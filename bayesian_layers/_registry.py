"""The things that users ask for by name: likelihoods, priors, posteriors, kernels, factories and methods.

A name is written once, where its thing is defined: `@LIKELIHOODS.register("gaussian")`. This module imports
no TensorFlow, so that the command can list its choices at once.
"""

import ast
import functools
import importlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

Entry = TypeVar("Entry")
T = TypeVar("T")


class _Declaration(NamedTuple):
    module: str
    flags: frozenset[str]


class Registry(Generic[Entry]):
    """The named things of one kind: the package's own, and any that a user adds.

    The package's own names are read from the source of `package`, without running it. Each must therefore
    be a literal string in a call of `register`. Its module is imported when the name is first asked for.

    Args:
        kind: what the things are, in the plural, for messages.
        package: the folder that holds the package's own, such as `"bayesian_layers.kernels"`.
        saved: whether a class is also registered with Keras, under `package`, so that `.keras` files can
            hold it. `package` is then part of the file format.
        describe: makes the entry, from what is decorated and the keywords of `register`. By default the entry
            is what is decorated.
    """

    def __init__(
        self, kind: str, package: str, *, saved: bool = False, describe: Callable[..., Entry] | None = None
    ) -> None:
        self.kind, self.package, self.saved, self._describe = kind, package, saved, describe
        self._entries: dict[str, Entry] = {}
        self._flags: dict[str, frozenset[str]] = {}

    def register(self, name: str, **fields: Any) -> Callable[[T], T]:
        """A decorator that adds a class or function under `name`. `names` can select by `fields`."""

        def decorate(entry: Any) -> Any:
            self.add(name, self._describe(entry, **fields) if self._describe else entry)
            self._flags[name] = frozenset(flag for flag, value in fields.items() if value is True)
            if self.saved and isinstance(entry, type):
                import keras

                keras.saving.register_keras_serializable(self.package)(entry)
            return entry

        return decorate

    def add(self, name: str, entry: Entry) -> None:
        if name in self._entries:
            raise ValueError(f"Expected a new name among the {self.kind}; {name!r} is already registered.")
        self._entries[name] = entry

    def names(self, **flags: bool) -> list[str]:
        """Returns the names in order, or those registered with these `flags`. A flag left out is false."""
        known = {name: self._flags.get(name, frozenset()) for name in self._entries}
        known |= {name: declaration.flags for name, declaration in self._declared.items()}
        return sorted(
            name
            for name, own in known.items()
            if all((flag in own) == value for flag, value in flags.items())
        )

    def __contains__(self, name: str) -> bool:
        return name in self._entries or name in self._declared

    def get(self, name: str) -> Entry:
        if name not in self:
            raise ValueError(f"Expected one of the {self.kind} {', '.join(self.names())}; got {name!r}.")
        if name not in self._entries:
            importlib.import_module(self._declared[name].module)
        return self._entries[name]

    @functools.cached_property
    def _declared(self) -> dict[str, _Declaration]:
        folder = Path(__file__).parent.joinpath(*self.package.split(".")[1:])
        return {
            name: _Declaration(f"{self.package}.{path.stem}", flags)
            for path in folder.glob("*.py")
            for name, flags in _registrations(path)
        }


def _registrations(path: Path) -> Iterator[tuple[str, frozenset[str]]]:
    """The name in each call of `register` in a source file, with the keywords that the call sets to True."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        match node:
            case ast.Call(func=ast.Attribute(attr="register"), args=[ast.Constant(value=str(name))]):
                flags = (word.arg for word in node.keywords if ast.unparse(word.value) == "True")
                yield name, frozenset(filter(None, flags))


LIKELIHOODS: Registry[Any] = Registry("likelihoods", "bayesian_layers.likelihoods", saved=True)
PRIORS: Registry[Any] = Registry("priors", "bayesian_layers.priors", saved=True)
POSTERIORS: Registry[Any] = Registry("posteriors", "bayesian_layers.posteriors", saved=True)
KERNELS: Registry[Any] = Registry("kernels", "bayesian_layers.kernels", saved=True)
FACTORIES: Registry[Any] = Registry("methods", "bayesian_layers.models.factories")
