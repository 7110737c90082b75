"""`--model bert`: tokenizes the data, builds the pretrained network, and lets the export take strings."""

import dataclasses
import hashlib
import os
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bayesian_layers.experiments.data import Problem, Split
from bayesian_layers.experiments.data.tokens import TokenProblem, TokenSplit
from bayesian_layers.models.bert.checkpoint import locate, read_config, weight_files
from bayesian_layers.models.bert.network import bert, tokenizer_of
from bayesian_layers.models.factory import LayerFactory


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
        return TokenProblem(**fields)

    def network(self, outputs: int, method: str | LayerFactory, **options: Any) -> keras.Model:
        """A fresh copy of the pretrained network under a method, with a new head."""
        length = self._tokenizer.max_length
        return bert(self._folder, outputs, method=method, pooling=self._pooling, max_length=length, **options)

    @property
    def preprocessors(self) -> dict[str, Callable[..., tf.Tensor]]:
        """For `BayesianModel.export`: the signature `text`, which takes raw strings."""
        return {"text": self._tokenizer.for_export()}

    def _fingerprint(self, of_data: str) -> str:
        """A hash of the data, the weights and the tokenizer. A run resumes only if it is unchanged."""
        digest = hashlib.sha256()
        for path in weight_files(self._folder):
            with path.open("rb") as weights:
                hashlib.file_digest(weights, lambda: digest)
        digest.update(repr((of_data, dataclasses.astuple(self._tokenizer))).encode())
        return digest.hexdigest()


def encode_texts(model: keras.Model, texts: Any) -> np.ndarray:
    """The token ids that a loaded BERT model takes for these strings."""
    return tokenizer_of(model)(texts).numpy()
