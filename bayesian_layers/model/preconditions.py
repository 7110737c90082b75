"""What `BayesianModel` refuses, or warns of, before it trains or predicts."""

import warnings
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bayesian_layers._draws.sampling import ensemble_size_of
from bayesian_layers._inputs.sources import Data
from bayesian_layers.layers.base import VariationalLayer
from bayesian_layers.layers.deep_ensemble import networks_of
from bayesian_layers.layers.row_counter import UNCOUNTABLE


def all_finite(results: Any) -> bool:
    floats = (part for part in tf.nest.flatten(results) if part is not None and part.dtype.is_floating)
    return all(np.isfinite(part.numpy()).all() for part in floats)


def broken_weight(model: keras.Model) -> keras.Variable | None:
    """A weight that holds NaN, or a trainable one that holds infinity."""
    for weight in (weight for weight in model.weights if "float" in weight.dtype):
        values = np.asarray(weight.numpy(), np.float64 if weight.dtype == "float64" else np.float32)
        if np.isnan(values).any() or (weight.trainable and np.isinf(values).any()):
            return weight
    return None


def require_finite_weights(model: keras.Model) -> None:
    if (weight := broken_weight(model)) is not None:
        raise ValueError(
            f"Expected finite weights, but '{weight.path}' holds NaN or infinity: training has diverged. "
            "Build the network again, and train it with a lower learning rate or on standardised data."
        )


def require_rows_for_members(network: keras.Layer, rows: int, replicas: int) -> None:
    if rows < (needed := replicas * max(map(ensemble_size_of, networks_of(network)))):
        raise ValueError(
            f"Expected batches of at least {needed} rows under `split_batch`, or some members would "
            f"never train. Received: {rows}. Raise the batch size."
        )


def warn_of_equal_members(network: keras.Layer) -> None:
    members = networks if len(networks := networks_of(network)) > 1 else []
    starts = [b"".join(v.numpy().tobytes()[:256] for v in member.trainable_weights) for member in members]
    if len(set(starts)) < len(starts):
        warnings.warn(
            "Ensemble members start from the same weights. Do not give their initializers one seed.",
            stacklevel=3,
        )


def take_num_examples(layers: list[VariationalLayer], data: Data, steps: int | None) -> None:
    """Gives N to the layers that have a KL, unless the user has."""
    if not (layers := [layer for layer in layers if layer.has_kl and layer.num_examples is None]):
        return
    if data.may_be_endless(steps):
        raise ValueError(UNCOUNTABLE)
    count = data.count()
    for layer in layers:
        layer.kl_scale.learn(count)
