"""Exact GPs in one call, and functions drawn from a prior."""

from typing import Any

import keras
import numpy as np

from bayesian_layers._arguments import require_count
from bayesian_layers._progress import progress
from bayesian_layers.gp.base import squares, with_variance
from bayesian_layers.gp.exact import ExactGP
from bayesian_layers.kernels import base as kernels
from bayesian_layers.layers.random_features import RandomFourierFeatures
from bayesian_layers.likelihoods import Gaussian
from bayesian_layers.model import BayesianModel

_MOST_ROUNDING = 3e-3  # As a share of the usual gap between a column's values.
_TINY_TARGETS = 0.1  # Below this deviation, the likelihood's least noise could show.


def _shape_of(x: Any) -> tuple[int, ...]:
    shape = np.shape(x)
    if len(shape) != 2 or not all(shape):
        raise ValueError(
            f"Expected `x` of shape (rows, width), not empty. Received: {shape}. "
            "For one input use x[:, None]."
        )
    return shape


def _input_type(x: Any) -> str:
    """float64 if float32 would blur the gaps between a column's values, as it does those of Unix times."""
    for column in np.asarray(x, np.float64).T:
        values = np.unique(column[np.isfinite(column)])
        rounding = abs(values - values.astype(np.float32))
        if len(values) > 1 and rounding.max() > _MOST_ROUNDING * np.median(np.diff(values)):
            return "float64"
    return "float32"


def _fitted(x: Any, y: Any, units: int, likelihood: Any, options: dict[str, Any]) -> BayesianModel:
    rows, width = _shape_of(x)
    layer = ExactGP(units, **{"capacity": rows, "dtype": "float32", "name": "gp", **options})
    model = BayesianModel(keras.Sequential([keras.Input((width,), dtype=_input_type(x)), layer]), likelihood)
    model.fit_posterior(x, y)
    return model


@progress("Fitting a Gaussian process")
def regression(x: Any, y: Any, *, noise: float | None = None, **options: Any) -> BayesianModel:
    """Fits an exact Gaussian process to up to 5,000 rows, and returns it as a `BayesianModel`.

    ```python
    model = bl.gp.regression(x, y, kernel="matern52")
    lower, upper = model.predictive(x_test).interval(0.9)
    ```

    Args:
        x: the inputs, `[rows, width]`. They need no scaling.
        y: the targets, `[rows]` or `[rows, outputs]`, in their own units.
        noise: the noise's standard deviation. By default each target's is chosen by marginal likelihood.
        **options: those of `ExactGP`, such as `kernel`, `mean` and `capacity`.
    """
    units = np.shape(y)[1] if np.ndim(y) > 1 else 1
    return _fitted(x, y, units, Gaussian(noise, **_scaling(y, units, options)), options)


def _scaling(y: Any, units: int, options: dict[str, Any]) -> dict[str, Any]:
    """Only what float32 needs, so that the kernel's amplitude is otherwise in the targets' units."""
    y = np.asarray(y)
    if y.dtype.kind not in "iuf" or y.ndim > 2 or not y.size or not np.isfinite(y).all():
        return {}  # The model says what is wrong with them.
    if options.get("mean", "constant") not in ("constant", "linear"):
        return {}  # The given mean function is in the targets' units.
    scaling = Gaussian().scaling(y.reshape(-1, units).astype(np.float64))
    is_learned = not kernels.get(options.get("kernel") or "rbf").fixed
    is_tiny = (scaling["target_scale"] < _TINY_TARGETS) & is_learned
    return {"origin": scaling["origin"], "target_scale": np.where(is_tiny, scaling["target_scale"], 1)}


@progress("Fitting a Gaussian process")
def classification(x: Any, y: Any, *, num_classes: int | None = None, **options: Any) -> BayesianModel:
    """Fits an exact Gaussian-process classifier to up to 5,000 rows, and returns it as a `BayesianModel`.

    Args:
        x: the inputs, `[rows, width]`.
        y: class numbers or one-hot labels.
        num_classes: the number of classes; by default it is read from `y`.
        **options: those of `ExactGP`, such as `kernel`.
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
    """Draws functions from a GP prior, to see what a kernel assumes. The result is `[rows, samples]`.

    Args:
        kernel: a name or an object from `bl.kernels`.
        x: where to evaluate the functions, `[rows, width]`.
        samples: the number of functions.
        seed: fixes the functions.
        num_features: the number of random features that approximate them.
    """
    require_count(samples=samples)
    layer = RandomFourierFeatures(num_features, kernel=kernel, seed=seed, dtype="float32")
    layer.build(_shape_of(x))
    x = np.asarray(x, np.float64)
    if _input_type(x) == "float64":
        x = x - layer.covariance.origin_for(x)
    features = layer.features(x)
    features = with_variance(features, squares(features), layer.covariance.diagonal(x)[:, None])
    return features.numpy() @ np.random.default_rng([seed, 1]).normal(size=(samples, num_features)).T
