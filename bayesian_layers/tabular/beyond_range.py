"""Keeps a network that clips its inputs unsure of rows far outside the training range."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from bayesian_layers._config import register
from bayesian_layers.layers.member_layers import MemberLayer

_MARGIN = 0.25  # Of a column's range. New rows often fall this far outside it, and are left alone.
_FARTHEST = 100.0
LARGEST_GUESS = 2**0.5  # So that the guesses have a variance of 1.


@register
class BeyondRange(MemberLayer):
    """Far from the data, fades each member's outputs into a guess of its own, as a GP returns to its prior.

    Called on `[outputs, codes]`, it gives `(outputs + d² · rest) / (1 + d²) + log(1 + d²) · guess`. Here d is
    how far the row's numbers lie beyond their margins, in half-ranges. The guesses are spread evenly about
    zero.

    Args:
        low, high: the least and greatest value of each number in training. Constant columns do not count.
        guessed: how many of the first outputs are logits or locations. The others only fade.
        most: the largest factor on a guess, for targets that are never negative.
        rest: what each output fades to; by default 0.
    """

    def __init__(
        self,
        *,
        low: Sequence[float],
        high: Sequence[float],
        guessed: int,
        most: float | None = None,
        rest: Sequence[float] = (0.0,),
        **kwargs: Any,
    ) -> None:
        super().__init__(**{**kwargs, "dtype": "float32"})
        self.set_options(low=list(low), high=list(high), guessed=guessed, most=most, rest=list(rest))

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape[0]

    def call(self, inputs: Sequence[tf.Tensor]) -> tf.Tensor:
        outputs, codes = inputs
        low, high = np.array([list(self.low), list(self.high)], np.float32)
        numbers = tf.where(tf.math.is_nan(codes[:, : low.size]), low, codes[:, : low.size])
        ranges = np.where(high > low, high - low, np.inf).astype(np.float32)
        excess = 2 * (tf.maximum(low - numbers, numbers - high) / ranges - _MARGIN)
        square = tf.reduce_sum(tf.square(tf.clip_by_value(excess, 0, _FARTHEST)), 1, keepdims=True)

        places = np.arange(outputs.shape[-1])
        turns = np.arange(self.ensemble_size)[:, None] / self.ensemble_size + places / self.guessed
        guesses = np.float32(LARGEST_GUESS * np.cos(2 * np.pi * turns) * (places < self.guessed))
        factor = tf.minimum(tf.math.log1p(square), self.most) if self.most else tf.math.log1p(square)
        spread = self.in_blocks(lambda blocks: blocks * self.own(guesses)[:, None], factor)
        return (outputs + square * np.array(list(self.rest), np.float32)) / (1 + square) + spread
