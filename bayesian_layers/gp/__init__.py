"""Gaussian processes (GPs): exact, sparse and deep, and tools for a trained SNGP head."""

from bayesian_layers.gp.deep import DeepGPLayer, deep_network
from bayesian_layers.gp.exact import ExactGP
from bayesian_layers.gp.fitting import classification, prior_draws, regression
from bayesian_layers.gp.sngp import fit_mean_field_factor, update_posterior
from bayesian_layers.gp.sparse import SparseGP

__all__ = [
    "DeepGPLayer",
    "ExactGP",
    "SparseGP",
    "classification",
    "deep_network",
    "fit_mean_field_factor",
    "prior_draws",
    "regression",
    "update_posterior",
]
