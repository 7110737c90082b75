"""BERT's tokenizer in core TensorFlow operations, so that training and serving run the same one.

It uses no lookup resource and no custom operation: any runtime that loads a SavedModel can run it.
"""

import dataclasses
import functools
import unicodedata
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from bayesian_layers.models.texts import as_texts, has_no_words, word_pieces

_LONGEST_WORD = 100  # Characters; BERT reads a longer word as [UNK].
_SPACE = r"[\t\n\r\p{Z}]"
_INVISIBLE = r"[\p{Cc}\p{Cf}\p{Co}\x{FFFD}]"
_PUNCTUATION = r"[[:punct:]\p{P}]"
_IDEOGRAPH = (
    r"[\x{3400}-\x{4DBF}\x{4E00}-\x{9FFF}\x{F900}-\x{FAFF}"
    r"\x{20000}-\x{2A6DF}\x{2A700}-\x{2CEAF}\x{2F800}-\x{2FA1F}]"
)
_LAST_FOLDED = 0x2FA1D  # No later character has a case or a decomposition.


class _StringMap:
    """A constant map from strings, searched by fingerprint."""

    def __init__(self, entries: Mapping[str, Any], dtype: tf.DType) -> None:
        with tf.init_scope():
            prints = self._fingerprint(tf.constant(list(entries))).numpy()
        order = np.argsort(prints)
        self._prints, self._dtype = prints[order], dtype
        self._keys = np.array(list(entries), object)[order]
        self._values = np.array(list(entries.values()), dtype.as_numpy_dtype)[order]

    @staticmethod
    def _fingerprint(strings: tf.Tensor) -> tf.Tensor:
        return tf.strings.to_hash_bucket_fast(strings, 2**62)

    def get(self, keys: tf.Tensor, default: Any) -> tf.Tensor:
        places = tf.searchsorted(self._prints[:-1], self._fingerprint(tf.reshape(keys, [-1])))
        places = tf.reshape(places, tf.shape(keys))
        found = tf.gather(tf.constant(self._keys, tf.string), places) == keys
        return tf.where(found, tf.gather(tf.constant(self._values, self._dtype), places), default)


@functools.cache
def _folding(lowercase: bool, decompose: bool) -> _StringMap:
    """Each character that lower-casing or canonical decomposition changes, with what it becomes."""
    changes = {}
    for character in map(chr, range(_LAST_FOLDED + 1)):
        folded = unicodedata.normalize("NFD", character) if decompose else character
        folded = folded.lower() if lowercase else folded
        if folded != character:
            changes[character] = folded
    return _StringMap(changes, tf.string)


@dataclasses.dataclass(frozen=True, kw_only=True)
class BertTokenizer:
    """Turns text into the token ids that `bert` takes, by WordPiece (Devlin et al., 2019).

    `tokenizer_of(network)` returns a pretrained network's. Call it on a list of strings to get int32 ids,
    laid out as `[CLS] pieces... [SEP] [PAD]...`. The characters `[SEP]` in a text do not become the special
    token.

    The ids are those of Hugging Face's Transformers, except perhaps for punctuation and combining marks that
    recent versions of Unicode added.

    Args:
        vocabulary: one token a line, as in `vocab.txt`; a token's id is its line, from 0.
        lowercase: fold case, for an uncased model.
        strip_accents: read `é` as `e`.
        split_ideographs: read each Chinese character as a word.
        max_length: the most ids a row may have, `[CLS]` and `[SEP]` included. Longer texts lose their end.
    """

    vocabulary: str = dataclasses.field(repr=False)
    lowercase: bool = True
    strip_accents: bool = True
    split_ideographs: bool = True
    max_length: int = 128

    def __post_init__(self) -> None:
        if missing := [token for token in ("[PAD]", "[UNK]", "[CLS]", "[SEP]") if token not in self.ids]:
            raise ValueError(f"Expected a BERT vocabulary, one token a line; it lacks {', '.join(missing)}.")
        if self.max_length < 3:
            raise ValueError(
                f"Expected max_length of at least 3, for [CLS], a token and [SEP]; got {self.max_length}."
            )

    @functools.cached_property
    def ids(self) -> dict[str, int]:
        """The id of each token."""
        return {token: line for line, token in enumerate(self.vocabulary.split("\n"))}

    @functools.cached_property
    def _pieces(self) -> _StringMap:
        return _StringMap(self.ids, tf.int32)

    def __call__(self, texts: Any, *, multiple: int = 1) -> tf.Tensor:
        """Turns strings `[rows]` into int32 ids `[rows, width]`, eagerly or in a graph.

        `width` is the longest row, rounded up to `multiple` and at most `max_length`. So
        `multiple=max_length` gives the static shape that a TPU needs.
        """
        texts = tf.convert_to_tensor(as_texts(texts), tf.string)
        if texts.shape.rank not in (1, None):
            raise ValueError(f"Expected a list of texts, of shape [rows]; got shape {texts.shape}.")
        room = self.max_length - 2
        words = self._words(tf.ensure_shape(texts, [None]))[:, :room]
        pieces = words.with_values(self._split(words.values)).merge_dims(1, 2)[:, :room]
        first, last = (tf.fill([tf.size(texts), 1], self.ids[token]) for token in ("[CLS]", "[SEP]"))
        rows = tf.concat([first, pieces, last], axis=1)
        longest = tf.maximum(rows.bounding_shape(axis=1, out_type=tf.int32), 2)
        width = tf.minimum(-(-longest // multiple) * multiple, self.max_length)
        ids = rows.to_tensor(self.ids["[PAD]"], shape=tf.stack([-1, width]))
        static_width = self.max_length if multiple >= self.max_length else None
        return tf.ensure_shape(ids, [texts.shape[0] if texts.shape.rank else None, static_width])

    def unreadable(self, ids: tf.Tensor) -> tf.Tensor:
        """Returns `[rows]`: whether a text has no letter or digit that the vocabulary knows.

        Args:
            ids: `[rows, width]`, from this tokenizer.
        """
        return has_no_words(ids, self._word_pieces)

    @functools.cached_property
    def _word_pieces(self) -> np.ndarray:
        return word_pieces(self.vocabulary.split("\n"))

    def for_export(self) -> Any:
        """This tokenizer as a preprocessor of `BayesianModel.export`, with one string input, `text`."""
        return tf.function(
            lambda text: self(text), input_signature=[tf.TensorSpec([None], tf.string, "text")]
        )

    def _words(self, texts: tf.Tensor) -> tf.RaggedTensor:
        """Normalises `[rows]` and splits it at spaces and punctuation, to `[rows, (words)]`."""
        replace = tf.strings.regex_replace
        texts = tf.strings.unicode_transcode(texts, "UTF-8", "UTF-8")  # Broken bytes become U+FFFD.
        texts = replace(replace(texts, _SPACE, " "), _INVISIBLE, "")
        if self.split_ideographs:
            texts = replace(texts, _IDEOGRAPH, r" \0 ")
        if self.lowercase or self.strip_accents:
            characters = tf.strings.unicode_split(texts, "UTF-8")
            folded = _folding(self.lowercase, self.strip_accents).get(characters.values, characters.values)
            texts = tf.strings.unsorted_segment_join(folded, characters.value_rowids(), tf.size(texts))
        if self.strip_accents:
            texts = replace(texts, r"\p{Mn}", "")
        return tf.strings.split(replace(texts, _PUNCTUATION, r" \0 "))

    def _split(self, words: tf.Tensor) -> tf.RaggedTensor:
        """Cuts all `[words]` at once into their longest known prefixes, to ids `[words, (pieces)]`."""
        lengths = tf.strings.length(words, unit="UTF8_CHAR")
        sizes = tf.range(1, max(map(len, self.ids)) + 1)

        def cut(active: tf.Tensor, starts: tf.Tensor, owners: tf.Tensor, ids: tf.Tensor) -> tuple[Any, ...]:
            word, left = tf.gather(words, active), tf.gather(lengths, active) - starts
            shape = [tf.size(active), tf.size(sizes)]
            spans = (tf.broadcast_to(part, shape) for part in (word[:, None], starts[:, None], sizes))
            prefixes = tf.strings.substr(*spans, unit="UTF8_CHAR")
            known = self._pieces.get(tf.where(starts > 0, "##", "")[:, None] + prefixes, -1)
            size = tf.reduce_max(tf.where((known >= 0) & (sizes <= left[:, None]), sizes, 0), axis=1)
            piece = tf.where(size > 0, tf.gather(known, tf.maximum(size - 1, 0), batch_dims=1), -1)
            more = (size > 0) & (size < left)
            return (
                active[more],
                (starts + size)[more],
                tf.concat([owners, active], 0),
                tf.concat([ids, piece], 0),
            )

        def numbered(chosen: tf.Tensor) -> tf.Tensor:
            return tf.range(tf.size(words))[chosen]

        active, overlong = numbered(lengths <= _LONGEST_WORD), numbered(lengths > _LONGEST_WORD)
        _, _, owners, ids = tf.while_loop(
            lambda active, *_: tf.size(active) > 0,
            cut,
            (active, tf.zeros_like(active), overlong, -tf.ones_like(overlong)),
            shape_invariants=(tf.TensorShape([None]),) * 4,
        )
        # A word that met a dead end (-1) keeps that entry alone, as [UNK].
        spelled = tf.math.unsorted_segment_min(ids, owners, tf.size(words)) >= 0
        keep = tf.gather(spelled, owners) | (ids < 0)
        ids = tf.where(ids < 0, self.ids["[UNK]"], ids)
        pieces = tf.ragged.stack_dynamic_partitions(ids[keep], owners[keep], tf.size(words))
        return pieces.with_row_splits_dtype(tf.int64)
