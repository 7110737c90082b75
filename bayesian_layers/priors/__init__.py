"""Priors over a layer's weights. Wherever one is expected, a TFP distribution will do."""

from bayesian_layers.priors.base import Cauchy, Normal, Prior

__all__ = ["Cauchy", "Normal", "Prior"]
