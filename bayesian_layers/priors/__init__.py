"""Priors: the values of a layer's `prior` argument, which also takes any TFP distribution."""

from bayesian_layers.priors.base import Cauchy, Normal, Prior
from bayesian_layers.priors.empirical import EmpiricalBayes, Previous, Tied
from bayesian_layers.priors.shrinkage import Horseshoe, ScaleMixture

__all__ = ["Cauchy", "EmpiricalBayes", "Horseshoe", "Normal", "Previous", "Prior", "ScaleMixture", "Tied"]
