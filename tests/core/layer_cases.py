"""Every layer, with its arguments away from their defaults. Ensembles here have three members."""

import keras
import numpy as np
from tensorflow_probability import distributions as tfd

import bayesian_layers as bl

VECTOR, SEQUENCE, IMAGE = (5,), (3, 5), (6, 6, 2)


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


# name: (a function that makes the layer, the shape of one input row)
CASES = {
    "DenseReparameterization": (lambda: bl.DenseReparameterization(4, **stock(), **mean_field()), SEQUENCE),
    "Conv2DReparameterization": (lambda: bl.Conv2DReparameterization(4, 3, **conv(), **mean_field()), IMAGE),
    "DenseFlipout": (lambda: bl.DenseFlipout(4, **stock(), **mean_field()), SEQUENCE),
    "Conv2DFlipout": (lambda: bl.Conv2DFlipout(4, 3, groups=2, **conv(), **mean_field()), IMAGE),
    "DenseBatchEnsemble": (lambda: bl.DenseBatchEnsemble(4, **stock(), **members()), SEQUENCE),
    "Conv2DBatchEnsemble": (lambda: bl.Conv2DBatchEnsemble(4, 3, **conv(), **members()), IMAGE),
    "DenseRank1": (lambda: bl.DenseRank1(4, prior=tfd.Normal(1.0, 0.3), **stock(), **members()), SEQUENCE),
    "Conv2DRank1": (lambda: bl.Conv2DRank1(4, 3, posterior="cauchy", **conv(), **members()), IMAGE),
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


def inputs_for(name, rows):
    return np.random.default_rng(0).normal(size=(rows, *CASES[name][1])).astype("float32")
