"""Every layer, with its arguments away from their defaults. Ensembles here have three members."""

import keras
import numpy as np
from tensorflow_probability import distributions as tfd

import bayesian_layers as bl

VECTOR, SEQUENCE, IMAGE = (5,), (3, 5), (6, 6, 2)
VOLUME, IDS = (3, 3, 3, 1), (4,)


def stock():
    return {
        "activation": "tanh",
        "kernel_initializer": "he_normal",
        "bias_initializer": "ones",
        "kernel_regularizer": keras.regularizers.L2(1e-3),
        "bias_regularizer": keras.regularizers.L1(1e-3),
        "kernel_constraint": keras.constraints.MaxNorm(9.0),
        "num_examples": 50,
        "kl_weight": 0.5,
        "seed": 3,
    }


def conv():
    return {"strides": 2, "padding": "same", **stock()}


def mean_field():
    return {
        "posterior": bl.posteriors.Normal(initial_scale=0.2),
        "prior": tfd.Normal(0.1, 2.0),
        "bias_posterior": "normal",
        "bias_prior": bl.priors.Normal(0.0, 3.0),
    }


def members():
    return {"ensemble_size": 3, "factor_initializer": keras.initializers.RandomNormal(1.0, 0.2)}


def low_rank():
    return {"ensemble_size": 3, "rank": 2, "spread": 0.5, **stock()}


def depthwise():
    options = {name.replace("kernel", "depthwise"): value for name, value in conv().items()}
    return {"depth_multiplier": 2, **options}


def embedding():
    options = {"posterior": bl.posteriors.LowRank(rank=2, initial_scale=0.2), "num_examples": 50, "seed": 3}
    return bl.EmbeddingReparameterization(7, 3, "he_normal", keras.regularizers.L2(1e-3), **options)


def lstm():
    options = {"recurrent_activation": "hard_sigmoid", "prior": bl.priors.Previous(0.1, 2.0), **stock()}
    return keras.layers.RNN(bl.LSTMCellReparameterization(2, **options), return_sequences=True)


def gru():
    return keras.layers.RNN(bl.GRUCellRank1(2, dropout=0.1, **stock(), **members()), return_sequences=True)


def separable():
    return {"pointwise_regularizer": keras.regularizers.L2(1e-3), **depthwise()}


def attention(family, options):
    """Self-attention in a model of its own, which takes one argument as the other layers do."""
    stock_options = {name: value for name, value in stock().items() if name != "activation"}
    layer, x = (
        getattr(bl, "MultiHeadAttention" + family)(2, 3, **stock_options, **options),
        keras.Input(SEQUENCE),
    )
    return keras.Model(x, layer(x, x))


# name: (a function that makes the layer, the shape of one input row)
DISTINCT = {
    "DenseReparameterization": (lambda: bl.DenseReparameterization(4, **stock(), **mean_field()), SEQUENCE),
    "Conv2DReparameterization": (lambda: bl.Conv2DReparameterization(4, 3, **conv(), **mean_field()), IMAGE),
    "DenseFlipout": (lambda: bl.DenseFlipout(4, **stock(), **mean_field()), SEQUENCE),
    "Conv2DFlipout": (lambda: bl.Conv2DFlipout(4, 3, groups=2, **conv(), **mean_field()), IMAGE),
    "DenseBatchEnsemble": (lambda: bl.DenseBatchEnsemble(4, **stock(), **members()), SEQUENCE),
    "Conv2DBatchEnsemble": (lambda: bl.Conv2DBatchEnsemble(4, 3, **conv(), **members()), IMAGE),
    "DenseRank1": (lambda: bl.DenseRank1(4, prior=tfd.Normal(1.0, 0.3), **stock(), **members()), SEQUENCE),
    "Conv2DRank1": (lambda: bl.Conv2DRank1(4, 3, posterior="cauchy", **conv(), **members()), IMAGE),
    "DenseLocalReparameterization": (
        lambda: bl.DenseLocalReparameterization(4, **stock(), **mean_field()),
        VECTOR,
    ),
    # One layer for each further linear map. They also carry the other posteriors and priors.
    "Conv1DReparameterization": (
        lambda: bl.Conv1DReparameterization(
            2,
            2,
            posterior=bl.posteriors.Mixture(components=3),
            prior=bl.priors.ScaleMixture(wide=2.0),
            **conv(),
        ),
        SEQUENCE,
    ),
    "Conv3DReparameterization": (
        lambda: bl.Conv3DReparameterization(
            2, 2, posterior="full-covariance", prior=bl.priors.EmpiricalBayes(0.1), **conv()
        ),
        VOLUME,
    ),
    "DepthwiseConv1DReparameterization": (
        lambda: bl.DepthwiseConv1DReparameterization(
            2,
            posterior=bl.posteriors.RealNVP(couplings=1, hidden_units=2),
            prior=bl.priors.Horseshoe(0.5),
            **depthwise(),
        ),
        SEQUENCE,
    ),
    "DepthwiseConv2DReparameterization": (
        lambda: bl.DepthwiseConv2DReparameterization(2, prior=bl.priors.Tied(0.2), **depthwise()),
        IMAGE,
    ),
    "EmbeddingReparameterization": (embedding, IDS),
    "LSTMCellReparameterization": (lstm, SEQUENCE),
    "GRUCellRank1": (gru, SEQUENCE),
    "Conv2DTransposeFlipout": (
        lambda: bl.Conv2DTransposeFlipout(3, 3, output_padding=1, **conv(), **mean_field()),
        IMAGE,
    ),
    "SeparableConv2DRank1": (
        lambda: bl.SeparableConv2DRank1(3, 2, prior=tfd.Normal(1.0, 0.3), **separable(), **members()),
        IMAGE,
    ),
    "EinsumDenseRank1": (
        lambda: bl.EinsumDenseRank1("abc,cde->abde", (None, 2, 3), bias_axes="d", **stock(), **members()),
        SEQUENCE,
    ),
    "MultiHeadAttentionFlipout": (lambda: attention("Flipout", {"prior": tfd.Normal(0.1, 2.0)}), SEQUENCE),
    "Conv2DLoRAEnsemble": (lambda: bl.Conv2DLoRAEnsemble(4, 3, strides=2, **low_rank()), IMAGE),
    "LatentGaussian": (
        lambda: bl.LatentGaussian(2, covariance="full", prior=tfd.Normal(0.1, 2.0), kl_weight=0.5, seed=3),
        SEQUENCE,
    ),
    "MCDropout": (lambda: bl.MCDropout(0.3, seed=3), SEQUENCE),
    "MCDropout by channel": (lambda: bl.MCDropout(0.3, by_channel=True, seed=3), IMAGE),
    "RandomFourierFeatures": (
        lambda: bl.RandomFourierFeatures(8, length_scale=2.0, amplitude=3.0, seed=3),
        SEQUENCE,
    ),
    "RandomFeatureGaussianProcess": (
        lambda: bl.RandomFeatureGaussianProcess(
            4, num_features=8, length_scale=2.0, amplitude=3.0, mean_field_factor=2.0, num_examples=50, seed=3
        ),
        VECTOR,
    ),
    "SpectralNormalization": (
        lambda: bl.SpectralNormalization(keras.layers.Conv2D(4, 3), power_iterations=2, bound=0.7),
        IMAGE,
    ),
}


def combined(operation, family):
    def make():
        options = members() if family in ("BatchEnsemble", "Rank1") else mean_field()
        if operation == "MultiHeadAttention":
            return attention(family, options)
        kind = getattr(bl, operation + family)
        if operation.endswith("Cell"):
            options = {name: value for name, value in options.items() if not name.startswith("bias")}
            return keras.layers.RNN(kind(2, **stock(), **options), unroll=True)
        if operation == "EinsumDense":
            return kind("...b,bc->...c", 3, bias_axes="c", **stock(), **options)
        if operation.startswith("Depthwise"):
            return kind(2, **depthwise(), **options)
        return kind(2, 2, **(separable() if operation.startswith("Separable") else conv()), **options)

    return make


# The remaining layers combine a linear map and a perturbation from above.
SHAPES = {
    **dict.fromkeys(["Conv1D", "DepthwiseConv1D", "Conv1DTranspose", "SeparableConv1D"], SEQUENCE),
    **dict.fromkeys(["DepthwiseConv2D", "Conv2DTranspose", "SeparableConv2D"], IMAGE),
    **dict.fromkeys(["Conv3D", "Conv3DTranspose"], VOLUME),
    **dict.fromkeys(["EinsumDense", "MultiHeadAttention", "LSTMCell", "GRUCell"], SEQUENCE),
}
CASES = {
    operation + family: (combined(operation, family), shape)
    for operation, shape in SHAPES.items()
    for family in ("Reparameterization", "Flipout", "BatchEnsemble", "Rank1")
} | DISTINCT
CASES |= {
    "DenseLoRAEnsemble": (lambda: bl.DenseLoRAEnsemble(4, rank=None, ensemble_size=3, **stock()), SEQUENCE),
    "EinsumDenseLoRAEnsemble": (
        lambda: bl.EinsumDenseLoRAEnsemble("abc,cde->abde", (None, 2, 3), bias_axes="d", **low_rank()),
        SEQUENCE,
    ),
    "Conv1DLoRAEnsemble": (lambda: bl.Conv1DLoRAEnsemble(3, 2, padding="causal", **low_rank()), SEQUENCE),
    "Conv3DLoRAEnsemble": (lambda: bl.Conv3DLoRAEnsemble(3, 2, **low_rank()), VOLUME),
}

# Tracing is slow, so tests that compile take each linear map, perturbation, posterior and prior once.
RECOMBINED = {
    "DenseReparameterization",
    "Conv2DReparameterization",
    "DenseFlipout",
    "Conv2DBatchEnsemble",
    "DenseRank1",
    "SeparableConv2DRank1",
    "MultiHeadAttentionFlipout",
}
COMPILED = [name for name in DISTINCT if name not in RECOMBINED]


def inputs_for(name, rows):
    rng, shape = np.random.default_rng(0), CASES[name][1]
    if shape is IDS:
        return rng.integers(7, size=(rows, *shape), dtype="int32")
    return rng.normal(size=(rows, *shape)).astype("float32")
