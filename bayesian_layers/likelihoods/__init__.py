"""Likelihoods: how a network's outputs are read as a distribution of the target. Each also gives the loss."""

from bayesian_layers.likelihoods.base import Likelihood, get
from bayesian_layers.likelihoods.classification import Bernoulli, Categorical
from bayesian_layers.likelihoods.heteroscedastic_categorical import HeteroscedasticCategorical
from bayesian_layers.likelihoods.hurdle import Hurdle
from bayesian_layers.likelihoods.mixture_normal import MixtureNormal
from bayesian_layers.likelihoods.normal import Gaussian, Heteroscedastic, MultivariateNormal
from bayesian_layers.likelihoods.one_vs_all import OneVsAll, OneVsAllDistance, RadialScores
from bayesian_layers.likelihoods.positive import Gamma, LogNormal, NegativeBinomial, Poisson
from bayesian_layers.likelihoods.quantiles import Quantiles
from bayesian_layers.likelihoods.student_t import StudentT

__all__ = [
    "Bernoulli",
    "Categorical",
    "Gamma",
    "Gaussian",
    "Heteroscedastic",
    "HeteroscedasticCategorical",
    "Hurdle",
    "Likelihood",
    "LogNormal",
    "MixtureNormal",
    "MultivariateNormal",
    "NegativeBinomial",
    "OneVsAll",
    "OneVsAllDistance",
    "Poisson",
    "Quantiles",
    "RadialScores",
    "StudentT",
    "get",
]
