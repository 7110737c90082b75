"""Runs a copy of a block on made-up rows, to learn how it uses its layers and to check their exchange."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bayesian_layers._compat.private import layers_of
from bayesian_layers._compat.sublayers import first_call
from bayesian_layers._draws.noise import Draw
from bayesian_layers.layers.base import Layer
from bayesian_layers.models.convert.converted_block import BlockConfig, ConvertedBlock, first_and_named
from bayesian_layers.models.convert.layer_state import classes_in, copy_state, has_graph, is_block, parts_of

_ROWS = 3  # The first two are equal, which shows whether a tensor still leads with its rows.
_FREE_SIZES = (4, 32, 224)  # For axes of no fixed size; the first that the block takes is used.

Calls = list[tuple[keras.Layer, tf.Tensor]]


class NotConvertible(Exception):
    """The layers in a block cannot be exchanged. The message says why, for `Conversion.skipped`."""


@contextlib.contextmanager
def _failure_means(reason: str) -> Iterator[None]:
    """A block is the user's code, and can raise anything."""
    try:
        yield
    except NotConvertible:
        raise
    except Exception as error:
        raise NotConvertible(f"{reason} ({type(error).__name__})") from error


class DryRun:
    """One block, and a copy of it that gives the same outputs. The original is called, and never changed.

    Attributes:
        outputs: the block's, on the made-up rows.
    """

    def __init__(self, original: keras.Layer) -> None:
        self._kind = type(original).__name__
        with _failure_means(f"{self._kind} cannot be rebuilt from its config"), classes_in(original):
            self._block_config = BlockConfig.of(original)
            self.copy = self._block_config.make()
            self.copy.name = original.name
            copy_state(original, self.copy)
            copies = dict(parts_of(self.copy))
            self._addresses = {id(part): address for address, part in parts_of(original)}
            self._originals = {id(copies[address]): part for address, part in parts_of(original)}
        with _failure_means(f"{self._kind} could not be run on made-up inputs"):
            self._choose_inputs(original)
            with _watching([part for part in copies.values() if _is_leaf(part)]) as self._calls:
                self.outputs, expected = self._run(self.copy), self._run(original)
        if not _agree(self.outputs, expected):
            raise NotConvertible(f"{self._kind} gives other outputs when rebuilt from its config")

    def _choose_inputs(self, block: keras.Layer) -> None:
        first, named = first_and_named(block, *(first_call(block) or _call_as_built(block)))
        named.pop("training", None)
        batch = keras.tree.flatten(first)[0].shape[0]
        for size in _FREE_SIZES:
            made_up = functools.partial(_made_up, batch=batch, size=size, random=np.random.default_rng(0))
            self._first, self._named = keras.tree.map_structure(made_up, (first, named))
            with contextlib.suppress(Exception):
                self._run(block)
                return

    def _run(self, block: keras.Layer, *, training: bool = False) -> Any:
        with Draw(tf.constant(0), tf.constant(0), trial=True).active(), keras.StatelessScope():
            return self._call(block, training)

    def _call(self, block: keras.Layer, training: bool) -> Any:
        return block(self._first, **self._named, training=training)

    def layers_called(self, place: int | None) -> tuple[list[keras.Layer], bool]:
        """The original's layers in the order of their calls, up to the one that gives an output.

        The flag says whether one does, or whether the block's own code comes after them all.
        """
        outputs, layers = keras.tree.flatten(self.outputs), []
        output = outputs[place or 0] if place is not None or len(outputs) == 1 else None
        for layer, result in self._calls:
            layers.append(self._originals[id(layer)])
            if result is output:
                return layers, True
        return layers, False

    def obstacle(self, layer: keras.Layer) -> str | None:
        """Why one of the original's layers cannot be exchanged, if it cannot."""
        results = [result for part, result in self._calls if self._originals[id(part)] is layer]
        if not results:
            return f"{self._kind} does not call it as a layer in inference"
        if not all(map(_leads_with_rows, results)):
            return f"{self._kind} calls it on something that does not lead with the batch's rows"
        return None

    def exchanged(
        self,
        pairs: Sequence[tuple[keras.Layer, keras.Layer]],
        restore: Mapping[int, Callable[[tf.Tensor], tf.Tensor] | None],
    ) -> ConvertedBlock:
        """The copy with each `(original's layer, new layer)` exchanged, if it then still does the same.

        Args:
            restore: by the `id` of a layer that is meant to give something else now, the function that turns
                its new output into its old one; None if there is none.
        """
        replacements = {self._addresses[id(old)]: new for old, new in pairs}
        copies = dict(parts_of(self.copy))
        removed, added = [copies[address] for address in replacements], list(replacements.values())
        with _failure_means(f"{self._kind} fails with the new layers in it"):
            converted = ConvertedBlock(
                block=self.copy,
                block_config=self._block_config,
                replacements=replacements,
                name=self.copy.name,
            )
            with _watching(removed) as stale, _without_noise(added):
                found = keras.tree.flatten(self._run(self.copy))
        if stale:
            raise NotConvertible(f"{self._kind} keeps its layers where they cannot be exchanged")
        for place, (new, old) in enumerate(zip(found, keras.tree.flatten(self.outputs), strict=True)):
            steps, gives_it = self.layers_called(place)
            as_before = restore.get(id(steps[-1]), tf.identity) if gives_it else lambda values: values
            if as_before and not _agree(as_before(new), old):
                raise NotConvertible(f"{self._kind} gives other outputs with the new layers in it")
        return converted

    def has_training_noise(self) -> bool:
        """Whether the copy, in training, draws random numbers that are not those of a layer of ours."""
        with _failure_means(f"{self._kind} could not be run on made-up inputs"), keras.StatelessScope():
            results = []
            for _ in range(2):
                with Draw(tf.constant(0), tf.constant(0), trial=True).active():
                    results.append(self._call(self.copy, training=True))
        return not _agree(*results)


def _is_leaf(layer: keras.Layer) -> bool:
    return (not has_graph(layer) and not is_block(layer)) or type(layer) is keras.layers.MultiHeadAttention


def _call_as_built(model: keras.Layer) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Symbolic inputs for a model that has only been called on data. Keras keeps no dtypes, only shapes."""
    shapes = model.get_build_config()["input_shape"]
    return (keras.tree.map_shape_structure(lambda shape: keras.KerasTensor((None, *shape[1:])), shapes),), {}


def _made_up(value: Any, *, batch: int | None, size: int, random: np.random.Generator) -> Any:
    """Values from 0 to 2 in place of a symbolic tensor. Truncated, they also serve as ids and as masks."""
    if not isinstance(value, keras.KerasTensor):
        return value
    has_rows = len(value.shape) > 0 and value.shape[0] in (None, batch)
    shape = [length or size for length in value.shape]
    values = random.uniform(0, 2, [2, *shape[1:]] if has_rows else shape)
    if has_rows:
        values.reshape(2, -1)[:, 0] = 1.5  # No row is masked out whole.
        values = values[[0, 0, 1]]
    if value.dtype == "string":
        return tf.as_string(values.astype(int))
    return tf.cast(values if "float" in value.dtype else values.astype(int), value.dtype)


@contextlib.contextmanager
def _watching(layers: Sequence[keras.Layer]) -> Iterator[Calls]:
    """Collects these layers' outputs, through the one hook that Keras calls with them."""
    calls: Calls = []
    regularizers = [layer.activity_regularizer for layer in layers]

    def record(layer: keras.Layer, outputs: tf.Tensor) -> tf.Tensor:
        if tf.executing_eagerly():  # Keras also traces a block that has no `build`, to build it.
            calls.append((layer, outputs))
        return tf.zeros([])

    for layer in layers:
        layer.activity_regularizer = functools.partial(record, layer)
    try:
        yield calls
    finally:
        for layer, regularizer in zip(layers, regularizers, strict=True):
            layer.activity_regularizer = regularizer


@contextlib.contextmanager
def _without_noise(layers: Sequence[keras.Layer]) -> Iterator[None]:
    random = [part for layer in layers for part in layers_of(layer, Layer) if part.stochastic]
    for part in random:
        part.stochastic = False
    try:
        yield
    finally:
        for part in random:
            part.stochastic = True


def _leads_with_rows(values: tf.Tensor) -> bool:
    if not len(values.shape) or values.shape[0] % _ROWS:
        return False
    return _agree(*tf.split(values, _ROWS)[:2])


def _agree(first: Any, second: Any) -> bool:
    """Whether two structures of tensors are equal, up to the rounding of their dtype."""

    def agree(one: Any, other: Any) -> bool:
        if not (tf.is_tensor(one) and one.dtype.is_floating) or one.shape != other.shape:
            return np.array_equal(one, other)
        share = 3e-2 if one.dtype.size == 2 else 1e-3
        one, other = (
            np.nan_to_num(tf.cast(values, tf.float32), posinf=0, neginf=0) for values in (one, other)
        )
        return bool(np.abs(one - other).max(initial=0) <= share * np.abs(other).max(initial=0))

    return all(map(agree, keras.tree.flatten(first), keras.tree.flatten(second)))
