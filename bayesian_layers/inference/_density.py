"""A model's log posterior as a function of one flat vector, which is all that HMC, MILE and SVGD see."""

import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bayesian_layers._arguments import require_positive
from bayesian_layers._compat.private import layers_of
from bayesian_layers.inference._posterior import Samples, learned_noise
from bayesian_layers.inference._prior import WeightPrior, fan_in, natural_scale
from bayesian_layers.model import BayesianModel
from bayesian_layers.model.access import network_values, reader_of
from bayesian_layers.model.outputs import output_mask

_DEPTHWISE = (keras.layers.DepthwiseConv1D, keras.layers.DepthwiseConv2D)


class Density:
    """log p(θ | data) = Σ log p(y | x, θ) + log N(θ | 0, prior) - N · regularizers, up to a constant.

    θ is the trainable weights and any learned Gaussian noise. A position holds each in units of its
    `natural_scale`, so that one step size suits all layers. The network runs in inference mode: dropout is
    off, and batch normalisation is a fixed affine map. The whole log density is divided by the temperature.
    """

    def __init__(self, model: BayesianModel, rows: int, prior: WeightPrior, temperature: float = 1.0) -> None:
        require_positive(temperature=temperature)
        self.model, self.rows, self._temperature = model, rows, temperature
        noise = learned_noise(model)
        self.variables = [*model.network.trainable_weights, *([] if noise is None else [noise])]
        if not self.variables:
            raise ValueError("Expected a network with trainable weights. Received one with none.")
        self._sizes = [math.prod(variable.shape) for variable in self.variables]
        layers = layers_of(model.network, keras.Layer)
        depthwise = {id(layer.kernel) for layer in layers if isinstance(layer, _DEPTHWISE)}
        fan_ins = [fan_in(v, id(v) in depthwise or v.name == "depthwise_kernel") for v in self.variables]
        self._units = self._spread([natural_scale(inputs) for inputs in fan_ins])
        pairs, for_logits = zip(self.variables, fan_ins, strict=True), model.likelihood.is_classification
        self._precision = self._spread([prior.precision(*pair, for_logits=for_logits) for pair in pairs])
        self._is_weight = self._spread([variable is not noise for variable in self.variables])

    def _spread(self, values: list[Any]) -> tf.Tensor:
        return tf.repeat(tf.constant(np.array(values, np.float32)), self._sizes)

    def positions_of(self, networks: Sequence[keras.Layer]) -> tf.Tensor:
        """`[networks, size]`, for networks like the model's. Each has the model's noise."""
        noise = self.variables[len(self.model.network.trainable_weights) :]

        def flat(network: keras.Layer) -> tf.Tensor:
            parts = [tf.reshape(tf.cast(v, tf.float32), [-1]) for v in (*network.trainable_weights, *noise)]
            return tf.concat(parts, 0) / self._units

        return tf.stack([flat(network) for network in networks])

    def starts(self, count: int, jitter: float, seed: int) -> tf.Tensor:
        """`[count, size]`: the model's weights, plus Normal noise of `jitter` natural scales."""
        here = self.positions_of([self.model.network])[0]
        return here + jitter * self._is_weight * tf.random.stateless_normal([count, len(here)], [seed, 0])

    def _values(self, positions: tf.Tensor) -> list[tf.Tensor]:
        parts = zip(self.variables, tf.split(positions * self._units, self._sizes, -1), strict=True)
        return [tf.reshape(part, [*positions.shape[:-1], *variable.shape]) for variable, part in parts]

    def _at(self, position: tf.Tensor) -> keras.StatelessScope:
        return keras.StatelessScope(list(zip(self.variables, self._values(position), strict=True)))

    def samples(self, positions: tf.Tensor) -> Samples:
        return {id(v): part.numpy() for v, part in zip(self.variables, self._values(positions), strict=True)}

    def parameters(self, position: tf.Tensor, x: Any) -> tf.Tensor:
        """The likelihood's parameters, `[rows, 1, ...]`."""
        return self._forward(position, x)[0]

    def _forward(self, position: tf.Tensor, x: Any) -> tuple[tf.Tensor, tf.Tensor | None]:
        likelihood = self.model.likelihood
        with self._at(position):
            returned = self.model.network(x, training=False)
            return likelihood.parameters(network_values(self.model, returned)[:, None]), output_mask(returned)

    def _log_prior(self, position: tf.Tensor) -> tf.Tensor:
        with self._at(position):
            penalty = sum(tf.cast(v.regularizer(v), tf.float32) for v in self.variables if v.regularizer)
        return -tf.reduce_sum(self._precision * tf.square(position * self._units)) / 2 - self.rows * penalty

    def share(self, positions: tf.Tensor, element: Any) -> tuple[tf.Tensor, tf.Tensor]:
        """A batch's share of the log density, `[positions]`, and its gradient. The shares add up to it."""
        batch = reader_of(self.model).batch(element)
        fraction = tf.cast(batch.rows, tf.float32) / self.rows

        def one(position: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            with tf.GradientTape(watch_accessed_variables=False) as tape:
                tape.watch(position)
                parameters, mask = self._forward(position, batch.x)
                value = tf.reduce_sum(
                    self.model.likelihood.log_prob(parameters, batch.y, batch.masked_weight(mask))
                )
                value = (value + fraction * self._log_prior(position)) / self._temperature
            return value, tape.gradient(value, position)

        return tf.map_fn(one, positions, fn_output_signature=(tf.float32, tf.float32), parallel_iterations=2)

    def total(self, positions: tf.Tensor, rows: Any, batch_size: int) -> tuple[tf.Tensor, tf.Tensor]:
        """The log density and its gradient, summed batch by batch so that no activations pile up."""
        if self.rows <= batch_size:
            return self.share(positions, rows)

        def add_batch(start: tf.Tensor, value: tf.Tensor, gradient: tf.Tensor) -> tuple[tf.Tensor, ...]:
            batch = tf.nest.map_structure(lambda part: part[start : start + batch_size], rows)
            more, slope = self.share(positions, batch)
            return start + batch_size, value + more, gradient + slope

        zeros = (0, tf.zeros_like(positions[:, 0]), tf.zeros_like(positions))
        _, value, gradient = tf.while_loop(
            lambda start, *_: start < self.rows, add_batch, zeros, parallel_iterations=1
        )
        return value, gradient
