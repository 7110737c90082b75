"""The layers. Each public one is also a top-level name: `bl.DenseRank1`."""

from bayesian_layers.layers.base import set_num_examples
from bayesian_layers.layers.deep_ensemble import DeepEnsemble
from bayesian_layers.layers.dropout import MCDropout
from bayesian_layers.layers.flipout import Conv2DFlipout, DenseFlipout
from bayesian_layers.layers.gp_head import RandomFeatureGaussianProcess
from bayesian_layers.layers.random_features import RandomFourierFeatures
from bayesian_layers.layers.rank1 import Conv2DBatchEnsemble, Conv2DRank1, DenseBatchEnsemble, DenseRank1
from bayesian_layers.layers.reparameterization import Conv2DReparameterization, DenseReparameterization
from bayesian_layers.layers.spectral import SpectralNormalization

__all__ = [
    "Conv2DBatchEnsemble",
    "Conv2DFlipout",
    "Conv2DRank1",
    "Conv2DReparameterization",
    "DeepEnsemble",
    "DenseBatchEnsemble",
    "DenseFlipout",
    "DenseRank1",
    "DenseReparameterization",
    "MCDropout",
    "RandomFeatureGaussianProcess",
    "RandomFourierFeatures",
    "SpectralNormalization",
    "set_num_examples",
]
