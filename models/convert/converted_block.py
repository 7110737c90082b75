"""A custom layer or subclassed model with some of its layers exchanged, in a form that can be saved."""

import copy
import dataclasses
import inspect
import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Self

import keras

from bayesian_layers._compat.sublayers import exchange
from bayesian_layers._config import register
from bayesian_layers.models.convert.layer_state import config_of, parts_of


@dataclasses.dataclass(frozen=True)
class BlockConfig:
    """Makes a block again as its author wrote it, with every layer in it built, and without calling it.

    Attributes:
        block: its class and config, as Keras saves them.
        builds: each layer's build config, by its address in the block.
    """

    block: dict[str, Any]
    builds: dict[str, Any]

    @classmethod
    def of(cls, block: keras.Layer) -> Self:
        saved = keras.saving.serialize_keras_object(block)
        saved = {key: value for key, value in saved.items() if key not in ("build_config", "compile_config")}
        saved["config"] = {key: saved["config"][key] for key in config_of(block)}
        builds = {address: config for address, part in parts_of(block) if (config := part.get_build_config())}
        # Through JSON, so that a block which could not be loaded fails now.
        return cls(*json.loads(json.dumps([saved, keras.saving.serialize_keras_object(builds)])))

    def make(self) -> keras.Layer:
        block = keras.saving.deserialize_keras_object(copy.deepcopy(self.block))
        builds = keras.saving.deserialize_keras_object(self.builds)
        for address, part in parts_of(block):
            has_build = type(part).build not in (keras.Layer.build, keras.Model.build)
            if has_build and not part.built and address in builds:
                part.build_from_config(builds[address])
        return block


@register
class ConvertedBlock(keras.Model):
    """Calls a `block` in which `convert` has exchanged layers.

    The block's own config would bring its original layers back. So this one also holds the new layers, by
    their addresses in the block, and exchanges them again when it is loaded.

    Args:
        block: made by `block_config`. It is changed in place.
        replacements: built layers, by the address of the layer that each one replaces.
    """

    def __init__(
        self,
        *,
        block: keras.Layer,
        block_config: BlockConfig,
        replacements: Mapping[str, keras.Layer],
        frozen: Collection[str] | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name, autocast=False)
        parts = dict(parts_of(block))
        for address, new in replacements.items():
            for holder in parts.values():
                exchange(holder, parts[address], new)
        if frozen is not None:
            for address, part in parts_of(block):
                part.trainable = address not in frozen
        self.block, self._block_config, self._addresses = block, block_config, tuple(replacements)
        self.supports_masking = self.built = True

    def call(
        self, inputs: Any, tensors: Any = None, options: Any = None, training: bool | None = None
    ) -> Any:
        """The block's further arguments come in two dicts, as Keras refuses one with tensors and others."""
        mode = {} if training is None else {"training": training}
        return self.block(inputs, **(tensors or {}), **(options or {}), **mode)

    def call_as_block(self, *args: Any, **kwargs: Any) -> Any:
        """Calls this layer with arguments that were meant for the block."""
        inputs, named = first_and_named(self.block, args, kwargs)
        groups: dict[str, Any] = {"training": named.pop("training")} if "training" in named else {}
        for name, value in named.items():
            has_tensors = any(isinstance(entry, keras.KerasTensor) for entry in keras.tree.flatten(value))
            groups.setdefault("tensors" if has_tensors else "options", {})[name] = value
        return self(inputs, **groups)

    def compute_output_spec(self, *args: Any, **kwargs: Any) -> Any:
        def unconnected(tensor: keras.KerasTensor | None) -> keras.KerasTensor | None:
            return None if tensor is None else keras.KerasTensor(tensor.shape, tensor.dtype)

        return keras.tree.map_structure(unconnected, self.call(*args, **kwargs))

    def compute_mask(self, inputs: Any, previous_mask: Any) -> None:
        """None, which leaves on the outputs whatever masks the block gave them."""

    def get_build_config(self) -> None:
        """None: it is built when it is made."""

    def get_config(self) -> dict[str, Any]:
        parts = dict(parts_of(self.block))
        return dataclasses.asdict(self._block_config) | {
            "name": self.name,
            "replacements": keras.saving.serialize_keras_object({at: parts[at] for at in self._addresses}),
            "frozen": [address for address, part in parts.items() if not part.trainable],
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        block_config = BlockConfig(config["block"], config["builds"])
        replacements = {
            at: keras.saving.deserialize_keras_object(saved) for at, saved in config["replacements"].items()
        }
        return cls(
            block=block_config.make(),
            block_config=block_config,
            replacements=replacements,
            frozen=set(config["frozen"]),
            name=config["name"],
        )


def first_and_named(
    block: keras.Layer, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """The first argument of a call of `block`, and all the others by name."""
    names = list(inspect.signature(block.call).parameters)
    named = dict(zip(names, args, strict=False)) | dict(kwargs)
    return named.pop(names[0]), named
