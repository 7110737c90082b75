"""Which member of an ensemble layer answers which row."""

import keras
import tensorflow as tf

from bayesian_layers._compat.keras_calls import outermost_call
from bayesian_layers._draws.context import CallContext
from bayesian_layers._draws.noise import current_draw, require_no_export, scrambled

_SHIFT = "bayesian_layers_member_shift"


class FixedBlocks(CallContext):
    """While it is active, block k of a batch goes to member k in inference too, as it does in training."""


def blocks_of_rows(rows: tf.Tensor, count: int) -> tf.Tensor:
    """Each row's place among `count` contiguous, near-equal blocks, `[rows]`."""
    return tf.range(rows) * count // tf.maximum(rows, 1)


def from_own_block(outputs: list[tf.Tensor]) -> tf.Tensor:
    """The rows of block k from `outputs[k]`. XLA cannot split a batch whose size it learns as it runs."""
    selected, rank = outputs[0], len(outputs[0].shape)
    blocks = blocks_of_rows(tf.shape(selected)[0], len(outputs))[(slice(None), *[None] * (rank - 1))]
    for block, own in enumerate(outputs[1:], 1):
        selected = tf.where(blocks == block, own, selected)
    return selected


class Members:
    """One layer's members, and how they share a batch outside a `BayesianModel`'s draws.

    Each member gets one block of the rows. In inference the members move round by a random step with each
    call, so that a row meets all of them in time. Every layer of a network must make the same step. So it
    depends on the number of calls alone, and the first layer in a model's call makes it for the others.
    """

    def __init__(self, layer: keras.Layer, size: int) -> None:
        self._layer, self._size = layer, size
        self._calls = keras.random.SeedGenerator(0)  # Kept from Keras's tracking: it is not saved.

    def of_rows(self, rows: tf.Tensor) -> tf.Tensor:
        """Each row's member, `[rows]`. In a draw, its one member, `[1]`."""
        if draw := current_draw():
            return tf.reshape(draw.index % self._size, [1])
        blocks, shift = blocks_of_rows(rows, self._size), self._shift()
        return blocks if shift is None else (blocks + shift) % self._size

    def by_block(self, values: tf.Tensor) -> tf.Tensor:
        """Values `[members, ...]` in the order of the blocks. In a draw, its one member's, `[1, ...]`."""
        if current_draw():
            return tf.gather(values, self.of_rows(1))
        return values if (shift := self._shift()) is None else tf.roll(values, -shift, 0)

    def _shift(self) -> tf.Tensor | None:
        call = outermost_call()
        if self._size == 1 or call.get("training") or FixedBlocks.current():
            return None
        require_no_export(self._layer, "answers each row by one member of its ensemble")
        if not call or not getattr(self._layer, "stochastic", True):
            return None
        graph, shift = call.get(_SHIFT, (None, None))
        if shift is None or not _is_within(graph):
            count = tf.cast(tf.cast(self._calls.next()[1], tf.int32), tf.uint32)
            shift = tf.cast(tf.bitwise.right_shift(scrambled(count), tf.constant(1, tf.uint32)), tf.int32)
            call[_SHIFT] = (None if tf.executing_eagerly() else shift.graph, shift)
        return shift % self._size


def _is_within(graph: tf.Graph | None) -> bool:
    """Whether the caller can read a tensor of `graph`. One made inside a finished loop it cannot."""
    current = tf.compat.v1.get_default_graph()
    while graph is not None and current is not None and current is not graph:
        current = getattr(current, "outer_graph", None)
    return current is not None
