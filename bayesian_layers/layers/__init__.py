"""The layers. Each public one is also a top-level name: `bl.DenseRank1`."""

from bayesian_layers.layers.base import set_num_examples, set_stochastic
from bayesian_layers.layers.deep_ensemble import DeepEnsemble
from bayesian_layers.layers.dropout import MCDropout
from bayesian_layers.layers.embedding import EmbeddingReparameterization
from bayesian_layers.layers.flipout import (
    Conv1DFlipout,
    Conv2DFlipout,
    Conv3DFlipout,
    DenseFlipout,
    DepthwiseConv1DFlipout,
    DepthwiseConv2DFlipout,
)
from bayesian_layers.layers.gp_head import RandomFeatureGaussianProcess
from bayesian_layers.layers.local_reparameterization import DenseLocalReparameterization
from bayesian_layers.layers.lstm import LSTMCellReparameterization
from bayesian_layers.layers.random_features import RandomFourierFeatures
from bayesian_layers.layers.rank1 import (
    Conv1DBatchEnsemble,
    Conv1DRank1,
    Conv2DBatchEnsemble,
    Conv2DRank1,
    Conv3DBatchEnsemble,
    Conv3DRank1,
    DenseBatchEnsemble,
    DenseRank1,
    DepthwiseConv1DBatchEnsemble,
    DepthwiseConv1DRank1,
    DepthwiseConv2DBatchEnsemble,
    DepthwiseConv2DRank1,
)
from bayesian_layers.layers.reparameterization import (
    Conv1DReparameterization,
    Conv2DReparameterization,
    Conv3DReparameterization,
    DenseReparameterization,
    DepthwiseConv1DReparameterization,
    DepthwiseConv2DReparameterization,
)
from bayesian_layers.layers.spectral import SpectralNormalization

__all__ = [
    "Conv1DBatchEnsemble",
    "Conv1DFlipout",
    "Conv1DRank1",
    "Conv1DReparameterization",
    "Conv2DBatchEnsemble",
    "Conv2DFlipout",
    "Conv2DRank1",
    "Conv2DReparameterization",
    "Conv3DBatchEnsemble",
    "Conv3DFlipout",
    "Conv3DRank1",
    "Conv3DReparameterization",
    "DeepEnsemble",
    "DenseBatchEnsemble",
    "DenseFlipout",
    "DenseLocalReparameterization",
    "DenseRank1",
    "DenseReparameterization",
    "DepthwiseConv1DBatchEnsemble",
    "DepthwiseConv1DFlipout",
    "DepthwiseConv1DRank1",
    "DepthwiseConv1DReparameterization",
    "DepthwiseConv2DBatchEnsemble",
    "DepthwiseConv2DFlipout",
    "DepthwiseConv2DRank1",
    "DepthwiseConv2DReparameterization",
    "EmbeddingReparameterization",
    "LSTMCellReparameterization",
    "MCDropout",
    "RandomFeatureGaussianProcess",
    "RandomFourierFeatures",
    "SpectralNormalization",
    "set_num_examples",
    "set_stochastic",
]
