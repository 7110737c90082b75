"""Reads and exchanges the layers that another layer holds. Keras has no public way to do either."""

from collections.abc import Iterator
from typing import Any

import keras

# Keras's and TensorFlow's own records of a layer's sublayers.
_BOOKKEEPING = ("_layers", "_operations", "_operations_by_depth", "_self_unconditional_dependency_names")


def _attributes(holder: keras.Layer) -> list[tuple[str, Any]]:
    return [(name, value) for name, value in vars(holder).items() if name not in _BOOKKEEPING]


def _layers_in(value: Any, key: str) -> Iterator[tuple[str, keras.Layer]]:
    if isinstance(value, keras.Layer):
        yield key, value
    elif isinstance(value, dict | list | tuple):
        for place, entry in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _layers_in(entry, f"{key}[{place}]")


def held_layers(holder: keras.Layer) -> list[tuple[str, keras.Layer]]:
    """The layers in the attributes of `holder`, each under a key such as `dense` or `blocks[2]`."""
    return [found for name, value in _attributes(holder) for found in _layers_in(value, name)]


def exchange(holder: keras.Layer, old: keras.Layer, new: keras.Layer) -> None:
    """Puts `new` wherever `holder` has `old`. Keras refuses a plain assignment once `holder` is built."""

    def exchanged(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: exchanged(entry) for key, entry in value.items()}
        if isinstance(value, list):
            return [exchanged(entry) for entry in value]
        if isinstance(value, tuple):
            return getattr(value, "_make", tuple)(map(exchanged, value))
        return new if value is old else value

    if holder._tracker.is_in_store("layers", old):
        holder._tracker.replace_tracked_value("layers", old, new)
    for name, value in _attributes(holder):
        if any(layer is old for _, layer in _layers_in(value, name)):
            setattr(holder, name, exchanged(value))


def first_call(layer: keras.Layer) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    """The arguments of the first call of `layer` on symbolic tensors, if there has been one."""
    nodes = [node for node in layer._inbound_nodes if not node.is_input]
    return (tuple(nodes[0].arguments.args), dict(nodes[0].arguments.kwargs)) if nodes else None
