"""Tools for networks of variational and ensemble layers."""

from bayesian_layers.variational.continual import posterior_to_prior
from bayesian_layers.variational.diversity import FunctionDiversity, WeightDiversity
from bayesian_layers.variational.iblm import initialize_iblm
from bayesian_layers.variational.noise_contrastive import NoiseContrastivePrior
from bayesian_layers.variational.pruning import prune

__all__ = [
    "FunctionDiversity",
    "NoiseContrastivePrior",
    "WeightDiversity",
    "initialize_iblm",
    "posterior_to_prior",
    "prune",
]
