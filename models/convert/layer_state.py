"""What a layer is made of, and how to make it again with the same state."""

import inspect
import tempfile
from collections.abc import Iterator
from typing import Any

import keras

from bayesian_layers._compat.private import layers_of
from bayesian_layers._compat.sublayers import held_layers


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
    kinds = {type(part) for part in layers_of(layer, keras.Layer)}
    own = [kind for kind in kinds if not kind.__module__.startswith("keras.")]
    return keras.utils.CustomObjectScope({keras.saving.get_registered_name(kind): kind for kind in own})


def config_of(layer: keras.Layer) -> dict[str, Any]:
    """The layer's config, less any entries that Keras says its constructor does not take.

    The blocks of KerasHub's ViT list sizes that they derive. They are only ever saved as part of a backbone.
    """
    config = layer.get_config()
    kinds: tuple[Any, ...] = type(layer).__mro__
    named = {name for kind in kinds for name in inspect.signature(kind.__init__).parameters}
    if has_graph(layer) or set(config) <= named:
        return config
    try:
        with classes_in(layer):
            type(layer).from_config(dict(config))
    except (TypeError, ValueError) as error:
        if "Unrecognized keyword arguments" in str(error):
            return {name: value for name, value in config.items() if name in named}
    return config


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
            return type(layer).from_config(unshared(config_of(layer)) | changes)
    except (NotImplementedError, TypeError, ValueError) as error:
        raise ValueError(
            f"Expected layer {layer.name!r} to be rebuilt from its config, as saving it also needs; give "
            f"{type(layer).__name__} a get_config that returns its arguments."
        ) from error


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
