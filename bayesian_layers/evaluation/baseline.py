"""The ordinary rows that `explain` compares a row with, for a model that holds none of its training rows."""

import itertools
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import scipy.stats
import tensorflow as tf

from bayesian_layers._compat.private import layers_of
from bayesian_layers._inputs.typical import LEVELS, MOST_COLUMNS
from bayesian_layers.layers.deep_ensemble import networks_of
from bayesian_layers.model import BayesianModel
from bayesian_layers.model.access import reader_of
from bayesian_layers.tabular.codes import ColumnCodes
from bayesian_layers.tabular.embeddings import PiecewiseEncoder
from bayesian_layers.tabular.encoder import TableEncoder

_NORMAL = scipy.stats.norm.ppf(LEVELS)
_CANDIDATES = 2 * len(LEVELS)
_SCALERS = (keras.layers.Rescaling, keras.layers.Normalization, keras.layers.BatchNormalization)


def made_up_rows(model: BayesianModel, parts: list[np.ndarray], seed: int) -> list[np.ndarray]:
    """Rows like `parts`, the model's inputs, whose own values play no part.

    A table's columns get their typical values, each in a random order. Any other input is blank.
    """
    random, typical = np.random.default_rng(seed), reader_of(model).signature.typical
    found = []
    for place, part in enumerate(parts):
        columns = typical.get(place) or _from_encoder(model, part)
        if columns is not None and (part.shape[1:] or (1,)) == (len(columns),):
            table = np.stack([random.permutation(np.resize(c, _CANDIDATES)) for c in columns], 1)
            found.append(table.reshape(-1, *part.shape[1:]))
        elif part.dtype.kind in "OSU":
            found.append(np.full((1, *part.shape[1:]), "", object))
        else:
            centre, spread = _from_scaler(model, part) if len(parts) == 1 else (0.0, 0.0)
            if part.ndim == 2 and part.shape[1] <= MOST_COLUMNS and np.any(spread):
                steps = np.stack([random.permutation(np.resize(_NORMAL, _CANDIDATES)) for _ in part[0]], 1)
                centre = centre + spread * steps
            found.append(centre + np.zeros((1, *part.shape[1:])))
    rows = max(map(len, found))
    return [
        np.broadcast_to(values.astype(part.dtype), (rows, *part.shape[1:]))
        for values, part in zip(found, parts, strict=True)
    ]


def _from_encoder(model: BayesianModel, part: np.ndarray) -> list[Any] | None:
    """A table's model that an earlier release stored has only its encoder's constants."""
    for layer in layers_of(model.network, keras.Layer):
        if part.dtype.kind in "OSU":
            if isinstance(layer, TableEncoder | ColumnCodes):
                return [list(values) or [""] for values in layer.vocabularies]
        elif isinstance(layer, TableEncoder):
            found = [mean + scale * _NORMAL for mean, scale in zip(layer.mean, layer.scale, strict=True)]
            return [np.abs(one) if i in layer.ignored else one for i, one in enumerate(found)]  # An exposure.
        elif isinstance(layer, PiecewiseEncoder):
            return [
                np.clip(one["median"] + one["scale"] * _NORMAL, one["edges"][0], one["edges"][-1])
                for one in list(layer.numbers)[: part.shape[1]]
            ]
    return None


def _in_order(network: keras.Layer) -> Iterator[keras.Layer]:
    """The layers that compute something, as far as their order is known."""
    if getattr(network, "inputs", None):
        for layer in network.layers:
            yield from _in_order(layer)
    elif not isinstance(network, keras.layers.InputLayer):
        yield network


def _from_scaler(model: BayesianModel, part: np.ndarray) -> tuple[Any, Any]:
    """The input that the network's first layers turn into zeros; and its spread, if they standardise it."""
    layers = _in_order(networks_of(model.network)[0])
    scalers = list(itertools.takewhile(lambda layer: isinstance(layer, _SCALERS), layers))
    if not scalers or part.dtype.kind not in "fu":
        return 0.0, 0.0

    def scaled(value: float) -> np.ndarray:
        values = tf.fill((1, *part.shape[1:]), value)
        for layer in scalers:
            if isinstance(layer, keras.layers.BatchNormalization):
                values = (values - layer.moving_mean) / tf.sqrt(layer.moving_variance + layer.epsilon)
            else:
                values = tf.cast(layer(values), tf.float32)
        return np.asarray(values, np.float64)

    at_zero, far = scaled(0.0), 2.0**20
    slope = (scaled(far) - at_zero) / far
    unit = np.divide(1, slope, out=np.zeros_like(slope), where=slope != 0)
    standardises = not all(isinstance(layer, keras.layers.Rescaling) for layer in scalers)
    return -at_zero * unit, abs(unit) * standardises
