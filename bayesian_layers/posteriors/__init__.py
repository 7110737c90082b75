"""Variational families: the values of a layer's `posterior` argument."""

from bayesian_layers.posteriors.base import Point, RandomWeight
from bayesian_layers.posteriors.correlated import FullCovariance, LowRank
from bayesian_layers.posteriors.flow import RealNVP
from bayesian_layers.posteriors.mean_field import Cauchy, Normal
from bayesian_layers.posteriors.mixture import Mixture

__all__ = ["Cauchy", "FullCovariance", "LowRank", "Mixture", "Normal", "Point", "RandomWeight", "RealNVP"]
