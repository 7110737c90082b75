"""Shows a sample of their inputs to the layers that start from one, before a network's first `fit`."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bayesian_layers._compat.keras_calls import calls_replaced
from bayesian_layers._compat.private import layers_of
from bayesian_layers._draws.noise import Draw
from bayesian_layers._draws.stock_layers import as_in_model
from bayesian_layers._inputs.batch import join, slice_rows, unpack

_ROWS, _ENTRIES, _BATCHES = 4096, 2**22, 128


def returned_for(network: keras.Layer, x: Any) -> Any:
    """What one draw of the network returns. It leaves no mark."""
    with (
        Draw(tf.constant(0), tf.constant(0), trial=True).active(),
        as_in_model(network),
        keras.StatelessScope(),
    ):
        return network(x, training=False)


def layers_to_adapt(network: keras.Layer) -> list[keras.Layer]:
    """Those that start from a sample of their inputs, as a sparse GP does, and have yet to get one."""
    return [layer for layer in layers_of(network, keras.Layer) if getattr(layer, "needs_adapting", False)]


def adapt_layers(network: keras.Layer, x: Any) -> None:
    """Calls `adapt_to_inputs` on each of those in the order of their calls, with what it then receives."""
    waiting, received = layers_to_adapt(network), []

    def recording(layer: keras.Layer) -> Callable[..., Any]:
        def call(inputs: Any, *args: Any, **kwargs: Any) -> Any:
            received.append((layer, inputs))
            return type(layer).call(layer, inputs, *args, **kwargs)

        return call

    while waiting:
        with calls_replaced([(layer, recording(layer)) for layer in waiting]):
            returned_for(network, x)
        if not received:
            return
        first, inputs = received[0]
        first.adapt_to_inputs(inputs)
        waiting = [layer for layer in waiting if layer is not first]
        received.clear()


def some_rows(batches: list[Any]) -> Any:
    """Rows from all over those batches of inputs that have the first one's shape."""
    shapes = [[tuple(part.shape[1:]) for part in tf.nest.flatten(x)] for x in batches]
    x = join([x for x, own in zip(batches, shapes, strict=True) if own == shapes[0]])
    size = max(sum(int(np.prod(shape)) for shape in shapes[0]), 1)
    rows = min(_ROWS, max(_ENTRIES // size, 32))
    return slice_rows(x, slice(None, None, -(-len(tf.nest.flatten(x)[0]) // rows)))


def adapt_in_plain_fit(network: keras.Model, x: Any) -> None:
    """`x` is that of Keras's own `fit`. A generator is left alone, since a look would use it up."""
    if not layers_to_adapt(network):
        return
    if isinstance(x, keras.utils.PyDataset):
        batches = [unpack(x[i])[0] for i in range(min(x.num_batches or _BATCHES, _BATCHES))]
    elif isinstance(x, tf.data.Dataset):
        batches = [unpack(element)[0] for element in x.take(_BATCHES)]
    elif all(hasattr(part, "shape") for part in tf.nest.flatten(x)):
        batches = [x]
    else:
        return
    if batches and not any(
        isinstance(one, tf.RaggedTensor | tf.SparseTensor) for one in tf.nest.flatten(batches[0])
    ):
        sample = some_rows([tf.nest.map_structure(np.asarray, one) for one in batches])
        sample = tf.nest.map_structure(tf.convert_to_tensor, sample)
        if not network.built:
            network(slice_rows(sample, slice(1)))
        adapt_layers(network, sample)
