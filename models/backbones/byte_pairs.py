"""Takes the memory out of KerasHub's byte-pair tokenizer.

It keeps every word that it has seen in a table. An export would hold the user's words, and a server's table
would grow without bound.
"""

from typing import Any

import tensorflow as tf


class _OneBatch:
    """In place of the table. The tokenizer inserts a batch's words and looks them up; they are then gone."""

    def __init__(self, unsplit: list[str]) -> None:
        self._unsplit = unsplit
        self._inserted: list[tuple[tf.Tensor, tf.Tensor]] = []

    def insert(self, words: tf.Tensor, pieces: tf.Tensor) -> None:
        self._inserted.append((words, pieces))

    def lookup(self, words: tf.Tensor) -> tf.Tensor:
        """Each word's pieces, or "" for one that is not known."""
        lasting = tf.constant(["", *self._unsplit])
        known, pieces = (
            tf.concat(parts, 0) for parts in zip((lasting, lasting), *self._inserted, strict=True)
        )
        self._inserted.clear()
        distinct, numbers = tf.unique(tf.concat([known, words], 0))
        count = tf.size(known)
        places = tf.math.unsorted_segment_max(tf.range(count), numbers[:count], tf.size(distinct))
        return tf.gather(pieces, tf.maximum(tf.gather(places, numbers[count:]), 0))


def forget_words(tokenizer: Any) -> None:
    with tf.init_scope():
        if hasattr(tokenizer, "_maybe_initialized_tf"):
            tokenizer._maybe_initialized_tf()
    del tokenizer.cache  # Merely replaced, the table would stay tracked, and so be exported.
    tokenizer.cache = _OneBatch(list(tokenizer.unsplittable_tokens or ()))
