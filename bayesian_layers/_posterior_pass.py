"""The pass over the data that makes a GP head's posterior, and the check that it is still current."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bayesian_layers._compat.private import layers_of
from bayesian_layers._compat.replicas import on_replicas
from bayesian_layers._data import rows_in, unpack
from bayesian_layers._sampling import trace_draws
from bayesian_layers.layers.base import Features, PosteriorLayer, VariationalLayer
from bayesian_layers.likelihoods import Likelihood

PASS_SAMPLES = 4  # Draws of the layers below, where they are random.
FINGERPRINT_ENTRIES = 1024  # Read from each tensor, evenly spaced, so that the check is cheap at any size.


class Posteriors:
    """The `PosteriorLayer`s of one network, which must be built."""

    def __init__(self, network: keras.Layer, position: int, strategy: tf.distribute.Strategy) -> None:
        self.network, self.position = network, position
        self.layers = layers_of(network, PosteriorLayer)
        self._runs = [on_replicas(strategy, self._tap(layer)) for layer in self.layers]

    @functools.cached_property
    def _fingerprints(self) -> Callable[[], tf.Tensor]:
        """The weights' present one, then each layer's stored one. Every prediction pays for this call."""

        def read() -> tf.Tensor:
            stored = [tf.convert_to_tensor(layer.fingerprint) for layer in self.layers]
            return tf.stack([self._hash_weights(), *stored])

        return tf.function(read, autograph=False).get_concrete_function()

    def _hash_weights(self) -> tf.Tensor:
        """Whole-number arithmetic on the weights' bits: the same on any machine, and never 0."""
        ignored = {id(v) for layer in self.layers for v in layer.posterior_weights()}
        ignored |= {id(layer.known_examples) for layer in layers_of(self.network, VariationalLayer)}
        entries = [tf.zeros([0])]
        for variable in self.network.weights:
            size = math.prod(variable.shape)
            if id(variable) not in ignored and "float" in variable.dtype and size:
                flat, stride = tf.reshape(variable, [-1]), (size // FINGERPRINT_ENTRIES) | 1
                entries.append(tf.cast(flat[::stride] if stride > 1 else flat, tf.float32))
        places = np.concatenate([np.arange(1, part.shape[0] + 1, dtype=np.int64) for part in entries])
        return 2 * tf.reduce_sum(tf.cast(tf.bitcast(tf.concat(entries, 0), tf.int32), tf.int64) * places) + 1

    def clear(self) -> None:
        for layer in self.layers:
            layer.clear_posterior()
            layer.fingerprint.assign(0)

    def fit(self, dataset: tf.data.Dataset, likelihood: Likelihood, limit: int | None) -> None:
        """Makes each layer's posterior from `dataset`, or from its first `limit` rows."""
        for layer, run in zip(self.layers, self._runs, strict=True):
            layer.fingerprint.assign(0)
            layer.fit_posterior(_Pass(run, dataset, limit), likelihood)
        self.stamp()

    def stamp(self) -> None:
        """Marks the posteriors as belonging to the present weights."""
        for layer in self.layers:
            layer.fingerprint.assign(self._fingerprints()[0])

    def _tap(self, layer: PosteriorLayer) -> Callable[[Any], tuple[Any, ...]]:
        def inputs_of_layer(batch: Any) -> tuple[Any, ...]:
            x, y, weight, _ = unpack(batch)
            graph, count = trace_draws(
                self.network,
                x,
                lambda _, draw: {"inputs": tf.identity(draw.taps[id(layer)])},
                samples=PASS_SAMPLES,
                position=self.position,
            )
            inputs = graph.run(x, tf.constant(0, tf.int64), count)["inputs"]
            return inputs, y, tf.ones([rows_in(x)]) if weight is None else weight

        return inputs_of_layer

    def require_current(self) -> None:
        present, *stamps = self._fingerprints().numpy() if self.layers else [0]
        for layer, stored in zip(self.layers, stamps, strict=True):
            if stored != present:
                state = "is stale: the weights have changed since it was made" if stored else "is missing"
                raise ValueError(
                    f"The posterior of layer '{layer.name}' {state}. Call `model.fit_posterior(x, y)` with "
                    "the training data."
                )


@dataclasses.dataclass
class _Pass:
    run: Callable[..., Iterator[Any]]
    dataset: tf.data.Dataset
    limit: int | None

    def __iter__(self) -> Iterator[Features]:
        left = self.limit
        for batch in self.run(self.dataset):
            inputs, y, weight = tf.nest.map_structure(
                lambda part, n=left: part if part is None else part[:n], batch
            )
            draws = inputs.shape[1]
            y = None if y is None else tf.repeat(y, draws, 0)
            yield Features(tf.reshape(inputs, [-1, *inputs.shape[2:]]), y, tf.repeat(weight / draws, draws))
            if left is not None and (left := left - inputs.shape[0]) <= 0:
                return
