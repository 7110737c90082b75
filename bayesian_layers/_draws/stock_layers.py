"""The stock Keras layers that run differently inside a `BayesianModel`. They are left as they were."""

import contextlib
import functools
from typing import Any

import keras
import tensorflow as tf

from bayesian_layers._compat.keras_calls import calls_replaced
from bayesian_layers._compat.private import layers_of
from bayesian_layers._draws.noise import current_draw, dropped


def as_in_model(network: keras.Layer, *, dropout: bool = False) -> contextlib.AbstractContextManager[None]:
    """Within it, `TimeDistributed` takes a free number of steps, and `dropout` stays on in draws."""
    over_time = layers_of(network, keras.layers.TimeDistributed)
    left_on = dropout_layers(network) if dropout else []
    return calls_replaced(
        [(layer, functools.partial(_over_time, layer)) for layer in over_time]
        + [(layer, functools.partial(_dropout, layer)) for layer in left_on]
    )


def dropout_layers(network: keras.Layer) -> list[keras.layers.Dropout]:
    """Those that drop anything, including the spatial kinds and those inside attention."""
    return [
        layer for layer in own_layers(network) if isinstance(layer, keras.layers.Dropout) and layer.rate > 0
    ]


def own_layers(network: keras.Layer) -> list[keras.Layer]:
    """All but those of a frozen pretrained backbone, whose features the layers above were trained on."""
    layers = layers_of(network, keras.Layer)
    fronts = [one for one in layers if getattr(one, "is_frozen_backbone", False)]
    frozen = {id(part) for front in fronts for part in layers_of(front, keras.Layer)}
    return [layer for layer in layers if id(layer) not in frozen]


def has_other_noise(layer: keras.Layer) -> bool:
    """Whether a stock layer has noise in training that `as_in_model` cannot leave on."""
    if isinstance(layer, keras.layers.AlphaDropout | keras.layers.GaussianDropout):
        return layer.rate > 0
    if isinstance(layer, keras.layers.GaussianNoise):
        return layer.stddev > 0
    return hasattr(layer, "state_size") and any(
        getattr(layer, n, 0) for n in ("dropout", "recurrent_dropout")
    )


def _dropout(layer: keras.layers.Dropout, inputs: tf.Tensor, training: bool | None = None) -> tf.Tensor:
    draw = current_draw()
    return inputs if draw is None else dropped(inputs, layer.rate, layer.noise_shape, draw.noise())


def _over_time(
    layer: keras.layers.TimeDistributed, inputs: tf.Tensor, training: bool | None = None, mask: Any = None
) -> tf.Tensor:
    """Where the number of steps is free, Keras 3.16 takes the number of rows for it. So steps become rows."""
    if inputs.shape[1] is not None:
        return type(layer).call(layer, inputs, training=training, mask=mask)
    rows, steps, *rest = keras.ops.shape(inputs)
    merged = tf.reshape(inputs, [rows * steps, *rest])
    if mask is not None and len(mask.shape) > 2:
        mask = tf.reshape(mask, [rows * steps, *keras.ops.shape(mask)[2:]])
        outputs = layer.layer(merged, training=training, mask=mask)
    else:
        outputs = layer.layer(merged, training=training)
    return tf.reshape(outputs, [rows, steps, *keras.ops.shape(outputs)[1:]])
