"""The tiny models of the device check: one for each layer, likelihood, way to train, and builder's method.

The tests run these same cases on their stand-ins for a TPU, a GPU and TF Serving.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import bayesian_layers as bl
from bayesian_layers import distance, gp
from bayesian_layers._registry import FACTORIES, LIKELIHOODS, POSTERIORS, PRIORS
from bayesian_layers.layers.member_layers import DenseMembers
from bayesian_layers.models.bert.checkpoint import BertConfig
from bayesian_layers.models.bert.network import bert
from bayesian_layers.models.bert.tokenizer import BertTokenizer
from bayesian_layers.models.networks.wide_resnet import wide_resnet

CLASSES = 3
_WIDTH = 4
_TOKENS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "a", "b", "c", "d")
_EXAMPLES = 100  # N, for the optimizers that sample.


def _labels(rows: int) -> np.ndarray:
    return np.arange(rows, dtype=np.int32) % CLASSES


@dataclasses.dataclass(frozen=True)
class Case:
    """How to make a fresh model, and its data.

    Attributes:
        shape: of one row of the inputs.
        tokens: whether the inputs are token ids.
        targets: makes the targets of a number of rows.
        options: makes further arguments of `compile`.
        augment: adds to the training batches what a penalty needs.
    """

    network: Callable[[], keras.Layer]
    shape: tuple[int, ...] = (_WIDTH,)
    tokens: bool = False
    likelihood: Any = "categorical"
    targets: Callable[[int], Any] = _labels
    options: Callable[[], dict[str, Any]] = dict
    augment: Callable[[tf.data.Dataset], tf.data.Dataset] | None = None

    def batch(self, rows: int) -> tuple[np.ndarray, Any]:
        """Seeded inputs and targets. Every other sequence of tokens ends in padding."""
        generator, shape = np.random.default_rng(0), (rows, *self.shape)
        if not self.tokens:
            return generator.random(shape, dtype=np.float32), self.targets(rows)
        ids = generator.integers(1, len(_TOKENS), size=shape, dtype=np.int32)
        ids[::2, -1] = 0
        return ids, self.targets(rows)


def all_cases() -> dict[str, Case]:
    return layer_cases() | likelihood_cases() | training_cases() | builder_cases()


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
    plain, image = _hidden(lambda: keras.layers.Dense(3)), (_WIDTH,) * 3
    variants = {
        f"DenseReparameterization:{kind}={name}": _hidden(
            functools.partial(bl.DenseReparameterization, 3, **{kind: name})
        )
        for kind, registry in (("posterior", POSTERIORS), ("prior", PRIORS))
        for name in registry.names()
        if name not in ("normal", "point")
    }
    others = {
        "DenseRank1:cauchy": _hidden(lambda: bl.DenseRank1(3, posterior="cauchy")),
        "Conv2DFlipout:groups": _hidden(lambda: bl.Conv2DFlipout(4, 2, groups=2), image),
        "DenseMembers": _hidden(lambda: DenseMembers(3, dropout=0.1)),
        "MCDropout": _hidden(lambda: bl.MCDropout(0.5)),
        "SpectralNormalization": _hidden(
            lambda: bl.SpectralNormalization(keras.layers.Conv2D(3, 2), bound=0.5), image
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
    return _linear_cases() | variants | others


def likelihood_cases() -> dict[str, Case]:
    """By `likelihood:name`. Each has a target for every token of a sequence, whose padding is masked."""

    def case(name: str) -> Case:
        likelihood = bl.likelihoods.get(name)
        width = likelihood.units(CLASSES if likelihood.is_classification else 1)

        def network() -> keras.Model:
            embedding = keras.layers.Embedding(len(_TOKENS), 3, mask_zero=True)
            is_distance = name in ("duq", "one-vs-all-distance")  # These take outputs of at most 0.
            head = (distance.DistanceLogits if is_distance else keras.layers.Dense)(width, dtype="float32")
            return keras.Sequential([keras.Input((_WIDTH,), dtype="int32"), embedding, head])

        def targets(rows: int) -> np.ndarray:
            labels = _labels(rows * _WIDTH).reshape(rows, _WIDTH)
            if name == "bernoulli":
                return np.eye(CLASSES, dtype=np.float32)[labels]
            return labels if likelihood.is_classification else labels[..., None].astype(np.float32) + 1

        return Case(network, tokens=True, likelihood=name, targets=targets)

    return {f"likelihood:{name}": case(name) for name in LIKELIHOODS.names()}


def training_cases() -> dict[str, Case]:
    """By `training:name`: the optimizers, penalties, metrics and other options of `compile`."""
    plain, members = (
        _hidden(lambda: keras.layers.Dense(3)),
        _hidden(lambda: bl.DenseRank1(3, ensemble_size=2)),
    )
    images = _hidden(lambda: keras.layers.Dense(2), (8, 8, 3))
    numbers = Case(
        lambda: keras.Sequential([keras.Input((_WIDTH,)), bl.DenseFlipout(2, dtype="float32")]),
        likelihood="heteroscedastic",
        targets=lambda rows: _labels(rows).astype(np.float32),
    )

    def duq() -> keras.Model:
        hidden = [distance.PenaltyPoint(), bl.DenseBatchEnsemble(3, ensemble_size=2)]
        return keras.Sequential([keras.Input((_WIDTH,)), *hidden, distance.DUQ(CLASSES, dtype="float32")])

    def with_extras(batches: tf.data.Dataset) -> tf.data.Dataset:
        outliers = batches.map(lambda x, *_: 1 - x)
        return bl.shift.with_outliers(bl.shift.augmix(batches, pixel_max=1.0), outliers)

    def metrics(*names: str) -> dict[str, Any]:
        arguments = {"ClasswiseCalibrationError": [CLASSES]}
        return {"weighted_metrics": [getattr(bl.metrics, name)(*arguments.get(name, ())) for name in names]}

    inference, variational, changed = bl.inference, bl.variational, dataclasses.replace
    of_classes = (
        *("AdaptiveCalibrationError", "BrierScore", "ClasswiseCalibrationError", "Disagreement"),
        *("ExpectedCalibrationError", "NegativeLogLikelihood", "PairwiseDivergence", "RiskCoverageArea"),
    )
    of_numbers = (
        "ContinuousRankedProbabilityScore",
        "IntervalCoverage",
        "RegressionCalibrationError",
        "Sharpness",
    )
    cases = {
        "ivon": changed(plain, options=lambda: {"optimizer": inference.IVON(0.1, num_examples=_EXAMPLES)}),
        "sgld": changed(plain, options=lambda: {"optimizer": inference.SGLD(0.01, num_examples=_EXAMPLES)}),
        "csghmc": changed(
            plain,
            options=lambda: {
                "optimizer": inference.CyclicalSGHMC(0.01, num_examples=_EXAMPLES, cycle_steps=2)
            },
        ),
        "duq": Case(duq, likelihood="duq", options=lambda: {"penalties": [distance.DUQTraining()]}),
        "diversity": changed(
            members,
            options=lambda: {
                "penalties": [variational.WeightDiversity(), variational.FunctionDiversity()],
                "train_samples": 2,
            },
        ),
        "split-batch": changed(
            members, options=lambda: {"split_batch": True, "penalties": [variational.FunctionDiversity()]}
        ),
        "noise-contrastive": changed(
            numbers,
            options=lambda: {
                "penalties": [variational.NoiseContrastivePrior(input_scale=0.5, output_scale=1.0)]
            },
        ),
        "augmix-and-outliers": changed(
            images,
            options=lambda: {"penalties": [bl.shift.JensenShannonConsistency(), bl.shift.OutlierExposure()]},
            augment=with_extras,
        ),
        "metrics-of-classes": changed(
            members, options=lambda: metrics(*of_classes) | {"metrics": ["accuracy"]}
        ),
        "metrics-of-numbers": changed(numbers, options=lambda: metrics(*of_numbers) | {"metrics": ["mae"]}),
    }
    return {f"training:{name}": case for name, case in cases.items()}


def builder_cases() -> dict[str, Case]:
    """By `builder:method`, for each method that is made of layers."""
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
    for method in FACTORIES.names():
        if method == "ensemble":  # It is for the MLP. `DeepEnsemble` holds any other network.
            continue
        options: dict[str, Any] = (
            {"head_options": {"num_features": 16}} if method in ("sngp", "mcd-gp") else {}
        )
        likelihood = {"duq": "duq", "ova-dm": "one-vs-all-distance"}.get(method, "categorical")
        network = functools.partial(wide_resnet, image, CLASSES, depth=10, width=1, method=method, **options)
        cases[f"wide_resnet:{method}"] = Case(network, image, likelihood=likelihood)
        network = functools.partial(bert, config, CLASSES, method=method, **options)
        cases[f"bert:{method}"] = Case(network, (6,), tokens=True, likelihood=likelihood)
    for name, weight in ("wide_resnet:duq", 0.3), ("bert:duq", 0.0):  # Token ids have no gradient.
        cases[name] = dataclasses.replace(cases[name], options=functools.partial(_duq_options, weight))
    return cases


def _duq_options(gradient_penalty: float) -> dict[str, Any]:
    return {"penalties": [distance.DUQTraining(gradient_penalty)]}
