"""Exact GPs in one call, and functions drawn from a prior."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bayesian_layers._arguments import require_count
from bayesian_layers.gp.base import squares, with_variance
from bayesian_layers.gp.exact import ExactGP
from bayesian_layers.layers.random_features import RandomFourierFeatures
from bayesian_layers.likelihoods import Gaussian
from bayesian_layers.model import BayesianModel


def _shape_of(x: Any) -> tuple[int, ...]:
    shape = np.shape(x)
    if len(shape) != 2 or not all(shape):
        raise ValueError(
            f"Expected `x` of shape (rows, width), not empty. Received: {shape}. "
            "For one input use x[:, None]."
        )
    return shape


def _fitted(x: Any, y: Any, units: int, likelihood: Any, options: dict[str, Any]) -> BayesianModel:
    rows, width = _shape_of(x)
    layer = ExactGP(units, **{"capacity": rows, "dtype": "float32", "name": "gp", **options})
    model = BayesianModel(keras.Sequential([keras.Input((width,), dtype="float32"), layer]), likelihood)
    model.fit_posterior(x, y)
    return model


def regression(x: Any, y: Any, *, noise: float | None = None, **options: Any) -> BayesianModel:
    """An exact GP fitted to `x`, `[rows, width]`, and `y`, `[rows]` or `[rows, outputs]`, in their own units.

    Args:
        noise: its standard deviation; by default, by marginal likelihood.
        **options: of `ExactGP`, such as `kernel`, `mean` and `capacity`.
    """
    return _fitted(x, y, np.shape(y)[1] if np.ndim(y) > 1 else 1, Gaussian(noise), options)


def classification(x: Any, y: Any, *, num_classes: int | None = None, **options: Any) -> BayesianModel:
    """An exact GP fitted to `x`, `[rows, width]`, and class numbers or one-hot labels `y`.

    Args:
        num_classes: their number; by default, from `y`.
        **options: of `ExactGP`, such as `kernel`.
    """
    if num_classes is None:
        labels = np.asarray(y)
        if labels.dtype.kind not in "biuf" or not labels.size:
            raise ValueError(f"Expected class numbers from 0. Received: {labels.size} of type {labels.dtype}")
        num_classes = labels.shape[1] if labels.shape[1:] > (1,) else max(int(np.nanmax(labels)) + 1, 2)
    return _fitted(x, y, num_classes, "categorical", options)


def prior_draws(
    kernel: Any, x: Any, *, samples: int = 32, seed: int = 0, num_features: int = 1024
) -> np.ndarray:
    """Functions from GP(0, kernel) at the rows of `x`, `[rows, samples]`. A seed fixes the functions."""
    require_count(samples=samples)
    layer = RandomFourierFeatures(num_features, kernel=kernel, seed=seed, dtype="float32")
    layer.build(_shape_of(x))
    x = tf.constant(np.asarray(x, np.float32))
    features = layer.features(x)
    features = with_variance(features, squares(features), layer.covariance.diagonal(x)[:, None])
    return features.numpy() @ np.random.default_rng([seed, 1]).normal(size=(samples, num_features)).T
