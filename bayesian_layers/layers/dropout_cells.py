"""Recurrent cells whose dropout stays on, with one mask for a whole sequence (Gal and Ghahramani 2016)."""

import dataclasses
from typing import Any

import keras
import tensorflow as tf

from bayesian_layers._config import register
from bayesian_layers._draws.noise import NoNoise
from bayesian_layers.layers.base import Layer


@dataclasses.dataclass
class _Masks:
    """Those of the sequence that is running, kept where Keras does not track them."""

    of_inputs: Any = None
    of_state: Any = None


class DropoutCell(Layer):
    """A stock cell that applies its `dropout` and `recurrent_dropout` in inference too.

    In a `BayesianModel`'s draw all rows share the masks.
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._masks = _Masks()

    def _draw(self, like: tf.Tensor, rate: float) -> Any:
        """One mask, or one for each gate if the stock cell wants that."""
        if not 0 < rate < 1:
            return None
        noise, count = self.noise(shared=False), getattr(self, "dropout_mask_count", None)
        shape = [count or 1, 1 if noise.shared_by_rows else tf.shape(like)[0], like.shape[-1]]
        rate = 0.0 if isinstance(noise, NoNoise) else rate
        masks = tf.cast(noise.uniform(shape) >= rate, self.compute_dtype) * (1 / (1 - rate))
        return tf.unstack(masks, count) if count else masks[0]

    # `RNN` asks for the masks before its loop, and resets them after it.

    def get_dropout_mask(self, step_input: tf.Tensor) -> Any:
        if self._masks.of_inputs is None:
            self._masks.of_inputs = self._draw(step_input, self.dropout)
        return self._masks.of_inputs

    def get_recurrent_dropout_mask(self, step_input: tf.Tensor) -> Any:
        if self._masks.of_state is None:
            self._masks.of_state = self._draw(step_input, self.recurrent_dropout)
        return self._masks.of_state

    def reset_dropout_mask(self) -> None:
        self._masks.of_inputs = None

    def reset_recurrent_dropout_mask(self) -> None:
        self._masks.of_state = None

    def call(self, inputs: tf.Tensor, states: Any, training: bool = False) -> Any:
        return super().call(inputs, states, training=True)


@register
class SimpleRNNCellMCDropout(DropoutCell, keras.layers.SimpleRNNCell):
    """`SimpleRNNCell` with its dropout left on."""


@register
class GRUCellMCDropout(DropoutCell, keras.layers.GRUCell):
    """`GRUCell` with its dropout left on."""


@register
class LSTMCellMCDropout(DropoutCell, keras.layers.LSTMCell):
    """`LSTMCell` with its dropout left on."""


DROPOUT_CELLS: dict[type, type[DropoutCell]] = {
    keras.layers.SimpleRNNCell: SimpleRNNCellMCDropout,
    keras.layers.GRUCell: GRUCellMCDropout,
    keras.layers.LSTMCell: LSTMCellMCDropout,
}
