"""Likelihoods: what a network's outputs say about y."""

from bayesian_layers.likelihoods.base import Likelihood, get
from bayesian_layers.likelihoods.classification import Bernoulli, Categorical
from bayesian_layers.likelihoods.normal import Gaussian, Heteroscedastic
from bayesian_layers.likelihoods.one_vs_all import OneVsAll, OneVsAllDistance, RadialScores

__all__ = [
    "Bernoulli",
    "Categorical",
    "Gaussian",
    "Heteroscedastic",
    "Likelihood",
    "OneVsAll",
    "OneVsAllDistance",
    "RadialScores",
    "get",
]
