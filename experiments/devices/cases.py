"""The tiny networks of the device check: one for each layer, and each builder under each method."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

import bayesian_layers as bl
from bayesian_layers import distance, gp
from bayesian_layers.models.bert.checkpoint import BertConfig
from bayesian_layers.models.bert.network import bert
from bayesian_layers.models.bert.tokenizer import BertTokenizer
from bayesian_layers.models.networks.wide_resnet import wide_resnet

CLASSES = 3
_WIDTH = 4
_TOKENS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "a", "b", "c", "d")
_GP = {"head_options": {"num_features": 16}}
_METHODS: dict[str, dict[str, Any]] = {
    "deterministic": {},
    "mc-dropout": {},
    "mfvi": {},
    "batch-ensemble": {},
    "rank1": {},
    "sngp": _GP,
    "mcd-gp": _GP,
}


@dataclasses.dataclass(frozen=True)
class Case:
    """A maker of fresh networks with `CLASSES` logits, and the shape of one of their examples."""

    network: Callable[[], keras.Layer]
    shape: tuple[int, ...] = (_WIDTH,)
    tokens: bool = False

    def batch(self, rows: int) -> tuple[np.ndarray, np.ndarray]:
        """Seeded inputs and labels."""
        generator, shape = np.random.default_rng(0), (rows, *self.shape)
        labels = np.arange(rows, dtype=np.int32) % CLASSES
        if self.tokens:
            return generator.integers(len(_TOKENS), size=shape, dtype=np.int32), labels
        return generator.standard_normal(shape, dtype=np.float32), labels


def _hidden(
    layer: Callable[[], keras.Layer], shape: tuple[int, ...] = (_WIDTH,), tokens: bool = False
) -> Case:
    def network() -> keras.Model:
        head = keras.layers.Dense(CLASSES, dtype="float32")
        inputs = keras.Input(shape, dtype="int32" if tokens else "float32")
        return keras.Sequential([inputs, layer(), keras.layers.Flatten(), head])

    return Case(network, shape, tokens)


def _head(layer: Callable[[], keras.Layer]) -> Case:
    return Case(lambda: keras.Sequential([keras.Input((_WIDTH,)), keras.layers.Dense(_WIDTH), layer()]))


def _recurrent(cell: Callable[[int], keras.Layer]) -> keras.Layer:
    return keras.layers.RNN(cell(3))


def _self_attention(attention: Callable[[int, int], keras.Layer]) -> keras.Layer:
    sequence = keras.Input((_WIDTH, _WIDTH))
    return keras.Model(sequence, attention(2, 2)(sequence, sequence))


def _linear_cases() -> dict[str, Case]:
    """A case for each layer that replaces a stock dense, convolutional, attention or recurrent one."""
    stock = keras.layers
    calls: dict[type | None, tuple[tuple[Any, ...], int]] = {  # Its arguments, and its input's rank.
        stock.Dense: ((3,), 1),
        stock.Conv1D: ((3, 2), 2),
        stock.Conv2D: ((3, 2), 3),
        stock.Conv3D: ((3, 2), 4),
        stock.DepthwiseConv1D: ((2,), 2),
        stock.DepthwiseConv2D: ((2,), 3),
        stock.Conv1DTranspose: ((3, 2, 2), 2),
        stock.Conv2DTranspose: ((3, 2, 2), 3),
        stock.Conv3DTranspose: ((3, 2, 2), 4),
        stock.SeparableConv1D: ((3, 2), 2),
        stock.SeparableConv2D: ((3, 2), 3),
        stock.EinsumDense: (("abc,cde->abde", (None, 2, 3), None, "de"), 2),
    }
    around: dict[type | None, Callable[[Any], keras.Layer]] = {
        stock.LSTMCell: _recurrent,
        stock.GRUCell: _recurrent,
        stock.MultiHeadAttention: _self_attention,
    }
    cases = {}
    for name in bl.layers.__all__:
        layer = getattr(bl.layers, name)
        if call := calls.get(getattr(layer, "replaces", None)):
            cases[name] = _hidden(functools.partial(layer, *call[0]), (_WIDTH,) * call[1])
        elif wrap := around.get(getattr(layer, "replaces", None)):
            cases[name] = _hidden(functools.partial(wrap, layer), (_WIDTH,) * 2)
    return cases


def layer_cases() -> dict[str, Case]:
    """By class name, with any variant after a colon. The float64 GPs, exact and sparse, are left out."""
    plain = _hidden(lambda: keras.layers.Dense(3))
    return _linear_cases() | {
        "DenseRank1:cauchy": _hidden(lambda: bl.DenseRank1(3, posterior="cauchy")),
        "MCDropout": _hidden(lambda: bl.MCDropout(0.5)),
        "SpectralNormalization": _hidden(
            lambda: bl.SpectralNormalization(keras.layers.Conv2D(3, 2), bound=0.5), (_WIDTH,) * 3
        ),
        "RandomFourierFeatures": _hidden(lambda: bl.RandomFourierFeatures(16)),
        "RandomFeatureGaussianProcess": _head(
            lambda: bl.RandomFeatureGaussianProcess(CLASSES, num_features=16)
        ),
        "EmbeddingReparameterization": _hidden(
            lambda: bl.EmbeddingReparameterization(len(_TOKENS), 3), tokens=True
        ),
        "LatentGaussian": _hidden(lambda: bl.LatentGaussian(3, covariance="full")),
        "DeepGPLayer": _head(lambda: gp.DeepGPLayer(CLASSES, num_features=16)),
        "DUQ": _head(lambda: distance.DUQ(CLASSES)),
        "DistanceLogits": _head(lambda: distance.DistanceLogits(CLASSES)),
        "DeepEnsemble": Case(lambda: bl.DeepEnsemble([plain.network(), plain.network()])),
    }


def builder_cases() -> dict[str, Case]:
    """By `builder:method`."""
    config = BertConfig(
        tokenizer=BertTokenizer(vocabulary="\n".join(_TOKENS), max_length=8),
        vocab_size=len(_TOKENS),
        hidden_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=8,
        max_position_embeddings=8,
    )
    image, cases = (8, 8, 3), {}
    for method, options in _METHODS.items():
        network = functools.partial(wide_resnet, image, CLASSES, depth=10, width=1, method=method, **options)
        cases[f"wide_resnet:{method}"] = Case(network, image)
        if method != "mfvi":  # Its prior, centred on zero, makes no sense for pretrained weights.
            network = functools.partial(bert, config, CLASSES, method=method, **options)
            cases[f"bert:{method}"] = Case(network, (6,), tokens=True)
    return cases
