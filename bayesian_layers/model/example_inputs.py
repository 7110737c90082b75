"""Rows that cover a model's inputs, for checking an export where the user gives none.

A model holds no rows. What it knows of their ranges and categories is in the layers that read them.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bayesian_layers._compat.private import layers_of
from bayesian_layers.layers.base import FeatureLayer
from bayesian_layers.layers.deep_ensemble import networks_of
from bayesian_layers.tabular.embeddings import PiecewiseEncoder
from bayesian_layers.tabular.exposure import ExposureOffset

_ROWS, _MOST_ROWS = 64, 1024  # Of a table. The second is for one with many categories.
_LARGE_ROWS = 4  # Of images, sequences and texts.
_FREE_SIZES = (32, 256)  # The second is for a network whose kernels are too large for the first.
_TEXTS = ("will it rain today?", "Send 20 euros to Zoë, please.", "no", "the quick brown fox jumps over it")
_UNKNOWN = "(unknown)"
_LOOKUPS = (keras.layers.StringLookup, keras.layers.IntegerLookup, keras.layers.TextVectorization)


def example_inputs(model: Any, specs: Sequence[tf.TensorSpec]) -> Iterator[list[np.ndarray]]:
    """Guesses at rows that a `BayesianModel` takes, in the user's units, the likeliest first."""
    network = networks_of(model.network)[0]
    front = model._reader.signature.front  # The walk misses a backbone that another network used first.
    readers = [[*_readers(network, place), front] for place in range(len(specs))]
    rows = _row_count(network, specs)
    for size in _FREE_SIZES:
        generator, parts = np.random.default_rng(0), []
        for spec, layers in zip(specs, readers, strict=True):
            shape = (rows, *(known or size for known in spec.shape[1:]))
            guesses = (_for_layer(layer, network, spec, shape, generator) for layer in layers)
            known = next((guess for guess in guesses if guess is not None), None)
            parts.append(_of_type(spec.dtype, shape, generator) if known is None else known)
        for pooling in (stage.pooling for stage in model.stages if hasattr(stage, "pooling")):
            if pooling.by == "group":  # Every other row is in a group that has a bound.
                place, column = pooling.source
                groups = parts[place][::2, column] if parts[place].ndim > 1 else parts[place][::2]
                groups[...] = np.resize(np.array(pooling.names, groups.dtype), groups.shape)
        for place, (origin, scale) in model._reader.signature.origins.items():
            parts[place] = origin + scale * parts[place]
        yield [_typed(part, spec.dtype) for part, spec in zip(parts, specs, strict=True)]
    yield from list(plain_inputs(specs))[1:]


def plain_inputs(specs: Sequence[tf.TensorSpec]) -> Iterator[list[np.ndarray]]:
    """Guesses from the specs alone. Strings are first taken for text, and then for image files."""
    generator = np.random.default_rng(0)
    shapes = [(2, *(known or _FREE_SIZES[0] for known in spec.shape[1:])) for spec in specs]
    parts = [
        _typed(_of_type(s.dtype, shape, generator), s.dtype) for s, shape in zip(specs, shapes, strict=True)
    ]
    yield parts
    if any(spec.dtype == tf.string for spec in specs):
        file = tf.io.encode_jpeg(generator.integers(0, 256, (32, 32, 3), np.uint8)).numpy()
        yield [np.array([file] * p.size, object).reshape(p.shape) if p.dtype == object else p for p in parts]


def _row_count(network: keras.Layer, specs: Sequence[tf.TensorSpec]) -> int:
    layers = layers_of(network, keras.Layer)
    is_table = all(len(spec.shape) <= 2 and spec.shape[1:].is_fully_defined() for spec in specs)
    if not is_table or any(isinstance(layer, FeatureLayer) or hasattr(layer, "words") for layer in layers):
        return _LARGE_ROWS
    sizes = [len(values) + 1 for layer in layers for values in getattr(layer, "vocabularies", ())]
    return min(max(_ROWS, *sizes, 0), _MOST_ROWS)


def _readers(layer: keras.Layer, place: int) -> Iterator[keras.Layer]:
    """The layers that one of `layer`'s inputs reaches before it meets any weights."""
    yield layer
    if isinstance(inner := getattr(layer, "network", None), keras.Layer):  # A posterior over a network.
        yield from _readers(inner, place)
    elif isinstance(layer, keras.Function):
        reached = list(layer.inputs[place : place + 1])
        for step in (step for step in layer.layers if not isinstance(step, keras.layers.InputLayer)):
            for position, tensor in enumerate(keras.tree.flatten(step.input)):
                if any(tensor is one for one in reached):
                    yield from _readers(step, position)
                    reached += [] if step.weights else keras.tree.flatten(step.output)
    elif isinstance(layer, keras.Model):
        for step in layer.layers:
            yield from _readers(step, place)
            if step.weights:
                break


def _for_layer(
    layer: Any, network: keras.Layer, spec: tf.TensorSpec, shape: tuple[int, ...], generator: Any
) -> np.ndarray | None:
    """Values that suit a layer which reads the input. None if the layer tells nothing."""
    if isinstance(layer, _LOOKUPS):
        values = layer.get_vocabulary(include_special_tokens=False)
        takes_unknown = spec.dtype == tf.string and getattr(layer, "num_oov_indices", 1)
        is_alike = values and isinstance(values[0], str) == (spec.dtype == tf.string)
        return _each(values + [_UNKNOWN] * bool(takes_unknown), shape, generator) if is_alike else None
    if spec.dtype == tf.string:
        vocabularies = getattr(layer, "vocabularies", ())
        if not vocabularies or shape[1:] != (len(vocabularies),):
            return None
        return np.stack([_each([*values, _UNKNOWN], shape[:1], generator) for values in vocabularies], 1)
    if count := next(filter(None, (getattr(layer, n, 0) for n in ("input_dim", "num_tokens", "words"))), 0):
        longest = getattr(layer, "positions", None) if spec.shape[-1] is None else None
        return generator.integers(0, count, shape)[..., :longest]
    if hasattr(layer, "pixel_max"):
        return generator.uniform(0, layer.pixel_max, shape)
    if hasattr(layer, "vocabularies") and len(shape) == 2:
        return _table_numbers(layer, network, shape, generator)
    if (scaling := _scaling(layer)) is not None and all(_fits(np.shape(part), shape) for part in scaling):
        return scaling[0] + scaling[1] * _standard(shape, generator)
    return None


def _scaling(layer: Any) -> tuple[np.ndarray, np.ndarray] | None:
    """The centre and the spread of the values that a layer brings near 0 and 1."""
    if isinstance(layer, keras.layers.Normalization) and layer.built and not layer.invert:
        return np.asarray(layer.mean, np.float64), np.sqrt(np.asarray(layer.variance, np.float64))
    if isinstance(layer, keras.layers.Rescaling) and np.all(layer.scale):
        return -np.divide(layer.offset, layer.scale), np.divide(1, layer.scale)
    if isinstance(layer, keras.layers.Discretization) and layer.bin_boundaries:
        return np.mean(layer.bin_boundaries), np.std(layer.bin_boundaries)
    if (own := getattr(layer, "input_scaling", None)) is not None and own.built:  # A Gaussian process.
        return own.origin_parts.numpy().sum(0, np.float64), np.exp(own.log_scale.numpy())
    return None


def _fits(part: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    return len(part) <= len(shape) and all(a in (1, b) for a, b in zip(part[::-1], shape[::-1], strict=False))


def _table_numbers(layer: Any, network: keras.Layer, shape: tuple[int, ...], generator: Any) -> Any:
    """Each column across its bins or its deviations, with a gap now and then."""
    binned = [encoder.numbers for encoder in layers_of(network, PiecewiseEncoder)]
    if len(getattr(layer, "mean", ())) == shape[1]:
        values = np.array(list(layer.mean)) + np.array(list(layer.scale)) * generator.normal(size=shape)
    elif binned and len(binned[0]) >= shape[1]:
        edges = [np.array(list(number["edges"])) for number in list(binned[0])[: shape[1]]]
        values = np.stack([_across(own, shape[0], generator) for own in edges], 1)
    else:
        return None
    for offset in layers_of(network, ExposureOffset):
        values[:, offset.column] = offset.typical * generator.uniform(0, 2, shape[0]).round(1)
    return np.where(generator.random(shape) < 0.03, np.nan, values)


def _across(edges: np.ndarray, rows: int, generator: Any) -> np.ndarray:
    values = np.interp(generator.permutation(np.linspace(0, len(edges) - 1, rows)), range(len(edges)), edges)
    return np.round(values) if (edges % 1 == 0).all() else values  # Such as dates, which are whole days.


def _each(values: Sequence[Any], shape: tuple[int, ...], generator: Any) -> np.ndarray:
    """As many of the values as there is room for, in a random order."""
    choices = generator.permutation(np.array(values, object if isinstance(values[0], str) else None))
    return generator.permutation(np.resize(choices, math.prod(shape))).reshape(shape)


def _standard(shape: tuple[int, ...], generator: Any) -> np.ndarray:
    """From 0 to 1, as pixels are; but for images, every other row is standard Normal."""
    values = generator.random(shape)
    if len(shape) < 4:
        values[1::2] = generator.normal(size=values[1::2].shape)
    return values


def _of_type(dtype: tf.DType, shape: tuple[int, ...], generator: Any) -> np.ndarray:
    if dtype == tf.string:
        return _each(_TEXTS, shape, generator)
    if dtype.is_floating:
        return _standard(shape, generator)
    return generator.integers(0, 256 if dtype == tf.uint8 else 2, shape)


def _typed(values: np.ndarray, dtype: tf.DType) -> np.ndarray:
    if dtype == tf.string:
        return np.frompyfunc(tf.compat.as_bytes, 1, 1)(values)
    return values.astype(dtype.as_numpy_dtype)
