"""Architectures that take the method as an argument and return a bare Keras network."""

from bayesian_layers.models.factory import LayerFactory, layer_factory
from bayesian_layers.models.lenet import lenet
from bayesian_layers.models.mlp import mlp
from bayesian_layers.models.wide_resnet import wide_resnet

__all__ = ["LayerFactory", "layer_factory", "lenet", "mlp", "wide_resnet"]
