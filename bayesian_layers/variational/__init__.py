"""Tools for networks of variational and ensemble layers."""

from bayesian_layers.variational.continual import posterior_to_prior

__all__ = ["posterior_to_prior"]
