"""GRU cells with random weights."""

from typing import Any

import keras
import tensorflow as tf

from bayesian_layers._config import register
from bayesian_layers.layers.cells import (
    BatchEnsembleCell,
    CellDraw,
    FlipoutCell,
    RandomCell,
    Rank1Cell,
    ReparameterizationCell,
)


class GRUGates(RandomCell, keras.layers.GRUCell):
    """One step of `keras.layers.GRUCell`. With `reset_after`, the inputs and the state each have a bias."""

    replaces = keras.layers.GRUCell
    gates = 3

    def bias_shape(self) -> tuple[int, ...]:
        return (2, 3 * self.units) if self.reset_after else (3 * self.units,)

    def step(self, draw: CellDraw, inputs: tf.Tensor, states: Any, masks: tuple[Any, Any]) -> Any:
        (hidden,) = tf.nest.flatten(states)
        new = self.project(draw.of_inputs, inputs, masks[0], range(3))
        old = self.project(draw.of_state, hidden, masks[1], range(3 if self.reset_after else 2))
        if draw.bias is not None and self.reset_after:
            new, old = new + draw.bias[:, 0], old + draw.bias[:, 1]
        elif draw.bias is not None:
            new += draw.bias
        new, old = tf.split(new, 3, -1), tf.split(old, 3 if self.reset_after else 2, -1)
        keep, reset = (self.recurrent_activation(new[gate] + old[gate]) for gate in range(2))
        if self.reset_after:
            recalled = reset * old[2]
        else:
            recalled = self.project(draw.of_state, reset * hidden, masks[1], range(2, 3))
        hidden = keep * hidden + (1 - keep) * self.activation(new[2] + recalled)
        return hidden, [hidden] if tf.nest.is_nested(states) else hidden


@register
class GRUCellReparameterization(ReparameterizationCell, GRUGates):
    """`GRUCell` with random kernels. See `ReparameterizationCell` for the arguments."""


@register
class GRUCellFlipout(FlipoutCell, GRUGates):
    """`GRUCell` with random kernels, trained by Flipout. See `FlipoutCell` for the arguments."""


@register
class GRUCellRank1(Rank1Cell, GRUGates):
    """`GRUCell` as a Bayesian ensemble with rank-1 factors. See `Rank1Cell` for the arguments."""


@register
class GRUCellBatchEnsemble(BatchEnsembleCell, GRUGates):
    """`GRUCell` as an ensemble that shares its kernels. See `BatchEnsembleCell` for the arguments."""
