"""What `--model bert` adds to a run: token ids in place of strings, and strings again in the export."""

import dataclasses
import hashlib
import os
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bayesian_layers.experiments.data import Problem, Split
from bayesian_layers.models.bert import bert, tokenizer_of
from bayesian_layers.models.bert_checkpoint import locate, read_config
from bayesian_layers.models.factory import LayerFactory

_WINDOW = 32  # Batches whose rows are regrouped by length.


class TokenSplit(Split):
    """A split of strings, read as token ids. Each batch is padded to its longest row, then to `multiple`.

    Padding costs as much as text, so rows of like length are batched together, out of their stored order.
    """

    def __init__(self, texts: Split, tokenize: Any, padding: int, width: int, multiple: int) -> None:
        """`tokenize` gives rows of `width` ids, filled with `padding`."""
        self.rows, self._texts, self._tokenize = texts.rows, texts, tokenize
        self._padding, self._width, self._multiple = padding, width, multiple

    def _lengths(self, ids: tf.Tensor) -> tf.Tensor:
        return tf.math.count_nonzero(ids != self._padding, 1, dtype=tf.int32)

    def _trimmed(self, ids: tf.Tensor) -> tf.Tensor:
        if self._multiple >= self._width:
            return ids
        return ids[:, : -(-tf.reduce_max(self._lengths(ids)) // self._multiple) * self._multiple]

    def dataset(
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

        batches = self._texts.dataset(size * _WINDOW, seed=seed).enumerate().flat_map(regrouped)
        return batches.apply(tf.data.experimental.assert_cardinality(-(-self.rows // size)))

    def arrays(self, limit: int | None = None) -> tuple[np.ndarray, np.ndarray]:
        x, y = self._texts.arrays(limit)
        return self._trimmed(self._tokenize(tf.constant(x, tf.string))).numpy(), y


@dataclasses.dataclass(frozen=True)
class _TokenProblem(Problem):
    @property
    def has_strings(self) -> bool:
        return False

    def keras_inputs(self) -> Any:
        return keras.Input((None,), dtype="int32", name="token_ids")


class TextModel:
    """One checkpoint, as the runner uses it. Making it downloads the checkpoint and checks its config."""

    def __init__(
        self, pretrained: str | os.PathLike[str], *, max_length: int | None = None, pooling: str = "mean"
    ) -> None:
        self._folder, self._pooling = locate(pretrained), pooling
        self._tokenizer = read_config(self._folder, max_length).tokenizer

    def encode(self, problem: Problem, *, static: bool = False) -> Problem:
        """The same problem with ids for `x`. With `static`, for a TPU, every row is `max_length` wide."""
        # On a GPU, XLA compiles once for each width, so there should be few of them.
        width = self._tokenizer.max_length
        multiple = width if static else 8 if tf.config.list_logical_devices("GPU") else 1
        tokenize = tf.function(  # Traced once, for all the pipelines.
            lambda texts: self._tokenizer(texts, multiple=width),
            [tf.TensorSpec([None], tf.string)],
            autograph=False,
        )
        fields = {field.name: getattr(problem, field.name) for field in dataclasses.fields(problem)}
        for name, value in fields.items():
            if isinstance(value, Split):
                fields[name] = TokenSplit(value, tokenize, self._tokenizer.ids["[PAD]"], width, multiple)
        fields["fingerprint"] = self._fingerprint(problem.fingerprint)
        return _TokenProblem(**fields)

    def network(self, outputs: int, method: str | LayerFactory, **options: Any) -> keras.Model:
        """A fresh copy of the pretrained network under a method, with a new head."""
        length = self._tokenizer.max_length
        return bert(self._folder, outputs, method=method, pooling=self._pooling, max_length=length, **options)

    @property
    def preprocessors(self) -> dict[str, Callable[..., tf.Tensor]]:
        """For `BayesianModel.export`: the signature `text`, which takes raw strings."""
        return {"text": self._tokenizer.for_export()}

    def _fingerprint(self, of_data: str) -> str:
        """Changes with the data, the weights or the tokenizer, so that a run resumes only from the same."""
        with (self._folder / "model.safetensors").open("rb") as weights:
            digest = hashlib.file_digest(weights, "sha256")
        digest.update(repr((of_data, dataclasses.astuple(self._tokenizer))).encode())
        return digest.hexdigest()


def encode_texts(model: keras.Model, texts: Any) -> np.ndarray:
    """The token ids that a loaded BERT model takes for these strings."""
    return tokenizer_of(model)(texts).numpy()
