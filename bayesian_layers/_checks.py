"""Checks on values that raise the same ValueError eagerly and inside a `tf.data` pipeline."""

import contextlib
import re
from collections.abc import Iterator

import tensorflow as tf


def require(valid: tf.Tensor, values: tf.Tensor, message: str) -> None:
    """Raises `message` unless all of `valid` is true; its `{}` is filled with the first invalid value.

    Never call it in a compiled step: XLA drops assertions.
    """
    if tf.executing_eagerly():
        if not valid.numpy().all():
            raise ValueError(message.format(values.numpy()[~valid.numpy()].flat[0]))
        return

    def fail() -> tf.Operation:
        first = tf.boolean_mask(tf.reshape(values, [-1]), ~tf.reshape(valid, [-1]))[0]
        return tf.debugging.Assert(False, [tf.strings.format(f"<<{message}>>", first)])

    tf.cond(tf.reduce_all(valid), tf.no_op, fail)


@contextlib.contextmanager
def as_value_errors() -> Iterator[None]:
    """Turns a `require` that failed inside a pipeline into its ValueError."""
    try:
        yield
    except tf.errors.InvalidArgumentError as error:
        if found := re.search(r"<<(Expected .*?)>>", error.message):
            raise ValueError(found.group(1)) from None
        raise
