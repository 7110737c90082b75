"""The parts of BERT that no method changes. Whatever has a kernel comes from the layer factory."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bayesian_layers._checks import require
from bayesian_layers._config import register
from bayesian_layers._draws.noise import UNREADABLE, flag_rows
from bayesian_layers.models.bert.tokenizer import BertTokenizer
from bayesian_layers.models.texts import are_texts, as_texts


def _look_up(table: Any, rows: tf.Tensor) -> tf.Tensor:
    """`table[rows]` with a dense gradient: Adam takes too long a step on a sparse one that repeats a row."""
    return tf.gather(tf.reshape(table, table.shape), tf.clip_by_value(rows, 0, table.shape[0] - 1))


@register
class BertEmbeddings(keras.Layer):
    """Ids `[rows, length]` to word + position + segment vectors `[rows, length, width]`.

    Tokens after the first `[SEP]` are the second segment, so a pair of sentences needs no further input.
    An id outside the vocabulary, or a token past the last position, gives NaN: in compiled code and in
    an export only its own row is lost, where `check_inputs` cannot run.

    The layer's config holds the tokenizer, so a `BayesianModel` and its export also take strings.

    Args:
        flags_unreadable: whether a model's answers say which texts are `unreadable`.
    """

    def __init__(
        self,
        *,
        tokenizer: Mapping[str, Any],
        words: int,
        positions: int,
        segments: int,
        width: int,
        flags_unreadable: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.tokenizer, self.flags_unreadable = BertTokenizer(**tokenizer), flags_unreadable
        self.words, self.positions, self.segments, self.width = words, positions, segments, width

    def build(self, input_shape: Any) -> None:
        def table(name: str, rows: int) -> keras.Variable:
            initializer = keras.initializers.TruncatedNormal(stddev=0.02)
            return self.add_weight(shape=(rows, self.width), initializer=initializer, name=name)

        self.word_table = table("word_embeddings", self.words)
        self.position_table = table("position_embeddings", self.positions)
        self.segment_table = table("segment_embeddings", self.segments)

    def new_input(self) -> keras.KerasTensor:
        return keras.Input((None,), dtype="int32", name="token_ids")

    def as_rows(self, x: Any) -> Any:
        return as_texts(x) if are_texts(x) else x

    def as_batch(self, rows: Any) -> Any:
        return self.tokenizer(rows) if are_texts(rows) else rows

    def serving_signatures(self) -> dict[str, Any]:
        return {"text": self.tokenizer.for_export()}

    def call(self, ids: tf.Tensor) -> tf.Tensor:
        if self.flags_unreadable:
            flag_rows(UNREADABLE, self.tokenizer.unreadable(ids))
        real = ids != self.tokenizer.ids["[PAD]"]
        position = tf.cumsum(tf.cast(real, tf.int32), axis=1, exclusive=True)
        segment = tf.cumsum(tf.cast(ids == self.tokenizer.ids["[SEP]"], tf.int32), axis=1, exclusive=True)
        vectors = (
            _look_up(self.word_table, ids)
            + _look_up(self.segment_table, segment)
            + _look_up(self.position_table, position)
        )
        bad = (ids < 0) | (ids >= self.words) | (real & (position >= self.positions))
        return tf.where(bad[..., None], tf.constant(np.nan, vectors.dtype), vectors)

    def check_inputs(self, x: Any) -> None:
        """Refuses ids that `call` would answer with NaN. `BayesianModel` calls it with each batch."""
        if tf.nest.is_nested(x) or not x.dtype.is_integer:
            return  # The network's input is not the ids.
        require(
            (x >= 0) & (x < self.words),
            x,
            f"Expected token ids from 0 to {self.words - 1}; got {{}}. Make them with tokenizer_of(model).",
        )
        lengths = tf.math.count_nonzero(x != self.tokenizer.ids["[PAD]"], axis=-1)
        message = f"Expected at most {self.positions} tokens a row; got {{}}. Truncate them."
        require(lengths <= self.positions, lengths, message)

    def compute_output_shape(self, input_shape: Any) -> Any:
        return (*input_shape, self.width)

    def get_config(self) -> dict[str, Any]:
        names = ("words", "positions", "segments", "width", "flags_unreadable")
        options = {name: getattr(self, name) for name in names}
        return super().get_config() | options | {"tokenizer": dataclasses.asdict(self.tokenizer)}


@register
class BertAttention(keras.Layer):
    """softmax(Q K^T / sqrt(d)) V for each head, over the real tokens (Vaswani et al., 2017).

    Takes `[query, key, value, real]`: three `[rows, length, width]` and a boolean `[rows, length]`.
    Its dropout of attention weights acts in training only, under every method.
    """

    def __init__(self, *, heads: int, rate: float, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.heads, self.rate = heads, rate
        self.dropout = keras.layers.Dropout(rate, dtype=self.dtype_policy)

    def build(self, input_shape: Any) -> None:
        self.width = input_shape[0][-1]

    def call(self, inputs: list[tf.Tensor], training: bool | None = None) -> tf.Tensor:
        *projections, real = inputs
        rows, length = keras.ops.shape(real)
        depth = self.width // self.heads
        query, key, value = (tf.reshape(p, [rows, length, self.heads, depth]) for p in projections)
        scores = tf.cast(tf.einsum("bqhd,bkhd->bhqk", query * depth**-0.5, key), tf.float32)
        weights = tf.nn.softmax(tf.where(real[:, None, None, :], scores, -1e30))
        weights = self.dropout(tf.cast(weights, value.dtype), training=training)
        return tf.reshape(tf.einsum("bhqk,bkhd->bqhd", weights, value), [rows, length, self.width])

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape[0]

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"heads": self.heads, "rate": self.rate}


@register
class BertPooling(keras.Layer):
    """`[hidden, real]` to `[rows, width]`: the `"mean"` of the real tokens, or the first of them, `"cls"`."""

    def __init__(self, *, pooling: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if pooling not in ("mean", "cls"):
            raise ValueError(f"Expected pooling to be 'mean' or 'cls'; got {pooling!r}.")
        self.pooling = pooling

    def call(self, inputs: list[tf.Tensor]) -> tf.Tensor:
        hidden, real = inputs
        weights = tf.cast(real, tf.float32)
        if self.pooling == "cls":
            weights *= tf.cast(tf.cumsum(weights, axis=1) == 1, tf.float32)
        weights /= tf.maximum(tf.reduce_sum(weights, axis=1, keepdims=True), 1)
        return tf.cast(tf.reduce_sum(tf.cast(hidden, tf.float32) * weights[..., None], axis=1), hidden.dtype)

    def compute_output_shape(self, input_shape: Any) -> Any:
        return (input_shape[0][0], input_shape[0][-1])

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"pooling": self.pooling}
