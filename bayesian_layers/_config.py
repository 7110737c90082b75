"""Serialisation shared by everything that goes into a `.keras` file."""

import dataclasses
from typing import Any, Self, TypeVar

import keras

from bayesian_layers._registry import Registry

T = TypeVar("T")


def register(cls: type[T]) -> type[T]:
    """Makes a class loadable by name. The name is part of the file format, the module is not."""
    return keras.saving.register_keras_serializable("bayesian_layers")(cls)


def register_as(group: str) -> Any:
    """Like `register`, for classes whose short name is used in several groups (`Normal`)."""
    return keras.saving.register_keras_serializable(f"bayesian_layers.{group}")


@dataclasses.dataclass(eq=False)
class Configurable:
    """A dataclass whose fields are its config, so the two cannot drift apart."""

    def get_config(self) -> dict[str, Any]:
        fields = (field.name for field in dataclasses.fields(self) if field.init)
        return {name: keras.saving.serialize_keras_object(getattr(self, name)) for name in fields}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(**{name: keras.saving.deserialize_keras_object(value) for name, value in config.items()})


def resolve(identifier: Any, base: type[T], registry: Registry[Any], argument: str) -> T:
    """Turns a name, a saved config or an object into an instance of `base`."""
    if isinstance(identifier, str) and identifier in registry:
        return registry.get(identifier)()
    if isinstance(identifier, dict):
        identifier = keras.saving.deserialize_keras_object(identifier)
    if not isinstance(identifier, base):
        raise ValueError(
            f"Expected `{argument}` to be one of {registry.names()} or a {base.__name__} object. "
            f"Received: {identifier!r}"
        )
    return identifier
