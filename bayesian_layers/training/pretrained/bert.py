"""`--model bert`: the texts become token ids, and each method fine-tunes the checkpoint."""

import dataclasses
import hashlib
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from bayesian_layers.data import Dataset
from bayesian_layers.models.bert.checkpoint import locate, read_config, weight_files
from bayesian_layers.models.bert.network import bert
from bayesian_layers.models.bert.tokenizer import BertTokenizer
from bayesian_layers.models.factory import LayerFactory
from bayesian_layers.training.options import DEFAULT_BERT, TrainingOptions
from bayesian_layers.training.pretrained.readable import without_unreadable
from bayesian_layers.training.pretrained.text_length import choose_length
from bayesian_layers.training.pretrained.tokens import TokenRows


@dataclasses.dataclass(frozen=True)
class Bert:
    """One checkpoint. Its saved models take strings, or token ids like its rows."""

    folder: Path
    tokenizer: BertTokenizer
    pooling: str

    def network(self, outputs: int, layers: LayerFactory) -> keras.Model:
        """A fresh copy of the pretrained network under a method, with a new head."""
        length = self.tokenizer.max_length
        return bert(self.folder, outputs, method=layers, pooling=self.pooling, max_length=length)

    def encode(self, x: Any) -> Any:
        return x

    def for_saving(self, model: Any) -> Any:
        return model

    def for_scoring(self, model: Any) -> Any:
        return model


def as_tokens(dataset: Dataset, options: TrainingOptions) -> Dataset:
    """The same dataset with ids for `x`. It downloads the checkpoint, and checks its config."""
    folder = locate(options.pretrained or DEFAULT_BERT)
    positions = read_config(folder, options.max_length).max_position_embeddings
    widest = read_config(folder, positions).tokenizer
    dataset = without_unreadable(dataset, lambda texts: widest.unreadable(widest(texts)))
    padding = widest.ids["[PAD]"]
    length, notes = choose_length(
        dataset,
        lambda texts: tf.math.count_nonzero(widest(texts) != padding, 1),
        positions=positions,
        given=options.max_length,
    )
    tokenizer = dataclasses.replace(widest, max_length=length)
    # A TPU needs one width. On a GPU, XLA compiles once for each width, so there should be few of them.
    multiple = length if options.strategy == "tpu" else 8 if tf.config.list_logical_devices("GPU") else 1
    tokenize = tf.function(  # Traced once, for all the pipelines.
        lambda texts: tokenizer(texts, multiple=length), [tf.TensorSpec([None], tf.string)], autograph=False
    )
    splits: dict[str, Any] = {
        name: TokenRows(rows, tokenize, padding, length, multiple) for name, rows in dataset.splits.items()
    }
    return dataclasses.replace(
        dataset.with_notes(*notes),
        **splits,
        form="tokens",
        pretrained=Bert(folder, tokenizer, options.pooling),
        fingerprint=_fingerprint(dataset.fingerprint, folder, tokenizer),
    )


def _fingerprint(of_data: str, folder: Path, tokenizer: BertTokenizer) -> str:
    """A hash of the data, the weights and the tokenizer. A run resumes only if it is unchanged."""
    digest = hashlib.sha256()
    for path in weight_files(folder):
        with path.open("rb") as weights:
            hashlib.file_digest(weights, lambda: digest)
    digest.update(repr((of_data, dataclasses.astuple(tokenizer))).encode())
    return digest.hexdigest()
