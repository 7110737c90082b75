"""Makes a method's replacement for a built-in layer, with the same arguments and not yet built."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from bayesian_layers.layers import MCDropout
from bayesian_layers.layers.dropout_cells import DROPOUT_CELLS
from bayesian_layers.layers.linear import arguments_of
from bayesian_layers.layers.maps import MAPS
from bayesian_layers.models.convert.weights import norm_upper_bound
from bayesian_layers.models.factory import LayerFactory, layer_factory

RANKS = {keras.layers.Conv1D: 1, keras.layers.Conv2D: 2, keras.layers.Conv3D: 3}
LINEAR = (keras.layers.Dense, *RANKS)
SPATIAL_DROPOUTS = (
    keras.layers.SpatialDropout1D,
    keras.layers.SpatialDropout2D,
    keras.layers.SpatialDropout3D,
)
RECURRENT = (keras.layers.RNN, keras.layers.LSTM, keras.layers.GRU, keras.layers.SimpleRNN)
CONVERTIBLE = (
    *MAPS,
    keras.layers.SeparableConv1D,
    keras.layers.SeparableConv2D,
    keras.layers.MultiHeadAttention,
    keras.layers.Bidirectional,
    *RECURRENT,
)
_CELLS = (keras.layers.LSTMCell, keras.layers.GRUCell)
_RNN_OPTIONS = (
    "return_sequences",
    "return_state",
    "go_backwards",
    "unroll",
    "zero_output_for_mask",
    "name",
    "activity_regularizer",
)


def replacement_for(layer: keras.Layer, factory: LayerFactory, **changes: Any) -> keras.Layer | None:
    """The factory's layer in place of one with kernels; None if it has none."""

    def new_cell(cell: keras.Layer) -> keras.Layer | None:
        if (kind := type(cell)) not in _CELLS:
            return None
        new = factory.layer(kind, **arguments_of(cell) | {"trainable": True})
        return None if type(new) is kind else new

    kind = type(layer)
    if kind in (*RECURRENT, keras.layers.Bidirectional):
        return _with_cells(layer, new_cell)
    if (bound := getattr(factory, "spectral_bound", None)) and kind in MAPS:
        factory = layer_factory(
            factory, spectral_bound=max(bound, norm_upper_bound(np.asarray(layer.kernel)))
        )
    arguments: dict[str, Any] = arguments_of(layer) | {"trainable": True, **changes}
    if kind in LINEAR:
        new = factory.conv(RANKS[kind], **arguments) if kind in RANKS else factory.dense(**arguments)
    elif type(new := factory.layer(kind, **arguments)) is kind:
        return None
    new.name = layer.name
    return new


def dropout_left_on(layer: keras.Layer) -> keras.Layer | None:
    """A dropout or recurrent layer that drops in inference too; None if its cell is of no built-in kind."""
    if not isinstance(layer, keras.layers.Dropout):
        return _with_cells(layer, _dropout_cell)
    shape = (
        {"by_channel": True, "data_format": getattr(layer, "data_format", "channels_last")}
        if isinstance(layer, SPATIAL_DROPOUTS)
        else {"noise_shape": layer.noise_shape}
    )
    return MCDropout(layer.rate, seed=layer.seed, name=layer.name, dtype=layer.dtype_policy, **shape)


def _dropout_cell(cell: keras.Layer) -> keras.Layer | None:
    if type(cell) is keras.layers.StackedRNNCells:
        cells = [_dropout_cell(one) for one in cell.cells]
        return None if None in cells else keras.layers.StackedRNNCells(cells, dtype=cell.dtype_policy)
    kind = DROPOUT_CELLS.get(type(cell))
    return kind(**arguments_of(cell)) if kind else None


def _with_cells(
    layer: keras.Layer, new_cell: Callable[[keras.Layer], keras.Layer | None]
) -> keras.Layer | None:
    if type(layer) is keras.layers.Bidirectional:
        forward, backward = (
            _with_cells(one, new_cell) for one in (layer.forward_layer, layer.backward_layer)
        )
        if forward is None or backward is None:
            return None
        options = {"backward_layer": backward, "name": layer.name, "dtype": layer.dtype_policy}
        return keras.layers.Bidirectional(forward, layer.merge_mode, **options)
    if type(layer) not in RECURRENT or (cell := new_cell(layer.cell)) is None:
        return None
    options = {name: getattr(layer, name) for name in _RNN_OPTIONS}
    return keras.layers.RNN(cell, dtype=layer.dtype_policy, **options)
