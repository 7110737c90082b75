"""Gaussian processes: exact, sparse and deep, and what can be done to a trained SNGP head."""

from bayesian_layers.gp.exact import ExactGP
from bayesian_layers.gp.fitting import classification, prior_draws, regression

__all__ = ["ExactGP", "classification", "prior_draws", "regression"]
