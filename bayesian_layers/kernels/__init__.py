"""Kernels (covariance functions): the values of a Gaussian process's `kernel` argument."""

from bayesian_layers.kernels.arc_cosine import ArcCosine
from bayesian_layers.kernels.base import Kernel
from bayesian_layers.kernels.brownian import Brownian
from bayesian_layers.kernels.nngp import NNGP
from bayesian_layers.kernels.ntk import NTK
from bayesian_layers.kernels.stationary import RBF, Matern

__all__ = ["NNGP", "NTK", "RBF", "ArcCosine", "Brownian", "Kernel", "Matern"]
