"""What the frozen and the fine-tuned encoders of text share: which rows are texts, and which can be read."""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from bayesian_layers._inputs.signature import to_array

_SPECIAL_TOKEN = re.compile(r"\[.+\]|<.+>")


def are_texts(x: Any) -> bool:
    """Whether any of the rows is a string."""
    if tf.is_tensor(x):
        return x.dtype == tf.string
    if isinstance(x, list | tuple):
        return any(isinstance(row, str | bytes) for row in x)
    return isinstance(x, str | bytes) or (hasattr(x, "shape") and to_array(x).dtype.kind in "OSUT")


def as_texts(x: Any) -> Any:
    """Strings `[rows]`. NumPy alone would turn a missing value among them into the text "nan"."""
    if tf.is_tensor(x) and x.dtype == tf.string:
        return x
    if isinstance(x, str | bytes):
        raise ValueError("Expected a list of texts; got one string. Put it in a list.")
    rows = np.asarray(x, object)
    rows = rows[:, 0] if rows.shape[1:] == (1,) else rows
    if rows.ndim != 1:
        raise ValueError(f"Expected a list of texts, of shape [rows]; got shape {rows.shape}.")
    for place, row in enumerate(rows):
        if not isinstance(row, str | bytes):
            raise ValueError(
                f'Expected a text in each row; got {row!r} in row {place}. Drop it, or fill it with "".'
            )
    return rows


def word_pieces(vocabulary: Iterable[str]) -> np.ndarray:
    """1 for each token that has a letter or a digit; 0 for punctuation, `[UNK]` and the like."""
    tokens = (any(map(str.isalnum, token)) and not _SPECIAL_TOKEN.fullmatch(token) for token in vocabulary)
    return np.fromiter(tokens, np.float32)


def has_no_words(ids: tf.Tensor, pieces: np.ndarray) -> tf.Tensor:
    """`[rows]`: whether none of a row's ids is one of the `word_pieces`."""
    return tf.reduce_sum(tf.gather(pieces, tf.clip_by_value(ids, 0, len(pieces) - 1)), 1) < 1
