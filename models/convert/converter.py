"""Chooses the replacement for each layer of a trained model that is being converted."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import numpy as np

from bayesian_layers._compat.private import layers_of
from bayesian_layers.layers import MCDropout
from bayesian_layers.layers.cells import RandomCell
from bayesian_layers.layers.dropout_cells import DropoutCell
from bayesian_layers.layers.maps import MAPS
from bayesian_layers.models.convert.dry_run import NotConvertible
from bayesian_layers.models.convert.graph import rebuild
from bayesian_layers.models.convert.inventory import Inventory
from bayesian_layers.models.convert.layer_state import (
    children,
    copy_state,
    has_graph,
    is_block,
    is_ours,
    unbuilt_copy,
)
from bayesian_layers.models.convert.output_layers import ELEMENTWISE, ModelOutput, outputs_of
from bayesian_layers.models.convert.replacements import (
    CONVERTIBLE,
    LINEAR,
    RANKS,
    RECURRENT,
    SPATIAL_DROPOUTS,
    dropout_left_on,
    replacement_for,
)
from bayesian_layers.models.convert.weights import adopt_weights, own_weights, unwrapped
from bayesian_layers.models.factories.standard import LoRAFactory
from bayesian_layers.models.factory import LayerFactory

_TRAINING_ONLY = "the dropout inside it acts in training only"
_DROPOUTS = (keras.layers.Dropout, keras.layers.GaussianDropout, keras.layers.AlphaDropout)
# Their configs do not rebuild them (a function, a fitted vocabulary), and training does not change them.
_SHARED = (
    keras.layers.Lambda,
    keras.layers.IntegerLookup,
    keras.layers.StringLookup,
    keras.layers.TextVectorization,
)


def _has_dropout(layer: keras.Layer) -> bool:
    """Whether any built-in dropout acts in it: a layer, or an option of attention or of a recurrent cell."""
    parts = [part for part in layers_of(layer, keras.Layer) if not isinstance(part, DropoutCell)]
    rates = [part.rate for part in parts if isinstance(part, _DROPOUTS)]
    rates += [getattr(part, name, 0) for part in parts for name in ("dropout", "recurrent_dropout")]
    return any(isinstance(rate, float) and rate > 0 for rate in rates)


def _no_replacement(layer: keras.Layer) -> str:
    return f"the method has no form of {type(layer).__name__}"


@dataclasses.dataclass
class Changes:
    """What has been decided: the notes by path, and the `(old, new)` layers whose weights must move."""

    changed: dict[str, str] = dataclasses.field(default_factory=dict)
    skipped: dict[str, str] = dataclasses.field(default_factory=dict)
    converted: bool = False
    copies: list[tuple[keras.Layer, keras.Layer]] = dataclasses.field(default_factory=list)
    adoptions: list[tuple[keras.Layer, keras.Layer]] = dataclasses.field(default_factory=list)

    def add(self, other: "Changes") -> None:
        self.changed |= other.changed
        self.skipped |= other.skipped
        self.converted |= other.converted
        self.adoptions += other.adoptions

    def copy_weights(self, factor_spread: float) -> None:
        """Fills the new layers, once they are built."""
        for old, new in self.copies:
            copy_state(old, new)
        for old, new in self.adoptions:
            adopt_weights(old, new, factor_spread=factor_spread)


class Converter:
    """Decides each layer's replacement, and notes it in `changes`."""

    def __init__(
        self,
        model: keras.Model,
        factory: LayerFactory,
        names: Iterable[str] | None,
        logits: bool | Iterable[str] | None,
    ) -> None:
        self.changes = Changes()
        self._model, self._factory, self._inventory = model, factory, Inventory(model)
        names = [names] if isinstance(names, str) else names
        self._named = None if names is None else self._inventory.named(names)

        # What the method changes is read off the layers that it makes.
        hidden, head = factory.dense(1), factory.head(1)
        self._swaps_hidden = type(hidden) is not keras.layers.Dense
        self._swaps_head = type(head) is not type(unwrapped(hidden))
        self._drops = isinstance(factory.dropout(), MCDropout)
        self._adapts = isinstance(factory, LoRAFactory)

        self._outputs = outputs_of(model, logits, self._inventory)
        self._activations_to_remove = {id(output.activation_layer) for output in self._outputs}
        self._heads = {id(_last_map(output) if self._adapts else output.head) for output in self._outputs}
        for output in self._outputs if self._swaps_head else ():
            if type(output.head) is not keras.layers.Dense:
                raise ValueError(
                    f"Expected {model.name!r} to end in a Dense layer, for the method's head to replace; "
                    f"its output {output.name!r} ends in {type(output.head).__name__}. Add pooling and a "
                    "Dense layer first."
                )
        self._after_dropout = self._places_for_dropout() if self._drops else set()

    def network(self) -> keras.Model:
        """The model with its layers replaced. Their weights are yet to be copied."""
        if has_graph(self._model):
            network = rebuild(self._model, self.replace)
        else:
            self._converted(self._model)  # It has no form, but weights of its own are listed.
            network = self._entered(self._model) or self._inventory.dry_run(self._model).copy
        for output in self._outputs:
            if output.activates_in_code:
                self._skip(output.head, "its own code turns the logits into probabilities; remove that step")
        return network

    def _places_for_dropout(self) -> set[int]:
        places = []
        if self._named is not None:
            places = [
                one for one in self._inventory.layers if isinstance(one, LINEAR) and id(one) in self._named
            ]
        for output in self._outputs if self._named is None else ():
            if not any(map(self._has_dropout_to_leave_on, output.steps)):
                own = [step for step in output.steps if isinstance(step, LINEAR)]
                places += [step for step in own[1:] if isinstance(step, keras.layers.Dense)] + own[-1:]
        return {id(step) for step in places if not self._inventory.obstacle(step)}

    def _has_dropout_to_leave_on(self, step: keras.Operation) -> bool:
        kinds = (keras.layers.Dropout, keras.layers.Bidirectional, *RECURRENT)
        return isinstance(step, kinds) and _has_dropout(step) and not self._dropout_obstacle(step)

    def _dropout_obstacle(self, layer: keras.Layer) -> str | None:
        """The reason why a layer's dropout cannot be left on, or None if it can."""
        if type(layer) in (keras.layers.Dropout, *SPATIAL_DROPOUTS):
            if set((layer.noise_shape or ())[1:]) == {1}:
                return "it drops whole branches (stochastic depth)"
            return self._inventory.obstacle(layer) if layer.rate else "its rate is 0"
        if isinstance(layer, _DROPOUTS):
            return _no_replacement(layer)
        return _TRAINING_ONLY if dropout_left_on(layer) is None else self._inventory.obstacle(layer)

    def _kernel_obstacle(self, layer: keras.Layer) -> str | None:
        """The reason why a layer with kernels cannot be converted, or None if it can."""
        if type(layer) not in CONVERTIBLE:
            return _no_replacement(layer)
        if any(
            getattr(p, "lora_enabled", False) or p.quantization_mode for p in layers_of(layer, keras.Layer)
        ):
            return "it is quantized or has LoRA"
        if not layer.trainable and self._named is None and not self._adapts:
            return "it is frozen"
        return self._inventory.obstacle(layer)

    def replace(self, layer: keras.Layer) -> list[keras.Layer]:
        """The layers that take the place of a step of a graph, in order."""
        new = self._converted(layer) or (self._entered(layer) if is_block(layer) else None)
        if not is_block(layer):
            self._note_training_noise(layer)
        return self._after_any_dropout(layer, new or self._copied(layer))

    def _after_any_dropout(self, layer: keras.Layer, new: keras.Layer) -> list[keras.Layer]:
        if id(layer) in self._activations_to_remove:
            self._note(layer, "now gives logits")
        if id(layer) not in self._after_dropout:
            return [new]
        by_channel = isinstance(layer, tuple(RANKS))
        layout = {"data_format": layer.data_format} if by_channel else {}
        dropout = self._factory.dropout(by_channel=by_channel, name=f"{layer.name}_dropout", **layout)
        self._note(layer, f"MCDropout({dropout.rate}) in front", converted=True)
        return [dropout, new]

    def _is_chosen(self, layer: keras.Layer) -> bool:
        return self._named is None or id(layer) in self._named or (self._adapts and id(layer) in self._heads)

    def _converted(self, layer: keras.Layer) -> keras.Layer | None:
        """The method's form of `layer`, or None if it is to be copied or entered."""
        if id(layer) in self._heads and self._swaps_head:
            return self._new_head(layer)
        if not self._is_chosen(layer):
            return None
        new = self._with_new_kernels(layer) if self._swaps_hidden else None
        if self._drops and new is not None and _has_dropout(layer):
            self._skip(layer, _TRAINING_ONLY)
        elif self._drops and new is None and not is_block(layer):
            new = self._with_dropout_on(layer)
        if new is not None:
            cells = [*layers_of(new, RandomCell), *layers_of(new, DropoutCell)]
            cell = f" of {type(cells[0]).__name__}" if cells else ""
            self._note(layer, f"{type(layer).__name__} -> {type(new).__name__}{cell}", converted=True)
        return new

    def _with_new_kernels(self, layer: keras.Layer) -> keras.Layer | None:
        is_whole = not is_block(layer) or type(layer) in CONVERTIBLE
        if not any(len(weight.shape) > 1 for weight in (layer.weights if is_whole else own_weights(layer))):
            return None
        options = self._as_logits(layer) | (
            {"rank": None} if self._adapts and id(layer) in self._heads else {}
        )
        obstacle = self._kernel_obstacle(layer)
        if obstacle is None and (new := replacement_for(layer, self._factory, **options)) is not None:
            self.changes.adoptions.append((layer, new))
            return new
        if not is_block(layer):
            self._skip(layer, obstacle or _no_replacement(layer))
        elif not is_whole:
            self._skip(layer, f"{_no_replacement(layer)}'s own weights")
        return None

    def _with_dropout_on(self, layer: keras.Layer) -> keras.Layer | None:
        is_step = isinstance(layer, keras.layers.Dropout) and not self._inventory.is_in_block(layer)
        if not is_step and not _has_dropout(layer):
            return None
        if obstacle := self._dropout_obstacle(layer):
            self.changes.skipped[self._inventory.path(layer)] = obstacle
            return None
        self.changes.copies.append((layer, new := dropout_left_on(layer)))
        return new

    def _new_head(self, layer: keras.Layer) -> keras.Layer:
        if id(layer) not in self._activations_to_remove and layer.activation is not keras.activations.linear:
            raise ValueError(
                f"Expected a last layer with no activation, or a softmax or sigmoid to remove; "
                f"{layer.name!r} has {layer.get_config()['activation']}. Move it into a layer of its own."
            )
        new = self._factory.head(layer.units, name=layer.name, dtype="float32")
        self._note(layer, f"Dense -> {type(new).__name__}, untrained", converted=True)
        return new

    def _as_logits(self, layer: keras.Layer) -> dict[str, Any]:
        return {"activation": "linear"} if id(layer) in self._activations_to_remove else {}

    def _copied(self, layer: keras.Layer) -> keras.Layer:
        if id(layer) in self._activations_to_remove and isinstance(layer, ELEMENTWISE):
            return keras.layers.Identity(name=layer.name, dtype=layer.dtype_policy.name)
        has_vocabulary = any(hasattr(part, "save_assets") for part in layers_of(layer, keras.Layer))
        if isinstance(layer, _SHARED) or (has_vocabulary and not layer.weights):
            return layer
        self.changes.copies.append((layer, new := unbuilt_copy(layer, **self._as_logits(layer))))
        return new

    def _entered(self, block: keras.Layer) -> keras.Layer | None:
        """A copy of `block` with layers exchanged in it, or None if there are none or that fails."""
        converted = None
        with self._apart() as inside:
            pairs = list(self._exchanges(block, set()))
        try:
            # Keras does not save which layers of a block are frozen, and a `ConvertedBlock` does.
            if pairs or (self._adapts and block.weights):
                inside.copy_weights(0.0)
                converted = self._inventory.dry_run(block).exchanged(pairs, self._restorers())
        except NotConvertible as error:
            has_head = any(id(part) in self._heads for part in layers_of(block, keras.Layer))
            if block is self._model or (has_head and self._swaps_head):
                raise
            self.changes.skipped |= inside.skipped | dict.fromkeys(inside.changed, str(error))
            return None
        self.changes.add(inside)
        if not inside.skipped:
            self._note_training_noise(block)
        return converted

    @contextlib.contextmanager
    def _apart(self) -> Iterator[Changes]:
        """Collects changes that may yet be given up."""
        before, self.changes = self.changes, Changes()
        try:
            yield self.changes
        finally:
            self.changes = before

    def _exchanges(self, holder: keras.Layer, seen: set[int]) -> Iterator[tuple[keras.Layer, keras.Layer]]:
        """Each layer in a block that changes, with its built replacement."""
        for _, layer in children(holder):
            if id(layer) in seen:
                continue
            seen.add(id(layer))
            if has_graph(layer):
                yield from self._rebuilt(layer)
            elif (new := self._converted(layer)) or id(
                layer
            ) in self._activations_to_remove | self._after_dropout:
                yield layer, _built_like(layer, self._after_any_dropout(layer, new or self._copied(layer)))
            elif is_block(layer):
                yield from self._exchanges(layer, seen)

    def _rebuilt(self, model: keras.Model) -> Iterator[tuple[keras.Layer, keras.Layer]]:
        if not getattr(model, "outputs", None):
            if any(_has_dropout(layer) if self._drops else layer.weights for layer in model.layers):
                self._skip(model, "its inputs are not known")
            return
        with self._apart() as inside:
            new = rebuild(model, self.replace)
        self.changes.add(inside)
        if inside.changed:
            self.changes.copies += inside.copies
            yield model, new

    def _restorers(self) -> dict[int, Callable[[Any], Any] | None]:
        """For the layers at the ends, what turns their new outputs back into the old ones."""
        if self._swaps_head:
            return {
                id(step): None
                for output in self._outputs
                for step in output.steps[output.steps.index(output.head) :]
            }
        activations = [
            output.activation_layer for output in self._outputs if output.activation_layer is not None
        ]
        return {id(layer): getattr(layer, "activation", layer.call) for layer in activations}

    def _note_training_noise(self, layer: keras.Layer) -> None:
        """Lists a custom layer that calls `keras.random.dropout`, say, from its own code."""
        is_custom = not is_ours(layer) and not type(layer).__module__.startswith("keras.")
        is_noted = self._inventory.path(layer) in self.changes.skipped
        if self._drops and is_custom and self._is_chosen(layer) and not is_noted:
            try:
                if self._inventory.dry_run(layer).has_training_noise():
                    self._skip(layer, "the noise in its own code acts in training only")
            except NotConvertible as error:
                self._skip(layer, f"any dropout in its own code stays off: {error}")

    def _skip(self, layer: keras.Layer, reason: str) -> None:
        self.changes.skipped.setdefault(self._inventory.path(layer), reason)

    def _note(self, layer: keras.Layer, note: str, *, converted: bool = False) -> None:
        path, changed = self._inventory.path(layer), self.changes.changed
        changed[path] = f"{changed[path]}; {note}" if path in changed else note
        self.changes.converted |= converted


def _last_map(output: ModelOutput) -> keras.Layer | None:
    """The last layer with weights on the way to an output, if it is a linear one."""
    last = next((s for s in reversed(output.steps) if isinstance(s, keras.Layer) and own_weights(s)), None)
    return last if type(last) in MAPS else None


def _built_like(old: keras.Layer, links: list[keras.Layer]) -> keras.Layer:
    """One layer that runs `links` in turn, built for the inputs of `old`."""
    config = old.get_build_config()
    if len(links) == 1:
        links[0].build_from_config(config)
        return links[0]
    shape, free = config["input_shape"], np.full(len(config["input_shape"]), None)
    channels = 1 if getattr(old, "data_format", None) == "channels_first" else -1
    free[channels] = shape[channels]
    return keras.Sequential([keras.Input(tuple(free[1:]), dtype=old.compute_dtype), *links], name=old.name)
