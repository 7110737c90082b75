"""Labelled rows, in any form that a model takes, read once and batch by batch."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from bayesian_layers._data import is_stream, rows_in, unpack
from bayesian_layers._inputs.signature import to_array
from bayesian_layers._predictor import join
from bayesian_layers.model import BayesianModel
from bayesian_layers.predictive import Predictive


def require_model(model: Any) -> None:
    if not isinstance(model, BayesianModel):
        raise ValueError(
            f"Expected a BayesianModel; got {type(model).__name__}. Wrap a plain Keras model first, as in "
            '`bl.BayesianModel(network, "categorical")`; it needs no training.'
        )


def _require_end(x: Any) -> None:
    if isinstance(x, tf.data.Dataset) and x.cardinality() == tf.data.INFINITE_CARDINALITY:
        raise ValueError("Expected a data set that ends; got an endless one. Remove `repeat()`.")


def input_batches(model: BayesianModel, x: Any, batch_size: int | None) -> Iterator[Any]:
    """Checked batches of inputs. A stream keeps its own batches, and its targets are dropped."""
    _require_end(x)
    return model._state.predictor.batches(x, batch_size)


def labelled_batches(
    model: BayesianModel, x: Any, y: Any, batch_size: int | None
) -> Iterator[tuple[Any, np.ndarray]]:
    """Pairs of checked inputs and targets, from arrays, or from a stream of `(x, y)` that may shuffle."""
    if is_stream(x) == (y is not None):
        raise ValueError("Expected arrays `x` and `y`, or only a data set that yields batches of (x, y).")
    if y is None:
        _require_end(x)
        for batch in x:
            inputs, targets, weight, _ = unpack(batch)
            if targets is None or weight is not None:
                raise ValueError("Expected a data set that yields (x, y), with targets and without weights.")
            yield model._state.signature.checked(inputs), to_array(targets)
        return
    x, y, start = model._state.signature.arrays(x), to_array(y), 0
    if y.shape[:1] != (rows := len(tf.nest.flatten(x)[0]),) or y.dtype.kind not in "biuf":
        raise ValueError(
            f"Expected `y` to hold numbers for {rows} rows, as x has; got {y.dtype} of shape {y.shape}."
        )
    for inputs in input_batches(model, x, batch_size) if rows else ():
        yield inputs, y[start : (start := start + int(rows_in(inputs)))]


def batch_predictive(model: BayesianModel, inputs: Any, **options: Any) -> Predictive:
    return model.predictive(inputs, batch_size=int(rows_in(inputs)), **options)


def held_out(model: BayesianModel, x: Any, y: Any, batch_size: int | None) -> tuple[Predictive, tf.Tensor]:
    """The predictive of all the rows, and their checked targets in the shape of its mean."""
    parts = []
    for inputs, targets in labelled_batches(model, x, y, batch_size):
        predictive, targets = batch_predictive(model, inputs), tf.constant(targets.astype(np.float32))
        predictive.likelihood.check_targets(targets, predictive.mean.shape)
        parts.append((predictive.parameters, predictive.likelihood.targets(targets, predictive.mean.shape)))
    parameters, targets = join(parts)
    return predictive.with_parameters(parameters), targets
