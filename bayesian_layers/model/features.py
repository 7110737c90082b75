"""Finds a network's features, for the scores that measure distance from the training rows."""

from typing import Any

import keras
import tensorflow as tf

from bayesian_layers._compat.private import tensors_around
from bayesian_layers.layers.base import FeatureLayer

_OWN_NAME = "features_for_scores"  # In a new process, Keras's default could be that of a loaded layer.


def with_features(network: keras.Layer) -> keras.Model:
    """The same layers, returning `(outputs, features)` from one pass.

    The features are a backbone's outputs, or else the inputs of the last layer that has weights.
    """
    layers = getattr(network, "layers", ()) if getattr(network, "inputs", None) else ()
    fronts, weighted = (
        [one for one in layers if isinstance(one, FeatureLayer)],
        [o for o in layers if o.weights],
    )
    if not fronts and (not weighted or isinstance(weighted[-1], keras.Model)):
        raise ValueError(
            "Expected a built Sequential or functional network, to find the features below its last layer. "
            "Pass `features=`, a Keras model that returns them."
        )
    features = tensors_around(network, fronts[0])[1] if fronts else tensors_around(network, weighted[-1])[0]
    is_sequential = isinstance(network, keras.Sequential)
    inputs, outputs = (
        (network.inputs[0], network.outputs[0]) if is_sequential else (network.input, network.output)
    )
    return keras.Model(inputs, (outputs, keras.layers.Identity(name=_OWN_NAME)(features)))


def flat(features: Any) -> tf.Tensor:
    return keras.layers.Flatten(dtype="float32")(features)
