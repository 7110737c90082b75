"""What a layer is made of, and how to make it again with the same state."""

import functools
import inspect
import re
import tempfile
import types
from collections.abc import Iterator
from typing import Any

import keras

from bayesian_layers._compat.private import layers_of
from bayesian_layers._compat.sublayers import held_layers

_BASE_ARGUMENTS = {"name", "trainable", "dtype"}  # Keras puts them in every layer's config.


def has_graph(layer: Any) -> bool:
    """Whether `layer` is a Sequential or functional model that does what its wiring says."""
    is_wired = isinstance(layer, keras.Sequential | keras.Function) and isinstance(layer, keras.Model)
    return is_wired and type(layer).call.__module__.startswith("keras.")


def is_ours(layer: Any) -> bool:
    return type(layer).__module__.startswith("bayesian_layers.")


def is_block(layer: Any) -> bool:
    """Whether `layer` calls other layers from code of its own, as attention and custom layers do."""
    if not isinstance(layer, keras.Layer) or has_graph(layer) or is_ours(layer):
        return False
    return not isinstance(layer, keras.layers.RNN | keras.layers.Bidirectional) and bool(held_layers(layer))


def children(layer: keras.Layer) -> list[tuple[str, keras.Layer]]:
    """The layers directly inside `layer`, under keys that are the same in a copy made from its config."""
    if not has_graph(layer):
        return held_layers(layer)
    inner = [part for part in layer.layers if not isinstance(part, keras.layers.InputLayer)]
    return [(str(place), part) for place, part in enumerate(inner)]


def parts_of(block: keras.Layer) -> Iterator[tuple[str, keras.Layer]]:
    """`block` and each layer in it, once, holders first, under addresses such as `blocks[2].dense`.

    A layer's children are looked for only after it has been yielded, so the caller may build it.
    """
    pending, seen = [("", block)], set()
    while pending:
        address, layer = pending.pop()
        if id(layer) not in seen:
            seen.add(id(layer))
            yield address, layer
            pending += [(f"{address}.{key}".lstrip("."), child) for key, child in reversed(children(layer))]


def classes_in(layer: keras.Layer) -> keras.utils.CustomObjectScope:
    """A scope in which the user's own layers in `layer` can be read from configs without being registered."""

    def reader(kind: type[keras.Layer]) -> Any:
        if _argument_names(kind) >= _BASE_ARGUMENTS:
            return kind
        return types.SimpleNamespace(from_config=functools.partial(_from_config, kind))

    kinds = {type(part) for part in layers_of(layer, keras.Layer)}
    own = [kind for kind in kinds if not kind.__module__.startswith("keras.")]
    return keras.utils.CustomObjectScope(
        {keras.saving.get_registered_name(kind): reader(kind) for kind in own}
    )


def _argument_names(kind: type) -> set[str]:
    """Those that the constructor takes, or hands on to a base class in `**kwargs`."""
    names: set[str] = set()
    bases: tuple[Any, ...] = kind.__mro__
    for base in bases:
        parameters = inspect.signature(base.__init__).parameters
        names |= set(parameters)
        if not any(one.kind is one.VAR_KEYWORD for one in parameters.values()):
            break
    return names


def _accepted(kind: type[keras.Layer], config: dict[str, Any]) -> dict[str, Any]:
    """`config`, less any entries that the constructor refuses.

    Keras lists `trainable` and `dtype` even for a constructor without `**kwargs`. The blocks of KerasHub's
    ViT list sizes that they derive.
    """
    names = _argument_names(kind)
    if set(config) <= names:
        return config
    try:
        kind.from_config(dict(config))
    except (TypeError, ValueError) as error:
        if re.search("(Unrecognized|unexpected) keyword argument", str(error)):
            return {name: value for name, value in config.items() if name in names}
    return config


def _from_config(kind: type[keras.Layer], config: dict[str, Any]) -> keras.Layer:
    """As `kind.from_config`. What the constructor refuses is set afterwards, or must come out the same."""
    accepted = _accepted(kind, config)
    layer = kind.from_config(dict(accepted))
    for name in config.keys() - accepted.keys():
        if name == "dtype":
            layer.dtype_policy = keras.dtype_policies.get(config[name])
        elif name == "activity_regularizer":
            layer.activity_regularizer = keras.regularizers.get(config[name])
        elif name in ("name", "trainable"):
            setattr(layer, name, config[name])
        elif _saved(layer.get_config()[name]) != _saved(config[name]):
            raise TypeError(f"{kind.__name__} does not take the {name!r} of its config.")
    return layer


def _saved(value: Any) -> Any:
    return keras.saving.serialize_keras_object(value)


def config_of(layer: keras.Layer) -> dict[str, Any]:
    """The entries of the layer's config that its constructor takes."""
    with classes_in(layer):
        return layer.get_config() if has_graph(layer) else _accepted(type(layer), layer.get_config())


def unbuilt_copy(layer: keras.Layer, **changes: Any) -> keras.Layer:
    """A layer of the same config. Layers that the config holds are copied too, so nothing is shared."""

    def unshared(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: unshared(entry) for key, entry in value.items()}
        if isinstance(value, list):
            return [unshared(entry) for entry in value]
        return unbuilt_copy(value) if isinstance(value, keras.Layer) else value

    try:
        with classes_in(layer):
            copy = _from_config(type(layer), unshared(layer.get_config()) | changes)
    except (NotImplementedError, TypeError, ValueError) as error:
        raise ValueError(
            f"Expected layer {layer.name!r} to be rebuilt from its config, as saving it also needs; give "
            f"{type(layer).__name__} a get_config that returns the arguments of its __init__."
        ) from error
    copy.name = layer.name  # Keras leaves it out of the config of a layer that cannot take it.
    return copy


def copy_state(old: keras.Layer, new: keras.Layer) -> None:
    """Gives a built copy the weights and vocabularies of `old`, and freezes the same parts of it."""
    new.set_weights(old.get_weights())
    originals = dict(parts_of(old))
    for address, part in parts_of(new):
        if (original := originals.get(address)) is None:
            continue
        if part.trainable != original.trainable:
            part.trainable = original.trainable
        if hasattr(part, "load_assets"):
            with tempfile.TemporaryDirectory() as folder:
                original.save_assets(folder)
                part.load_assets(folder)
        if isinstance(part, keras.layers.Normalization) and part.weights:
            part.finalize_state()
