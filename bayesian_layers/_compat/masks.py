"""Keras 3.16's recurrent layers drop their input's mask, which earlier versions pass on."""

import keras

from bayesian_layers._compat.private import layers_of

_DROPPING = (keras.layers.RNN, keras.layers.Bidirectional, keras.layers.TimeDistributed)


def pass_masks_on(network: keras.Layer) -> None:
    """Without the mask, the layers above would read the padding, and the likelihood would score it."""
    for layer in layers_of(network, keras.Layer):
        if isinstance(layer, _DROPPING):
            layer.supports_masking = True
