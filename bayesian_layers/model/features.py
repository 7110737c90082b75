"""Reads a network's hidden layers during a draw, for what measures distance from the training rows.

It wraps the layers' calls, so it serves Sequential, functional, subclassed and nested networks alike.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from bayesian_layers._compat.keras_calls import calls_replaced
from bayesian_layers._compat.private import keras_mask
from bayesian_layers._draws.noise import Draw, current_draw
from bayesian_layers._draws.stock_layers import own_layers
from bayesian_layers.layers.base import FeatureLayer

_MOST_UNITS = 1024  # Of one hidden layer. Stored stages rest on this, and on the order of `Draw.hidden`.


def recording(networks: Sequence[keras.Layer]) -> contextlib.AbstractContextManager[None]:
    """Within it, a draw that is being traced keeps its `hidden` layers and its `features`."""
    wrappers: dict[int, tuple[keras.Layer, Callable[..., Any]]] = {}
    for network in networks:
        for layer in filter(_has_kernel, own_layers(network)):
            wrappers[id(layer)] = layer, functools.partial(_keep_hidden, layer.call)
    for layer in filter(None, map(_feature_layer, networks)):
        call = wrappers.get(id(layer), (layer, layer.call))[1]
        wrappers[id(layer)] = layer, functools.partial(_keep_features, layer, call)
    return calls_replaced(list(wrappers.values()))


def _has_kernel(layer: keras.Layer) -> bool:
    """A table's encoder does not count, since its raw columns may be blank, or dates that advance."""
    is_raw = getattr(layer, "accepts_missing", False)
    return not is_raw and any(len(weight.shape) > 1 and "float" in weight.dtype for weight in layer.weights)


def _feature_layer(network: keras.Layer) -> keras.Layer | None:
    layers = getattr(network, "layers", ()) if getattr(network, "inputs", None) else ()
    fronts = [one for one in layers if isinstance(one, FeatureLayer)]
    last = [one for one in layers if one.weights][-1:]
    return next((one for one in fronts + last if not isinstance(one, keras.Model)), None)


def _first_tensor(values: Any, draw: Draw | None) -> tf.Tensor | None:
    """None inside a loop, such as a recurrent layer's, from which a tensor cannot be taken."""
    first = next(filter(tf.is_symbolic_tensor, tf.nest.flatten(values)), None)
    return first if draw and first is not None and first.graph is getattr(draw.index, "graph", None) else None


def _keep_hidden(call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    draw = current_draw()
    before = len(draw.hidden) if draw else 0
    outputs, inputs = call(*args, **kwargs), _first_tensor([args, kwargs], draw)
    if draw and inputs is not None and len(draw.hidden) == before:  # Or it only holds other layers.
        mask = tf.nest.flatten(kwargs.get("mask", keras_mask(inputs)))[0]
        if _can_pool(inputs, mask):
            draw.hidden.append((inputs, mask))
    return outputs


def _keep_features(layer: keras.Layer, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    outputs, draw = call(*args, **kwargs), current_draw()
    if draw:
        draw.features = _first_tensor(outputs if isinstance(layer, FeatureLayer) else [args, kwargs], draw)
    return outputs


def _can_pool(values: tf.Tensor, mask: tf.Tensor | None) -> bool:
    """A sequence of a free length needs a mask, or its padding would move the answer."""
    shape = values.shape
    if not values.dtype.is_floating or shape.rank is None or shape.rank < 2 or shape[-1] is None:
        return False
    is_image = shape.rank > 3 and shape[1:-1].as_list().count(None) > 1
    return shape[1:].is_fully_defined() or is_image or _masks(values, mask)


def _masks(values: tf.Tensor, mask: tf.Tensor | None) -> bool:
    return mask is not None and values.shape.rank > 2 and mask.shape.is_compatible_with(values.shape[:-1])


def pooled(values: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
    """One of `Draw.hidden` as `[rows, width]`. Over positions, that is each channel's mean and deviation."""
    counted = _masks(values, mask)
    if values.shape.rank == 4 and not counted and min(size or 0 for size in values.shape[1:3]) > 8:
        values = values[:, ::2, ::2]  # It tells as much, at a quarter of the cost.
    values = tf.cast(values, tf.float32)
    if axes := list(range(1, values.shape.rank - 1)):

        def mean(terms: tf.Tensor) -> tf.Tensor:
            if not counted:
                return tf.reduce_mean(terms, axes)
            kept = tf.cast(mask, tf.bool)[..., None]
            count = tf.reduce_sum(tf.cast(kept, tf.float32), axes)
            return tf.reduce_sum(tf.where(kept, terms, 0.0), axes) / tf.maximum(count, 1.0)

        centre = mean(values)
        squares = mean(tf.square(values - centre[(slice(None), *[None] * len(axes))]))
        values = tf.concat([centre, tf.sqrt(squares + 1e-12)], 1)
    stride = math.ceil(values.shape[1] / _MOST_UNITS) | 1
    return values if stride == 1 else values[:, ::stride]


def features_in(draw: Draw) -> tf.Tensor:
    """A backbone's outputs, or else the inputs of the last layer that has weights, as `[rows, width]`."""
    if draw.features is not None:
        return keras.layers.Flatten(dtype="float32")(draw.features)
    if not draw.hidden:
        raise ValueError(
            "Expected a network with a layer that has a kernel, to find the features below it. "
            "Pass `features=`, a Keras model that returns them."
        )
    return pooled(*draw.hidden[-1])
