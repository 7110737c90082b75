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
from bayesian_layers.models.bert_tokenizer import BertTokenizer
from bayesian_layers.models.factory import LayerFactory

_WINDOW = 32  # Batches whose rows are regrouped by length.


class TokenSplit(Split):
    """A split of strings, read as token ids. Each batch is padded to its longest row, then to `multiple`.

    Padding costs as much as text, so rows of like length are batched together, out of their stored order.
    """

    def __init__(self, texts: Split, tokenizer: BertTokenizer, multiple: int) -> None:
        self.rows, self._texts, self._tokenizer, self._multiple = texts.rows, texts, tokenizer, multiple

    def dataset(
        self, batch_size: int | None = None, *, seed: int | tf.Tensor | None = None
    ) -> tf.data.Dataset:
        if not batch_size:  # Single rows are all as wide as can be, since the caller will stack them.
            width = self._tokenizer.max_length
            ids = self._texts.dataset(256, seed=seed).map(
                lambda x, y: (self._tokenizer(x, multiple=width), y)
            )
            return ids.unbatch().apply(tf.data.experimental.assert_cardinality(self.rows))

        def regrouped(number: tf.Tensor, window: Any) -> tf.data.Dataset:
            x, y = window
            lengths = tf.math.count_nonzero(self._tokenizer(x) != self._tokenizer.ids["[PAD]"], 1)
            # Training drops a short last batch, so that one keeps the rows that it had.
            full = tf.shape(y)[0] // batch_size * batch_size
            groups = tf.reshape(tf.argsort(lengths[:full], stable=True), [-1, batch_size])
            if seed is not None:
                groups = tf.random.experimental.stateless_shuffle(groups, [tf.cast(seed, tf.int64), number])
            order = tf.concat([tf.reshape(groups, [-1]), tf.range(full, tf.shape(y)[0])], 0)
            return tf.data.Dataset.from_tensor_slices((tf.gather(x, order), tf.gather(y, order))).batch(
                batch_size
            )

        windows = self._texts.dataset(batch_size * _WINDOW, seed=seed).enumerate()
        batches = windows.flat_map(regrouped).map(
            lambda x, y: (self._tokenizer(x, multiple=self._multiple), y)
        )
        return batches.apply(tf.data.experimental.assert_cardinality(-(-self.rows // batch_size)))

    def arrays(self, limit: int | None = None) -> tuple[np.ndarray, np.ndarray]:
        x, y = self._texts.arrays(limit)
        return self._tokenizer(x, multiple=self._multiple).numpy(), y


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
        multiple = self._tokenizer.max_length if static else 8 if tf.config.list_logical_devices("GPU") else 1
        fields = {field.name: getattr(problem, field.name) for field in dataclasses.fields(problem)}
        for name, value in fields.items():
            if isinstance(value, Split):
                fields[name] = TokenSplit(value, self._tokenizer, multiple)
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
