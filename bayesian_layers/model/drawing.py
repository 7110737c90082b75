"""How a model draws: which seed, how many times, and whether from Keras's own dropout."""

import math
import secrets
from typing import Any

import keras
import tensorflow as tf

from bayesian_layers._compat.private import layers_of
from bayesian_layers._draws.sampling import ensemble_size_of
from bayesian_layers._draws.stock_layers import dropout_layers, has_other_noise, own_layers
from bayesian_layers.layers.base import Layer
from bayesian_layers.layers.deep_ensemble import networks_of

SAMPLES = 32


def fresh_seed() -> Any:
    return secrets.randbits(63) if tf.executing_eagerly() else tf.random.uniform([], 0, 2**31 - 1, tf.int32)


def seed_tensor(seed: Any) -> tf.Tensor:
    return tf.cast(seed, tf.int64) if tf.is_tensor(seed) else tf.constant(int(seed), tf.int64)


def _random_layers(network: keras.Layer) -> list[Layer]:
    return [layer for layer in layers_of(network, Layer) if layer.is_random]


def draws_from_dropout(network: keras.Layer) -> bool:
    """Whether Keras's own dropout is the one way to get several draws from the network."""
    if len(networks_of(network)) > 1 or ensemble_size_of(network) > 1 or _random_layers(network):
        return False
    if dropout_layers(network):
        return True
    if noisy := [layer for layer in own_layers(network) if has_other_noise(layer)]:
        raise ValueError(
            f"Several `samples` were asked for, but the only noise is that of '{noisy[0].name}', which Keras "
            'turns off in inference. Use `bl.models.convert(network, "mc-dropout")`, or leave `samples` out.'
        )
    return False


def draws_made(network: keras.Layer, seed: int | None, samples: int, dropout: bool) -> Any:
    """Something that is equal for two settings if they make the same draws."""
    if not dropout and not any(layer.stochastic for layer in _random_layers(network)):
        return None
    networks = networks_of(network)
    return seed, [math.ceil(samples / len(networks) / ensemble_size_of(one)) for one in networks]
