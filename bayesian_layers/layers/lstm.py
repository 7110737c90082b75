"""LSTM cells with random weights."""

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
from bayesian_layers.layers.maps import Shape


class LSTMGates(RandomCell, keras.layers.LSTMCell):
    """One step of `keras.layers.LSTMCell`."""

    replaces = keras.layers.LSTMCell
    gates = 4

    def initial_bias(self, shape: Shape, dtype: Any = None) -> tf.Tensor:
        gates = tf.split(super().initial_bias(shape, dtype), 4, -1)
        if self.unit_forget_bias:
            gates[1] = tf.ones_like(gates[1])
        return tf.concat(gates, -1)

    def step(self, draw: CellDraw, inputs: tf.Tensor, states: Any, masks: tuple[Any, Any]) -> Any:
        hidden, carry = states
        gates = self.project(draw.of_inputs, inputs, masks[0], range(4))
        gates += self.project(draw.of_state, hidden, masks[1], range(4))
        if draw.bias is not None:
            gates += draw.bias
        admit, keep, candidate, show = tf.split(gates, 4, -1)
        gate = self.recurrent_activation
        carry = gate(keep) * carry + gate(admit) * self.activation(candidate)
        hidden = gate(show) * self.activation(carry)
        return hidden, [hidden, carry]


@register
class LSTMCellReparameterization(ReparameterizationCell, LSTMGates):
    """`LSTMCell` with random kernels. See `ReparameterizationCell` for the arguments."""


@register
class LSTMCellFlipout(FlipoutCell, LSTMGates):
    """`LSTMCell` with random kernels, trained by Flipout. See `FlipoutCell` for the arguments."""


@register
class LSTMCellRank1(Rank1Cell, LSTMGates):
    """`LSTMCell` as a Bayesian ensemble with rank-1 factors. See `Rank1Cell` for the arguments."""


@register
class LSTMCellBatchEnsemble(BatchEnsembleCell, LSTMGates):
    """`LSTMCell` as an ensemble that shares its kernels. See `BatchEnsembleCell` for the arguments."""
