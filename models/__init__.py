"""Architectures that take the method as an argument and return a bare Keras network."""

from bayesian_layers.models.factory import LayerFactory, layer_factory

__all__ = ["LayerFactory", "layer_factory"]
