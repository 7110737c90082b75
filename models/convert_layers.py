"""Chooses the replacement for each layer of a trained model that is being converted."""

from collections.abc import Iterable
from typing import Any

import keras
import numpy as np

from bayesian_layers._compat.private import layers_of
from bayesian_layers.layers import MCDropout
from bayesian_layers.layers.cells import RandomCell
from bayesian_layers.layers.linear import arguments_of
from bayesian_layers.layers.maps import MAPS
from bayesian_layers.models.convert_ends import ELEMENTWISE, End, ends_of
from bayesian_layers.models.convert_graph import steps
from bayesian_layers.models.convert_weights import adopt_weights, norm_upper_bound, unwrapped
from bayesian_layers.models.factory import LayerFactory, layer_factory

_RANKS = {keras.layers.Conv1D: 1, keras.layers.Conv2D: 2, keras.layers.Conv3D: 3}
_LINEAR = (keras.layers.Dense, *_RANKS)
_SPATIAL_DROPOUTS = (
    keras.layers.SpatialDropout1D,
    keras.layers.SpatialDropout2D,
    keras.layers.SpatialDropout3D,
)
_CELLS = (keras.layers.LSTMCell, keras.layers.GRUCell)
_RECURRENT = (keras.layers.RNN, keras.layers.LSTM, keras.layers.GRU)
_RNN_OPTIONS = (
    "return_sequences",
    "return_state",
    "go_backwards",
    "unroll",
    "zero_output_for_mask",
    "name",
    "activity_regularizer",
)
_CONVERTIBLE = (
    *MAPS,
    keras.layers.SeparableConv1D,
    keras.layers.SeparableConv2D,
    keras.layers.MultiHeadAttention,
    keras.layers.Bidirectional,
    *_RECURRENT,
)
# Their configs do not rebuild them (a function, a fitted vocabulary), and training does not change them.
_SHARED = (
    keras.layers.Lambda,
    keras.layers.IntegerLookup,
    keras.layers.StringLookup,
    keras.layers.TextVectorization,
)


def _has_dropout_inside(layer: keras.Layer) -> bool:
    """In a custom block, in attention or in a recurrent cell, where no `MCDropout` can take its place."""
    cells = [cell for kind in (*_CELLS, keras.layers.SimpleRNNCell) for cell in layers_of(layer, kind)]
    rates = [part.rate for part in layers_of(layer, keras.layers.Dropout) if part is not layer]
    return any(rates) or any(cell.dropout or cell.recurrent_dropout for cell in cells)


def _no_form(layer: keras.Layer) -> str:
    return f"the method has no form of {type(layer).__name__}"


def _copy(layer: keras.Layer, **changes: Any) -> keras.Layer:
    try:
        return type(layer).from_config(layer.get_config() | changes)
    except (NotImplementedError, TypeError, ValueError) as error:
        raise ValueError(
            f"Expected layer {layer.name!r} to be rebuilt from its config, as saving it also needs; give "
            f"{type(layer).__name__} a get_config that returns its arguments."
        ) from error


class Converter:
    """Decides each layer's replacement, notes what it did, and afterwards moves the weights over."""

    def __init__(
        self,
        model: keras.Model,
        factory: LayerFactory,
        names: Iterable[str] | None,
        logits: bool | Iterable[str],
    ) -> None:
        self.changed: dict[str, str] = {}
        self.skipped: dict[str, str] = {}
        self.converted = False
        self._factory = factory
        self._copies: list[tuple[keras.Layer, keras.Layer]] = []
        self._adoptions: list[tuple[keras.Layer, keras.Layer]] = []
        self._steps = list(steps(model))
        self._paths = {id(step): path for path, step in self._steps}
        self._named = None if names is None else self._resolve([names] if isinstance(names, str) else names)

        # What the method changes is read off the layers that it makes.
        hidden, head = factory.dense(1), factory.head(1)
        self._swaps_hidden = type(hidden) is not keras.layers.Dense
        self._swaps_head = type(head) is not type(unwrapped(hidden))
        self._drops = isinstance(factory.dropout(), MCDropout)

        ends = ends_of(model, logits)
        self._squashes = {id(end.squash) for end in ends}
        self._heads = {id(end.head) for end in ends}
        for end in ends if self._swaps_head else ():
            if type(end.head) is not keras.layers.Dense:
                raise ValueError(
                    f"Expected {model.name!r} to end in a Dense layer, for the method's head to replace; "
                    f"its output {end.name!r} ends in {type(end.head).__name__}. Add pooling and a Dense "
                    "layer first."
                )
        self._after_dropout = self._places_for_dropout(ends) if self._drops else set()

    def _resolve(self, names: Iterable[str]) -> set[int]:
        chosen = set()
        for name in names:
            found = {id(step) for path, step in self._steps if f"/{name}/" in f"/{path}/"}
            if not found:
                known = ", ".join(path for path, step in self._steps if isinstance(step, _LINEAR))
                raise ValueError(
                    f"Expected names of the model's layers, such as {known[-200:]}; got {name!r}."
                )
            chosen |= found
        return chosen

    def _places_for_dropout(self, ends: list[End]) -> set[int]:
        order = [step for _, step in self._steps]
        linear = [step for step in order if isinstance(step, _LINEAR)]
        if self._named is not None:
            return {id(step) for step in linear} & self._named
        places = []
        for end in ends:
            if not any(isinstance(s, keras.layers.Dropout) and not self._obstacle(s) for s in end.route):
                own = [step for step in end.route if isinstance(step, _LINEAR)]
                places += [step for step in own[1:] if isinstance(step, keras.layers.Dense)] + own[-1:]
        return {id(step) for step in places}

    def _obstacle(self, layer: keras.Layer) -> str | None:
        """The reason why a layer cannot be converted, or None if it can."""
        if type(layer) in (keras.layers.Dropout, *_SPATIAL_DROPOUTS):
            if set((layer.noise_shape or ())[1:]) == {1}:
                return "it drops whole branches (stochastic depth)"
            return None if layer.rate else "its rate is 0"
        if type(layer) not in _CONVERTIBLE:
            return _no_form(layer)
        if any(
            getattr(p, "lora_enabled", False) or p.quantization_mode for p in layers_of(layer, keras.Layer)
        ):
            return "it is quantized or has LoRA"
        if not layer.trainable and self._named is None:
            return "it is frozen"
        return None

    def replace(self, layer: keras.Layer) -> list[keras.Layer]:
        """The layers that take the place of `layer`, in order."""
        changes = {"activation": "linear"} if id(layer) in self._squashes else {}
        links = [self._converted(layer, changes) or self._copied(layer, changes)]
        if changes:
            self._note(layer, "now gives logits")
        if id(layer) in self._after_dropout:
            by_channel = isinstance(layer, tuple(_RANKS))
            layout = {"data_format": layer.data_format} if by_channel else {}
            links.insert(
                0, self._factory.dropout(by_channel=by_channel, name=f"{layer.name}_dropout", **layout)
            )
            self._note(layer, f"MCDropout({links[0].rate}) in front", converted=True)
        return links

    def _converted(self, layer: keras.Layer, changes: dict[str, str]) -> keras.Layer | None:
        """The method's form of `layer`, or None if it is to be copied."""
        if id(layer) in self._heads and self._swaps_head:
            return self._new_head(layer, changes)
        is_dropout = isinstance(layer, keras.layers.Dropout)
        has_kernel = any(len(weight.shape) > 1 for weight in layer.weights)
        wanted = self._drops if is_dropout else self._swaps_hidden and has_kernel
        if self._named is not None and id(layer) not in self._named:
            return None
        path = self._paths[id(layer)]
        if self._drops and _has_dropout_inside(layer):
            self.skipped[path] = "the dropout inside it acts in training only"
        if not wanted:
            return None
        if obstacle := self._obstacle(layer):
            self.skipped.setdefault(path, obstacle)
            return None
        new = self._new_dropout(layer) if is_dropout else self._new_form(layer, changes)
        if new is None:
            self.skipped.setdefault(path, _no_form(layer))
            return None
        if not is_dropout:
            self._adoptions.append((layer, new))
        cells = "".join(f" of {type(cell).__name__}" for cell in layers_of(new, RandomCell)[:1])
        self._note(layer, f"{type(layer).__name__} -> {type(new).__name__}{cells}", converted=True)
        return new

    def _new_head(self, layer: keras.Layer, changes: dict[str, str]) -> keras.Layer:
        if not changes and layer.activation is not keras.activations.linear:
            raise ValueError(
                f"Expected a last layer with no activation, or a softmax or sigmoid to remove; "
                f"{layer.name!r} has {layer.get_config()['activation']}. Move it into a layer of its own."
            )
        new = self._factory.head(layer.units, name=layer.name, dtype="float32")
        self._note(layer, f"Dense -> {type(new).__name__}, untrained", converted=True)
        return new

    def _new_dropout(self, layer: keras.Layer) -> keras.Layer:
        shape = (
            {"by_channel": True, "data_format": getattr(layer, "data_format", "channels_last")}
            if isinstance(layer, _SPATIAL_DROPOUTS)
            else {"noise_shape": layer.noise_shape}
        )
        return MCDropout(layer.rate, seed=layer.seed, name=layer.name, dtype=layer.dtype_policy, **shape)

    def _new_form(self, layer: keras.Layer, changes: dict[str, str]) -> keras.Layer | None:
        """The method's form of a layer with kernels, not yet built; None if it has none."""
        if type(layer) is keras.layers.Bidirectional:
            forward, backward = (
                self._new_recurrent(one) for one in (layer.forward_layer, layer.backward_layer)
            )
            if forward is None or backward is None:
                return None
            options = {"backward_layer": backward, "name": layer.name, "dtype": layer.dtype_policy}
            return keras.layers.Bidirectional(forward, layer.merge_mode, **options)
        if type(layer) in _RECURRENT:
            return self._new_recurrent(layer)
        factory, kind = self._factory, type(layer)
        if (bound := getattr(factory, "spectral_bound", None)) and kind in MAPS:
            factory = layer_factory(
                factory, spectral_bound=max(bound, norm_upper_bound(np.asarray(layer.kernel)))
            )
        arguments: dict[str, Any] = arguments_of(layer) | {"trainable": True, **changes}
        if kind in _LINEAR:
            new = factory.conv(_RANKS[kind], **arguments) if kind in _RANKS else factory.dense(**arguments)
        elif type(new := factory.layer(kind, **arguments)) is kind:
            return None
        new.name = layer.name
        return new

    def _new_recurrent(self, layer: keras.Layer) -> keras.Layer | None:
        if type(layer) not in _RECURRENT or (kind := type(layer.cell)) not in _CELLS:
            return None
        cell = self._factory.layer(kind, **arguments_of(layer.cell) | {"trainable": True})
        options = {name: getattr(layer, name) for name in _RNN_OPTIONS}
        return None if type(cell) is kind else keras.layers.RNN(cell, dtype=layer.dtype_policy, **options)

    def _copied(self, layer: keras.Layer, changes: dict[str, str]) -> keras.Layer:
        if changes and isinstance(layer, ELEMENTWISE):
            return keras.layers.Identity(name=layer.name, dtype=layer.dtype_policy.name)
        if isinstance(layer, _SHARED):
            return layer
        self._copies.append((layer, _copy(layer, **changes)))
        return self._copies[-1][1]

    def _note(self, layer: keras.Layer, note: str, *, converted: bool = False) -> None:
        path = self._paths[id(layer)]
        self.changed[path] = f"{self.changed[path]}; {note}" if path in self.changed else note
        self.converted |= converted

    def copy_weights(self, factor_spread: float) -> None:
        """Fills the new layers, once they are built."""
        for old, new in self._copies:
            new.set_weights(old.get_weights())
            if isinstance(new, keras.layers.Normalization) and new.weights:
                new.finalize_state()
        for old, new in self._adoptions:
            adopt_weights(old, new, factor_spread=factor_spread)
