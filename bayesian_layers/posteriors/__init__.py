"""Families of random weights: the values of a layer's `posterior` argument."""

from bayesian_layers.posteriors.base import Point, RandomWeight
from bayesian_layers.posteriors.mean_field import Cauchy, Normal

__all__ = ["Cauchy", "Normal", "Point", "RandomWeight"]
