"""Cyclical stochastic-gradient Hamiltonian Monte Carlo (Chen et al. 2014; Zhang et al. 2020)."""

import math
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from bayesian_layers._arguments import require_count
from bayesian_layers._config import register
from bayesian_layers.inference._sgld import SGLD


@register
class CyclicalSGHMC(SGLD):
    """A sampler like `SGLD` that explores several modes, with momentum and a cyclical step size.

    Each cycle's large steps, taken without noise, move to another mode, and its small ones sample that mode
    (Chen et al., 2014; Zhang et al., 2020). A `SampleCollector` keeps only the latter. With c a cosine that
    falls from 1 to 0 in each cycle:

        v ← β v - c h g + sqrt(2 (1 - β) c h T / N) ξ,    θ ← θ + v

    Args:
        learning_rate: the rate at the start of each cycle: a number or a schedule.
        cycle_steps: the length of a cycle.
        exploration: the share of each cycle that has no noise.
        momentum: β.
        **kwargs: `num_examples`, which is required, and the other arguments of `SGLD`.
    """

    def __init__(
        self,
        learning_rate: Any = 1e-3,
        *,
        cycle_steps: int,
        exploration: float = 0.5,
        momentum: float = 0.9,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, **kwargs)
        require_count(cycle_steps=cycle_steps)
        if not (0 <= exploration < 1 and 0 <= momentum < 1):
            raise ValueError(f"Expected values from 0 to below 1. Received: {exploration=}, {momentum=}")
        self.cycle_steps, self.exploration, self.momentum = cycle_steps, exploration, momentum

    def build(self, variables: Sequence[keras.Variable]) -> None:
        if not self.built:
            super().build(variables)
            self._velocities = [self.add_variable_from_reference(v, "velocity") for v in variables]

    def is_sampling(self, step: Any) -> Any:
        return step % self.cycle_steps >= int(self.exploration * self.cycle_steps)

    def displacement(self, index: int, step: tf.Tensor, drift: tf.Tensor, kick: tf.Tensor) -> tf.Tensor:
        phase = tf.cast(step % self.cycle_steps, drift.dtype) / self.cycle_steps
        cosine = (1 + tf.cos(math.pi * phase)) / 2
        velocity = self.momentum * self._velocities[index] - cosine * drift
        velocity += tf.sqrt((1 - self.momentum) * cosine) * kick
        self.assign(self._velocities[index], velocity)
        return velocity

    def get_config(self) -> dict[str, Any]:
        names = ("cycle_steps", "exploration", "momentum")
        return super().get_config() | {name: getattr(self, name) for name in names}
