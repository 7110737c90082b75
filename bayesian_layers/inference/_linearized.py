"""The network that a Laplace approximation is saved and served as."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from bayesian_layers._compat.private import with_mask
from bayesian_layers._config import register
from bayesian_layers._draws.noise import current_draw
from bayesian_layers.inference._networks import WeightSamples
from bayesian_layers.model.outputs import output_mask
from bayesian_layers.model.update_prior import Term
from bayesian_layers.posteriors.base import read


@register
class LinearizedNetwork(WeightSamples):
    """f(x; θ*) + J(x) δ, for a Gaussian δ around one stored sample θ* (Immer et al. 2021).

    The Gauss-Newton posterior is that of this linear model; in the network itself its draws fit badly. Draws
    come in pairs ±δ, so an even number of them averages to the trained network's outputs.

    Args:
        blocks: for each layer, the places of its kernel and its bias, if any, in `network.weights`.
        kronecker: whether δ = U (scales ∘ ξ) Vᵀ in each layer, or just scales ∘ ξ.
    """

    def __init__(
        self, network: keras.Layer, *, blocks: Sequence[Sequence[int]], kronecker: bool, **kwargs: Any
    ) -> None:
        super().__init__(network, **kwargs)
        self._blocks, self._kronecker = tuple(map(tuple, blocks)), kronecker
        kernels = [(self.stacks[block[0]].shape[1:], len(block) - 1) for block in blocks]
        shapes = [(math.prod(shape[:-1]) + biases, shape[-1]) for shape, biases in kernels]
        self.scales = [self.add_store(shape) for shape in shapes]
        self.bases = [self.add_store((size, size)) for shape in shapes for size in shape if kronecker]

    def _offsets(self) -> list[tf.Tensor]:
        """δ, with one tensor for each place in the blocks."""
        # Stored models' predictions rest on δ coming from a draw's second stream of noise.
        noise, sign = self.noise(shared=False), 1.0
        if self.stochastic and (draw := current_draw()):
            draw.noisy, sign = True, tf.cast(1 - 2 * (draw.index % 2), tf.float32)
            noise = dataclasses.replace(draw, index=draw.index // 2).noise(self)
        offsets = []
        for number, (block, scales) in enumerate(zip(self._blocks, self.scales, strict=True)):
            matrix = sign * noise.normal(scales.shape) * scales
            if self._kronecker:
                left, right = self.bases[2 * number], self.bases[2 * number + 1]
                matrix = tf.matmul(tf.matmul(left, matrix), right, transpose_b=True)
            parts = (matrix[:-1], matrix[-1]) if len(block) == 2 else (matrix,)
            offsets += [tf.reshape(p, self.stacks[i].shape[1:]) for i, p in zip(block, parts, strict=True)]
        return offsets

    def run_draw(self, inputs: Any) -> tf.Tensor:
        values = self.sample(0)
        random = [values[index] for block in self._blocks for index in block]
        with tf.GradientTape(watch_accessed_variables=False) as forward:
            forward.watch(random)
            returned = tf.nest.flatten(self.run(inputs, values))[0]
            outputs = tf.cast(returned, tf.float32)
        # Jᵀu is linear in u, so its gradient along δ is J δ. Only this last pass depends on the draw.
        u = tf.zeros_like(outputs)
        with tf.GradientTape(watch_accessed_variables=False) as backward:
            backward.watch(u)
            pulled = forward.gradient(outputs, random, u, unconnected_gradients="zero")
        return with_mask(outputs + backward.gradient(pulled, u, self._offsets()), output_mask(returned))

    def posterior_as_prior(self) -> Iterator[Term]:
        """The cost of moving θ* by δ is half the square of the ξ that gives it (Ritter et al., 2018)."""

        def matrix(number: int) -> tf.Tensor:
            parts = [read(self.stacks[place]) for place in self._blocks[number]]
            return tf.concat([tf.reshape(part, [-1, part.shape[-1]]) for part in parts], 0)

        def cost(number: int, before: tf.Tensor) -> tf.Tensor:
            moved = matrix(number) - before
            if self._kronecker:
                left, right = self.bases[2 * number], self.bases[2 * number + 1]
                moved = tf.matmul(tf.matmul(left, moved, transpose_a=True), right)
            return tf.nn.l2_loss(moved / tf.maximum(read(self.scales[number]), 1e-8))

        for number, block in enumerate(self._blocks):
            yield functools.partial(cost, number, matrix(number)), [self.stacks[place] for place in block]

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "blocks": list(map(list, self._blocks)), "kronecker": self._kronecker}
