"""Text read as token ids, in batches of similar length."""

from typing import Any

import numpy as np
import tensorflow as tf

from bayesian_layers.data.rows import Rows

_WINDOW = 32  # Batches whose rows are regrouped by length.


class TokenRows(Rows):
    """Strings, read as token ids. Each batch is padded to its longest row, then to `multiple`.

    Padding costs as much as text, so rows of like length are batched together, out of their stored order.
    """

    def __init__(self, texts: Rows, tokenize: Any, padding: int, width: int, multiple: int) -> None:
        """`tokenize` gives rows of `width` ids, filled with `padding`."""
        self.rows, self._texts, self._tokenize = texts.rows, texts, tokenize
        self._padding, self._width, self._multiple = padding, width, multiple

    def _lengths(self, ids: tf.Tensor) -> tf.Tensor:
        return tf.math.count_nonzero(ids != self._padding, 1, dtype=tf.int32)

    def _trimmed(self, ids: tf.Tensor) -> tf.Tensor:
        if self._multiple >= self._width:
            return ids
        return ids[:, : -(-tf.reduce_max(self._lengths(ids)) // self._multiple) * self._multiple]

    def batches(
        self, batch_size: int | None = None, *, seed: int | tf.Tensor | None = None
    ) -> tf.data.Dataset:
        size = batch_size or 1

        def regrouped(number: tf.Tensor, window: Any) -> tf.data.Dataset:
            ids, y = self._tokenize(window[0]), window[1]
            rows = tf.data.Dataset.from_tensor_slices
            if not batch_size:  # Single rows stay as wide as can be, since the caller will stack them.
                return rows((ids, y))
            # Training drops a short last batch, so that one keeps the rows that it had.
            full = tf.shape(y)[0] // size * size
            groups = tf.reshape(tf.argsort(self._lengths(ids)[:full], stable=True), [-1, size])
            if seed is not None:
                groups = tf.random.experimental.stateless_shuffle(groups, [tf.cast(seed, tf.int64), number])
            order = tf.concat([tf.reshape(groups, [-1]), tf.range(full, tf.shape(y)[0])], 0)
            batches = rows((tf.gather(ids, order), tf.gather(y, order))).batch(size)
            return batches.map(lambda ids, y: (self._trimmed(ids), y))

        batches = self._texts.batches(size * _WINDOW, seed=seed).enumerate().flat_map(regrouped)
        return batches.apply(tf.data.experimental.assert_cardinality(-(-self.rows // size)))

    def arrays(self, limit: int | None = None) -> tuple[np.ndarray, np.ndarray]:
        x, y = self._texts.arrays(limit)
        return self._trimmed(self._tokenize(tf.constant(x, tf.string))).numpy(), y
