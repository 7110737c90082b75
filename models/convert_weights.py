"""Copies a trained kernel and bias into the layer that replaces the trained one."""

import math

import keras
import numpy as np

from bayesian_layers.layers import SpectralNormalization
from bayesian_layers.layers.rank1 import BatchEnsemble


def unwrapped(layer: keras.Layer) -> keras.Layer:
    """The linear layer itself, without any spectral normalisation around it."""
    return layer.layer if isinstance(layer, SpectralNormalization) else layer


def copy_trained_weights(
    layer: keras.Layer, kernel: np.ndarray, bias: np.ndarray | None, *, factor_spread: float
) -> None:
    """Sets a built layer's weights so that each member, or the posterior mean, matches the trained layer.

    Factors start at N(1, factor_spread^2). BatchEnsemble members that were also equal in their parameters
    would get equal gradients for ever, so member k's input factor is multiplied by a c_k between 1/2 and
    2 and its output factor divided by it, which changes the gradients and not the function.
    """
    if not factor_spread >= 0:
        raise ValueError(f"Expected factor_spread to be zero or more; got {factor_spread!r}.")
    layer = unwrapped(layer)
    layer.kernel.assign(kernel)
    if bias is not None:
        layer.bias.assign(np.broadcast_to(bias, layer.bias.shape))
    if (factors := getattr(layer, "factors", None)) is None:
        return
    values = 1 + factor_spread * np.random.standard_normal(factors.shape)
    if isinstance(layer, BatchEnsemble) and not factor_spread:
        gauge = np.random.permutation(np.geomspace(0.5, 2, len(values)))[:, None]
        values[:, : -kernel.shape[-1]] *= gauge
        values[:, -kernel.shape[-1] :] /= gauge
    factors.assign(values)


def norm_upper_bound(kernel: np.ndarray) -> float:
    """An upper bound on a dense or convolutional kernel's operator norm: sqrt(taps) * ||W as a matrix||."""
    matrix = kernel.reshape(-1, kernel.shape[-1]).astype(np.float32)
    return math.sqrt(math.prod(kernel.shape[:-2])) * float(np.linalg.norm(matrix, 2))
