"""BERT (Devlin et al., 2019) under any method, from pretrained weights."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from bayesian_layers._compat.private import layers_of
from bayesian_layers.models.bert.checkpoint import BertConfig, locate, read_config, read_weights
from bayesian_layers.models.bert.layers import BertAttention, BertEmbeddings, BertPooling
from bayesian_layers.models.bert.tokenizer import BertTokenizer
from bayesian_layers.models.convert.weights import copy_trained_weights, train_only_updates, unwrapped
from bayesian_layers.models.factories.standard import LoRAFactory
from bayesian_layers.models.factory import LayerFactory, layer_factory
from bayesian_layers.models.networks.input_and_head import finish


def bert(
    source: str | os.PathLike[str] | BertConfig,
    num_classes: int,
    *,
    method: str | LayerFactory = "deterministic",
    pooling: str = "mean",
    max_length: int | None = None,
    factor_spread: float = 0.05,
    **options: Any,
) -> keras.Model:
    """Builds a text classifier on BERT: int32 token ids `[batch, length] -> [batch, num_classes]`.

    The encoder's last layer is named `hidden_states`. Pooling, a tanh pooler, layer normalisation and the
    method's head follow it. Every dense layer and hidden dropout is the method's, but only the pooler
    is ever spectrally normalised: a bound on the encoder would undo its pretraining.
    A `BayesianModel` of it also takes strings; for the bare network, `tokenizer_of(network)` makes the ids.

    Ids are padded on the right with `[PAD]`, which changes no prediction. There is no mask or segment input:
    tokens after the first `[SEP]` are the second segment. An id outside the vocabulary is an error in a
    `BayesianModel`, and gives NaN in a bare network or an export.

    A checkpoint's weights may be in shards, and its task heads are ignored. Whether it is cased is read from
    `tokenizer_config.json`, else from `tokenizer.json`, else from the vocabulary. Relative positions are
    refused, and so is a tokenizer with added tokens or another normaliser.

    Args:
        source: a Hugging Face name, a folder in that format, or a `BertConfig` for random weights.
        num_classes: the number of outputs.
        method: a method's name or a `LayerFactory`.
        pooling: `"mean"` averages the real tokens, and its pooler starts as the identity. `"cls"` takes
            the first token through the checkpoint's own pooler, as in the paper.
        max_length: the most tokens of a text that the tokenizer keeps; 128 by default.
        factor_spread: ensemble members' factors start at N(1, factor_spread^2), so each member starts
            near the pretrained network. LoRA updates start at this share of their kernel's size.
        **options: the method's options, such as `ensemble_size`.
    """
    layers = layer_factory(method, **options)
    if isinstance(source, BertConfig):
        config, weights = source, None
        if max_length is not None:
            tokenizer = dataclasses.replace(config.tokenizer, max_length=max_length)
            config = dataclasses.replace(config, tokenizer=tokenizer)
    else:
        folder = locate(source)
        config, weights = read_config(folder, max_length), read_weights(folder)

    graph = _Graph(config, layers, weights, factor_spread)
    ids = keras.Input((None,), dtype="int32", name="token_ids")
    real = keras.ops.not_equal(ids, config.tokenizer.ids["[PAD]"])
    hidden = graph.embed(ids)
    for index in range(config.num_hidden_layers):
        hidden = graph.block(hidden, real, f"encoder.layer.{index}")
    hidden = keras.layers.Identity(name="hidden_states")(hidden)
    pooled = graph.pooler(BertPooling(pooling=pooling, name="pooling")([hidden, real]), pooling)
    features = keras.layers.LayerNormalization(epsilon=1e-5, name="head_norm")(pooled)
    network = finish(graph.dropout(features), num_classes, layers, "bert")
    if isinstance(layers, LoRAFactory):
        train_only_updates(network)
    return network


def tokenizer_of(model: keras.Model) -> BertTokenizer:
    """Returns the `BertTokenizer` that is saved inside a BERT model.

    Args:
        model: a network from `bert`, or a `BayesianModel` or an ensemble of them.
    """
    if embeddings := layers_of(model, BertEmbeddings):
        return embeddings[0].tokenizer
    raise ValueError(f"Expected a model made by models.bert; {model.name!r} has no BERT embeddings.")


@dataclasses.dataclass(frozen=True)
class _Graph:
    """Applies BERT's layers to symbolic tensors, and fills each from the checkpoint entry of its name."""

    config: BertConfig
    layers: LayerFactory
    weights: Mapping[str, np.ndarray] | None
    factor_spread: float

    def embed(self, ids: keras.KerasTensor) -> keras.KerasTensor:
        layer = BertEmbeddings(
            tokenizer=dataclasses.asdict(self.config.tokenizer),
            words=self.config.vocab_size,
            positions=self.config.max_position_embeddings,
            segments=self.config.type_vocab_size,
            width=self.config.hidden_size,
            flags_unreadable=True,
            name="embeddings",
        )
        x = layer(ids)
        self._fill(layer, [f"embeddings.{t}_embeddings.weight" for t in ("word", "position", "token_type")])
        return self.dropout(self._normalize(x, "embeddings.LayerNorm"))

    def block(self, x: keras.KerasTensor, real: keras.KerasTensor, name: str) -> keras.KerasTensor:
        config = self.config
        attention = BertAttention(heads=config.num_attention_heads, rate=config.attention_probs_dropout_prob)
        roles = [self._dense(x, f"{name}.attention.self.{role}") for role in ("query", "key", "value")]
        x = self._residual(x, attention([*roles, real]), f"{name}.attention.output")
        wide = self._dense(x, f"{name}.intermediate.dense", config.intermediate_size, config.hidden_act)
        return self._residual(x, wide, f"{name}.output")

    def pooler(self, x: keras.KerasTensor, pooling: str) -> keras.KerasTensor:
        width = self.config.hidden_size
        layer = self.layers.dense(width, activation="tanh", name="pooler")
        pooled = layer(x)
        if pooling == "cls" and self.weights is not None:
            if "pooler.dense.weight" not in self.weights:
                raise ValueError("Expected a pooler in the checkpoint; it has none. Use pooling='mean'.")
            self._adopt(layer, "pooler.dense", width, width)
        else:
            copy_trained_weights(layer, np.eye(width), np.zeros(width), factor_spread=self.factor_spread)
        return pooled

    def dropout(self, x: keras.KerasTensor) -> keras.KerasTensor:
        return self.layers.dropout(self.config.hidden_dropout_prob)(x)

    def _residual(self, x: keras.KerasTensor, branch: keras.KerasTensor, name: str) -> keras.KerasTensor:
        update = self.dropout(self._dense(branch, f"{name}.dense"))
        return self._normalize(keras.layers.Add()([x, update]), f"{name}.LayerNorm")

    def _dense(
        self, x: keras.KerasTensor, name: str, units: int | None = None, activation: str | None = None
    ) -> keras.KerasTensor:
        units = units or self.config.hidden_size
        layer = unwrapped(self.layers.dense(units, activation=activation, name=name.replace(".", "_")))
        y = layer(x)
        if self.weights is not None:
            self._adopt(layer, name, x.shape[-1], units)
        return y

    def _normalize(self, x: keras.KerasTensor, name: str) -> keras.KerasTensor:
        layer = keras.layers.LayerNormalization(
            epsilon=self.config.layer_norm_eps, name=name.replace(".", "_")
        )
        y = layer(x)
        self._fill(layer, [f"{name}.weight", f"{name}.bias"])
        return y

    def _adopt(self, layer: keras.Layer, name: str, inputs: int, units: int) -> None:
        kernel, bias = self._array(f"{name}.weight", (units, inputs)), self._array(f"{name}.bias", (units,))
        copy_trained_weights(layer, kernel.T, bias, factor_spread=self.factor_spread)

    def _fill(self, layer: keras.Layer, names: list[str]) -> None:
        if self.weights is not None:
            for variable, name in zip(layer.weights, names, strict=True):
                variable.assign(self._array(name, tuple(variable.shape)))

    def _array(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        array = (self.weights or {}).get(name)
        if array is None or array.shape != shape:
            raise ValueError(
                f"Expected {name} of shape {shape} in model.safetensors, as config.json implies; got "
                f"{'no such entry' if array is None else array.shape}. Use the files of one checkpoint."
            )
        return array.astype(np.float32)
